"""The channel between GPUs of one host: CUDA IPC.

The receiver owns the buffers, so what has been sent outlives its sender. The sender maps each once
and chooses the slots. No thread is woken: the streams themselves count on shared `Counters`.

    sender's stream      copy into the slot | filled = turn
    receiver's stream                                       | copy out | emptied = turn

A large array is not copied out: see `loans`. The sender's own memory is never shared, so it may
come from any allocator.
"""

import ctypes
import os
import threading
import time
from functools import partial
from typing import Any

from stagewire import cuda
from stagewire._native import Pieces
from stagewire.cuda import IpcHandle, made_by
from stagewire.errors import ClosedError, PeerDiedError
from stagewire.locks import signal_safe
from stagewire.transport.gpu.counters import (
    AWAITED,
    EMPTIED,
    FILLED,
    UNMAPPED,
    Counters,
    offer,
    reached,
    request,
)
from stagewire.transport.gpu.device import device_at
from stagewire.transport.gpu.lane import LOANS_LIMIT, POOL_LIMIT, Inlet, Outlet
from stagewire.transport.gpu.loans import Buffer, Loan, Loans
from stagewire.transport.gpu.pool import MOST_SLOTS, Pool, Segment
from stagewire.transport.gpu.waiting import in_background, patience_to_close, soon, wait_for

# The segment's id, the slot's offset in it, the slot's number, and which use of that number it is.
Ticket = tuple[int, int, int, int]

_TOKEN = os.urandom(16)


def _this_process() -> tuple[bytes, int]:
    """Process ids alone repeat between containers, and the token alone between forks."""
    return _TOKEN, os.getpid()


class IpcOutlet(Outlet):
    _counters: Counters | None = None

    def open(self) -> None:
        self._device = device_at(self.key[0])
        self._pool = Pool(self._map, lambda old: in_background(self._retire, old), POOL_LIMIT)
        self._turns = [0] * MOST_SLOTS
        self._mapped: set[int] = set()
        self._counters = request(self._device, self._invite)

    def _invite(self, key: bytes) -> None:
        process, card = self.ask("open", key)
        self._local = process == _this_process()  # The driver refuses a process its own handles.
        self.leaves_card = card != self._device.card

    def send(self, pieces: Pieces, stream: int, timeout: float) -> Any:
        if (slot := self._pool.take(pieces.size)) is None:
            return None
        assert self._counters
        number, words = slot.number, self._counters.words
        turn = (self._turns[number] + 1) & 0xFFFFFFFF
        # After an error the slot stays taken, since some of the copies may be under way.
        self._device.pack(pieces, slot.address, stream, not (self._local and self.leaves_card))
        self._counters.write(FILLED + number, turn, stream)
        self._turns[number] = turn
        self._pool.give_back(
            slot, lambda: words[EMPTIED + number] == turn == words[FILLED + number]
        )
        return slot.segment.id, slot.offset, number, turn

    def flushed(self) -> bool:
        return not self._counters or self._counters.words[FILLED:EMPTIED].tolist() == self._turns

    def trim(self, before: float) -> None:
        self._pool.trim(before)

    def on_drop(self, id: int) -> None:
        self._pool.drop(id)

    def close(self) -> None:
        if not self._counters:
            return
        self._pool.close()
        if soon(self.flushed, patience_to_close()):
            for address in list(self._mapped):
                self._unmap(address)
            self._counters.words[UNMAPPED] = 1
            self._counters.close()

    def _map(self, id: int, size: int) -> int:
        answer: tuple[int, bytes] = self.ask("allocate", id, size)
        address, handle = answer
        if self._local:
            return address
        try:
            with self._device:
                address = made_by(
                    self._device.cu.cuIpcOpenMemHandle,
                    IpcHandle.from_buffer_copy(handle),
                    cuda.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS,
                )
        except BaseException:
            self.tell("free", id)
            raise
        self._mapped.add(address)
        return address

    def _unmap(self, address: int) -> None:
        try:
            self._mapped.remove(address)
        except KeyError:
            return
        with self._device.freeing():
            self._device.cu.cuIpcCloseMemHandle(address)

    def _retire(self, segment: Segment) -> None:
        self._unmap(segment.address)
        self.tell("free", segment.id)


