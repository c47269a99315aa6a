"""One GPU: its context, and copies on its streams.

It uses the primary context, as torch and CuPy do. Nothing here waits for more than one stream.
"""

import ctypes
import functools
import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import resources

from stagewire import cuda
from stagewire._native import Copier, Pieces
from stagewire.cuda import made_by
from stagewire.errors import DeviceError
from stagewire.locks import signal_safe
from stagewire.transport.gpu.waiting import soon

_log = logging.getLogger("stagewire")
PROBE_PATIENCE = 60.0


class Device:
    """`with device:` makes its context the thread's. The `new_` methods, `mark_all_streams` and
    `finish` need that."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.cu = cu = cuda.load()
        if ordinal >= (count := cuda.count_devices()):
            raise DeviceError(f"there is no cuda:{ordinal}; {count} GPUs are visible")
        self._context = made_by(cu.cuDevicePrimaryCtxRetain, made_by(cu.cuDeviceGet, ordinal))
        self.card = cuda.describe(cu.cuDeviceGetPCIBusId, ordinal)  # the same in every process
        self._popped = ctypes.byref(ctypes.c_void_p())
        self._copier, self._gather = Copier(cu, self._context), 0
        self.write = self._copier.write
        self._adopted = threading.local()
        self.marks_all_streams = False
        with suppress(DeviceError), self:  # CUDA has this from 12.5 on
            cu.cuEventDestroy(self.mark_all_streams())
            self.marks_all_streams = True
        try:
            with self:
                self._load_gather()
        except DeviceError as error:
            self._gather = 0
            _log.warning("cuda:%d will copy small arrays one at a time: %s", ordinal, error)

    def __enter__(self) -> None:
        self.cu.cuCtxPushCurrent(self._context)

    def __exit__(self, *exception: object) -> None:
        self.cu.cuCtxPopCurrent(self._popped)

    def adopt_thread(self) -> None:
        """Give a thread that has no context this one, as its first kernel would.

        torch warns if a new thread's first operator is a matrix product.
        """
        if not vars(self._adopted):
            if not made_by(self.cu.cuCtxGetCurrent):
                self.cu.cuCtxSetCurrent(self._context)
            self._adopted.done = True

    def pack(self, pieces: Pieces, buffer: int, stream: int, mapped: bool = True) -> None:
        """A buffer is `mapped` if it is pinned, this device's, or opened from a peer's handle."""
        self._copier.pack(pieces, buffer, stream, self._gather if mapped else 0)

    def unpack(self, pieces: Pieces, buffer: int, stream: int) -> None:
        self._copier.unpack(pieces, buffer, stream, self._gather)

    def _load_gather(self) -> None:
        code = resources.files(__package__).joinpath("gather.ptx").read_bytes()
        module = made_by(self.cu.cuModuleLoadData, code)
        self._gather = made_by(self.cu.cuModuleGetFunction, module, b"gather")
        # With a bulk and a rest, unaligned, and long enough for each thread to loop.
        spans, size = [(0, 37), (49, 2000), (4096, 40_001)], 48 << 10
        with self.trial(2 * size) as (memory, _, stream):
            pieces = Pieces([(memory + size + at, n) for at, n in spans])
            ctypes.memmove(memory, os.urandom(size) + bytes(size), 2 * size)
            pieces.fill_from(memory)
            expected = ctypes.string_at(memory + size, size)
            ctypes.memset(memory + size, 0, size)
            self.unpack(pieces, memory, stream)
            self.finish(stream)
            if ctypes.string_at(memory + size, size) != expected:
                raise DeviceError("a trial of its copying kernel gave wrong bytes")

    def new_event(self) -> int:
        return made_by(self.cu.cuEventCreate, cuda.CU_EVENT_DISABLE_TIMING)

    def new_stream(self) -> int:
        return made_by(self.cu.cuStreamCreate, cuda.CU_STREAM_NON_BLOCKING)

    def make_wait(self, stream: int, other: int) -> None:
        """Order what `stream` is given from now on after what `other` has been given."""
        event = self.mark(other)
        with self:
            try:
                self.cu.cuStreamWaitEvent(stream, event, 0)
            finally:
                self.cu.cuEventDestroy(event)

    def mark(self, stream: int) -> int:
        """A new event, behind what the stream has been given. End it with `forget`."""
        with self:
            return self._recorded(lambda event: self.cu.cuEventRecord(event, stream))

    def forget(self, event: int) -> None:
        with self:
            self.cu.cuEventDestroy(event)

    def mark_all_streams(self) -> int:
        """A new event, behind all that any stream has been given. See `marks_all_streams`."""
        return self._recorded(functools.partial(self.cu.cuCtxRecordEvent, self._context))

    def _recorded(self, record: Callable[[int], object]) -> int:
        event = self.new_event()
        try:
            record(event)
        except DeviceError:
            self.cu.cuEventDestroy(event)
            raise
        return event

    def has_passed(self, event: int) -> bool:
        with self:
            return self.cu.cuEventQuery(event)

    def finish(self, stream: int) -> None:
        if not soon(lambda: self.cu.cuStreamQuery(stream), PROBE_PATIENCE):
            raise DeviceError(f"a trial copy did not end within {PROBE_PATIENCE:g} s")

    def free_bytes(self) -> int:
        with self:
            return made_by(self.cu.cuMemGetInfo, ctypes.byref(ctypes.c_size_t()))

    def allocate(self, size: int) -> int:
        with self:
            return made_by(self.cu.cuMemAlloc, size)

    @contextmanager
    def freeing(self) -> Iterator[None]:
        """As `with device:`. Timers and finalisers free memory, perhaps during a capture."""
        mode = cuda.spare_graph_captures()
        try:
            with self:
                yield
        finally:
            self.cu.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))

    def free(self, address: int) -> None:
        """This and `free_pinned` may wait for the whole device."""
        with self.freeing():
            self.cu.cuMemFree(address)

    def allocate_pinned(self, size: int) -> int:
        flags = cuda.CU_MEMHOSTALLOC_PORTABLE | cuda.CU_MEMHOSTALLOC_DEVICEMAP
        with self:
            return made_by(self.cu.cuMemHostAlloc, size, flags)

    def free_pinned(self, address: int) -> None:
        with self.freeing():
            self.cu.cuMemFreeHost(address)

    @contextmanager
    def trial(self, size: int) -> Iterator[tuple[int, int, int]]:
        """Pinned memory, device memory and a stream. They are kept, as freeing might wait."""
        spare = _spare_trials.setdefault((self.ordinal, size), [])
        try:
            means = spare.pop()
        except IndexError:
            with self:
                means = self.allocate_pinned(size), self.allocate(size), self.new_stream()
        yield means
        spare.append(means)  # not after a failure: the stream may still be at work


_spare_trials: dict[tuple[int, int], list[tuple[int, int, int]]] = {}
_make = functools.cache(Device)
_making = signal_safe(threading.Lock())


def device_at(ordinal: int) -> Device:
    with _making:
        return _make(ordinal)
