"""What the policy asks the agent to do, apart from the commands that go straight to the keeper."""

from dataclasses import dataclass
from typing import Any

from stagewire.elastic.agent.attempt import Attempt
from stagewire.elastic.messages import Command
from stagewire.elastic.rendezvous import Failure


@dataclass(frozen=True)
class Join:
    """Ask the rendezvous for a place in the next group."""


@dataclass(frozen=True)
class Blame:
    """Report a failure to the rendezvous, which stops the generation on every node."""

    failure: Failure


@dataclass(frozen=True)
class Suspect:
    """Tell the rendezvous whether a worker here is in trouble, which stops nothing."""

    troubled: bool


@dataclass(frozen=True)
class Finish:
    """Tell the rendezvous that every worker here has succeeded."""


@dataclass(frozen=True)
class Leave:
    """Tell the rendezvous that this node is going."""


@dataclass(frozen=True)
class Launch:
    attempt: Attempt


@dataclass(frozen=True)
class Relaunch:
    """Start one worker again, as this node's restart number `count`."""

    attempt: Attempt
    rank: int
    count: int


@dataclass(frozen=True)
class StopAtCommit:
    """Ask the workers that have a `State` to stop at their next commit."""


@dataclass(frozen=True)
class Say:
    lines: list[str]
    #: Workers may be in the middle of a line. Otherwise none is left, and the terminal is mended.
    amid_workers: bool = True


@dataclass(frozen=True)
class Record:
    """Write a JSON event."""

    event: str
    facts: dict[str, Any]


_ToRendezvous = Join | Blame | Suspect | Finish | Leave
Effect = Command | _ToRendezvous | Launch | Relaunch | StopAtCommit | Say | Record
