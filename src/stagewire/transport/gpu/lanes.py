"""All lanes to and from one peer: chooses each one's channel by trying, and ends them together."""

import ctypes
import math
import random
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from stagewire._native import Pieces
from stagewire.cuda import OutOfMemoryError
from stagewire.errors import DeviceError, StagewireError
from stagewire.locks import signal_safe
from stagewire.transport.channels import IPC, NCCL, STAGING
from stagewire.transport.codec import pack
from stagewire.transport.gpu.device import PROBE_PATIENCE, device_at
from stagewire.transport.gpu.ipc import IpcInlet, IpcOutlet
from stagewire.transport.gpu.lane import TO_INLET, End, Inlet, Key, Outlet
from stagewire.transport.gpu.maps import CPU, name_of
from stagewire.transport.gpu.nccl import NcclInlet, NcclOutlet
from stagewire.transport.gpu.overlap import SMALLEST_OVERLAPPED, Overlap
from stagewire.transport.gpu.progress import ProgressThread
from stagewire.transport.gpu.staging import StagingInlet, StagingOutlet
from stagewire.transport.gpu.waiting import in_background, soon
from stagewire.transport.group import Group, Peer

_CHANNELS: dict[str, tuple[type[Outlet], type[Inlet]]] = {
    IPC: (IpcOutlet, IpcInlet),
    NCCL: (NcclOutlet, NcclInlet),
    STAGING: (StagingOutlet, StagingInlet),
}
_LONGEST_IDLE = 30.0  # of a buffer; longer than a training step, since freeing stalls the device
_TRIAL_BYTES = 48 << 10


