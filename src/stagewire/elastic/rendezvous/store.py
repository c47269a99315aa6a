"""All that the protocol asks of a back end: compare-and-swap on a job's keys, and one watch.

Reads and writes are linearizable. A watch starts with a current snapshot and goes on with changes
in their order. It may lag, or die without a word; the protocol notices.

The messages are named tuples because every launch imports them, and dataclasses are slow to define.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from stagewire.errors import StagewireError


class Item(NamedTuple):
    #: Bytes in a back end, and a record in the protocol.
    value: Any
    #: Opaque, and different after every write.
    revision: str


class Put(NamedTuple):
    """Applies if the key is at `revision`, or if it is absent and `revision` is empty."""

    key: str
    revision: str
    value: Any


class Delete(NamedTuple):
    """Applies if the key is at `revision`."""

    key: str
    revision: str


class Get(NamedTuple):
    key: str


class Watch(NamedTuple):
    """Replaces the previous watch. An empty key means all of the job's keys."""

    key: str
    serial: int


Request = Put | Delete | Get | Watch


class Done(NamedTuple):
    """Answers a `Put` with the new revision, a `Delete` with none, or a `Get` with the item."""

    request: Request
    revision: str = ""
    value: Any = None


class Conflict(NamedTuple):
    request: Request


class Failed(NamedTuple):
    """A watch has ended, or another request got no answer and may still take effect."""

    request: Request
    error: StagewireError
    #: Trying again cannot help.
    final: bool = False


class Snapshot(NamedTuple):
    request: Watch
    items: Mapping[str, Item]


class Change(NamedTuple):
    request: Watch
    key: str
    item: Item | None


class Hangup(NamedTuple):
    """The connection closed, so the store deletes this node's entry unless it is written soon."""

    #: Seconds from now for which the entry is sure to stay.
    within: float


class Closing(NamedTuple):
    """The store is shutting down for good."""


class Stranger(NamedTuple):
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

    def retire(self) -> None:
        """The job has ended, so the store need not turn other jobs away for its sake."""

    def close(self) -> None: ...
