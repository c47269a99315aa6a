"""The decisions and the summary, as scripts of events with no processes."""

from signal import SIGHUP, SIGINT, SIGKILL, SIGRTMIN, SIGSEGV, SIGTERM, SIGUSR1

import pytest

from stagewire.elastic.agent.effects import (
    Blame,
    Finish,
    Join,
    Launch,
    Leave,
    Record,
    Relaunch,
    Say,
    StopAtCommit,
    Suspect,
)
from stagewire.elastic.agent.policy import Policy
from stagewire.elastic.job import Job
from stagewire.elastic.messages import (
    Cleared,
    Exited,
    Fenced,
    Forward,
    Kill,
    KillWorker,
    Overdue,
    Raised,
    Stall,
    Stop,
    Stuck,
)
from stagewire.elastic.options import Program
from stagewire.elastic.rendezvous import (
    Cause,
    Ended,
    Failure,
    Formed,
    Lost,
    Member,
    Regroup,
    RendezvousError,
    Settings,
)

STOP = Stop(SIGTERM, 5)
CLEARED = Cleared([])


class Node:
    """The last node of a group that has just formed. Its methods return what the policy does."""

    def __init__(self, workers=3, nodes=1, max_restarts=1, **settings):
        job = Job(
            Program("train.py"),
            Settings(max_nodes=nodes),
            workers,
            max_restarts=max_restarts,
            grace=5,
            **settings,
        )
        self.policy, self.now, self.said, self.blamed = Policy(job), 0, [], []
        self.members = tuple(Member(f"host{rank}", workers, 1) for rank in range(nodes))
        assert self.policy.start() == [Join()]
        assert self.form(0) == [Launch]

    def form(self, generation, **facts):
        group = Formed(generation, self.members, len(self.members) - 1, **facts)
        return [type(effect) for effect in self.hears(group)]

    def hears(self, *items):
        return [act for item in items for act in self._acts(self.policy.receive(item, self.now))]

    def gets(self, *numbers):
        return [act for number in numbers for act in self._acts(self.policy.signalled(number))]

    def waits(self, seconds):
        self.now += seconds
        return self._acts(self.policy.tick(self.now))

    def ends(self, restarts=0):
        self.hears(CLEARED, Ended(False, "the reason", restarts, tuple(self.blamed[-1:])))
        return self.policy.outcome.summary

    def _acts(self, effects):
        self.said += [effect.lines for effect in effects if isinstance(effect, Say)]
        self.blamed += [effect.failure for effect in effects if isinstance(effect, Blame)]
        return [
            f"blame {effect.failure.rank}" if isinstance(effect, Blame) else effect
            for effect in effects
            if not isinstance(effect, Say | Record)
        ]


def exited(rank, status, **facts):
    return Exited(rank, 100 + rank, status, **facts)


def raised(rank, echo=False):
    return Raised(rank, 100 + rank, "Traceback:\n\tline 1\nOops: no\n", "Oops: no\nmore", echo)


def stuck(*states):
    return Stuck([Stall(rank, 100 + rank, 9, state, "stack") for rank, state in enumerate(states)])


def test_success_stops_leftovers_only_after_the_last_worker_and_waits_for_the_other_nodes():
    node = Node()
    assert node.hears(exited(0, 0), exited(1, 0)) == []
    assert node.hears(exited(2, 0), CLEARED) == [Finish(), STOP]
    assert node.policy.phase == "finished"
    node.hears(Ended(True, ""))
    assert (node.policy.outcome.succeeded, node.said) == (True, [])


def test_a_node_that_has_finished_runs_again_if_another_fails():
    node = Node(workers=1, nodes=2)
    node.hears(exited(0, 0), CLEARED)
    assert node.hears(Regroup(Cause.FAILURE, "")) == [Join()]


