"""All that the protocol asks of a back end: compare-and-swap on a job's keys, and one watch.

Reads and writes are linearizable. A watch starts with a current snapshot and goes on with changes
in their order. It may lag, or die without a word; the protocol notices.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from stagewire.errors import StagewireError


class Item(NamedTuple):
    #: Bytes in a back end, and a record in the protocol.
    value: Any
    #: Opaque, and different after every write.
    revision: str


@dataclass(frozen=True)
class Put:
    """Applies if the key is at `revision`, or if it is absent and `revision` is empty."""

    key: str
    revision: str
    value: Any


@dataclass(frozen=True)
class Delete:
    """Applies if the key is at `revision`."""

    key: str
    revision: str


@dataclass(frozen=True)
class Get:
    key: str


@dataclass(frozen=True)
class Watch:
    """Replaces the previous watch. An empty key means all of the job's keys."""

    key: str
    serial: int


Request = Put | Delete | Get | Watch


@dataclass(frozen=True)
class Done:
    """Answers a `Put` with the new revision, a `Delete` with none, or a `Get` with the item."""

    request: Request
    revision: str = ""
    value: Any = None


@dataclass(frozen=True)
class Conflict:
    request: Request


@dataclass(frozen=True)
class Failed:
    """A watch has ended, or another request got no answer and may still take effect."""

    request: Request
    error: StagewireError
    #: Trying again cannot help.
    final: bool = False


@dataclass(frozen=True)
class Snapshot:
    request: Watch
    items: Mapping[str, Item]


@dataclass(frozen=True)
class Change:
    request: Watch
    key: str
    item: Item | None


@dataclass(frozen=True)
class Hangup:
    """The connection closed, so the store deletes this node's entry unless it is written soon."""

    #: Seconds from now for which the entry is sure to stay.
    within: float


@dataclass(frozen=True)
class Closing:
    """The store is shutting down for good."""


@dataclass(frozen=True)
class Stranger:
    """Someone with another secret tried to join this job."""

    who: str


Reply = Done | Conflict | Failed | Snapshot | Change | Hangup | Closing | Stranger
#: How a back end replies. Any thread may call it.
Post = Callable[[Reply], None]


class Store(Protocol):
    """One node's connection to one job's keys."""

    #: This machine's address and the server's, known before the first snapshot is posted.
    route: tuple[str, str]

    def send(self, request: Request) -> None:
        """Never blocks. Each request but a watch gets exactly one reply, in bounded time."""

    def close(self) -> None: ...
