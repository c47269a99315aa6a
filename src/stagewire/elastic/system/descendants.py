"""Finding and killing every process below this one.

Process groups are not enough, since a process can leave its group. None can leave the tree below
a process that adopts orphans.
"""

import os
import signal
import time
from collections import defaultdict
from collections.abc import Container
from contextlib import suppress
from typing import NamedTuple

from stagewire.elastic.system.signals import blocked

#: Seconds to wait after SIGKILL. Freeing a large model's memory takes some; a process that is
#: stuck in a driver never ends.
KILL_TIMEOUT = 30.0


class Process(NamedTuple):
    pid: int
    parent: int
    group: int
    ended: bool
    suspended: bool
    ignored_signals: int
    handled_signals: int

    def ignores(self, number: int) -> bool:
        return bool(self.ignored_signals >> (number - 1) & 1)

    def handles(self, number: int) -> bool:
        return bool(self.handled_signals >> (number - 1) & 1)


def _read(pid: int) -> Process | None:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            # The name, in parentheses, may hold any character. proc(5) lists the fields after it.
            fields = file.read().rpartition(b")")[2].split()
    except OSError:
        return None
    if not fields:
        return None
    # The main thread turns zombie while the others may still hold ports and GPU memory.
    ended = fields[0] in (b"Z", b"X") and int(fields[17]) <= 1
    parent, group, ignored, handled = (int(fields[index]) for index in (1, 2, 30, 31))
    return Process(pid, parent, group, ended, fields[0] == b"T", ignored, handled)


def descendants(spare: Container[int] = ()) -> list[Process]:
    """The running processes below this one, less those in `spare` and all below them."""
    children = defaultdict(list)
    for name in os.listdir("/proc"):
        if name.isdigit() and (pid := int(name)) not in spare and (process := _read(pid)):
            children[process.parent].append(process)
    found = children.pop(os.getpid(), [])
    for process in found:
        found.extend(children.pop(process.pid, []))
    return [process for process in found if not process.ended]


class OtherSessions:
    """The processes outside one session, for `spare`."""

    def __init__(self, session: int) -> None:
        self._session = session

    def __contains__(self, pid: object) -> bool:
        try:
            return isinstance(pid, int) and os.getsid(pid) != self._session
        except OSError:
            return True


def has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def send_signal(target: int, number: int) -> None:
    """`os.kill` for a target that may have just ended, or changed its user."""
    with suppress(ProcessLookupError, PermissionError):
        os.kill(target, number)


def kill_descendants(spare: Container[int] = (), timeout: float = KILL_TIMEOUT) -> list[int]:
    """Kills until nothing is left, and returns what outlasted `timeout`. Reaps nothing.

    The caller must adopt orphans: that is why the last death always reaches it as SIGCHLD.
    """
    deadline = time.monotonic() + timeout
    with blocked([signal.SIGCHLD]):
        while has_children():
            running = [process.pid for process in descendants(spare)]
            for pid in running:
                send_signal(pid, signal.SIGKILL)
            remaining = deadline - time.monotonic()
            if remaining <= 0:
                return running
            # A process that forks and exits during a scan hides its child from that scan, so an
            # empty one counts only if nothing died meanwhile.
            died = signal.sigtimedwait([signal.SIGCHLD], remaining if running else 0)
            if not running and not died:
                break
        return []