def test_only_the_first_failure_counts_and_the_node_rejoins_once():
    node = Node()
    assert node.hears(exited(2, 7), exited(1, 1), exited(0, 1)) == ["blame 2", STOP]
    assert node.hears(CLEARED, Regroup(Cause.FAILURE, "")) == [Join()]
    assert node.form(1, restarts=1, cause=Cause.FAILURE, failures=tuple(node.blamed)) == [Launch]
    assert node.said[-1] == [
        "rank 2 (pid 102) failed first: it exited with code 7",
        "ranks 0, 1: exit code 1",
        "restarting all workers (restart 1 of 1)",
    ]


def test_neighbouring_ranks_are_listed_as_ranges():
    node = Node(workers=8)
    node.hears(*(exited(rank, 1) for rank in (5, 7, 3, 0, 1, 2, 4, 6)))
    assert node.ends(restarts=1)[1:] == [
        "ranks 0-4, 6, 7: exit code 1",
        "no restarts are left (1 used)",
    ]


def test_the_worker_that_raised_first_is_blamed_though_it_exits_last():
    node = Node(nodes=2)
    assert node.hears(raised(1), raised(0, echo=True), exited(0, 1)) == [Suspect(True)]
    assert node.hears(exited(1, 1)) == ["blame 4", STOP]
    assert node.ends()[:4] == [
        "rank 4 (pid 101) on host1 failed first: it raised Oops: no",
        "Traceback:",
        "    line 1",
        "Oops: no",
    ]


def test_an_echo_waits_briefly_for_its_cause_and_gives_way_to_it_later():
    node = Node()
    assert node.hears(raised(0, echo=True), exited(0, 1)) == []
    assert node.waits(1) == ["blame 0", STOP]
    assert node.hears(exited(1, 1)) == []  # That may be its answer to SIGTERM.
    assert node.hears(exited(2, -SIGSEGV)) == ["blame 2"]


def test_an_origin_is_reported_even_if_another_node_spoke_first():
    node = Node(nodes=2)
    node.hears(raised(2))
    assert node.hears(Regroup(Cause.FAILURE, "")) == ["blame 5", STOP]


def test_a_worker_that_raised_has_the_grace_period_to_exit():
    node = Node()
    assert node.hears(raised(1)) + node.waits(4) == []
    assert node.waits(1) == ["blame 1", STOP]


def test_an_error_that_the_script_survived_is_forgotten():
    node = Node(workers=1)
    assert node.hears(raised(0), exited(0, 0)) == [Finish(), STOP]


@pytest.mark.parametrize("cause", [Cause.GROWTH, Cause.DEPARTURE])
def test_what_workers_do_when_asked_to_stop_is_neither_success_nor_failure(cause):
    node = Node(nodes=2)
    assert node.hears(Regroup(cause, "")) == [STOP]
    assert node.hears(stuck("stuck")) == []
    assert node.hears(exited(0, 0), raised(1), exited(1, 1), exited(2, 0), CLEARED) == [Join()]


def test_a_grace_period_that_is_cut_short_is_announced():
    node = Node(nodes=2)
    assert node.hears(Regroup(Cause.GROWTH, "a"), Regroup(Cause.DEPARTURE, "b", within=1)) == [STOP]
    assert node.said[1:] == [
        ["a; the workers have up to 5 s to stop"],
        ["b; the workers have up to 1 s to stop"],
    ]


def test_workers_that_the_fence_killed_have_not_failed():
    node = Node(nodes=2)
    assert node.hears(Fenced(), exited(0, -SIGKILL), CLEARED) == [Join()]
    assert "has run out" in node.said[-1][0]


def test_a_suspicion_is_withdrawn_if_the_script_survives_its_error():
    node = Node(nodes=2)
    assert node.hears(raised(0), exited(0, 0)) == [Suspect(True), Suspect(False)]


def test_a_stuck_worker_is_killed_and_one_that_waits_lets_another_node_speak_first():
    node = Node(nodes=2)
    assert node.hears(stuck("stuck", "waiting")) == [KillWorker(0), "blame 3", STOP]
    assert node.ends()[:2] == [
        "rank 3 (pid 100) on host1 failed first: it made no progress for 9 s",
        "stack",
    ]
    node = Node(nodes=2)
    assert node.hears(stuck("waiting", "waiting")) == []
    assert node.waits(5) == ["blame 3", STOP]
    assert node.blamed[0].consequence