class Lanes:
    def __init__(self, group: Group, peer: Peer, forget: Callable[[], object]) -> None:
        self.peer, self._me, self._forget = peer, group.me.id, forget
        self._allowed, self._overlapping = group.gpu_channels, group.gpu_overlap
        self._overlaps: dict[tuple[int, int], Overlap] = {}  # by direction and device
        self._outlets: dict[Key, Outlet] = {}
        self.inlets: dict[Key, Inlet] = {}
        # By the two devices: the outlet, and why no faster channel was chosen.
        self.chosen: dict[tuple[int, int], tuple[Outlet, str]] = {}
        self._spare: dict[tuple[int, int], Outlet] = {}
        self._choosing = signal_safe(threading.Lock())
        self._closing = threading.Lock()  # never released
        self._close_at = math.inf
        self._progress = ProgressThread(self._tick)

    # Sending

    def choose(self, source: int, target: int) -> tuple[Outlet, str]:
        if found := self.chosen.get((source, target)):
            return found
        with self._choosing:
            if (source, target) not in self.chosen:
                self.chosen[source, target] = self._try_channels(source, target)
        return self.chosen[source, target]

    def send(
        self, source: int, target: int, pieces: Pieces, stream: int, timeout: float
    ) -> tuple[Outlet, Any]:
        if failure := self.peer.link.failure():
            raise failure
        outlet = self.choose(source, target)[0]
        if not (overlap := self._overlap_for(outlet, source, pieces)):
            return self._send(outlet, pieces, stream, timeout)
        with overlap.sending(pieces, stream) as (pieces, stream):
            return self._send(outlet, pieces, stream, timeout)

    def _send(
        self, outlet: Outlet, pieces: Pieces, stream: int, timeout: float
    ) -> tuple[Outlet, Any]:
        if (ticket := outlet.send(pieces, stream, timeout)) is None:
            source, target, _ = outlet.key
            with self._choosing:
                if (source, target) not in self._spare:
                    self._spare[source, target] = self._open((source, target, STAGING))
            outlet = self._spare[source, target]
            ticket = outlet.send(pieces, stream, timeout)
        return outlet, ticket

    def _try_channels(self, source: int, target: int) -> tuple[Outlet, str]:
        if target == CPU:
            return self._open((source, target, STAGING)), ""
        reasons: list[str] = []
        for channel in _CHANNELS:
            try:
                if channel not in self._allowed:
                    raise DeviceError("STAGEWIRE_CHANNELS excludes it")
                return self._open((source, target, channel)), "; ".join(reasons)
            except (DeviceError, OSError) as error:
                reasons.append(f"no {channel}: {error}")
        raise self.peer.link.failure() or DeviceError(
            f"nothing leads from {name_of(source)} to {name_of(target)} of {self.peer.member}: "
            + "; ".join(reasons)
        )

    def _open(self, key: Key) -> Outlet:
        outlet = self._outlets[key] = _CHANNELS[key[2]][0](self.peer, self._me, self._progress, key)
        try:
            outlet.open()
            if key[2] != STAGING:
                self._prove(outlet)
        except BaseException:
            del self._outlets[key]
            outlet.tell("decline")
            in_background(_end, [outlet])
            raise
        return outlet

    def _prove(self, outlet: Outlet) -> None:
        """Some hosts offer copies between cards, and deliver zeros. Tries both ways of copying."""
        device = device_at(outlet.key[0])
        with device.trial(_TRIAL_BYTES) as (host, memory, stream):
            for length in _TRIAL_BYTES, _TRIAL_BYTES // 3:
                seed = secrets.randbits(60)
                ctypes.memmove(host, random.Random(seed).randbytes(_TRIAL_BYTES), _TRIAL_BYTES)
                device.pack(Pieces([(host, _TRIAL_BYTES)]), memory, stream)
                pieces = Pieces([(memory + at, length) for at in range(0, _TRIAL_BYTES, length)])
                try:
                    ticket = outlet.send(pieces, stream, PROBE_PATIENCE)
                finally:  # A send that fails halfway may still be copying into the lane's buffer.
                    with device:
                        device.finish(stream)
                if ticket is None:
                    raise DeviceError("there is no GPU memory for its buffers")
                outlet.ask("prove", ticket, seed)

    def _overlap_for(self, end: End, device: int, pieces: Pieces) -> Overlap | None:
        if not (self._overlapping and end.leaves_card and pieces.size >= SMALLEST_OVERLAPPED):
            return None
        key = end.other, device
        return self._overlaps.get(key) or self._overlaps.setdefault(key, Overlap(device_at(device)))

    # Receiving

    def receive(
        self, inlet: Inlet, ticket: Any, pieces: Pieces, stream: int, timeout: float | None
    ) -> None:
        if not (overlap := self._overlap_for(inlet, inlet.key[1], pieces)):
            return inlet.receive(ticket, pieces, stream, timeout)
        with ExitStack() as stack:
            try:
                pieces, stream = stack.enter_context(overlap.receiving(pieces, stream))
            except BaseException:
                inlet.on_discard(ticket)
                raise
            return inlet.receive(ticket, pieces, stream, timeout)

    # Answering

    def on_notice(
        self, to: int, key: Key, what: str, arguments: tuple[Any, ...], tag: int | None
    ) -> None:
        if what == "decline":
            if inlet := self.inlets.pop(key, None):
                in_background(_end, [inlet])
        elif tag is not None:
            in_background(self._answer, key, what, arguments, tag)
        elif end := (self.inlets if to == TO_INLET else self._outlets).get(key):
            getattr(end, f"on_{what}")(*arguments)

    def _answer(self, key: Key, what: str, arguments: tuple[Any, ...], tag: int) -> None:
        try:
            if what == "open":
                if key[2] not in self._allowed and key[2] != STAGING:
                    raise DeviceError("STAGEWIRE_CHANNELS excludes it")
                self.inlets[key] = _CHANNELS[key[2]][1](self.peer, self._me, self._progress, key)
            inlet = self.inlets[key]
            if what == "prove":
                handler: Any = partial(_check, inlet)
            else:
                handler = getattr(inlet, f"on_{what}")
            answer = "", False, handler(*arguments)
        except Exception as error:
            answer = str(error) or repr(error), isinstance(error, OutOfMemoryError), None
        with suppress(StagewireError):
            self.peer.link.put(tag, pack(answer), math.inf)

    # Ending

    def flush(self, deadline: float) -> None:
        outlets, link = list(self._outlets.values()), self.peer.link
        soon(
            lambda: link.failure() or all(outlet.flushed() for outlet in outlets),
            deadline - time.monotonic(),
        )

    def on_lost(self, linger: float) -> None:
        """What has arrived can be read for `linger` seconds more."""
        for end in self._ends():
            end.abandon()
        in_background(_end, _taken_from(self._outlets))
        self._close_at = time.monotonic() + linger

    def stop_sending(self) -> threading.Thread | None:
        """Before the goodbye, so that the peer may free what this worker had mapped."""
        mapping = [key for key in self._outlets.copy() if key[2] == IPC]
        outlets = [outlet for key in mapping if (outlet := self._outlets.pop(key, None))]
        return in_background(_end, outlets) if outlets else None

    def close(self) -> threading.Thread | None:
        """Once the link has failed."""
        if not self._closing.acquire(blocking=False):
            return None
        self._forget()
        ends: list[End] = [*_taken_from(self._outlets), *_taken_from(self.inlets)]
        for end in ends:
            end.abandon()
        return in_background(_end, ends, self._finish)

    def _finish(self) -> None:
        for overlap in _taken_from(self._overlaps):
            overlap.close()
        self._progress.stop()

    def _ends(self) -> list[End]:
        return [*self._outlets.copy().values(), *self.inlets.copy().values()]

    def _tick(self) -> None:
        if time.monotonic() > self._close_at:
            self.close()
        before = time.monotonic() - _LONGEST_IDLE
        for outlet, _ in self.chosen.copy().values():
            outlet.trim(before)
        for end in *self._spare.copy().values(), *self.inlets.copy().values():
            end.trim(before)
        for overlap in self._overlaps.copy().values():
            overlap.trim(before)


def _check(inlet: Inlet, ticket: Any, seed: int) -> None:
    device = device_at(inlet.key[1])
    with device.trial(_TRIAL_BYTES) as (memory, _, stream):
        ctypes.memset(memory, 0, _TRIAL_BYTES)
        inlet.receive(ticket, Pieces([(memory, _TRIAL_BYTES)]), stream, PROBE_PATIENCE)
        inlet.prove(stream)
        with device:
            device.finish(stream)
        if ctypes.string_at(memory, _TRIAL_BYTES) != random.Random(seed).randbytes(_TRIAL_BYTES):
            raise DeviceError("a trial transfer arrived with wrong bytes")


def _taken_from(ends: dict[Any, Any]) -> list[Any]:
    return [end for key in ends.copy() if (end := ends.pop(key, None))]


def _end(ends: Sequence[End], then: Callable[[], None] = lambda: None) -> None:
    for end in ends:
        with suppress(DeviceError):  # a broken context has nothing left to free
            end.abandon()
            end.close()
    then()
