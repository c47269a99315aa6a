"""The embedded service: who hosts it, how it is found, and what happens when it goes."""

import os
import re
import select
import signal
import socket
import subprocess
import sys
import threading

import pytest

from stagewire.addresses import is_loopback
from stagewire.elastic.rendezvous import (
    Ended,
    Formed,
    Lost,
    Member,
    Regroup,
    RendezvousError,
    Session,
    Settings,
    Waiting,
    routes,
)
from stagewire.errors import AuthenticationError, SettingError
from tests.elastic.rendezvous.agents import PATIENCE, Agent, Place, formed, hosts, regroup, until
from tests.servers import hold_port

_SERVE = "import sys; from stagewire.launcher.rendezvous import main; sys.exit(main(sys.argv[1:]))"


@pytest.fixture
def port(stack):
    return hold_port(stack)


@pytest.fixture
def place(stack, port):
    return Place(stack, "c10d", f"127.0.0.1:{port}", "close_timeout=0")


def serve(stack, port):
    command = [sys.executable, "-c", _SERVE, "--host=127.0.0.1", f"--port={port}"]
    process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
    stack.callback(process.kill)
    assert f"listens on 127.0.0.1:{port}" in process.stderr.readline()
    return process


def resolve(monkeypatch, names):
    """Only these names resolve, besides addresses."""
    plain = socket.getaddrinfo

    def getaddrinfo(host, port, family=0, type=0, proto=0, flags=0):
        return plain(names.get(host, host), port, family, type, proto, socket.AI_NUMERICHOST)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)


@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]"])
def test_one_of_several_agents_hosts_it_whatever_their_names(stack, port, host, monkeypatch):
    if not routes.own_address((host.strip("[]"), port)):
        pytest.skip("this machine has no IPv6 loopback")
    resolve(monkeypatch, {})
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{hold_port(stack)}")
    place = Place(stack, "", f"{host}:{port}", "close_timeout=0")
    agents = [place.agent("same.invalid", (3, 3)) for _ in range(3)]
    groups = [agent.expect(Formed) for agent in agents]
    assert sorted(group.node_rank for group in groups) == [0, 1, 2]
    assert {member.address for member in groups[0].members} == {host.strip("[]")}


def test_an_alias_and_the_service_may_both_appear_late(stack, port, monkeypatch, capfd):
    resolve(monkeypatch, names := {})
    place = Place(stack, "c10d", f"job.svc.invalid:{port}", "is_host=0")
    agents = [place.agent(name, (2, 2)) for name in "ab"]
    assert f"job.svc.invalid:{port} does not answer" in agents[0].expect(Waiting).reason
    names["job.svc.invalid"] = "127.0.0.1"
    service = serve(stack, port)
    formed(*agents)
    service.terminate()
    assert service.wait(PATIENCE) == 0
    regroup(*agents)
    assert capfd.readouterr().err == service.stderr.read() == ""


def test_an_alias_of_this_machine_makes_it_the_host(monkeypatch):
    resolve(monkeypatch, {"job.svc.invalid": "127.0.1.1"})
    assert routes.own_address(("job.svc.invalid", 1)) == "127.0.1.1"
    assert not is_loopback("job.svc.invalid")
    assert routes.own_address(("other.invalid", 1)) is None


def test_the_hosts_loopback_address_is_replaced_in_a_group_of_several_machines(monkeypatch):
    def addresses(server, *given):
        members = tuple(Member("h", 1, 1, address=address) for address in given)
        return [member.address for member in routes.reachable(members, server)]

    monkeypatch.setattr(routes, "toward", lambda far, flags: [("192.0.2.1", far.host)])
    for server in ("192.0.2.1", "127.0.1.1"):
        assert addresses(server, "127.0.0.1", "192.0.2.2") == ["192.0.2.1", "192.0.2.2"]
    assert addresses("127.0.0.1", "127.0.0.1", "127.0.0.1") == ["127.0.0.1"] * 2


def test_with_fixed_ranks_only_rank_0_hosts_it(place):
    late = place.agent("b", (2, 2), "join_timeout=0.2", backend="static", node_rank=1)
    assert "Connection refused" in str(late.expect(Lost).error)
    agents = [place.agent(name, (2, 2), backend="static", node_rank=int(name)) for name in "10"]
    assert hosts(formed(*agents)) == ["0", "1"]


def test_a_host_that_goes_lets_the_others_stop_first_and_tells_them_why(place):
    host = place.agent("a", (1, 2), "close_timeout=600,last_call_timeout=600")
    until(host.session.status)
    other = place.agent("b", (1, 2))
    formed(host, other)
    host.session.leave()
    assert other.expect(Regroup).within is None
    closing = threading.Thread(target=host.session.close)
    closing.start()
    assert "is shutting down" in str(other.expect(Lost).error)
    assert closing.is_alive()
    other.session.close()
    closing.join()


