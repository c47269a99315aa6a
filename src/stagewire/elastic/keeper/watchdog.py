"""The progress deadline: noticing that a worker has stopped reporting, and finding the culprit.

When one rank blocks, the others soon block in a collective, and one of those may well be the first
to miss the deadline. Their stacks tell the two kinds apart.
"""

import math
import os
import re
import signal
import time
from contextlib import suppress
from typing import get_args

from stagewire.elastic.inside.errors import shorten
from stagewire.elastic.inside.pulse import DUMP_SIGNAL, HEADER_BYTES, PID, TIME, map_header
from stagewire.elastic.messages import Notice, Stall, State, Stuck
from stagewire.elastic.system.descendants import descendants, send_signal

# Where a thread sits while it waits for another process. DDP waits in the backward pass.
_WAITING = re.compile(
    r"/torch/(distributed/|nn/parallel/|futures/|autograd/graph\.py|cuda/(__init__|streams)\.py)"
    r"|/stagewire/(rpc|pipeline|transport|remote_module)/"
)
_LOCKS = re.compile(r"/(threading|queue|concurrent/futures/_base)\.py$")
# Seconds to wait for stacks, which a process that is stuck in a driver never gives.
_DUMP_TIMEOUT = 2.0


class Pulse:
    """The keeper's end of one worker's pulse file."""

    def __init__(self, path: str, rank: int) -> None:
        self.path, self.rank = path, rank
        #: Set once the worker has started.
        self.pid = 0
        self.started = time.monotonic()
        #: Silence before this time is not held against the worker.
        self.excused_until = 0.0
        self.suspended_since: float | None = None
        #: The value of `last` when it was named as the culprit.
        self.named_at: float | None = -1.0
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        self.forget_stacks()
        self._header = map_header(self._descriptor)

    @property
    def last(self) -> float | None:
        """When its silence began. None before its first report, unless it is suspended."""
        return self._header[TIME] or self.suspended_since

    @property
    def named(self) -> bool:
        return self.named_at == self.last

    @property
    def interpreter(self) -> int:
        return int(self._header[PID])

    def forget_stacks(self) -> None:
        os.ftruncate(self._descriptor, HEADER_BYTES)

    def stacks(self) -> str:
        return os.pread(self._descriptor, 1 << 22, HEADER_BYTES).decode(errors="replace")

    def close(self) -> None:
        self._header.release()
        os.close(self._descriptor)
        with suppress(FileNotFoundError):
            os.unlink(self.path)


class Watchdog:
    def __init__(self, deadline: float) -> None:
        self._deadline = deadline
        self.pulses: dict[int, Pulse] = {}
        #: None while the job is suspended.
        self.wake_at: float | None = time.monotonic() + deadline
        self._has_heard = False

    def pause(self) -> None:
        self.wake_at = None

    def resume(self) -> None:
        """Gives every worker a whole deadline from now."""
        self.wake_at = time.monotonic() + self._deadline
        for pulse in self.pulses.values():
            pulse.excused_until, pulse.suspended_since = self.wake_at, None

    def check(self) -> Stuck | Notice | None:
        now = time.monotonic()
        if self.wake_at is None or now < self.wake_at:
            return None
        if now > self.wake_at + max(self._deadline / 2, 1):
            self.resume()  # The keeper overslept, so the whole job was probably frozen.
            return None
        report = self._judge(now)
        expiries = [self._expiry(p) for p in self.pulses.values() if not p.named]
        self.wake_at = max(min([now + self._deadline, *expiries]), time.monotonic())
        return report

    def _expiry(self, pulse: Pulse) -> float:
        last = pulse.last
        return math.inf if last is None else max(last + self._deadline, pulse.excused_until)

    def _judge(self, now: float) -> Stuck | Notice | None:
        pulses = [pulse for pulse in self.pulses.values() if not pulse.named]
        if unheard := [pulse for pulse in pulses if pulse.last in (None, pulse.suspended_since)]:
            suspended = _suspended(unheard)
            for pulse in unheard:
                pulse.suspended_since = (pulse.last or now) if pulse in suspended else None
        overdue = [pulse for pulse in pulses if self._expiry(pulse) <= now]
        if not overdue:
            was_heard, self._has_heard = self._has_heard, self._has_heard or bool(pulses)
            if pulses and not was_heard and all(pulse.last is None for pulse in pulses):
                return Notice("the progress deadline waits for a first call of elastic.progress()")
            return None
        stalls = self._examine(overdue, now)
        others = [pulse for pulse in self.pulses.values() if pulse not in overdue]
        latest = max((pulse.last or pulse.started for pulse in others), default=-math.inf)
        only_waiting = all(stall.state == "waiting" for stall in stalls)
        if only_waiting and latest + self._deadline > now:
            # They wait for a worker that is either slow or about to miss its own deadline.
            for pulse in overdue:
                pulse.excused_until = latest + self._deadline
            return None
        stalls += self._examine(others, now, suspect_unheard=only_waiting)
        stalls.sort(key=lambda stall: (get_args(State).index(stall.state), -stall.silence))
        for pulse in pulses:
            if pulse.rank == stalls[0].rank:
                pulse.named_at = pulse.last
            else:  # If the culprit alone is replaced, those that waited for it need time.
                pulse.excused_until = now + self._deadline
        return Stuck(stalls)

    def _examine(
        self, pulses: list[Pulse], now: float, suspect_unheard: bool = False
    ) -> list[Stall]:
        """One that has never reported has no deadline, and is a suspect only for want of others."""
        suspended = _suspended(pulses)
        stalls = []
        for pulse, stacks in zip(pulses, _dump(pulses, suspended), strict=True):
            silence = now - (pulse.last or pulse.started)
            is_excused = now < pulse.last + self._deadline if pulse.last else not suspect_unheard
            state: State
            if pulse in suspended:
                state = "suspended"
            elif is_excused:
                state = "reporting"
            else:
                state = "waiting" if is_waiting(stacks) else "stuck"
            stalls.append(Stall(pulse.rank, pulse.pid, max(silence, 0), state, shorten(stacks)))
        return stalls


def is_waiting(stacks: str) -> bool:
    """Whether the main thread, which faulthandler prints last, waits for another process."""
    files = re.findall(
        r'^  File "(.*)", line', stacks.rpartition("most recent call first")[2], re.M
    )
    innermost = next((file for file in files if not _LOCKS.search(file)), "")
    return bool(_WAITING.search(innermost))


def _suspended(pulses: list[Pulse]) -> list[Pulse]:
    stopped = {process.pid for process in descendants() if process.suspended}
    return [pulse for pulse in pulses if {pulse.pid, pulse.interpreter} & stopped]


def _dump(pulses: list[Pulse], suspended: list[Pulse]) -> list[str]:
    # The id comes from the worker, which may be in a namespace where ids mean other processes.
    ours = {process.pid for process in descendants()}
    asked = [pulse for pulse in pulses if pulse.interpreter in ours]
    for pulse in asked:
        pulse.forget_stacks()
        send_signal(pulse.interpreter, DUMP_SIGNAL)
        if pulse in suspended:
            send_signal(pulse.interpreter, signal.SIGCONT)
    end, before = time.monotonic() + _DUMP_TIMEOUT, None
    while asked and time.monotonic() < end:
        time.sleep(0.05)
        stacks = [pulse.stacks() for pulse in asked]
        if all(stacks) and stacks == before:
            break
        before = stacks
    for pulse in asked:
        if pulse in suspended:
            send_signal(pulse.interpreter, signal.SIGSTOP)
    return [pulse.stacks().rstrip() for pulse in pulses]
