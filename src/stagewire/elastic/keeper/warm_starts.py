"""The keeper's side of warm starts: one template, and a stock of forks that wait to be workers.

Nothing here blocks. The keeper says which workers it `want`s, and calls `supply` whenever it wakes,
until there is an answer. The template checks before every answer that it is not out of date.
"""

import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from stagewire.elastic.inside import TEMPLATE_VARIABLE, wire
from stagewire.elastic.inside.variables import is_identity, may_differ
from stagewire.elastic.keeper.spawning import command_line, spawn, with_hook
from stagewire.elastic.options import Program, WorkerOptions
from stagewire.elastic.system.descendants import send_signal

# Seconds after a start at which forks are made for the next, so as not to slow this one.
_RESTOCK_DELAY = 0.25
# Bytes of the template's environment over which a fork writes its own variables.
_ROOM_FOR_IDENTITY = 2048


class Fork(NamedTuple):
    pid: int
    connection: socket.socket


class _Recipe(NamedTuple):
    """What a template is good for."""

    program: Program
    fixed_environment: dict[str, str]
    options: WorkerOptions


class WarmStarts:
    def __init__(self, events: select.epoll, notify: Callable[[str], None]) -> None:
        self._events, self._notify = events, notify
        self._recipe: _Recipe | None = None
        self._environment: dict[str, str] = {}
        # How many of the script's imports a template may make. None is for cold starts.
        self._limit: int | None = None
        self._template: Fork | None = None
        self._has_served = False
        self._stock: list[Fork] = []
        # The sockets of the forks that the template has been asked for; None if it owes no reply.
        self._ordered: list[socket.socket] | None = None
        self._wanted: Sequence[Mapping[str, str]] = ()
        # How often this template has been asked, and so has checked itself, since `want`.
        self._asked = 0
        self._stock_size = 0
        self.wake_at: float | None = None
        # A pipe that leads nowhere, for the template's streams that workers have as pipes.
        self._drain, self._sink = os.pipe()
        os.set_blocking(self._drain, False)
        events.register(self._drain, select.EPOLLIN)

    @property
    def pids(self) -> set[int]:
        """The processes that belong to no generation."""
        return {fork.pid for fork in (self._template, *self._stock) if fork}

    @property
    def restocking(self) -> bool:
        """Whether there may be forks that `pids` does not have yet."""
        return self._has_served and bool(self._ordered)

    def prepare(
        self, program: Program, environment: Mapping[str, str], options: WorkerOptions
    ) -> None:
        recipe = _Recipe(program, _fixed(environment), options)
        if recipe != self._recipe:
            self.discard()
            self._recipe = recipe
            self._limit = sys.maxsize if _can_be_warm(recipe) else None
        if self._limit is not None and not self._template:
            self._environment = {k: v for k, v in environment.items() if not is_identity(k)}
            self._launch()

    def want(self, environments: Sequence[Mapping[str, str]]) -> None:
        """Replaces any earlier wish."""
        self._wanted, self._asked = environments, 0

    def hurry(self) -> None:
        """Makes the forks for the next start now, if that has yet to be done."""
        if self.wake_at is not None:
            self.wake_at = time.monotonic()

    def supply(self) -> list[Fork | None] | None:
        """A fork for each wanted worker, or None for one that starts cold. None while not ready."""
        self._listen()
        if not self._wanted:
            self._restock()
            return None
        self.wake_at = None
        assert self._recipe
        fits = [_fixed(e) == self._recipe.fixed_environment for e in self._wanted]
        if self._limit is not None and any(fits):
            missing = sum(fits) - len(self._stock)
            # If forks keep dying at birth, the workers start cold.
            may_ask = self._ordered is None and self._asked < 2 + len(fits) // wire.MOST_DESCRIPTORS
            if may_ask and (missing > 0 or not self._asked):
                self._order(missing, {name for e in self._wanted for name in self._changes(e)})
                self._asked += 1
            if self._ordered is not None:
                return None
        self._stock_size = max(self._stock_size, sum(fits))
        self._wanted, self.wake_at = (), time.monotonic() + _RESTOCK_DELAY
        return [self._stock.pop(0) if fit and self._stock else None for fit in fits]

    def assign(
        self,
        fork: Fork,
        environment: Mapping[str, str],
        arguments: list[str],
        streams: Sequence[int | None],
    ) -> bool:
        """Makes `fork` a worker. False if it has died."""
        descriptors = [ours if s is None else s for ours, s in enumerate(streams, 1)]
        assert self._recipe
        own = None if arguments == self._recipe.program.arguments else arguments
        with fork.connection:
            assignment = os.getpid(), self._changes(environment), own
            return wire.send(fork.connection, assignment, descriptors)

    def ended(self, pid: int) -> None:
        """To be called for each child that is not a worker, before it is reaped."""
        for fork in [fork for fork in self._stock if fork.pid == pid]:
            self._stock.remove(fork)
            fork.connection.close()
        if self._template and self._template.pid == pid:
            self._listen()
        if self._template and self._template.pid == pid:
            self._obey(())

    def discard(self) -> None:
        if self._template:
            self._events.unregister(self._template.connection)
        for fork in filter(None, (self._template, *self._stock)):
            send_signal(-fork.pid, signal.SIGKILL)
            fork.connection.close()
        for connection in self._ordered or ():
            connection.close()
        self._template, self._stock, self._ordered = None, [], None
        self._has_served, self._asked = False, 0

    def _launch(self) -> None:
        assert self._recipe
        program, _, options = self._recipe
        # Libraries look for a terminal as they are imported, and Python notes as it starts whether
        # a stream can seek. Where ranks differ, a pipe promises the least.
        streams = [self._sink if options.output.diverts(s) else None for s in (1, 2)]
        near, far = wire.pair()
        with far:
            far.set_inheritable(True)
            environment = with_hook(self._environment)
            environment[TEMPLATE_VARIABLE] = str(far.fileno()).ljust(_ROOM_FOR_IDENTITY)
            try:
                self._template = Fork(spawn(command_line(program), environment, streams), near)
            except OSError:  # A cold start will fail in the same way, and say why.
                near.close()
                self._limit = None
                return
        self._events.register(near, select.EPOLLIN)
        wire.send(near, (program.target, program.kind == "module", self._limit))

    def _changes(self, environment: Mapping[str, str]) -> dict[str, str | None]:
        names = environment.keys() | self._environment.keys()
        return {
            n: environment.get(n) for n in names if environment.get(n) != self._environment.get(n)
        }

    def _restock(self) -> None:
        if self.wake_at is not None and time.monotonic() >= self.wake_at:
            self.wake_at = None
            missing = self._stock_size - len(self._stock)
            if self._template and self._ordered is None and missing > 0:
                self._order(missing, None)

    def _order(self, count: int, changed: set[str] | None) -> None:
        if not self._template:
            self._launch()
        if not self._template:
            return
        pairs = [wire.pair() for _ in range(min(count, wire.MOST_DESCRIPTORS))]
        self._ordered = [near for near, _ in pairs]
        request = (None if changed is None else list(changed),)
        wire.send(self._template.connection, request, [far.fileno() for _, far in pairs])
        for _, far in pairs:
            far.close()

    def _listen(self) -> None:
        with suppress(BlockingIOError):
            os.read(self._drain, 1 << 16)
        if self._template:
            events = select.poll()
            events.register(self._template.connection, select.POLLIN)
            if events.poll(0):
                self._obey(wire.receive(self._template.connection)[0])

    def _obey(self, reply: tuple[object, ...]) -> None:
        match reply:
            case "forked", list(pids):
                for fork in map(Fork, pids, self._ordered or ()):
                    # One that died before its id was known here may have been reaped already.
                    with suppress(ChildProcessError):
                        os.waitid(os.P_PID, fork.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
                        self._stock.append(fork)
                self._ordered, self._has_served = None, True
                return
            case "retreat", int(limit), str(reason):
                self._limit = limit or None
                if reason:
                    self._notify(f"{reason}, so each worker makes that import and those after it")
            case "cold", str(reason):
                self._limit = None
                if reason:
                    self._notify(f"{reason}, so workers start cold")
            case ("stale",):
                self._limit = sys.maxsize
            case _ if not self._has_served:
                self._limit = None
                self._notify("the process that imports for the workers died, so they start cold")
        self.discard()
        if self._limit is not None and reply:
            self._launch()


def _fixed(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if not may_differ(name)}


def _can_be_warm(recipe: _Recipe) -> bool:
    program, environment, options = recipe
    # OpenMP notes the CPUs that it may use as it loads, which is before a fork can be bound.
    counts_cpus = "OMP_NUM_THREADS" not in environment or any(
        name in environment for name in ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")
    )
    return (
        program.warm
        and program.kind != "executable"
        # Anything else may be a wrapper, such as a profiler, that is meant to run for each worker.
        and program.python == sys.executable
        and None not in (sys.__stdout__, sys.__stderr__)  # A closed one cannot be handed over.
        and not (options.numa_binding and counts_cpus)
    )
