"""The channel between hosts: NCCL's send and receive, from one pool of buffers to its twin.

A NCCL kernel occupies its card until the other half runs, and many driver calls wait for running
kernels. If each side launched a send first, each could be stuck before launching its receive. So of
two workers, the one with the lower id launches its half of every transfer first, whichever way it
goes, and the other follows in the same order:

    leader sends       launch send, "receive" ->   launch receive
    follower sends     launch receive  <- "receive"
                       "send" ->                   launch send

A transfer takes its place in that order only once its data is ready.
"""

import itertools
import math
import threading
from collections.abc import Hashable
from functools import partial
from typing import Any

from stagewire._native import Pieces
from stagewire.errors import DeviceError
from stagewire.transport.gpu import communicator
from stagewire.transport.gpu.communicator import RECEIVER, SENDER, Communicator
from stagewire.transport.gpu.device import Device, device_at
from stagewire.transport.gpu.lane import POOL_LIMIT, End, Inlet, Outlet
from stagewire.transport.gpu.pool import Pool, Segment, Slot
from stagewire.transport.gpu.progress import Task
from stagewire.transport.gpu.waiting import in_background, patience_to_close, soon, wait_for

# The segment's id, the slot's offset in it, and the transfer's number.
Ticket = tuple[int, int, int]

_LAUNCHES = "launches"  # one line for both directions and all devices


class _NcclEnd(End):
    _device: Device
    _nccl: Communicator | None = None
    _aborting: threading.Thread | None = None

    def _start(self, id: bytes, rank: int) -> Communicator:
        self._leads = self.me < self.peer.member.id
        self._segments: dict[int, int] = {}  # addresses by id
        self._copying: set[int] = set()  # the events after copies into and out of slots
        self._nccl = Communicator(self._device, id, rank)
        return self._nccl

    def on_allocate(self, id: int, size: int) -> None:
        self._segments[id] = self._device.allocate(size)

    def on_free(self, id: int) -> None:
        if address := self._segments.pop(id, None):
            in_background(self._device.free, address)

    def _mark(self, stream: int) -> int:
        self._copying.add(event := self._device.mark(stream))
        return event

    def _passing(self, event: int, watch: bool = False) -> Task:
        """With `watch`, it raises if NCCL fails: an abort ends a kernel just as success does."""
        assert self._nccl
        try:
            while True:
                passed = self._device.has_passed(event)
                if watch:
                    self._nccl.busy()
                if passed:
                    return
                yield
        finally:
            self._copying.discard(event)
            self._device.forget(event)

    def _run(self, line: Hashable, task: Task) -> None:
        def guarded() -> Task:
            try:
                yield from task
            except DeviceError as error:
                if self.on_failure(str(error)):
                    self.tell("failure", f"at the other end, {error}")

        self.progress.run(line, guarded())

    def on_failure(self, why: str) -> bool:
        """Returns whether it is the first."""
        if not self._nccl or self._nccl.failure:
            return False
        self._nccl.failure = why
        self._aborting = in_background(self._nccl.abort)
        return True

    def abandon(self) -> None:
        self.on_failure("the lane has closed")

    def close(self) -> None:
        if not (nccl := self._nccl):
            return
        self.abandon()
        if self._aborting:
            self._aborting.join(patience_to_close())
        if soon(lambda: not self._copying, patience_to_close()) and nccl.close():
            while self._segments:
                self._device.free(self._segments.popitem()[1])


