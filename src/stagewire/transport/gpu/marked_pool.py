"""A pool in this process's own memory, whose slots are free once a stream has passed them."""

from collections.abc import Callable
from functools import partial

from stagewire.transport.gpu.device import Device
from stagewire.transport.gpu.pool import Pool, Slot
from stagewire.transport.gpu.waiting import in_background, patience_to_close, soon


class MarkedPool(Pool):
    def __init__(self, device: Device, limit: int, *, pinned: bool) -> None:
        self.device = device
        allocate = device.allocate_pinned if pinned else device.allocate
        self._free = free = device.free_pinned if pinned else device.free
        self._events: dict[int, int] = {}  # by slot
        super().__init__(
            lambda id, size: allocate(size), lambda old: in_background(free, old.address), limit
        )

    def mark(self, slot: Slot, stream: int) -> Callable[[], bool]:
        """Returns whether the stream has done all that it has been given so far."""
        device = self.device
        with device:
            if not (event := self._events.get(slot.number)):
                event = self._events[slot.number] = device.new_event()
            device.cu.cuEventRecord(event, stream)
        return partial(device.has_passed, event)

    def free_all(self) -> bool:
        """Closes it. Returns False, and leaves the memory, if a slot stays in use."""
        segments = self.close()
        slots = [slot for segment in segments for slot in segment.slots]
        if not soon(lambda: all(map(Slot.free, slots)), patience_to_close()):
            return False
        for segment in segments:
            self._free(segment.address)
        while self._events:
            self.device.forget(self._events.popitem()[1])
        return True
