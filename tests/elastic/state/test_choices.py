"""The pure decisions, alone and in a seeded simulation of jobs that are killed at any moment."""

import random
from collections import defaultdict

import pytest

from stagewire.elastic.state.choices import (
    REPLICA_SLOTS,
    Label,
    Order,
    Protected,
    Stamp,
    Standing,
    choose_guardians,
    choose_kept,
    choose_order,
    choose_slot,
    own_slots,
    whole_commits,
)
from stagewire.elastic.state.merging import merge


class Worker:
    """The steps of a real one, with a `yield` wherever another thread or rank may come between."""

    def __init__(self, job, rank, pools):
        self.job, self.rank, self.pools = job, rank, pools
        self.protected = Protected(newest=job.restored, kept=job.kept)

    def fill(self, role, label, taken=()):
        pool = self.pools[role]
        places = [index for index in range(len(pool)) if index not in taken]
        protected = self.protected.stamps(replicas=role == "replica")
        index = [*places, len(pool)][choose_slot([pool[i] for i in places], protected)]
        pool[index : index + 1] = [None]
        yield
        pool[index] = label
        return index

    def commit_for_ever(self):
        job, number = self.job, self.job.first.number
        while True:
            stamp = job.first._replace(number=number)
            self.protected.complete = self.protected.newest
            yield from self.fill("own", Label(stamp, self.rank, len(job.nodes), self.rank, number))
            self.protected.newest = stamp
            job.finished[stamp] += 1
            yield
            while job.finished[stamp] < len(job.nodes):
                yield
            number += 1

    def gather(self, key, value=None):
        self.job.rounds[key][self.rank] = value
        while len(self.job.rounds[key]) < len(self.job.nodes):
            yield
        return list(self.job.rounds[key].values())

    def copy_for_ever(self):
        job, protected, misses = self.job, self.protected, 0
        while job.finished[job.first] < len(job.nodes):
            yield
        for turn in range(10**9):
            if protected.pinned not in [label.stamp for label in self.pools["own"] if label]:
                protected.pinned = protected.newest
            standing = Standing(protected.newest.number, protected.pinned.number, *[False] * 3)
            order = choose_order((yield from self.gather(turn, standing)), misses)
            misses = 0 if order.ready else misses + 1
            stamp = protected.pinned = job.first._replace(number=order.target)
            if order.ready and job.guardians and stamp != protected.kept:
                taken = []
                for ward in (r for r, each in enumerate(job.guardians) if each == self.rank):
                    label = Label(stamp, ward, len(job.nodes), self.rank, 0)
                    taken.append((yield from self.fill("replica", label, taken)))
                yield from self.gather((turn, "sealed"))
                job.replicated = protected.kept = stamp
            if order.ready:
                protected.pinned = None
            yield


class Generation:
    def __init__(self, agents, epoch, rng):
        self.nodes = [node for node, workers in agents.items() for _ in workers]
        pools = [pools for workers in agents.values() for pools in workers]
        commits = whole_commits([filter(None, p["own"] + p["replica"]) for p in pools])
        self.guardians = choose_guardians(self.nodes)
        self.restored = commits[0].stamp if commits else None
        self.kept = choose_kept(commits, self.nodes) if self.guardians else None
        self.first = Stamp(epoch, self.restored.number if commits else 0, 0)
        self.finished, self.rounds, self.replicated = defaultdict(int), defaultdict(dict), None
        workers = [Worker(self, rank, each) for rank, each in enumerate(pools)]
        threads = [t for w in workers for t in (w.commit_for_ever(), w.copy_for_ever())]
        speeds = [rng.choice([1, 3, 10]) for _ in threads]
        for thread in rng.choices(threads, speeds, k=rng.choice([5, 50, 1000])):
            next(thread)
        complete = [stamp for stamp, count in self.finished.items() if count == len(pools)]
        self.complete = max(complete, default=self.restored)


@pytest.mark.parametrize("seed", range(10))
def test_no_commit_that_is_promised_is_ever_overwritten_and_the_slots_are_bounded(seed):
    rng, agents, local = random.Random(seed), {}, 1 + seed % 2
    must_have = safe = None
    replications = 0
    for epoch in range(1, 120):
        while not agents or (len(agents) < 4 and rng.random() < 0.3):
            agents[f"node {epoch}.{len(agents)}"] = [defaultdict(list) for _ in range(local)]
        job = Generation(agents, epoch, rng)
        if must_have:
            assert job.restored >= must_have
        for pools in (pools for workers in agents.values() for pools in workers):
            assert len(pools["own"]) <= own_slots(replicated=True)
            assert len(pools["replica"]) <= REPLICA_SLOTS
        replications += bool(job.replicated)
        must_have, safe = job.complete, job.replicated or (safe if job.guardians else None)
        if rng.random() < 0.4:
            del agents[rng.choice(list(agents))]
            must_have, safe = safe, None
    assert replications > 10


def test_one_node_needs_three_slots():
    agents, rng = {"node": [defaultdict(list), defaultdict(list)]}, random.Random(0)
    for epoch in range(1, 50):
        Generation(agents, epoch, rng)
    assert max(len(pools["own"]) for pools in agents["node"]) == own_slots(replicated=False) == 3


def test_parts_of_different_commits_or_a_replica_without_its_lender_make_no_commit():
    old, new, rival = Stamp(1, 4, 0), Stamp(1, 5, 0), Stamp(1, 5, 1)
    assert whole_commits([[Label(new, 0, 2, 0, 0)], [Label(rival, 1, 2, 1, 0)]]) == []
    assert whole_commits([[Label(old, 1, 2, 0, 0)], [Label(old, 0, 2, 1, 0)]]) == []
    (found,) = whole_commits([[], [Label(old, 0, 2, 1, 0), Label(old, 1, 2, 1, 0)]])
    assert (found.stamp, found.holders) == (old, [[1], [1]])


def test_guardians_are_on_the_next_node():
    assert choose_guardians(["a", "a", "a", "b", "c", "c"]) == [3, 3, 3, 4, 0, 1]
    assert choose_guardians(["a", "a"]) is choose_guardians(["", ""]) is None


def test_the_last_copy_waits_for_slower_ranks_unless_their_step_may_never_end():
    slower = Standing(6, 6, False, False, False)
    assert choose_order([Standing(7, 7, False, True, False), slower], 0) == Order(7, False, 1, 1)
    assert choose_order([Standing(7, 6, False, True, True), slower], 0) == Order(6, True, 1, 1)


def test_merging_remembers_who_differs_and_who_lacks_an_entry():
    digests = [{"a": 1, "b": 1}, {"a": 1, "b": 2}, {"a": 1}]
    merged = merge(digests, split=False)
    assert [merged.of_rank(rank) for rank in (1, 2)] == [
        {"a": [0, 1, 2], "b": [1]},
        {"a": [0, 1, 2]},
    ]
    assert merged.differing == {"b"}
    assert merge(digests, split=True).of_rank(2)["b"] == [0]