@pytest.mark.parametrize("next_id", [{}, {"run_id": "the next"}], ids=["same id", "another id"])
def test_a_node_of_the_next_job_outwaits_the_last_ones_service_and_may_host(place, next_id):
    (host,) = place.agents("a", (1, 1), "close_timeout=600")
    formed(host)
    host.session.finish()
    host.expect(Ended)
    early = place.agent("b", (1, 1), **next_id)
    assert re.search("earlier job|shutting down", early.expect(Waiting).reason)
    host.session.close()
    assert hosts(formed(early)) == ["b"]


def test_a_host_that_is_done_stays_until_the_others_know(place):
    host, other = place.agents("ab", (2, 2), "close_timeout=600")
    formed(host, other)
    other.session.finish()
    host.session.finish()
    host.expect(Ended)
    closing = threading.Thread(target=host.session.close)
    closing.start()
    assert other.expect(Ended).succeeded
    other.session.close()
    closing.join()


@pytest.mark.parametrize(
    ("blow", "attempts"), [(signal.SIGKILL, 10**6), (signal.SIGSTOP, 8)], ids=["killed", "frozen"]
)
def test_a_service_that_is_lost_for_good_stops_the_workers_and_then_the_agent(
    stack, place, port, blow, attempts
):
    service = serve(stack, port)
    lease = f"keep_alive_interval=0.25,keep_alive_max_attempt={attempts}"
    agent = place.agent("a", (1, 1), f"{lease},read_timeout=1")
    formed(agent)
    service.send_signal(blow)
    assert regroup(agent).within < 1
    error = agent.expect(Lost).error
    assert isinstance(error, RendezvousError)
    assert f"the rendezvous at 127.0.0.1:{port} has not answered" in str(error)


def test_a_job_survives_a_restart_of_the_service(stack, place, port):
    service = serve(stack, port)
    agents = place.agents("ab", (2, 2))
    formed(*agents)
    service.kill()
    service.wait()
    regroup(*agents)
    serve(stack, port)
    group = formed(*agents)
    assert (hosts(group), group.generation, group.restarts) == (["a", "b"], 1, 0)


def test_another_secret_fails_the_hosting_agent_too(place):
    (host,) = place.agents("a", (2, 2))
    stranger = place.agent("b", (2, 2), secret="another")
    assert isinstance(stranger.expect(Lost).error, AuthenticationError)
    assert "a node at 127.0.0.1 has a different secret" in str(host.expect(Lost).error)


def test_an_agent_hosts_only_its_own_job(place):
    (host,) = place.agents("a", (2, 2))
    error = place.agent("b", (2, 2), run_id="typo").expect(Lost).error
    assert f"of job {place.run_id!r}, not 'typo'" in str(error)
    assert host.undisturbed()


def test_a_port_that_another_program_holds_is_named(stack, place, port):
    stack.enter_context(socket.create_server(("127.0.0.1", port)))
    for conf in ("is_host=true", ""):
        error = place.agent("a", (2, 2), conf).expect(Lost).error
        assert f"port {port} is in use by another program" in str(error)


def test_a_lone_node_loads_no_back_end_and_needs_no_secret():
    script = """
import select, sys
from stagewire.elastic.rendezvous import *
with Session(parse_settings(backend="c10d", endpoint="localhost:0")) as session:
    session.join(Member("a", 1, 1))
    select.select([session], [], [])
    assert isinstance(session.events()[0], Formed)
assert not {"grpc", "google.protobuf", "requests", "torch", "pickle"} & set(sys.modules)
"""
    environment = os.environ | {"STAGEWIRE_SECRET": "", "STAGEWIRE_SECRET_FILE": "/missing"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=PATIENCE)


def test_a_session_takes_no_signals_and_leaves_no_thread():
    before = set(threading.enumerate())
    with Session(Settings()) as session:
        (thread,) = set(threading.enumerate()) - before
        with open(f"/proc/self/task/{thread.native_id}/status") as status:
            blocked = next(int(line.split()[1], 16) for line in status if "SigBlk" in line)
        assert blocked >> (signal.SIGTERM - 1) & 1
        assert not select.select([session], [], [], 0)[0]
        assert session.events() == []
    assert not thread.is_alive()


def test_a_record_that_is_too_large_is_refused(stack):
    agent = Agent(Settings(), "a", extras={"note": "x" * 1000})
    stack.callback(agent.session.close)
    assert isinstance(agent.expect(Lost).error, SettingError)
