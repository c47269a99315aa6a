"""Jobs of several real agents on loopback, which meet at the embedded rendezvous."""

import os
import re
import signal
import socket
import sys
import time
from pathlib import Path

import pytest

from stagewire.elastic.rendezvous import parse_settings
from stagewire.elastic.rendezvous.codec import Codec
from stagewire.elastic.rendezvous.embedded.client import survey
from stagewire.elastic.rendezvous.records import BOARD
from stagewire.secret import load_secret
from tests.elastic.rendezvous.agents import until
from tests.launcher.launch import NAMELESS, OBEY, heard, succeed

# A test that ends has waited for none of these.
PATIENT = "--shutdown-timeout 1e9 --rdzv-conf last_call_timeout=1e6"

DIST = "torch, torch.distributed as dist"


@pytest.fixture
def meeting(free_port):
    return f"--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{free_port()}"


@pytest.fixture
def pair(launch, free_port):
    """`pair(flags, source)` starts nodes 0 and 1 of a job with fixed ranks."""

    def start(flags, source, ranks=(0, 1), **options):
        return [launch(f"{common} --node-rank {rank} {flags}", source, **options) for rank in ranks]

    common = f"--nnodes 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    return start


def summary(node):
    """The agent's last report on a failure."""
    return re.split(r"(?m)^stagewire: (?=.* failed first)", node.errors)[-1]


def test_nodes_of_different_sizes_and_roles_get_torchruns_numbers(launch, free_port):
    names = [
        "GROUP_RANK",
        "LOCAL_RANK",
        "LOCAL_WORLD_SIZE",
        "ROLE_RANK",
        "ROLE_WORLD_SIZE",
        "WORLD_SIZE",
    ]
    source = f"""
        tell(numbers=[int(os.environ[name]) for name in {names}],
             master=[os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]])
    """
    common = f"--nnodes 3 --master-port {free_port()}"
    nodes = [
        launch(f"{common} --node-rank {rank} --nproc-per-node {workers} --role {role}", source)
        for rank, workers, role in [(0, 2, "actor"), (1, 1, "learner"), (2, 1, "actor")]
    ]
    assert [node.finish() for node in nodes] == [0] * 3
    told = [facts for node in nodes for facts in node.told]
    assert [(facts["rank"], facts["numbers"]) for facts in told] == [
        (0, [0, 0, 2, 0, 3, 4]),
        (1, [0, 1, 2, 1, 3, 4]),
        (2, [1, 0, 1, 0, 1, 4]),
        (3, [2, 0, 1, 2, 3, 4]),
    ]
    assert len({tuple(facts["master"]) for facts in told}) == 1


def test_the_coordinator_stays_for_a_node_that_runs_past_every_timeout(pair):
    conf = "join_timeout=60,read_timeout=1,close_timeout=0.5,keep_alive_interval=0.4"
    source = """
        if RANK == 1:
            select.select([], [], [], 3.5)
        tell()
    """
    nodes = pair(f"--rdzv-conf {conf} --shutdown-timeout 0.5", source)
    assert [(node.finish(), len(node.told)) for node in nodes] == [(0, 1), (0, 1)]


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_no_host_name_is_needed_and_the_coordinator_may_come_late(launch, free_port, address):
    if address == "::1" and not socket.has_dualstack_ipv6():
        pytest.skip("no IPv6")
    source = """
        import socket, time
        master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        family = socket.AF_INET6 if ":" in master[0] else socket.AF_INET
        if RANK == 0:
            socket.create_server(master, family=family).accept()
        while RANK and socket.socket(family).connect_ex(master):
            time.sleep(0.01)
        tell(master=master[0])
    """
    flags = f"--nnodes 2 --rdzv-backend c10d --rdzv-endpoint trainer.service.invalid:{free_port()}"
    launcher = [sys.executable, "-c", NAMELESS, address]
    early = launch(f"{flags} --rdzv-conf is_host=0", source, launcher=launcher)
    early.await_message("does not answer")
    late = launch(flags, source, launcher=launcher)
    assert heard([early, late], "master") == [(address,)] * 2
    assert (early.finish(), late.finish()) == (0, 0)


def test_a_kill_on_one_node_restarts_the_idle_workers_of_another_at_once(launch, meeting):
    flags = f"{meeting} {PATIENT} --nnodes 1:2 --nproc-per-node 2 --max-restarts 1"
    nodes = [launch(flags, OBEY) for _ in range(2)]
    before = heard(nodes, "rank", "pid", workers=2)
    os.kill(before[3][1], signal.SIGKILL)
    killed = time.monotonic()
    after = heard(nodes, "rank", "restarts", workers=2)
    assert time.monotonic() - killed < 5  # The budget that the manual states.
    assert after == [(rank, 1) for rank, _ in before]
    succeed(nodes, workers=2)
    for node in nodes:
        lead, explanation, *_ = summary(node).splitlines()
        assert lead.startswith(f"rank {before[3][0]} (pid {before[3][1]}) on {os.uname().nodename}")
        assert "out of memory" in explanation


