"""Counters in host memory that two processes share, and that their streams can write and wait on.

Interprocess events would do the same, but nobody could end a wait on one whose process has died.
"""

import ctypes
import mmap
import os
from collections.abc import Callable
from contextlib import ExitStack

from stagewire import cuda
from stagewire.cuda import made_by
from stagewire.linux import open_memory
from stagewire.transport.gpu.device import Device
from stagewire.transport.gpu.pool import MOST_SLOTS
from stagewire.transport.handover import Handover

# Each slot has two words, which count the times that it has been filled and emptied. One more says
# that the sender has unmapped everything. A slot that is lent has a third: the last turn that the
# receiver's stream has waited for.
FILLED, EMPTIED, UNMAPPED, AWAITED = (n * MOST_SLOTS for n in range(4))
_BYTES = 64 << 10
# A registered range must outlive every stream's use of it, even where `close` is never reached.
_registered: set["Counters"] = set()


def reached(count: int, turn: int) -> bool:
    """As the driver compares them: counts wrap around."""
    return (count - turn) & 0xFFFFFFFF < 1 << 31


class Counters:
    def __init__(self, device: Device, descriptor: int) -> None:
        self._device = device
        memory = mmap.mmap(descriptor, _BYTES)
        self.words = memoryview(memory).cast("I")
        self._host = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        flags = cuda.CU_MEMHOSTREGISTER_PORTABLE | cuda.CU_MEMHOSTREGISTER_DEVICEMAP
        with device:
            device.cu.cuMemHostRegister(self._host, _BYTES, flags)
            _registered.add(self)
            self._address = made_by(device.cu.cuMemHostGetDevicePointer, self._host, 0)

    def write(self, word: int, turn: int, stream: int) -> None:
        """What the stream has written before is visible to whoever sees this."""
        self._device.write(self._address + 4 * word, turn, stream)

    def wait(self, word: int, turn: int, stream: int) -> None:
        how = cuda.CU_STREAM_WAIT_VALUE_GEQ
        with self._device:
            self._device.cu.cuStreamWaitValue32(stream, self._address + 4 * word, turn, how)

    def close(self) -> None:
        """No stream may have any use for it left."""
        with self._device.freeing():
            self._device.cu.cuMemHostUnregister(self._host)
        _registered.discard(self)


def request(device: Device, invite: Callable[[bytes], object]) -> Counters:
    """The sender's half of sharing them. `invite(key)` has the peer call `offer` with it."""
    with ExitStack() as resources:
        handover = Handover(key := os.urandom(32), resources)
        handover.listen()
        invite(key)
        return Counters(device, *handover.accept(1))


def offer(device: Device, key: bytes) -> Counters:
    with ExitStack() as resources:
        handover = Handover(key, resources)
        handover.connect()
        resources.callback(os.close, descriptor := open_memory("stagewire-counters"))
        os.posix_fallocate(descriptor, 0, _BYTES)
        handover.give([descriptor])
        return Counters(device, descriptor)
