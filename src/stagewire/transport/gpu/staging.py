"""The channel that always works: through pinned host memory, and the link itself.

A shipment goes in chunks. The sender only queues the copies, and the progress thread sends each
chunk as its copy ends, so both cards' copies overlap with the socket:

    sender's stream      | 1 | 2 | 3 |
    link                     |  1  |  2  |  3  |
    receiver's stream              | 1 | | 2 | | 3 |

A small shipment that is ready at once travels as its own ticket.
"""

import ctypes
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from stagewire._native import Link, Pieces
from stagewire.errors import CallTimeoutError, DeviceError
from stagewire.transport.codec import pack, unpack
from stagewire.transport.gpu.device import Device, device_at
from stagewire.transport.gpu.lane import Inlet, Outlet, new_tag
from stagewire.transport.gpu.maps import CPU
from stagewire.transport.gpu.pool import GRAIN, Pool, Slot
from stagewire.transport.gpu.progress import Task
from stagewire.transport.gpu.waiting import in_background, patience_to_close, soon, wait_for

_CHUNK = GRAIN
_LARGEST_IN_TICKET = 64 << 10  # a larger shipment would be copied twice more, with its note
_PINNED_LIMIT = 256 << 20  # at each end; past it, the host waits for its stream or for the link


class _Pinned:
    """A pool of pinned slots, each with an event for the last copy that involved it."""

    def __init__(self, device: Device, link: Link) -> None:
        self.device, self._link = device, link
        self._events: dict[int, int] = {}
        self.pool = Pool(
            lambda id, size: device.allocate_pinned(size),
            lambda segment: in_background(device.free_pinned, segment.address),
            _PINNED_LIMIT,
        )

    def take(self, size: int, timeout: float) -> Slot:
        found: list[Slot] = []

        def attempt() -> bool:
            if not found and (slot := self.pool.take(size)):
                found.append(slot)
            if not found and not self.pool.size:
                raise self._link.failure() or DeviceError("there is no pinned memory to be had")
            return bool(found)

        if not attempt():
            wait_for(attempt, self._link, "earlier GPU arrays to be copied or sent", timeout)
        return found[0]

    def mark(self, slot: Slot, stream: int) -> Callable[[], bool]:
        """Returns whether the copies that the stream has been given so far have ended."""
        device = self.device
        with device:
            if not (event := self._events.get(slot.number)):
                event = self._events[slot.number] = device.new_event()
            device.cu.cuEventRecord(event, stream)
        return partial(device.has_passed, event)

    def close(self) -> None:
        segments = self.pool.close()
        slots = [slot for segment in segments for slot in segment.slots]
        if soon(lambda: all(map(Slot.free, slots)), patience_to_close()):
            for segment in segments:
                self.device.free_pinned(segment.address)
            with self.device:
                while self._events:
                    self.device.cu.cuEventDestroy(self._events.popitem()[1])


class StagingOutlet(Outlet):
    leaves_card = True
    _pinned: _Pinned | None = None

    def open(self) -> None:
        self._unsent: set[Slot] = set()
        self._pinned = _Pinned(device_at(self.key[0]), self.link)
        self.ask("open")

    def send(self, pieces: Pieces, stream: int, timeout: float) -> Any:
        assert self._pinned
        pinned, tag, count = self._pinned, new_tag(), 0
        try:
            for chunk in pieces.chunks(_CHUNK):
                slot = pinned.take(chunk.size, timeout)
                pinned.device.pack(chunk, slot.address, stream)
                copied = pinned.mark(slot, stream)
                if pieces.size <= _LARGEST_IN_TICKET and soon(copied):
                    ticket = ctypes.string_at(slot.address, chunk.size)
                    pinned.pool.give_back(slot)
                    return ticket
                self._unsent.add(slot)
                self.progress.run((self.key, stream), self._forward(tag, slot, chunk.size, copied))
                count += 1
        except BaseException:
            self.tell("discard", (tag, count))
            raise
        return tag, count

    def _forward(self, tag: int, slot: Slot, size: int, copied: Callable[[], bool]) -> Task:
        assert self._pinned
        try:
            try:
                while not copied():
                    yield
                memory = (ctypes.c_uint8 * size).from_address(slot.address)
                chunk: object = np.frombuffer(memoryview(memory), np.uint8)
            except DeviceError as error:
                chunk = str(error)
            self.link.put(tag, pack(chunk), math.inf)
        finally:
            self._pinned.pool.give_back(slot, copied)
            self._unsent.discard(slot)

    def flushed(self) -> bool:
        return not self._pinned or not self._unsent

    def trim(self, before: float) -> None:
        if self._pinned:
            self._pinned.pool.trim(before)

    def close(self) -> None:
        if self._pinned:
            self._pinned.close()


class StagingInlet(Inlet):
    _pinned: _Pinned | None = None  # none for the CPU

    def on_open(self, *arguments: Any) -> None:
        if self.key[1] != CPU:
            self._pinned = _Pinned(device_at(self.key[1]), self.link)
            self.leaves_card = True

    def receive(self, ticket: Any, pieces: Pieces, stream: int, timeout: float | None) -> None:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        if type(ticket) is bytes:
            return self._fill(pieces, np.frombuffer(ticket, "B"), stream, deadline)
        tag, left = ticket
        try:
            for chunk in pieces.chunks(_CHUNK):
                data = unpack(self.peer.inbox.get(tag, deadline - time.monotonic()))
                left -= 1
                if isinstance(data, str):
                    raise DeviceError(f"at {self.peer.member}, {data}")
                self._fill(chunk, data, stream, deadline)
        finally:
            self.on_discard((tag, left))
        return None

    def _fill(self, pieces: Pieces, data: Any, stream: int, deadline: float) -> None:
        assert data.nbytes == pieces.size
        if not (pinned := self._pinned):
            pieces.fill_from(data.ctypes.data)
            return
        # From pageable memory, the driver would make the host wait for the stream.
        slot = pinned.take(pieces.size, deadline - time.monotonic())
        ctypes.memmove(slot.address, data.ctypes.data, pieces.size)
        pinned.device.unpack(pieces, slot.address, stream)
        pinned.pool.give_back(slot, pinned.mark(slot, stream))

    def on_discard(self, ticket: Any) -> None:
        if type(ticket) is not bytes and ticket[1]:
            self.progress.run(ticket, self._drain(*ticket))

    def _drain(self, tag: int, count: int) -> Task:
        while count:
            try:
                self.peer.inbox.get(tag, 0)
                count -= 1
            except CallTimeoutError:
                yield

    def trim(self, before: float) -> None:
        if self._pinned:
            self._pinned.pool.trim(before)

    def close(self) -> None:
        if self._pinned:
            self._pinned.close()