class IpcInlet(Inlet):
    _counters: Counters | None = None

    def on_open(self, *invitation: Any) -> object:
        self._device = device_at(self.key[1])
        self._segments: dict[int, Buffer] = {}  # by id
        self._loans = Loans(self._device)
        self._last_received = 0.0
        # By slot, the last turn that was redeemed. Each is filled, or has a stream waiting for it.
        self._redeemed: dict[int, int] = {}
        self._promised: dict[int, int] = {}  # by word, the last that a stream was told to write
        self._lock = signal_safe(threading.Lock())  # for those two, and `_closed`
        self._closed = False
        self._counters = offer(self._device, *invitation)
        return _this_process(), self._device.card

    def on_allocate(self, id: int, size: int) -> tuple[int, bytes]:
        buffer, handle = Buffer(self._device, size), IpcHandle()
        self._segments[id] = buffer
        with self._device:
            self._device.cu.cuIpcGetMemHandle(ctypes.byref(handle), buffer.address)
        return buffer.address, bytes(handle)

    def on_free(self, id: int) -> None:
        if buffer := self._segments.pop(id, None):
            buffer.release()

    def receive(self, ticket: Ticket, pieces: Pieces, stream: int, timeout: float | None) -> None:
        _, offset, number, turn = ticket
        assert self._counters
        buffer = self._redeem(ticket, stream, timeout, copying=True)
        try:
            assert offset + pieces.size <= buffer.size
            self._device.unpack(pieces, buffer.address + offset, stream)
        finally:
            self._counters.write(EMPTIED + number, turn, stream)
        self._reclaim()

    def can_lend(self, ticket: Ticket) -> bool:
        self._reclaim()
        buffer = self._segments.get(ticket[0])
        fits = buffer is not None and self._loans.size + buffer.size <= LOANS_LIMIT
        return fits and self._device.marks_all_streams

    def lend(self, ticket: Ticket, stream: int, timeout: float | None) -> Loan:
        assert not ticket[1]  # a slot of that size is a whole segment
        return self._loans.lend(self._redeem(ticket, stream, timeout, copying=False), ticket)

    def _redeem(self, ticket: Ticket, stream: int, timeout: float | None, copying: bool) -> Buffer:
        """Returns the slot's segment. What `stream` is given next finds the slot filled."""
        id, _, number, turn = ticket
        assert self._counters
        words = self._counters.words

        def filled() -> bool:
            return words[FILLED + number] == turn

        try:
            if timeout is not None and not filled():
                wait_for(filled, self.link, f"{self.peer.member}'s stream to send", timeout)
            with self._lock:
                if self._closed:
                    raise self.link.failure() or ClosedError("the lane is closed")
                # `abandon` comes after the failure, so it sees every wait that is begun here.
                if not filled():
                    if failure := self.link.failure():
                        raise failure
                    self._counters.wait(FILLED + number, turn, stream)
                    if not copying:  # nothing else would tell `close` that the wait is over
                        self._counters.write(AWAITED + number, turn, stream)
                        self._promised[AWAITED + number] = turn
                self._redeemed[number] = turn
                if copying:
                    self._promised[EMPTIED + number] = turn
                return self._segments[id]
        except BaseException:
            self.on_discard(ticket)
            raise

    def _reclaim(self) -> None:
        self._last_received = time.monotonic()
        for ticket in self._loans.reclaim() if self._loans.size else ():
            self.on_discard(ticket)

    def trim(self, before: float) -> None:
        if not self._counters or not self._loans.size or self._last_received >= before:
            return
        if self._all_filled(self._redeemed.copy()):
            for ticket in self._loans.give_up():
                self.tell("drop", ticket[0])

    def _all_filled(self, turns: dict[int, int]) -> bool:
        assert self._counters
        return all(reached(self._counters.words[FILLED + n], turn) for n, turn in turns.items())

    def on_discard(self, ticket: Ticket) -> None:
        assert self._counters
        self._counters.words[EMPTIED + ticket[2]] = ticket[3]

    def await_filled(self) -> None:
        if not self._counters:
            return
        filled = partial(self._all_filled, self._redeemed.copy())
        wait_for(filled, self.link, f"{self.peer.member}'s stream to send")

    def prove(self, stream: int) -> None:
        assert self._counters
        for number, turn in self._redeemed.items():
            self._counters.wait(FILLED + number, turn, stream)

    def abandon(self) -> None:
        if not self._counters:
            return
        words = self._counters.words
        with self._lock:
            for number, turn in self._redeemed.items():
                if not reached(words[FILLED + number], turn):
                    self.spoiled = True
                    # Past its turn, so that the sender cannot take this for its own stream's word.
                    words[FILLED + number] = (turn + 1) & 0xFFFFFFFF

    def close(self) -> None:
        if not self._counters:
            return
        words = self._counters.words
        with self._lock:
            self._closed = True

        def unused() -> bool:
            let_go = words[UNMAPPED] or isinstance(self.link.failure(), PeerDiedError)
            passed = all(reached(words[word], turn) for word, turn in self._promised.items())
            return passed and bool(let_go or not self._segments)

        # The driver forbids freeing what another process has mapped.
        if soon(unused, patience_to_close()):
            self._loans.give_up()
            while self._segments:
                self._segments.popitem()[1].release()
            self._counters.close()
