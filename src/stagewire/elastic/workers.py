"""One generation's worker processes: starting them, signalling them, and seeing them end.

Each worker leads a session of its own. The terminal's Ctrl-C therefore reaches the agent alone,
which forwards it once, and a worker can read the inherited terminal without being stopped as a
background job.
"""

import os
import select
import signal
import subprocess
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from stagewire.elastic import linux
from stagewire.elastic.descendants import descendants, send_signal
from stagewire.elastic.messages import Exited


class _Worker(NamedTuple):
    rank: int
    process: "subprocess.Popen[bytes]"


class Workers:
    """For a single-threaded process that adopts orphans and has no other children."""

    def __init__(self) -> None:
        self._running: dict[int, _Worker] = {}
        # Every worker's process group, which may outlive it.
        self._groups: set[int] = set()
        # `wait` reports deaths in order of birth. epoll reports them in the order that they
        # happened, which tells a cause from its consequences.
        self._deaths = select.epoll()
        self._pid_of_descriptor: dict[int, int] = {}

    @property
    def running(self) -> bool:
        return bool(self._running)

    def start(self, rank: int, command: Sequence[str], environment: Mapping[str, str]) -> None:
        process = subprocess.Popen(
            command,
            env=environment,
            start_new_session=True,
            # Ours all close on exec. The user's, such as a shell's `<(...)`, pass through.
            close_fds=False,
            preexec_fn=partial(linux.die_with, os.getpid()),
        )
        self._running[process.pid] = _Worker(rank, process)
        self._groups.add(process.pid)
        if (descriptor := linux.open_pidfd(process.pid)) is not None:
            self._pid_of_descriptor[descriptor] = process.pid
            self._deaths.register(descriptor, select.EPOLLIN)

    def reap(self) -> list[Exited]:
        """Collects every child that has ended, and returns the workers in order of death."""
        exits = []
        while ended := _ended_child():
            for pid in self._ended_in_order() or [ended]:
                if worker := self._running.pop(pid, None):
                    exits.append(Exited(worker.rank, pid, worker.process.wait()))
                else:
                    os.waitpid(pid, 0)
        return exits

    def send_signal(self, number: int) -> None:
        """Signals the workers' process groups, as a terminal would, so wrappers hide nothing."""
        groups = set(self._running)
        if groups != self._groups:
            # The number of a group that has emptied may belong to a stranger by now.
            groups |= self._groups & {process.group for process in descendants()}
        for group in groups:
            send_signal(-group, number)

    def terminate_leftovers(self, already_sent: int) -> None:
        """Sends SIGTERM to the descendants that the workers' stop signal did not reach.

        Those are daemons, which have left the group, and a shell's background commands, which
        ignore SIGINT. The rest may be saving their work and are not disturbed twice.
        """
        for process in descendants():
            if process.group not in self._groups or process.ignores(already_sent):
                send_signal(process.pid, signal.SIGTERM)
                send_signal(process.pid, signal.SIGCONT)

    def close(self) -> None:
        for descriptor in self._pid_of_descriptor:
            os.close(descriptor)
        self._deaths.close()

    def _ended_in_order(self) -> list[int]:
        pids = []
        for descriptor, _ in self._deaths.poll(0):
            self._deaths.unregister(descriptor)
            os.close(descriptor)
            pid = self._pid_of_descriptor.pop(descriptor)
            if pid in self._running:
                pids.append(pid)
        return pids


def _ended_child() -> int | None:
    try:
        status = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return None
    return status.si_pid if status else None