class NcclOutlet(_NcclEnd, Outlet):
    def open(self) -> None:
        if self.me == self.peer.member.id:
            raise DeviceError("it needs two workers")
        self._device = device_at(self.key[0])
        self._pool = Pool(self._grow, self._shrink, POOL_LIMIT)
        self._numbers = itertools.count()
        self._away: dict[int, Slot] = {}  # by transfer, until the receiver has emptied its twin
        self._unlanded: set[int] = set()
        communicator.load()
        self.ask("open")
        id = communicator.new_id(self._device)
        nccl = self._start(id, SENDER)
        self.ask("join", id)
        nccl.await_start(self.link.failure)

    def _grow(self, id: int, size: int) -> int:
        self.on_allocate(id, size)
        try:
            self.ask("allocate", id, size)
        except BaseException:
            self.on_free(id)
            raise
        return self._segments[id]

    def _shrink(self, segment: Segment) -> None:
        self.on_free(segment.id)
        self.tell("free", segment.id)

    def send(self, pieces: Pieces, stream: int, timeout: float) -> Any:
        assert self._nccl
        if self._nccl.failure or (slot := self._pool.take(pieces.size)) is None:
            return None
        self._device.pack(pieces, slot.address, stream)
        event, number = self._mark(stream), next(self._numbers)
        ticket = slot.segment.id, slot.offset, number
        self._away[number] = slot
        self._unlanded.add(number)
        self._run((self.key, stream), self._offer(ticket, pieces.size, event))
        return ticket

    def _offer(self, ticket: Ticket, size: int, event: int) -> Task:
        yield from self._passing(event)
        if self._leads:
            self._run(
                _LAUNCHES, self._launch(ticket, size, partial(self.tell, "receive", ticket, size))
            )
        else:
            self.tell("receive", ticket, size)

    def on_send(self, ticket: Ticket, size: int) -> None:
        self._run(_LAUNCHES, self._launch(ticket, size, None))

    def _launch(self, ticket: Ticket, size: int, announce: Any) -> Task:
        assert self._nccl
        yield from self._nccl.launch(self._away[ticket[2]].address, size, announce)
        self._run(self.key, self._passing(self._mark(self._nccl.stream), watch=True))

    def on_landed(self, number: int) -> None:
        self._unlanded.discard(number)

    def on_emptied(self, number: int) -> None:
        self._pool.give_back(self._away.pop(number))

    def flushed(self) -> bool:
        return not self._nccl or bool(self._nccl.failure) or not self._unlanded

    def trim(self, before: float) -> None:
        if self._nccl:
            self._pool.trim(before)

    def close(self) -> None:
        if self._nccl:
            self._pool.close()
        super().close()


class NcclInlet(_NcclEnd, Inlet):
    def on_open(self, *arguments: Any) -> None:
        communicator.load()
        self._device = device_at(self.key[1])
        self._landed: set[int] = set()

    def on_join(self, id: bytes) -> None:
        self._start(id, RECEIVER).await_start(self.link.failure)

    def on_receive(self, ticket: Ticket, size: int) -> None:
        self._run(_LAUNCHES, self._launch(ticket, size))

    def _launch(self, ticket: Ticket, size: int) -> Task:
        assert self._nccl
        announce = partial(self.tell, "send", ticket, size) if self._leads else None
        yield from self._nccl.launch(self._segments[ticket[0]] + ticket[1], size, announce)
        self._run((self.key, "landing"), self._land(ticket[2], self._mark(self._nccl.stream)))

    def _land(self, number: int, event: int) -> Task:
        yield from self._passing(event, watch=True)
        self._landed.add(number)
        self.tell("landed", number)

    def receive(self, ticket: Ticket, pieces: Pieces, stream: int, timeout: float | None) -> None:
        id, offset, number = ticket
        nccl, who = self._nccl, self.peer.member
        assert nccl
        try:
            wait_for(
                lambda: number in self._landed or nccl.failure,
                self.link,
                f"{who}'s arrays to come through NCCL",
                math.inf if timeout is None else timeout,
            )
            if number not in self._landed or not (address := self._segments.get(id)):
                raise self.link.failure() or DeviceError(
                    f"{who}'s arrays were lost: {nccl.failure}"
                )
        except BaseException:
            self.on_discard(ticket)
            raise
        self._device.unpack(pieces, address + offset, stream)
        self._run((self.key, stream, "out"), self._release(number, self._mark(stream)))

    def on_discard(self, ticket: Ticket) -> None:
        self._run(ticket, self._release(ticket[2], None))

    def _release(self, number: int, event: int | None) -> Task:
        assert self._nccl
        if event:
            yield from self._passing(event)
        while number not in self._landed and not self._nccl.failure:
            yield
        if number in self._landed:
            self._landed.remove(number)
            self.tell("emptied", number)
