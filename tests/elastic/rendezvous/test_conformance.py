"""What every back end must do, with real servers."""

import os
from dataclasses import replace
from queue import SimpleQueue

import pytest

from stagewire.elastic.rendezvous import (
    Cause,
    Ended,
    Failure,
    Lost,
    Notice,
    RendezvousError,
    backends,
    read_status,
    store,
)
from stagewire.elastic.rendezvous.embedded.loop import run
from stagewire.elastic.rendezvous.embedded.service import Service
from stagewire.elastic.rendezvous.kubernetes import VERBS
from stagewire.elastic.rendezvous.settings import Endpoint
from stagewire.errors import AuthenticationError, SettingError
from stagewire.secret import REMEDY, load_secret
from tests.elastic.rendezvous.agents import PATIENCE, Place, formed, hosts, regroup, until

NO_WAIT = "last_call_timeout=0"
LONG_WAIT = "last_call_timeout=600"


@pytest.fixture(params=["embedded", "etcd", "kubernetes"])
def place(request, stack):
    if request.param == "embedded":
        service = run(Service.start(Endpoint("127.0.0.1", 0), load_secret()))
        stack.callback(lambda: run(service.close()))
        return Place(stack, "c10d", f"127.0.0.1:{service.port}", "is_host=false")
    server = request.getfixturevalue(request.param)
    if request.param == "etcd":
        return Place(stack, "etcd", server.endpoints[0])
    namespace = server.namespace()
    kubeconfig = server.kubeconfig(namespace, server.account(namespace, VERBS))
    return Place(stack, "kubernetes", conf=f"kubeconfig={kubeconfig}")


def test_the_store_swaps_only_what_is_unchanged_and_watches_in_order(place, stack):
    replies, changes = SimpleQueue(), SimpleQueue()

    def post(reply):
        if isinstance(reply, store.Hangup):
            return
        (changes if isinstance(reply.request, store.Watch) else replies).put(reply)

    settings = place.settings()
    connection = backends.load(settings.backend).connect(settings, load_secret(), post)
    stack.callback(connection.close)

    def ask(request):
        connection.send(request)
        return replies.get(timeout=PATIENCE)

    large = os.urandom(1_000_000)
    first = ask(store.Put("a", "", b"1")).revision
    connection.send(store.Watch("", 1))
    assert changes.get(timeout=PATIENCE).items == {"a": (b"1", first)}
    assert isinstance(ask(store.Put("a", "", b"2")), store.Conflict)
    second = ask(store.Put("a", first, large)).revision
    assert isinstance(ask(store.Put("a", first, b"3")), store.Conflict)
    assert isinstance(ask(store.Delete("a", first)), store.Conflict)
    assert ask(store.Get("a")) == store.Done(store.Get("a"), second, large)
    other = ask(store.Put("b", "", b"4")).revision
    assert isinstance(ask(store.Delete("a", second)), store.Done)
    assert isinstance(ask(store.Delete("a", second)), store.Conflict)
    assert isinstance(ask(store.Put("a", second, b"5")), store.Conflict)
    assert ask(store.Get("a")) == store.Done(store.Get("a"))
    seen = [changes.get(timeout=PATIENCE) for _ in range(3)]
    assert [(change.key, change.item) for change in seen] == [
        ("a", (large, second)),
        ("b", (b"4", other)),
        ("a", None),
    ]
    assert isinstance(ask(store.Put("c", "", large * 4)), store.Failed)


def test_a_full_group_forms_at_once_and_ends_when_all_have_finished(place):
    first, second = place.agents("ab", (1, 3), LONG_WAIT)
    member = {"role": "critic", "address": "c.example", "extras": {"replicas": "c.example:7"}}
    third = place.agent("c", (1, 3), LONG_WAIT, member=member)
    group = formed(first, second, third)
    assert (group.generation, hosts(group)) == (0, ["a", "b", "c"])
    assert group.members[0] == replace(first.member, address="127.0.0.1")
    assert group.members[2] == third.member

    first.session.finish()
    second.session.finish()
    until(lambda: place.status().finished == (0, 1))
    assert all(agent.undisturbed() for agent in (first, second, third))
    third.session.finish()
    assert all(agent.expect(Ended).succeeded for agent in (first, second, third))


