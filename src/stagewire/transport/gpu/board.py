"""Counters in host memory that two processes share, and that their streams can write and wait on.

Interprocess events would do the same, but nobody could end a wait on one whose process has died.
"""

import ctypes
import hmac
import mmap
import os
import socket
from contextlib import suppress

from stagewire.errors import DeviceError
from stagewire.linux import open_memory
from stagewire.transport.gpu import driver
from stagewire.transport.gpu.device import Device
from stagewire.transport.gpu.driver import made_by
from stagewire.transport.gpu.pool import MOST_SLOTS

# Each slot has two words, which count the times that it has been filled and emptied. One more says
# that the sender has unmapped everything.
FILLED, EMPTIED, UNMAPPED = 0, MOST_SLOTS, 2 * MOST_SLOTS
_BYTES = 64 << 10
# A registered range must outlive every stream's use of it, even where `close` is never reached.
_registered: set["Board"] = set()


def reached(count: int, turn: int) -> bool:
    """As the driver compares them: counts wrap around."""
    return (count - turn) & 0xFFFFFFFF < 1 << 31


class Board:
    def __init__(self, device: Device, descriptor: int) -> None:
        self._device = device
        memory = mmap.mmap(descriptor, _BYTES)
        self.words = memoryview(memory).cast("I")
        self._host = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        flags = driver.CU_MEMHOSTREGISTER_PORTABLE | driver.CU_MEMHOSTREGISTER_DEVICEMAP
        with device:
            device.cu.cuMemHostRegister(self._host, _BYTES, flags)
            _registered.add(self)
            self._address = made_by(device.cu.cuMemHostGetDevicePointer, self._host, 0)

    def write(self, word: int, turn: int, stream: int) -> None:
        """What the stream has written before is visible to whoever sees this."""
        self._device.cu.cuStreamWriteValue32(stream, self._address + 4 * word, turn, 0)

    def wait(self, word: int, turn: int, stream: int) -> None:
        how = driver.CU_STREAM_WAIT_VALUE_GEQ
        self._device.cu.cuStreamWaitValue32(stream, self._address + 4 * word, turn, how)

    def close(self) -> None:
        """No stream may have any use for it left."""
        with self._device:
            self._device.cu.cuMemHostUnregister(self._host)
        _registered.discard(self)


class Invitation:
    """The sender's half of sharing a board. The link brings `address` and `token`."""

    def __init__(self) -> None:
        self.address = b"\0stagewire-" + os.urandom(16).hex().encode()
        self.token = os.urandom(32)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(self.address)
        self._listener.listen()
        self._listener.setblocking(False)

    def close(self) -> None:
        self._listener.close()

    def collect(self, device: Device) -> Board:
        """After `offer`. The peer's connection is queued, perhaps behind those of strangers."""
        while True:
            with self._listener.accept()[0] as connection, suppress(BlockingIOError):
                connection.setblocking(False)
                token, descriptors, _, _ = socket.recv_fds(connection, len(self.token), 1)
                try:
                    if hmac.compare_digest(token, self.token) and descriptors:
                        return Board(device, descriptors[0])
                finally:
                    for descriptor in descriptors:
                        os.close(descriptor)


def offer(device: Device, address: bytes, token: bytes) -> Board:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(False)
        try:
            connection.connect(address)
        except ConnectionRefusedError:
            raise DeviceError("the two are on different hosts, or network namespaces") from None
        with open(open_memory("stagewire-board"), "rb", 0) as file:
            os.posix_fallocate(file.fileno(), 0, _BYTES)
            socket.send_fds(connection, [token], [file.fileno()])
            return Board(device, file.fileno())
