"""The running worker processes: signalling them, and seeing them raise and end in the true order.

Each worker leads a session of its own. The terminal's Ctrl-C therefore reaches the agent alone,
which forwards it once, and a worker can read the inherited terminal without being stopped as a
background job.
"""

import os
import select
import signal
from collections.abc import Callable, Collection, Container
from dataclasses import dataclass, field

from stagewire import linux
from stagewire.elastic.keeper.evidence import ErrorPipe, memory_kills, recorded_error
from stagewire.elastic.messages import Exited, Raised
from stagewire.elastic.system.descendants import descendants, send_signal

# What a terminal sends to a whole job, and so what a script's children expect.
_FOR_GROUPS = (signal.SIGINT, signal.SIGSTOP, signal.SIGCONT)


@dataclass
class Worker:
    rank: int
    pid: int
    errors: ErrorPipe
    #: Its TORCHELASTIC_ERROR_FILE.
    record: str
    #: It may be a wrapper, such as a shell, which would hide a signal from the script.
    wraps: bool
    memory_kills: int = field(default_factory=memory_kills)
    pidfd: int | None = None
    has_raised: bool = False
    #: A stop signal that the rest of its group gets when it has ended.
    owed: int | None = None

    def target(self, number: int) -> int:
        """A script is signalled alone: it could not save if its DataLoader's workers died."""
        return -self.pid if self.wraps or number in _FOR_GROUPS else self.pid


class Workers:
    """For a process that adopts orphans, and leaves all reaping to this."""

    def __init__(self, on_other_death: Callable[[int], None]) -> None:
        self._on_other_death = on_other_death
        self.running: dict[int, Worker] = {}
        # Every worker's process group, which may outlive it.
        self._groups: set[int] = set()
        # `wait` reports deaths in order of birth. epoll reports deaths and exceptions in the
        # order that they happened, which tells a cause from its consequences.
        self._events = select.epoll()
        self._by_descriptor: dict[int, Worker] = {}

    def fileno(self) -> int:
        return self._events.fileno()

    def add(self, worker: Worker) -> None:
        self.running[worker.pid] = worker
        self._groups.add(worker.pid)
        worker.pidfd = linux.open_pidfd(worker.pid)
        for descriptor in (worker.errors.fileno(), worker.pidfd):
            if descriptor is not None:
                self._by_descriptor[descriptor] = worker
                self._events.register(descriptor, select.EPOLLIN)

    def collect(self) -> list[Raised | Exited]:
        """Reaps every child that has ended, and returns what has happened to workers, in order."""
        reports: list[Raised | Exited] = []
        while True:
            ended = _ended_child()
            for descriptor, _ in self._events.poll(0):
                if worker := self._by_descriptor.get(descriptor):
                    reports += self._reap(worker) if descriptor == worker.pidfd else _hear(worker)
            if ended is None:
                return reports
            if ended in self.running:
                reports += self._reap(self.running[ended])
            elif ended == _ended_child():
                self._on_other_death(ended)
                os.waitpid(ended, 0)

    def stop(self, number: int, spared: Collection[int]) -> None:
        """What is in a spared worker's group counts as left over, since it is not signalled."""
        self._groups.difference_update(spared)
        self.send_signal(number, spared)
        for worker in self.running.values():
            if worker.target(number) == worker.pid and worker.pid not in spared:
                worker.owed = number

    def send_signal(self, number: int, spared: Collection[int] = ()) -> None:
        """Signals the workers, and what is left in the groups of those that have ended."""
        for worker in self.running.values():
            if worker.pid not in spared:
                send_signal(worker.target(number), number)
        # The number of a group that has emptied may belong to a stranger by now.
        if left := [group for group in self._groups - self.running.keys() if _exists(group)]:
            for group in {process.group for process in descendants()}.intersection(left):
                send_signal(-group, number)

    def terminate_leftovers(self, already_sent: int, spare: Container[int]) -> None:
        """Sends SIGTERM to the descendants that the workers' stop signal did not reach.

        Those are daemons, which have left the group, and a shell's background commands, which
        ignore SIGINT. The rest may be saving their work and are not disturbed twice.
        """
        for process in descendants(spare):
            if process.group not in self._groups or process.ignores(already_sent):
                send_signal(process.pid, signal.SIGTERM)
                send_signal(process.pid, signal.SIGCONT)

    def forget(self) -> None:
        """Ends a generation, giving up on any worker that could not be killed."""
        for worker in list(self.running.values()):
            self._release(worker)
        self._groups.clear()

    def _reap(self, worker: Worker) -> list[Raised | Exited]:
        if worker.owed:  # Until it is reaped, the number of its group cannot pass to a stranger.
            send_signal(-worker.pid, worker.owed)
            worker.owed = None
        pid, status = os.waitpid(worker.pid, os.WNOHANG)
        if not pid:  # A debugger is attached, and hears of the death first. SIGCHLD follows.
            self._unwatch(worker.pidfd)
            return []
        status = os.waitstatus_to_exitcode(status)
        reports = _hear(worker)
        if status and not worker.has_raised:
            reports += filter(None, [recorded_error(worker.record, worker.rank, pid)])
        was_killed = status in (-signal.SIGKILL, 128 + signal.SIGKILL)
        out_of_memory = was_killed and memory_kills() > worker.memory_kills
        self._release(worker)
        return [*reports, Exited(worker.rank, pid, status, out_of_memory)]

    def _release(self, worker: Worker) -> None:
        del self.running[worker.pid]
        self._unwatch(worker.errors.fileno())
        self._unwatch(worker.pidfd)
        worker.errors.close()
        if worker.pidfd is not None:
            os.close(worker.pidfd)

    def _unwatch(self, descriptor: int | None) -> None:
        if descriptor is not None and descriptor in self._by_descriptor:
            del self._by_descriptor[descriptor]
            self._events.unregister(descriptor)


def _hear(worker: Worker) -> list[Raised | Exited]:
    raised = worker.errors.read(worker.rank, worker.pid)
    if raised is None or worker.has_raised:
        return []
    worker.has_raised = True
    return [raised]


def _exists(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except OSError:
        return False
    return True


def _ended_child() -> int | None:
    try:
        status = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return None
    return status.si_pid if status else None
