"""Takes the copies that leave or enter a card off the caller's stream, which computes meanwhile.

A copy within a card is tens of times faster than one over PCIe. So the caller's stream makes only
that one, to or from a buffer, and a side stream makes the other. A sent array is still captured in
the caller's order, and may be overwritten at once.

    sender's stream      compute | capture | compute ...
    its side stream                        | to the peer's card, or to the host |

    receiver's side stream       | from the host |
    its own stream       ... compute             | copy out | compute
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from stagewire.locks import signal_safe
from stagewire.transport.gpu.device import Device
from stagewire.transport.gpu.lane import Piece, packing, unpacking
from stagewire.transport.gpu.marked_pool import MarkedPool
from stagewire.transport.gpu.pool import Slot

# Below this, the slow copy takes less time than the host needs to arrange the other.
SMALLEST_OVERLAPPED = 1 << 20
_LIMIT = 512 << 20

Route = tuple[Sequence[Piece], int]  # the pieces and the stream to give a channel


class Overlap:
    """For one direction of one lane. Where it has no buffer, the caller's own route is given."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.pool = MarkedPool(device, _LIMIT, pinned=False)
        self._sides: dict[int, int] = {}  # by the caller's stream that each served last
        self._lock = signal_safe(threading.Lock())

    @contextmanager
    def sending(self, pieces: Sequence[Piece], size: int, stream: int) -> Iterator[Route]:
        if not (slot := self._take(size)):
            yield pieces, stream
            return
        last = stream
        try:
            with self._device, self._lock:
                self._device.copy(packing(pieces, slot.address), stream)
                self._device.make_wait(side := self._side_of(stream), stream)
            yield [(slot.address, 0, size)], (last := side)
        finally:
            self.pool.give_back(slot, self.pool.mark(slot, last))

    @contextmanager
    def receiving(self, pieces: Sequence[Piece], size: int, stream: int) -> Iterator[Route]:
        if not (slot := self._take(size)):
            yield pieces, stream
            return
        last = stream
        try:
            with self._device, self._lock:
                side = self._side_of(stream)
            yield [(slot.address, 0, size)], (last := side)
            with self._device:
                self._device.make_wait(stream, side)
                self._device.copy(unpacking(pieces, slot.address), last := stream)
        finally:
            self.pool.give_back(slot, self.pool.mark(slot, last))

    def close(self) -> None:
        if self.pool.free_all():
            with self._device:
                while self._sides:
                    self._device.cu.cuStreamDestroy(self._sides.popitem()[1])

    def _take(self, size: int) -> Slot | None:
        return self.pool.take(size) if size <= _LIMIT // 2 else None

    def _side_of(self, stream: int) -> int:
        """A side stream that is busy serves no other caller, whom it might hold up."""
        if stream not in self._sides:
            idle = (old for old, side in self._sides.items() if self._device.cu.cuStreamQuery(side))
            old = next(idle, None)
            self._sides[stream] = self._device.new_stream() if old is None else self._sides.pop(old)
        return self._sides[stream]