def test_a_signal_during_a_failure_cancels_the_restart_and_is_not_sent_again():
    node = Node()
    node.hears(exited(0, 1))
    assert node.gets(SIGINT, SIGINT) == [Leave(), Kill()]
    assert node.hears(CLEARED) == []
    assert "rank 0 (pid 100) failed first" in node.policy.outcome.summary[0]


def test_only_ctrl_c_cuts_the_grace_period_short():
    acts = Node().gets(SIGUSR1, SIGHUP, SIGHUP, SIGTERM, SIGINT)
    assert acts == [Forward(SIGUSR1), Leave(), Stop(SIGHUP, 5), Kill()]


def test_our_own_sigkill_is_not_blamed_on_memory():
    node = Node()
    node.gets(SIGTERM)
    node.hears(Overdue(), exited(0, -SIGKILL), CLEARED)
    assert node.policy.outcome.summary == ["stopped by SIGTERM", "rank 0: ended by SIGKILL"]
    assert node.policy.outcome.departed


@pytest.mark.parametrize("cause", [exited(0, 1), Lost(RendezvousError("the rendezvous has gone"))])
def test_the_agent_ends_beside_a_process_that_would_not_die(cause):
    node = Node(nodes=2)
    assert node.hears(cause)[-1] == STOP
    assert node.hears(Overdue(), Cleared([4242])) == []
    assert not node.policy.outcome.succeeded
    assert node.policy.outcome.summary[-1].endswith("stuck in a driver: 4242")


@pytest.mark.parametrize(
    ("end", "text"),
    [
        (exited(0, -SIGKILL), "may have run out of memory"),
        (exited(0, -SIGKILL, out_of_memory=True), "The kernel killed it"),
        (exited(0, 137), "a shell's code for SIGKILL"),
        (exited(0, -SIGRTMIN - 1), "killed by signal "),
    ],
)
def test_deaths_by_signal_are_explained(end, text):
    node = Node()
    node.hears(end)
    assert text in "\n".join(node.ends())


def test_errors_that_a_departure_caused_do_not_lead_the_report():
    node = Node(nodes=2)
    echo = Failure(0, "host0", "raised ConnectionError", consequence=True)
    node.hears(Regroup(Cause.FAILURE, "", (echo,)), CLEARED)
    node.form(1, cause=Cause.DEPARTURE, reason="node 2 left", failures=(echo,))
    assert node.said[-1][0] == "regrouped, which counts as no restart: node 2 left"


def test_single_workers_are_restarted_until_the_limit():
    node = Node(restart="worker", max_restarts=2)
    attempt = node.policy.attempt
    assert node.hears(raised(1), exited(1, 1)) == [Relaunch(attempt, 1, 1)]
    assert node.waits(60) == []
    assert node.hears(stuck("waiting", "waiting", "suspended")) == [KillWorker(2)]
    assert node.hears(exited(2, -SIGKILL)) == [Relaunch(attempt, 2, 2)]
    assert "is suspended" in node.said[-1][0]
    assert node.hears(exited(1, 3)) == ["blame 1", STOP]


def test_no_worker_is_restarted_once_rank_0_cannot_admit_it():
    node = Node(restart="worker")
    assert node.hears(exited(0, 0), exited(1, 1)) == ["blame 1", STOP]


def test_workers_with_a_state_stop_at_a_commit_only_if_the_whole_group_can_reach_it():
    growing, broken = Node(nodes=2), Node(nodes=2)
    growing.policy.deferring = broken.policy.deferring = frozenset({0, 2})
    orderly = Regroup(Cause.DEPARTURE, "", orderly=True)
    assert growing.hears(orderly) == [Stop(SIGTERM, 5, [0, 2]), StopAtCommit()]
    assert broken.hears(Regroup(Cause.FAILURE, "")) == [STOP, KillWorker(0), KillWorker(2)]
    assert broken.hears(exited(0, -SIGKILL), exited(2, -SIGKILL), CLEARED) == [Join()]
