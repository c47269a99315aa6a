"""The keeper: the process between the agent and the workers, which lets none outlive the job.

An agent that is killed with SIGKILL cannot clean up, so another process has to:

    agent --socket-- keeper --+-- worker 0 -- its children
                              +-- worker 1
                              +-- the template, and its forks that wait for the next restart
                              +-- adopted orphans

The keeper has a session of its own, out of reach of signals to the agent's process group. When
the socket closes, for whatever reason, it kills everything below it. If it is the keeper that is
killed, the kernel kills the workers, and the agent adopts and kills the rest.

It is forked once, while the agent has no threads, and serves every generation. It decides nothing.
"""

import os
import select
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NoReturn

from stagewire.elastic import linux
from stagewire.elastic.descendants import descendants, has_children, kill_descendants, send_signal
from stagewire.elastic.generation import Generation, Node
from stagewire.elastic.messages import (
    Channel,
    Forward,
    Kill,
    KillWorker,
    Message,
    Notice,
    Prepare,
    Replace,
    Signalled,
    Start,
    Stop,
)
from stagewire.elastic.signals import STOP_SIGNALS, SignalInbox, job_signals
from stagewire.elastic.warmth import Warmth
from stagewire.elastic.workers import Workers

# `epoll` counts milliseconds in an int.
_LONGEST_WAIT = 86400.0
# Seconds that a console may take nothing at the job's end, before the log files have to do.
_CONSOLE_PATIENCE = 10.0


@contextmanager
def start_keeper(clean_up: Callable[[], None]) -> Iterator[Channel]:
    """Yields the channel to a new keeper. On leaving, it and all that it started are gone.

    The keeper calls `clean_up` last, so that it happens even if the agent was killed.
    """
    # A shell that execs the agent leaves it its children, such as a `tee` for the log.
    inherited = {process.pid for process in descendants()} if has_children() else set()
    linux.adopt_orphans()
    agent, directory = os.getpid(), tempfile.mkdtemp(prefix="stagewire-keeper-")
    remove_directory = partial(shutil.rmtree, directory, ignore_errors=True)
    near, far = map(Channel, socket.socketpair())
    # Until the keeper has its own inbox, a signal to it would land in the agent's.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, job_signals())
    try:
        pid = os.fork()
        if pid == 0:
            near.close()
            _become_keeper(far, agent, directory, [remove_directory, clean_up])
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        far.close()
    try:
        yield near
    finally:
        near.close()
        if _await_keeper(pid) != 0:
            kill_descendants(spare=inherited)
            remove_directory()
        linux.adopt_orphans(False)


def _await_keeper(pid: int) -> int:
    """Passes stop signals on meanwhile, since they end its wait for a slow console."""
    numbers = set(STOP_SIGNALS).intersection(job_signals())
    handlers = {n: signal.signal(n, lambda number, _: send_signal(pid, number)) for n in numbers}
    try:
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return os.waitpid(pid, 0)[1]


def _become_keeper(
    channel: Channel, agent: int, directory: str, clean_ups: list[Callable[[], None]]
) -> NoReturn:
    status = 1
    try:
        os.setsid()
        linux.adopt_orphans()
        # A scheduler may signal every process of the job, and the keeper must be the last to go.
        with SignalInbox([signal.SIGCHLD, *job_signals()]) as inbox:
            keeper = _Keeper(channel, directory)
            keeper.serve(inbox)
            keeper.node.logs.drain(
                lambda: os.getppid() == agent and not set(inbox.take()) & set(STOP_SIGNALS),
                _CONSOLE_PATIENCE,
            )
            for clean_up in clean_ups:
                clean_up()
        status = 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(status)  # The rest of the stack, and the exit handlers, are the agent's.


class _Keeper:
    def __init__(self, agent: Channel, directory: str) -> None:
        self._agent = agent
        self._events = select.epoll()
        warmth = Warmth(self._events, lambda text: agent.send(Notice(text)))
        self.node = Node(agent.send, directory, warmth, Workers(warmth.ended))
        # None between generations.
        self._generation: Generation | None = None

    def serve(self, inbox: SignalInbox) -> None:
        for source in (inbox, self._agent, self.node.workers):
            self._events.register(source, select.EPOLLIN)
        try:
            with suppress(EOFError):
                while True:
                    self._events.poll(self._wait())
                    for number in inbox.take():
                        if number in STOP_SIGNALS:
                            self._agent.send(Signalled(number))
                    for message in self._agent.receive():
                        self._obey(message)
                    self._advance()
        finally:
            self.node.warmth.discard()
            if self._current:
                self._current.clear()
            else:
                kill_descendants(self.node.survivors)
                self.node.workers.collect()

    @property
    def _current(self) -> Generation | None:
        return None if self._generation is None or self._generation.cleared else self._generation

    def _wait(self) -> float | None:
        times = [self.node.warmth.wake_at, self._current.wake_at if self._current else None]
        if not any(times):
            return None
        return min(max(min(filter(None, times)) - time.monotonic(), 0), _LONGEST_WAIT)

    def _obey(self, message: Message) -> None:
        # Any other command has crossed `Cleared` on the way, and has nothing left to act on.
        match message, self._current:
            case Prepare(program, environment, options), None:
                self.node.warmth.prepare(program, environment, options)
            case Start() as start, None:
                self._generation = Generation(self.node, start)
                self._generation.advance()  # A cold start is over before the next command.
            case Replace(rank, overrides), Generation() as generation:
                generation.replace(rank, overrides)
            case KillWorker(rank), Generation() as generation:
                generation.kill_worker(rank)
            case Forward(number), Generation() as generation:
                generation.forward(number)
            case Stop(number, grace, spared), Generation() as generation:
                generation.stop(number, grace, spared)
            case Kill(), Generation() as generation:
                generation.clear()

    def _advance(self) -> None:
        if self._current:
            self._current.advance()
        else:
            self.node.workers.collect()
            self.node.warmth.supply()
        for trouble in self.node.logs.troubles():
            self._agent.send(Notice(trouble))
