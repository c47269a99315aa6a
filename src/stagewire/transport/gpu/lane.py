"""The two ends of a lane, which every channel implements, and how they talk to each other."""

import itertools
import secrets
from contextlib import suppress
from typing import Any, ClassVar

from stagewire._native import Pieces
from stagewire.cuda import OutOfMemoryError
from stagewire.errors import CallTimeoutError, DeviceError, StagewireError
from stagewire.transport.codec import pack, unpack
from stagewire.transport.gpu.device import PROBE_PATIENCE
from stagewire.transport.gpu.loans import Loan
from stagewire.transport.gpu.progress import ProgressThread
from stagewire.transport.group import GPU_NOTICE, Peer

# The sender's device, the receiver's, and the channel's name.
Key = tuple[int, int, str]

TO_INLET, TO_OUTLET = range(2)
# Of a lane's buffers on a GPU. What does not fit takes the staging channel.
POOL_LIMIT = 2 << 30
# An array of this size or more stays in the buffer that it arrives in, while such buffers total no
# more than the second. Below it, a copy within the card takes less time than the bookkeeping.
SMALLEST_LOAN, LOANS_LIMIT = 4 << 20, POOL_LIMIT // 2

# For streams of a link that nothing else uses.
new_tag = itertools.count(1 << 62 | secrets.randbits(60)).__next__


class End:
    """It can have the methods of the other end called whose names start with `on_`."""

    other: ClassVar[int]
    leaves_card = False  # the copies that it gives a stream cross PCIe or NVLink

    def __init__(self, peer: Peer, me: int, progress: ProgressThread, key: Key) -> None:
        self.peer, self.link, self.me, self.progress, self.key = peer, peer.link, me, progress, key

    def tell(self, what: str, *arguments: object) -> None:
        """Never waits. These are handled in order, and their handlers must not wait either."""
        with suppress(StagewireError):
            self.link.notify(pack((GPU_NOTICE, self.other, self.key, what, arguments, None)))

    def ask(self, what: str, *arguments: object) -> Any:
        """The handler has a thread of its own. What it raises is a `DeviceError` here."""
        tag = new_tag()
        self.link.notify(pack((GPU_NOTICE, self.other, self.key, what, arguments, tag)))
        try:
            error, out_of_memory, value = unpack(self.peer.inbox.get(tag, 2 * PROBE_PATIENCE))
        except CallTimeoutError:
            raise DeviceError(f"{self.peer.member} did not answer") from None
        if error:
            kind = OutOfMemoryError if out_of_memory else DeviceError
            raise kind(f"at {self.peer.member}, {error}")
        return value

    def trim(self, before: float) -> None:
        """Give back the memory that was last used before that time."""

    def abandon(self) -> None:
        """The link has failed: let no stream wait for the peer. This itself must not wait."""

    def close(self) -> None:
        """After `abandon`: free what it has. This may wait for the device."""


class Outlet(End):
    other = TO_INLET

    def open(self) -> None:
        """Raises `DeviceError` or `OSError` if the channel cannot serve this lane."""
        self.ask("open")

    def send(self, pieces: Pieces, stream: int, timeout: float) -> Any:
        """Capture the pieces in the stream's order. Returns a plain ticket; None if it is full."""
        raise NotImplementedError

    def flushed(self) -> bool:
        """Whether this process could end now without losing anything that it has sent."""
        raise NotImplementedError


class Inlet(End):
    other = TO_OUTLET
    spoiled = False  # an array that it has handed out will never be filled

    def on_open(self, *arguments: Any) -> object:
        raise NotImplementedError

    def receive(self, ticket: Any, pieces: Pieces, stream: int, timeout: float | None) -> None:
        """Fill the pieces in the stream's order. The ticket is used up, even if this raises.

        This returns once the bytes have reached this process. With no `timeout` it may return
        sooner, and leave the waiting to the stream.
        """
        raise NotImplementedError

    def can_lend(self, ticket: Any) -> bool:
        return False

    def lend(self, ticket: Any, stream: int, timeout: float | None) -> Loan:
        """As `receive`, but the bytes stay where they are, at the start of the loan's buffer."""
        raise NotImplementedError

    def await_filled(self) -> None:
        """Wait until no stream waits for the sender. Then `spoiled` is final for those arrays."""

    def prove(self, stream: int) -> None:
        """Try, on that stream, what a trial transfer with a `timeout` has left untried."""

    def on_discard(self, ticket: Any) -> None:
        raise NotImplementedError
