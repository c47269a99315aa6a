"""The keeper: the process between the agent and the workers, which lets none outlive the job.

An agent that is killed with SIGKILL cannot clean up, so another process has to:

    agent --socket-- keeper --+-- worker 0 -- its children
                              +-- worker 1
                              +-- adopted orphans

The keeper has a session of its own, out of reach of signals to the agent's process group. When
the socket closes, for whatever reason, it kills everything below it. If it is the keeper that is
killed, the kernel kills the workers, and the agent adopts and kills the rest.

It is forked once, while the agent has no threads, and serves every generation. It decides nothing.
"""

import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from stagewire.elastic import linux
from stagewire.elastic.descendants import descendants, has_children, kill_descendants
from stagewire.elastic.messages import (
    Channel,
    Cleared,
    Forward,
    Kill,
    Message,
    Overdue,
    Signalled,
    Start,
    StartFailed,
    Stop,
)
from stagewire.elastic.signals import STOP_SIGNALS, SignalInbox, job_signals
from stagewire.elastic.workers import Workers

# `poll` counts milliseconds in an int.
_LONGEST_WAIT = 86400.0


@contextmanager
def start_keeper(clean_up: Callable[[], None]) -> Iterator[Channel]:
    """Yields the channel to a new keeper. On leaving, it and all that it started are gone.

    The keeper calls `clean_up` last, so that it happens even if the agent was killed.
    """
    # A shell that execs the agent leaves it its children, such as a `tee` for the log.
    inherited = {process.pid for process in descendants()} if has_children() else set()
    linux.adopt_orphans()
    near, far = map(Channel, socket.socketpair())
    # Until the keeper has its own inbox, a signal to it would land in the agent's.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, job_signals())
    try:
        pid = os.fork()
        if pid == 0:
            near.close()
            _become_keeper(far, clean_up)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        far.close()
    try:
        yield near
    finally:
        near.close()
        if os.waitpid(pid, 0)[1] != 0:
            kill_descendants(spare=inherited)
        linux.adopt_orphans(False)


def _become_keeper(agent: Channel, clean_up: Callable[[], None]) -> NoReturn:
    status = 1
    try:
        os.setsid()
        linux.adopt_orphans()
        # A scheduler may signal every process of the job, and the keeper must be the last to go.
        with SignalInbox([signal.SIGCHLD, *job_signals()]) as inbox:
            _Keeper(agent).serve(inbox)
            clean_up()
        status = 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(status)  # The rest of the stack, and the exit handlers, are the agent's.


class _Keeper:
    def __init__(self, agent: Channel) -> None:
        self._agent = agent
        # None between generations.
        self._workers: Workers | None = None
        # Set from `Stop` until `Cleared`.
        self._deadline: float | None = None
        # The stop signal, until it has been followed up for the processes that it missed.
        self._sent: int | None = None

    def serve(self, inbox: SignalInbox) -> None:
        events = select.poll()
        events.register(inbox, select.POLLIN)
        events.register(self._agent, select.POLLIN)
        try:
            with suppress(EOFError):
                while True:
                    events.poll(self._wait_ms())
                    for number in inbox.take():
                        if number in STOP_SIGNALS:
                            self._agent.send(Signalled(number))
                    for message in self._agent.receive():
                        self._obey(message)
                    if self._workers:
                        self._advance(self._workers)
        finally:
            if self._workers:
                self._clear(self._workers)

    def _wait_ms(self) -> float | None:
        if self._deadline is None:
            return None
        return 1000 * min(max(self._deadline - time.monotonic(), 0), _LONGEST_WAIT)

    def _obey(self, message: Message) -> None:
        # Any other command has crossed `Cleared` on the way, and has nothing left to act on.
        match message, self._workers:
            case Start() as start, None:
                self._start(start)
            case Forward(number), Workers() as workers:
                workers.send_signal(number)
            case Stop(number, grace), Workers() as workers:
                workers.send_signal(number)
                workers.send_signal(signal.SIGCONT)  # A suspended process handles nothing.
                self._deadline, self._sent = time.monotonic() + grace, number
            case Kill(), Workers() as workers:
                self._clear(workers)

    def _start(self, start: Start) -> None:
        self._workers = Workers()
        program = start.program
        if isinstance(program, list):
            command = program
        else:
            how = {"executable": [], "module": [program.python, "-u", "-m"]}
            command = [*how.get(program.kind, [program.python, "-u"]), program.target]
            command += program.arguments
        for rank, overrides in enumerate(start.overrides):
            try:
                self._workers.start(rank, command, start.environment | overrides)
            except OSError as error:
                reason = f"cannot start {command[0]!r} as rank {rank}: {error.strerror}"
                self._agent.send(StartFailed(reason))
                return

    def _advance(self, workers: Workers) -> None:
        for exited in workers.reap():
            self._agent.send(exited)
        if self._deadline is None:
            return
        if not has_children():
            self._clear(workers)
        elif time.monotonic() >= self._deadline:
            self._agent.send(Overdue())
            self._clear(workers)
        elif self._sent is not None and not workers.running:
            # Only now, because a worker may need its daemons in order to stop.
            workers.terminate_leftovers(self._sent)
            self._sent = None

    def _clear(self, workers: Workers) -> None:
        survivors = kill_descendants()
        for exited in workers.reap():
            self._agent.send(exited)
        workers.close()
        self._workers = self._deadline = self._sent = None
        self._agent.send(Cleared(survivors))