def test_failures_count_once_for_the_whole_job_and_the_origin_leads(place):
    agents = place.agents("ab", (2, 2), max_restarts=2)
    for count in range(3):
        group = formed(*agents)
        assert (group.generation, group.restarts, group.resizes) == (count, count, 0)
        assert [member.master_port for member in group.members] == [count + 1] * 2
        origin, victim = agents[count % 2], agents[1 - count % 2]
        victim.session.report_failure(Failure(0, "victim", "lost a peer", consequence=True))
        until(lambda: place.status().phase == "stopping")
        origin.session.report_failure(Failure(3, "origin", "raised", "x" * 10**6 + "Oops: é\udc80"))
        assert regroup(*agents).cause is Cause.FAILURE
    for agent in agents:
        ended = agent.expect(Ended)
        assert (ended.succeeded, ended.restarts) == (False, 2)
        assert ended.reason == "rank 3 on origin raised"
        assert [failure.host for failure in ended.failures] == ["origin", "victim"]
        assert ended.failures[0].traceback.endswith("xOops: é\\udc80")
        assert len(ended.failures[0].traceback) < 20_000


def test_the_group_grows_keeps_a_spare_and_gives_it_a_leavers_place(place):
    (first,) = place.agents("a", (1, 2), NO_WAIT)
    assert hosts(formed(first)) == ["a"]
    second = place.agent("b", (1, 2), NO_WAIT)
    assert regroup(first).cause is Cause.GROWTH
    assert hosts(formed(first, second)) == ["a", "b"]

    (spare,) = place.agents("c", (1, 2), NO_WAIT)
    assert [member.host for member in place.status().waiting] == ["c"]
    assert all(agent.undisturbed() for agent in (first, second, spare))
    first.session.leave()
    assert regroup(second).cause is Cause.DEPARTURE
    assert place.status().phase == "stopping"
    first.session.close()
    group = formed(second, spare)
    assert (hosts(group), group.generation, group.restarts, group.resizes) == (["b", "c"], 2, 0, 2)


def test_the_others_go_on_when_the_leader_is_killed_and_count_no_failure(place):
    lease = "keep_alive_interval=0.25,keep_alive_max_attempt=10"
    doomed = place.process("a", (2, 3), f"{LONG_WAIT},{lease}")
    place.await_arrival("a")
    others = place.agents(
        "bc", (2, 3), f"{LONG_WAIT},keep_alive_interval=0.5,keep_alive_max_attempt=40"
    )
    assert hosts(formed(*others)) == ["a", "b", "c"]
    doomed.kill()
    others[0].session.report_failure(Failure(2, "b", "lost a peer"))
    regroup(*others)
    group = formed(*others)
    assert (hosts(group), group.generation, group.restarts) == (["b", "c"], 1, 0)
    assert (group.cause, group.reason) == (Cause.DEPARTURE, "node 0 (a) left or lost touch")


def test_a_run_id_serves_again_with_other_terms_and_another_secret(place):
    secrets = [None, None, None if place.settings().backend == "embedded" else "new"]
    for size, secret in zip([2, 1, 2], secrets, strict=True):
        agents = [place.agent(str(n), (size, size), secret=secret) for n in range(size)]
        assert formed(*agents).generation == 0
        for agent in agents:
            agent.session.finish()
        assert all(agent.expect(Ended).succeeded for agent in agents)
        for agent in agents:
            agent.session.close()


def test_another_secret_fails_both_sides_of_a_job_that_has_not_started(place):
    (ours,) = place.agents("a", (2, 2))
    theirs = place.agent("b", (2, 2), secret="another")
    for agent in (ours, theirs):
        error = agent.expect(Lost).error
        assert isinstance(error, AuthenticationError)
        assert REMEDY in str(error)


def test_another_secret_leaves_a_running_job_alone(place, monkeypatch):
    (ours,) = place.agents("a", (1, 2), NO_WAIT)
    formed(ours)
    theirs = place.agent("b", (1, 2), secret="another")
    assert isinstance(theirs.expect(Lost).error, AuthenticationError)
    assert "different secret" in ours.expect(Notice).text
    assert place.status().phase == "running"
    monkeypatch.setenv("STAGEWIRE_SECRET", "another")
    with pytest.raises(AuthenticationError):
        place.status()


def test_a_node_with_other_terms_is_refused_and_a_lone_one_times_out(place):
    (first,) = place.agents("a", (2, 2))
    error = place.agent("b", (2, 3)).expect(Lost).error
    assert isinstance(error, SettingError)
    assert "has --nnodes=2:3 --max-restarts=0, but the job has --nnodes=2 " in str(error)
    assert first.undisturbed()
    lone = place.agent("c", (2, 2), "join_timeout=0.2", run_id=place.run_id + " too")
    assert isinstance(lone.expect(Lost).error, RendezvousError)


def test_status_finds_jobs_by_id_or_lists_them_all(place):
    assert place.status() is None
    agents = place.agents("ab", (2, 2), max_restarts=1)
    formed(*agents)
    status = place.status()
    assert (status.run_id, status.phase, status.max_restarts) == (place.run_id, "running", 1)
    assert status == agents[0].session.status()
    assert status in read_status(replace(place.settings(), run_id=""))
