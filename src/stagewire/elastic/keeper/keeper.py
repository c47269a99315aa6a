"""The keeper: the process between the agent and the workers, which lets none outlive the job.

An agent that is killed with SIGKILL cannot clean up, so another process has to:

    agent --socket-- keeper --+-- worker 0 -- its children
                              +-- worker 1
                              +-- the template, and its forks that wait for the next restart
                              +-- adopted orphans

The keeper has a session of its own, out of reach of signals to the agent's process group. When
the socket closes, for whatever reason, it kills everything below it. If it is the keeper that is
killed, the kernel kills the workers, and the agent adopts and kills the rest.

It is forked once, while the agent has no threads, and serves every generation. It decides nothing,
but it enforces the lease: see `fence`.
"""

import math
import os
import select
import shutil
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import NoReturn

from stagewire import linux
from stagewire.elastic.keeper.fence import Fence
from stagewire.elastic.keeper.generation import Generation, Node
from stagewire.elastic.keeper.warm_starts import WarmStarts
from stagewire.elastic.keeper.workers import Workers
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
from stagewire.elastic.output.console import CONSOLE_PATIENCE
from stagewire.elastic.system.clock import Deadline, wait_for
from stagewire.elastic.system.descendants import (
    descendants,
    has_children,
    kill_descendants,
    send_signal,
)
from stagewire.elastic.system.signals import (
    NOTICE_SIGNALS,
    STOP_SIGNALS,
    SignalInbox,
    blocked,
    job_signals,
)


@contextmanager
def start_keeper(directory: str, lease: Deadline) -> Iterator[Channel]:
    """Yields the channel to a new keeper. On leaving, it and all that it started are gone.

    The keeper has its files in `directory`, and removes it last, even if the agent was killed.
    """
    # A shell that execs the agent leaves it its children, such as a `tee` for the log.
    inherited = {process.pid for process in descendants()} if has_children() else set()
    linux.adopt_orphans()
    agent = os.getpid()
    near, far = map(Channel, socket.socketpair())
    # Until the keeper has its own inbox, a signal to it would land in the agent's.
    with blocked(job_signals()), closing(far):
        if (pid := os.fork()) == 0:
            near.close()
            _become_keeper(far, agent, directory, lease)
    try:
        yield near
    finally:
        near.close()
        if _await_keeper(pid) != 0:
            kill_descendants(spare=inherited)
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


def _become_keeper(channel: Channel, agent: int, directory: str, lease: Deadline) -> NoReturn:
    status = 1
    try:
        os.setsid()
        linux.adopt_orphans()
        # A scheduler may signal every process of the job, and the keeper must be the last to go.
        with SignalInbox([signal.SIGCHLD, *job_signals()]) as inbox:
            keeper = _Keeper(channel, directory, lease)
            keeper.serve(inbox)
            keeper.node.logs.drain(
                lambda: os.getppid() == agent and not set(inbox.take()) & set(STOP_SIGNALS),
                CONSOLE_PATIENCE,
            )
            shutil.rmtree(directory, ignore_errors=True)
        status = 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(status)  # The rest of the stack, and the exit handlers, are the agent's.


class _Keeper:
    def __init__(self, agent: Channel, directory: str, lease: Deadline) -> None:
        self._agent = agent
        self._events = select.epoll()
        warm_starts = WarmStarts(self._events, lambda text: agent.send(Notice(text)))
        fence = Fence(lease, agent.fileno())
        self.node = Node(agent.send, directory, warm_starts, Workers(warm_starts.ended), fence)
        # None between generations.
        self._generation: Generation | None = None

    def serve(self, inbox: SignalInbox) -> None:
        for source in (inbox, self._agent, self.node.workers, self.node.fence):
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
            self.node.warm_starts.discard()
            if self._current:
                self._current.clear()
            else:
                kill_descendants(self.node.survivors)
                self.node.workers.collect()

    @property
    def _current(self) -> Generation | None:
        return None if self._generation is None or self._generation.cleared else self._generation

    def _wait(self) -> float:
        times = [self.node.warm_starts.wake_at, self._current.wake_at if self._current else None]
        return wait_for(min(filter(None, times), default=math.inf), time.monotonic())

    def _obey(self, message: Message) -> None:
        if self._current and self.node.fence.closed:
            self._current.clear()  # Nothing may wake a suspended worker now.
        # Any other command has crossed `Cleared` on the way, and has nothing left to act on.
        match message, self._current:
            case Prepare(program, environment, options), None:
                self.node.warm_starts.prepare(program, environment, options)
            case Start() as start, None:
                self._generation = Generation(self.node, start)
                self._generation.advance()  # A cold start is over before the next command.
            case Replace(rank, overrides), Generation() as generation:
                generation.replace(rank, overrides)
            case KillWorker(rank), Generation() as generation:
                generation.kill_worker(rank)
            case Forward(number), Generation() as generation:
                generation.forward(number)
            case Forward(number), None if number in NOTICE_SIGNALS:
                self.node.notices.add(number)
            case Stop(number, grace, spared), Generation() as generation:
                generation.stop(number, grace, spared)
            case Kill(), Generation() as generation:
                generation.clear()

    def _advance(self) -> None:
        if self._current:
            self._current.advance()
        else:
            self.node.workers.collect()
            self.node.warm_starts.supply()
        for trouble in self.node.logs.troubles():
            self._agent.send(Notice(trouble))
