"""One generation on this node, in the keeper: from `Start`, through any `Replace`, to `Cleared`."""

import itertools
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field

from stagewire.elastic.inside import ERROR_VARIABLE, PULSE_VARIABLE
from stagewire.elastic.keeper.evidence import ErrorPipe
from stagewire.elastic.keeper.fence import Fence
from stagewire.elastic.keeper.postponed import Postponed
from stagewire.elastic.keeper.spawning import command_line, own_arguments, spawn, with_hook
from stagewire.elastic.keeper.warm_starts import Fork, WarmStarts
from stagewire.elastic.keeper.watchdog import Pulse, Watchdog
from stagewire.elastic.keeper.workers import Worker, Workers
from stagewire.elastic.messages import (
    Cleared,
    Fenced,
    Notice,
    Overdue,
    Report,
    Start,
    Started,
    StartFailed,
)
from stagewire.elastic.output.logs import Logs
from stagewire.elastic.system.descendants import (
    OtherSessions,
    descendants,
    kill_descendants,
    send_signal,
)
from stagewire.elastic.system.signals import NOTICE_SIGNALS
from stagewire.errors import StagewireError

# Seconds that `Cleared` waits for the console, so that a summary follows the workers' last words.
_CONSOLE_TIMEOUT = 1.0
_serial = itertools.count()


@dataclass
class Node:
    """What outlasts a generation."""

    report: Callable[[Report], None]
    #: For the files through which workers talk to the keeper.
    directory: str
    warm_starts: WarmStarts
    workers: Workers
    fence: Fence
    logs: Logs = field(default_factory=Logs)
    #: The processes that SIGKILL could not end. Nothing waits for them twice.
    survivors: set[int] = field(default_factory=set)
    #: The signals that came for the workers while there were none.
    notices: set[int] = field(default_factory=set)

    @property
    def spared(self) -> set[int]:
        return self.warm_starts.pids | self.survivors