def test_failures_on_alternating_nodes_share_one_limit(pair):
    nodes = pair(f"{PATIENT} --max-restarts 2 --departure-code 75", OBEY)
    for count in range(3):
        assert heard(nodes, "rank", "restarts") == [(0, count), (1, count)]
        nodes[count % 2].fail_a_worker(5 + count)
    for node in nodes:
        assert (node.finish(), node.told) == (1, [])
        assert re.match(r"rank 0 .* exited with code 7\n", summary(node))
        assert "no restarts are left (2 used)" in summary(node)


def test_every_summary_leads_with_the_real_error_however_slowly_its_worker_exits(pair):
    source = """
        import atexit
        from stagewire.transport import Streams
        streams = Streams.join("test")
        if RANK == 3:
            for rank in range(3):
                streams.recv(rank)
            atexit.register(forever)
            atexit.register(streams.close)
            raise ValueError("a bad batch")
        streams.send(3, "ready")
        streams.recv(3)
    """
    for node in pair(f"{PATIENT} --nproc-per-node 2", source):
        assert node.finish() == 1
        lead, *details = summary(node).splitlines()
        assert re.match(r"rank 3 .* failed first: it raised ValueError: a bad batch", lead)
        assert '      raise ValueError("a bad batch")' in details


def test_each_generation_has_a_fresh_store_also_with_a_fresh_agent(pair):
    pytest.importorskip("torch")
    source = """
        dist.init_process_group("gloo")
        store = dist.distributed_c10d._get_default_store()
        stale = store.check([f"key of {RANK}"])
        store.set(f"key of {RANK}", "old")
        dist.barrier()
        tell(stale=stale, generation=GENERATION)
        # Naming sys.path spares each template torch's lazy imports.
        os._exit(int(os.read(0, 1).strip(b".") or 0))
    """
    flags = f"{PATIENT} --max-restarts 19"
    nodes = pair(flags, source, imports=DIST)
    for generation in range(21):
        assert heard(nodes, "stale", "generation") == [(False, generation)] * 2
        if generation == 10:
            nodes[1].send(signal.SIGKILL)
            nodes[1:] = pair(flags, source, ranks=[1], imports=DIST)
        elif generation < 20:
            nodes[generation % 2].fail_a_worker()
    succeed(nodes)


def test_a_stuck_worker_is_named_on_the_node_that_waits_for_it(pair):
    source = """
        from stagewire import elastic
        from stagewire.transport import Streams
        def read_a_dead_disk():
            forever()
        streams = Streams.join("test")
        if GENERATION == 0:
            elastic.progress()
            read_a_dead_disk() if RANK else streams.recv(1)
    """
    for node in pair(f"{PATIENT} --max-restarts 1 --progress-deadline 0.5", source):
        assert node.finish() == 0, node.errors
        assert re.match(r"rank 1 .* failed first: it made no progress", summary(node))
        assert "in read_a_dead_disk" in summary(node)


def test_an_agent_whose_coordinator_is_gone_exits_despite_a_stubborn_worker(pair):
    conf = "read_timeout=1,keep_alive_interval=0.4"
    source = "signal.signal(signal.SIGTERM, signal.SIG_IGN); tell(); forever()"
    first, second = pair(f"--rdzv-conf {conf} --shutdown-timeout 1e9 --departure-code 75", source)
    first.hear()
    second.watch(second.hear()[0]["pid"])
    first.send(signal.SIGKILL)
    assert (second.finish(), second.told) == (75, [])
    assert re.search(r"the rendezvous at 127.0.0.1:\d+ has not answered", second.errors)


def test_a_node_may_be_stopped_in_any_way_and_come_back(launch, meeting):
    flags = f"{meeting} --nnodes 1:2 --rdzv-conf last_call_timeout=0.05 --shutdown-timeout 1e9"
    first = launch(flags, OBEY)
    assert heard([first], "size") == [(1,)]
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGKILL, None:
        second = launch(flags, OBEY)
        assert heard([first, second], "rank", "size", "restarts") == [(0, 2, 0), (1, 2, 0)]
        if number:
            second.send(number)
            assert heard([first], "size", "restarts") == [(1, 0)]
            assert second.finish() == (-number if number == signal.SIGKILL else 1)
    succeed([first, second])


