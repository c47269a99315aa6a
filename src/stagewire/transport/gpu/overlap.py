"""Takes the copies that leave or enter a card off the caller's stream, which computes meanwhile.

A copy within a card is tens of times faster than one over PCIe. So the caller's stream makes only
that one, to or from a buffer, and a side stream makes the other. A sent array is still captured in
the caller's order, and may be overwritten at once.

    sender's stream      compute | capture | compute ...
    its side stream                        | to the peer's card, or to the host |

    receiver's side stream       | from the host |
    its own stream       ... compute             | copy out | compute

Two buffers take turns. It is the streams that wait for one to be free, so a host that runs far
ahead of its card needs no more. No side stream ever waits for the peer.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from stagewire._native import Pieces
from stagewire.errors import DeviceError
from stagewire.locks import signal_safe
from stagewire.transport.gpu.device import Device
from stagewire.transport.gpu.pool import slot_size
from stagewire.transport.gpu.waiting import in_background, patience_to_close, soon

# Below this, the slow copy takes less time than the host needs to arrange the other.
SMALLEST_OVERLAPPED = 1 << 20
_LARGEST_SHARE = 1 / 16  # of the card's free memory, for one buffer: the model needs it more

Route = tuple[Pieces, int]  # the pieces and the stream to give a channel


@dataclass(slots=True)
class _Buffer:
    address: int = 0
    size: int = 0
    event: int = 0  # behind its last use


class _Side:
    """A stream and its buffers. One thread has it at a time."""

    def __init__(self, device: Device) -> None:
        self._device = device
        with device:
            self.stream = device.new_stream()
        self._buffers = deque([_Buffer(), _Buffer()])
        self.caller, self.used = 0, 0.0  # the stream that it served last, and when

    def idle(self) -> bool:
        return all(map(self._unused, self._buffers))

    def make_room(self, size: int) -> bool:
        """In the buffer whose turn it is."""
        if (old := self._buffers[0]).size >= size:
            return True
        if (size := slot_size(size)) > _LARGEST_SHARE * self._device.free_bytes():
            return False
        self._buffers[0] = _Buffer(self._device.allocate(size), size)
        if old.size:
            in_background(self._free, old)
        return True

    def begin(self, writer: int) -> int:
        """Returns the address of that buffer, which `writer` may fill next."""
        if event := self._buffers[0].event:
            with self._device:
                self._device.cu.cuStreamWaitEvent(writer, event, 0)
        return self._buffers[0].address

    def end(self, last_user: int) -> None:
        buffer = self._buffers[0]
        old, buffer.event = buffer.event, self._device.mark(last_user)
        self._buffers.rotate()
        if old:
            self._device.forget(old)

    def close(self) -> None:
        for buffer in self._buffers:
            self._free(buffer)
        with suppress(DeviceError), self._device:
            self._device.cu.cuStreamDestroy(self.stream)

    def _unused(self, buffer: _Buffer) -> bool:
        return not buffer.event or self._device.has_passed(buffer.event)

    def _free(self, buffer: _Buffer) -> None:
        with suppress(DeviceError):  # a broken context has nothing left to free
            if buffer.size and soon(lambda: self._unused(buffer), patience_to_close()):
                self._device.free(buffer.address)
            if buffer.event:
                self._device.forget(buffer.event)


class Overlap:
    """For one device and direction. Where it has no buffer, it gives the caller's own route."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._sides: list[_Side] = []  # those that no thread has
        self._closed = False
        self._lock = signal_safe(threading.Lock())

    @contextmanager
    def sending(self, pieces: Pieces, stream: int) -> Iterator[Route]:
        with self._side_for(stream, pieces.size) as side:
            if not side:
                yield pieces, stream
                return
            address, last_user = side.begin(stream), stream
            try:
                self._device.pack(pieces, address, stream)
                self._device.make_wait(side.stream, stream)
                last_user = side.stream
                yield Pieces([(address, pieces.size)]), side.stream
            finally:
                side.end(last_user)

    @contextmanager
    def receiving(self, pieces: Pieces, stream: int) -> Iterator[Route]:
        with self._side_for(stream, pieces.size) as side:
            if not side:
                yield pieces, stream
                return
            address, last_user = side.begin(side.stream), side.stream
            try:
                yield Pieces([(address, pieces.size)]), side.stream
                self._device.make_wait(stream, side.stream)
                last_user = stream
                self._device.unpack(pieces, address, stream)
            finally:
                side.end(last_user)

    def trim(self, before: float) -> None:
        for side in self._remove(before):
            in_background(side.close)

    def close(self) -> None:
        """This may wait for the device."""
        self._closed = True
        for side in self._remove(math.inf):
            side.close()

    def _remove(self, before: float) -> list[_Side]:
        with self._lock:
            old = [s for s in self._sides if s.used < before and (self._closed or s.idle())]
            self._sides = [side for side in self._sides if side not in old]
        return old

    @contextmanager
    def _side_for(self, stream: int, size: int) -> Iterator[_Side | None]:
        side, ready = None, False
        try:
            with suppress(DeviceError):
                side = self._take(stream) or _Side(self._device)
                ready = side.make_room(size)
            yield side if ready else None
        finally:
            if side:
                side.caller, side.used = stream, time.monotonic()
                with self._lock:
                    self._sides.append(side)
                if self._closed:
                    in_background(self.close)

    def _take(self, stream: int) -> _Side | None:
        """One that is busy serves no other stream, which it might hold up."""
        with self._lock:
            own = (side for side in self._sides if side.caller == stream)
            if side := next(own, None) or next(filter(_Side.idle, self._sides), None):
                self._sides.remove(side)
            return side