class Generation:
    def __init__(self, node: Node, start: Start) -> None:
        self._node, self._start = node, start
        self.cleared = False
        # The environment of each rank that has yet to start.
        self._waiting = {r: start.environment | own for r, own in enumerate(start.overrides)}
        # Each rank's latest process, which may have ended.
        self._pids: dict[int, int] = {}
        deadline = start.options.progress_deadline
        self._watchdog = Watchdog(deadline) if deadline else None
        # Set from `Stop` on.
        self._kill_at: float | None = None
        # The stop signal, until it has been followed up for the processes that it missed.
        self._sent: int | None = None
        self._suspended = self._fenced = False
        self._postponed = Postponed()
        self._postponed.add(self._waiting, node.notices)
        node.notices.clear()
        node.fence.guard(lambda: node.spared)
        node.warm_starts.prepare(start.program, start.environment, start.options)
        node.warm_starts.want(list(self._waiting.values()))

    @property
    def wake_at(self) -> float | None:
        if self._kill_at is not None:
            return self._kill_at
        times = self._postponed.wake_at, self._watchdog.wake_at if self._watchdog else None
        return min(filter(None, times), default=None)

    def forward(self, number: int) -> None:
        if number in NOTICE_SIGNALS:
            self._postponed.add(self._waiting, [number])
            if not self._waiting and not self._node.workers.running:
                self._node.notices.add(number)
        self._node.workers.send_signal(number)
        if number in (signal.SIGSTOP, signal.SIGCONT):
            self._suspended = number == signal.SIGSTOP
            if self._watchdog:
                (self._watchdog.pause if self._suspended else self._watchdog.resume)()

    def stop(self, number: int, grace: float, spared: list[int]) -> None:
        self._cancel_starts()
        self._node.workers.stop(number, [self._pids[rank] for rank in spared if rank in self._pids])
        self._node.workers.send_signal(signal.SIGCONT)  # A suspended process handles nothing.
        if self._node.workers.running:
            self._node.warm_starts.hurry()  # A restart may follow.
        self._kill_at, self._sent = time.monotonic() + grace, number

    def kill_worker(self, rank: int) -> None:
        if (pid := self._pids.get(rank)) in self._node.workers.running:
            send_signal(-pid, signal.SIGKILL)

    def replace(self, rank: int, overrides: dict[str, str]) -> None:
        if self._kill_at is not None:
            return
        if rank in self._pids:
            if left := kill_descendants(OtherSessions(self._pids.pop(rank))):
                self._node.survivors.update(left)
                self._fail(f"SIGKILL did not end process {left[0]}, which rank {rank} left behind")
                return
            self._collect()
        self._waiting[rank] = self._start.environment | self._start.overrides[rank] | overrides
        self._node.warm_starts.want(list(self._waiting.values()))

    def advance(self) -> None:
        self._collect()
        if (forks := self._node.warm_starts.supply()) is not None:
            self._start_waiting(forks)
        if self._node.fence.closed:
            self.clear()
        elif self._kill_at is not None:
            self._wind_down(self._kill_at)
        else:
            self._postponed.deliver(self._pids)
            if self._watchdog and (report := self._watchdog.check()):
                self._node.report(report)

    def clear(self) -> None:
        """Kills all that is left of the generation."""
        node = self._node
        self._cancel_starts()
        survivors = kill_descendants(node.spared)
        node.survivors.update(survivors)
        self._collect()
        node.fence.release()
        node.workers.forget()
        while self._watchdog and self._watchdog.pulses:
            self._watchdog.pulses.popitem()[1].close()
        node.logs.settle(_CONSOLE_TIMEOUT)
        for trouble in node.logs.troubles():
            node.report(Notice(trouble))
        self.cleared = True
        node.report(Cleared(sorted(node.survivors)))

    def _collect(self) -> None:
        reports = self._node.workers.collect()
        if not self._fenced and self._node.fence.closed:
            self._fenced = True
            self._node.report(Fenced())
        for report in reports:
            self._node.report(report)
            # One that has raised has failed already, and its exit handlers are given time.
            if self._watchdog and (pulse := self._watchdog.pulses.pop(report.rank, None)):
                pulse.close()

    def _wind_down(self, kill_at: float) -> None:
        node = self._node
        may_be_done = not node.workers.running and not node.warm_starts.restocking
        if may_be_done and not descendants(node.spared):
            self.clear()
        elif time.monotonic() >= kill_at:
            if node.workers.running or may_be_done:
                node.report(Overdue())
            self.clear()
        elif may_be_done and self._sent is not None:
            # Only now, because a worker may need its daemons in order to stop.
            node.workers.terminate_leftovers(self._sent, node.spared)
            self._sent = None

    def _cancel_starts(self) -> None:
        self._waiting = {}
        self._node.warm_starts.want(())

    def _fail(self, reason: str) -> None:
        self._cancel_starts()
        self._node.report(StartFailed(reason))

    def _start_waiting(self, forks: list[Fork | None]) -> None:
        waiting, self._waiting = self._waiting, {}
        try:
            for (rank, environment), fork in zip(waiting.items(), forks, strict=True):
                if not self._node.fence.closed:
                    self._start_worker(rank, environment, fork)
        except StagewireError as error:
            self._fail(str(error))
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            name = command_line(self._start.program)[0]
            reason = getattr(error, "strerror", None) or str(error)
            if (path := getattr(error, "filename", None)) not in (None, name):
                reason += f": {path!r}"
            self._fail(f"cannot start {name!r} as rank {rank}: {reason}")
        for fork in filter(None, forks):
            fork.connection.close()  # One that was not used exits.
        if self._suspended:
            self._node.workers.send_signal(signal.SIGSTOP)

    def _start_worker(self, rank: int, environment: dict[str, str], fork: Fork | None) -> None:
        node, start = self._node, self._start
        cpus = None
        if binding := start.options.numa_binding:
            from stagewire.elastic.keeper import numa

            cpus = numa.cpus_of(rank, binding)
        record = environment.get("TORCHELASTIC_ERROR_FILE", "")
        with suppress(OSError):
            os.unlink(record)  # It may be that of the process that this one replaces.
        os.makedirs(node.directory, 0o700, exist_ok=True)  # Old temporary files get cleaned away.
        stem = os.path.join(node.directory, str(next(_serial)))
        with ExitStack() as undo:
            errors = undo.enter_context(closing(ErrorPipe(f"{stem}.error")))
            if self._watchdog:
                pulse = undo.enter_context(closing(Pulse(f"{stem}.pulse", rank)))
                environment = environment | {PULSE_VARIABLE: pulse.path}
            is_python = start.program.kind != "executable"
            if is_python:
                environment = environment | {ERROR_VARIABLE: errors.path}
            arguments = own_arguments(start.program, rank)
            with node.logs.streams(start.options.output, start.attempt, rank, environment) as ends:
                if fork and cpus:
                    os.sched_setaffinity(fork.pid, cpus)
                if fork and node.warm_starts.assign(fork, environment, arguments, ends):
                    pid = fork.pid
                else:
                    environment = with_hook(environment) if is_python else environment
                    pid = spawn(command_line(start.program, arguments), environment, ends, cpus)
            undo.pop_all()
        self._pids[rank] = pid
        wraps = not is_python or start.program.python != sys.executable
        node.workers.add(Worker(rank, pid, errors, record, wraps))
        if self._watchdog:
            pulse.pid, self._watchdog.pulses[rank] = pid, pulse
        node.report(Started(rank, pid, warm=fork is not None and pid == fork.pid))