def test_nodes_that_come_together_cause_one_regrouping_and_a_spare_causes_none(launch, meeting):
    source = """
        def save(*_):
            tell(saving=True)
            gate()
            sys.exit(1)
        signal.signal(signal.SIGTERM, save)
        tell(size=int(os.environ["WORLD_SIZE"]), generation=GENERATION)
        gate()
    """
    flags = f"{meeting} --nnodes 2:4 --shutdown-timeout 1e9 --rdzv-conf last_call_timeout=3"
    old = [launch(flags, source) for _ in range(2)]
    ranks = heard(old, "rank")
    new = [launch(flags, source) for _ in range(2)]
    assert heard(old, "saving") == [(True,)] * 2
    new[0].await_message("yet to stop")  # They may take their time.
    for node in old:
        node.open_gate()
    assert heard(old, "rank", "size", "generation") == [(rank, 4, 1) for (rank,) in ranks]
    assert heard(new, "size", "generation") == [(4, 1)] * 2
    spare = launch(flags, source)
    spare.await_message("spare")
    succeed([*old, *new])
    assert (spare.finish(), spare.told) == (0, [])


def test_a_different_secret_fails_both_sides_with_the_remedy(launch, meeting):
    nodes = [
        launch(f"{meeting} --nnodes 2", "tell()", env={"STAGEWIRE_SECRET": secret})
        for secret in ("one", "another")
    ]
    for node in nodes:
        assert (node.finish(), node.told) == (1, [])
        assert "the same STAGEWIRE_SECRET" in node.errors


def test_two_agents_keep_their_lines_whole_and_their_files_complete(pair, tmp_path):
    source = """
        for number in range(200):
            line = f"{RANK}:{number}:{'x' * 9000}\\n".encode()
            os.write(1, line[:100]), os.write(1, line[100:])
        if RANK == 2:
            os.write(1, b"cut short")
            gate()
            signal.raise_signal(signal.SIGKILL)
    """
    with open(tmp_path / "console", "ab") as console:
        flags = "--nproc-per-node 2 --tee 1 --local-ranks-filter 0 --log-dir logs"
        nodes = pair(flags, source, stdout=console)
    while sum(log.stat().st_size > 200 * 9000 for log in tmp_path.glob("**/stdout.log")) < 4:
        time.sleep(0.05)
    nodes[1].open_gate()
    assert [node.process.wait(60) for node in nodes] == [1, 1]
    shown = (tmp_path / "console").read_text().splitlines()
    tags = {rank: f"[{os.uname().nodename} rank {rank}] " for rank in (0, 2)}
    whole = [f"{tags[rank]}{rank}:{n}:{'x' * 9000}" for rank in tags for n in range(200)]
    assert sorted(shown) == sorted([*whole, f"{tags[2]}cut short"])
    logs = [log.read_text() for log in tmp_path.glob("logs/*/attempt_0/*/stdout.log")]
    assert sorted((log[0], log.count("\n")) for log in logs) == [(rank, 200) for rank in "0123"]


def test_an_agent_is_small_even_as_the_coordinator(pair):
    nodes = pair("--metrics-port 0", "tell(); gate()")
    heard(nodes, "rank")
    process = Path(f"/proc/{nodes[0].process.pid}")
    assert int(re.search(r"VmHWM:\s*(\d+)", (process / "status").read_text())[1]) < 60_000
    succeed(nodes)


def test_a_worker_that_raised_first_leads_though_another_nodes_exits_first(launch, meeting):
    source = """
        import atexit
        if sys.argv[1] == "slow":
            atexit.register(forever)
            raise ValueError("a bad batch")
        tell()
        gate()
        raise RuntimeError("waited too long")
    """

    def board():
        settings = parse_settings(endpoint=meeting.split()[-1], min_nodes=2, max_nodes=2)
        records = survey(settings, secret := load_secret(), 60)[settings.run_id]
        return Codec(secret, settings.run_id).open(BOARD, records[BOARD])

    nodes = [launch(f"{meeting} {PATIENT} --nnodes 2", source, pace) for pace in ("quick", "slow")]
    nodes[0].hear()
    until(lambda: board().troubled)
    nodes[0].open_gate()
    for node in nodes:
        assert node.finish() == 1
        assert re.match(r"rank .* failed first: it raised ValueError", summary(node))


def test_a_notice_that_finds_no_worker_waits_for_one_that_handles_it(pair):
    source = """
        tell()
        gate()
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(0))
        forever()
    """
    (first,) = pair("--event-log-handler console", source, ranks=[0])
    first.await_message('"started"')
    first.send(signal.SIGUSR1)
    (second,) = pair("", "pass", ranks=[1])
    first.hear()
    first.open_gate()
    assert (first.finish(), second.finish()) == (0, 0)


def test_a_node_that_is_refused_does_not_ask_to_be_replaced(launch, meeting):
    flags = f"{meeting} --departure-code 75 --rdzv-conf keep_alive_interval=0.5"
    job = launch(f"{flags} --nnodes 1", OBEY)
    job.hear()
    refused = launch(f"{flags} --nnodes 2", OBEY)
    assert refused.finish() == 1
    assert "give every node the same" in refused.errors
    succeed([job])
