"""What the rendezvous tells an agent, and what agents tell each other through it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from stagewire.errors import JoinError, StagewireError


class RendezvousError(JoinError):
    """The rendezvous cannot be reached, refuses this node, or gathered too few nodes in time."""


@dataclass(frozen=True)
class Member:
    """What a node publishes about itself for one generation: a few hundred bytes at most."""

    #: For people only. It need not resolve, or be unique.
    host: str
    workers: int
    #: A port that the node holds for this generation, in case it gets rank 0.
    master_port: int
    role: str = "default"
    #: Where other nodes reach it. Left empty, it is the address that it reaches the back end from.
    address: str = ""
    #: Further facts, which the rendezvous passes on unread.
    extras: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Failure:
    """A node's first failed worker. Long texts are cut in the middle on their way to others."""

    #: The worker's global rank, or -1 if the node failed as a whole.
    rank: int
    host: str
    #: Such as "exited with code 1".
    summary: str
    traceback: str = ""
    #: It looks like the result of another worker's death, so other reports go before it.
    consequence: bool = False
    #: Further short facts, such as the process id, which the rendezvous passes on unread.
    extras: Mapping[str, str] = field(default_factory=dict)


class Cause(StrEnum):
    """Why a generation ends. Only `FAILURE` counts against `max_restarts`."""

    FAILURE = "failure"
    #: Nodes want to join. The group is whole, so its workers may take their time to save.
    GROWTH = "growth"
    #: A member left, died or lost touch with the back end.
    DEPARTURE = "departure"


@dataclass(frozen=True)
class Formed:
    """This node is in a new group: start the workers. No earlier group has any left."""

    #: Counts from 0 and only grows. A spare or a late node skips some.
    generation: int
    #: In order of node rank. The master's address and port are those of the first.
    members: tuple[Member, ...]
    node_rank: int
    #: Restarts after failures so far, in the whole job.
    restarts: int = 0
    #: Regroupings for any other cause so far.
    resizes: int = 0
    #: Why the previous generation ended, in the final judgement; None for the first.
    cause: Cause | None = None
    reason: str = ""
    #: The previous generation's reports, with the likeliest origin first.
    failures: tuple[Failure, ...] = ()


@dataclass(frozen=True)
class Regroup:
    """The generation is over: stop the workers, and `join` once none is left.

    It also goes to a node that has finished, or has reported the failure itself. The cause is
    provisional: a failure turns into a departure if a member proves to have died. It comes a second
    time, with `within` set, if the node loses touch while it is stopping.
    """

    cause: Cause
    reason: str
    #: The reports so far. The next `Formed` or `Ended` has the final list.
    failures: tuple[Failure, ...] = ()
    #: If set, this node has lost touch, and the others will go on without it. Its workers are
    #: killed in so many seconds, at the session's deadline, whatever their grace period.
    within: float | None = None
    #: Every member's workers still run, so together they can finish a step and save.
    orderly: bool = False


@dataclass(frozen=True)
class Ended:
    """The job is over on every node, and no worker is left. Spares get this too."""

    succeeded: bool
    reason: str
    restarts: int = 0
    #: The last generation's reports, with the likeliest origin first.
    failures: tuple[Failure, ...] = ()


@dataclass(frozen=True)
class Lost:
    """This node cannot go on: stop the workers, `close`, and exit with the error."""

    error: StagewireError


@dataclass(frozen=True)
class Waiting:
    """Why this node has no group yet. It comes only if the wait is long enough to notice."""

    reason: str


@dataclass(frozen=True)
class Notice:
    """Something to tell the user that needs no action, such as a stranger being turned away."""

    text: str


Event = Formed | Regroup | Ended | Lost | Waiting | Notice


@dataclass(frozen=True)
class Status:
    """A job as its back end has it. `dataclasses.asdict` makes it fit for JSON."""

    run_id: str
    #: "gathering", "running", "stopping", "succeeded" or "failed".
    phase: str
    #: Why it is in that phase.
    reason: str
    #: The latest that formed, or -1.
    generation: int
    min_nodes: int
    max_nodes: int
    restarts: int
    max_restarts: int
    resizes: int
    #: The latest group, in order of node rank.
    members: tuple[Member, ...]
    #: The ranks of the nodes whose workers have all succeeded.
    finished: tuple[int, ...]
    #: Nodes that are present but outside that group.
    waiting: tuple[Member, ...]
    #: From the latest generation that had any.
    failures: tuple[Failure, ...]
