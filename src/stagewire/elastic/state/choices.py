"""Which slot to overwrite, what to copy next, and which commit to restore. No I/O.

A worker has at most four slots for its own commits, since at most three are protected while it
writes a fourth:

    complete   the newest that every rank is known to have finished
    newest     its own latest, which is `complete` again before the next one begins
    pinned     the one that the background is copying, or is about to
    kept       the newest that has a second copy of every part on another node

On one node nothing is kept, so three do. For each rank whose copies it guards, it has two more: the
pinned and the kept.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

REPLICA_SLOTS = 2


class Stamp(NamedTuple):
    """Names a commit. A job that falls back makes the same numbers again, in a later epoch."""

    epoch: int
    number: int
    #: Random, so that groups which never heard of each other cannot make the same stamp.
    token: int


class Label(NamedTuple):
    """Says that a slot holds the whole of one rank's part of a commit."""

    stamp: Stamp
    rank: int
    world_size: int
    #: For a replica, the rank whose part holds what the two have in common. Otherwise `rank`.
    lender: int
    #: How often `commit` had been called, with the calls that it skipped.
    calls: int


@dataclass
class Protected:
    complete: Stamp | None = None
    newest: Stamp | None = None
    pinned: Stamp | None = None
    kept: Stamp | None = None

    def stamps(self, replicas: bool) -> set[Stamp]:
        # A copy begins only when all ranks have the pinned commit, so no older one is needed.
        own = () if replicas else (self.complete, self.newest)
        return {stamp for stamp in (*own, self.pinned, self.kept) if stamp}


def own_slots(replicated: bool) -> int:
    return 4 if replicated else 3


def choose_slot(labels: Sequence[Label | None], protected: set[Stamp]) -> int:
    """The slot to overwrite, or the index of one to add. The first, so that few are ever used."""
    free = (i for i, label in enumerate(labels) if label is None or label.stamp not in protected)
    return next(free, len(labels))


def choose_guardians(nodes: Sequence[str]) -> list[int] | None:
    """For each rank, the one at its place on the next node. None if nothing can be replicated."""
    ranks: dict[str, list[int]] = defaultdict(list)
    for rank, node in enumerate(nodes):
        ranks[node].append(rank)
    if len(ranks) < 2 or "" in ranks:
        return None
    ring, guardians = list(ranks.values()), [0] * len(nodes)
    for here, there in zip(ring, [*ring[1:], ring[0]], strict=True):
        for place, rank in enumerate(here):
            guardians[rank] = there[place % len(there)]
    return guardians


class Found(NamedTuple):
    """A commit of which every part is in memory."""

    stamp: Stamp
    calls: int
    #: For each rank that made it, the ranks that now have its part.
    holders: list[list[int]]


def whole_commits(holdings: Sequence[Iterable[Label]]) -> list[Found]:
    """Newest first, given the labels of each rank's slots."""
    found: dict[Stamp, Found] = {}
    for holder, labels in enumerate(map(list, holdings)):
        own = {(label.stamp, label.rank) for label in labels if label.rank == label.lender}
        for stamp, rank, world_size, lender, calls in labels:
            if stamp not in found:
                found[stamp] = Found(stamp, calls, [[] for _ in range(world_size)])
            if (stamp, lender) in own:
                found[stamp].holders[rank].append(holder)
    return sorted((each for each in found.values() if all(each.holders)), reverse=True)


def choose_kept(commits: Sequence[Found], nodes: Sequence[str]) -> Stamp | None:
    """The newest commit that would outlast any one node, or else the newest."""
    for commit in commits:
        if all(len({nodes[rank] for rank in holders}) > 1 for holders in commit.holders):
            return commit.stamp
    return commits[0].stamp if commits else None


class Standing(NamedTuple):
    """What a rank's background thread tells the others. The numbers are commits'."""

    newest: int
    #: One that it has, and will not overwrite.
    pinned: int
    wants_disk: bool
    closing: bool
    #: It is closing in the middle of a step, which the others may therefore never finish.
    abrupt: bool


class Order(NamedTuple):
    """What every rank's background thread does next."""

    #: The commit to pin, which may be yet to come.
    target: int
    #: All have pinned it, so it can be copied.
    ready: bool
    to_disk: bool
    last: bool


def choose_order(standings: Sequence[Standing], misses: int) -> Order:
    """`misses` is how many orders in a row were not ready. Each aims further ahead."""
    last = any(standing.closing for standing in standings)
    pins = {standing.pinned for standing in standings}
    if last:
        abrupt = any(standing.abrupt for standing in standings)
        target = min(standing.newest for standing in standings if abrupt or standing.closing)
    elif len(pins) == 1:
        target = min(pins)
    else:
        target = max(standing.newest for standing in standings) + 2 ** min(misses, 8) - 1
    to_disk = last or any(standing.wants_disk for standing in standings)
    return Order(target, pins == {target}, to_disk, last)
