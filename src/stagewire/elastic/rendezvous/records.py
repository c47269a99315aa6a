"""What a job keeps in its store: an entry for each node, and one board.

Only its own node writes an entry, which says what the node wants. The leader reads them all and
writes the board, which says what the job does. No record holds a time of day.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from stagewire.elastic.rendezvous.events import Cause, Failure, Member

#: The board's key. An entry's key is its node's random name.
BOARD = "board"


class Terms(NamedTuple):
    """What all nodes of a job must agree on."""

    min_nodes: int
    max_nodes: int
    max_restarts: int
    fixed_ranks: bool = False

    def __str__(self) -> str:
        nodes = ":".join(map(str, dict.fromkeys([self.min_nodes, self.max_nodes])))
        ranks = " and fixed ranks" if self.fixed_ranks else ""
        return f"--nnodes={nodes} --max-restarts={self.max_restarts}{ranks}"


class Tally(NamedTuple):
    generation: int = -1
    restarts: int = 0
    resizes: int = 0


_FRESH = Tally()


@dataclass(frozen=True)
class Entry:
    member: Member
    terms: Terms
    #: Seconds for which this entry must be seen unchanged before anyone may delete it.
    patience: float
    #: The fixed rank, or else the one that it last had.
    rank: int | None = None
    #: Raised to ask for a seat, and only while the node has no workers. That voids earlier seats.
    ticket: int = 0
    leaving: bool = False
    #: The run that it belongs to, once it knows.
    run: str = ""

    #: The ticket that it last ran under. The next five fields describe that generation.
    seated: int = 0
    #: From this, the counts survive a store that has lost its contents.
    tally: Tally = _FRESH
    finished: bool = False
    lapsed: bool = False
    #: A worker has shown an error of its own, and a report may follow.
    troubled: bool = False
    report: Failure | None = None

    # These two change all the time, and no decision depends on them.
    beat: int = field(default=0, compare=False)
    #: The board's revision as the node last saw it, which shows others that their watch is dead.
    seen: str = field(default="", compare=False)


class Fate(StrEnum):
    RUNNING = "running"
    FINISHED = "finished"
    FAILED = "failed"
    DEPARTED = "departed"


class Seat(NamedTuple):
    node: str
    ticket: int
    member: Member
    fate: Fate = Fate.RUNNING


class Phase(StrEnum):
    GATHERING = "gathering"
    RUNNING = "running"
    STOPPING = "stopping"
    SUCCEEDED = "succeeded"
    FAILED = "failed"


@dataclass(frozen=True)
class Board:
    #: Tells this use of the run id from earlier ones.
    run: str
    terms: Terms
    #: Empty if the post is vacant.
    leader: str = ""
    phase: Phase = Phase.GATHERING
    tally: Tally = _FRESH
    #: The latest group, in order of rank.
    seats: tuple[Seat, ...] = ()
    #: Why the latest generation to stop did so, or why the job ended.
    cause: Cause | None = None
    reason: str = ""
    #: By node, the likeliest origin first, from generation `failed_in`.
    reports: Mapping[str, Failure] = field(default_factory=dict)
    failed_in: int | None = None
    #: The first nodes of the latest group to show an error of their own, in that order.
    troubled: tuple[str, ...] = ()
    #: Nodes that can never be seated, with the reason.
    refused: Mapping[str, str] = field(default_factory=dict)
    #: What nodes without a seat are waiting for. Nothing but messages depends on it.
    remark: str = ""
    #: The latest generation to stop did so with all its workers running: for growth, or on notice.
    orderly: bool = False

    @property
    def ended(self) -> bool:
        return self.phase in (Phase.SUCCEEDED, Phase.FAILED)

    @cached_property
    def ranks(self) -> dict[str, int]:
        return {seat.node: rank for rank, seat in enumerate(self.seats)}

    @cached_property
    def members(self) -> tuple[Member, ...]:
        return tuple(seat.member for seat in self.seats)

    def failures(self, generation: int | None) -> tuple[Failure, ...]:
        return tuple(self.reports.values()) if self.failed_in == generation else ()


@dataclass(frozen=True)
class Foreign:
    """Stands for a record that was not made with this job's secret."""


Record = Entry | Board | Foreign
