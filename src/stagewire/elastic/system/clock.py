"""The clock that leases are measured on, and a deadline on it that two processes can share.

`time.monotonic` stands still while the machine is suspended, but the other nodes' clocks do not.
"""

import math
import os
import select
import time

from stagewire import linux

# `poll` and `epoll` count milliseconds in an int.
_LONGEST_WAIT = 86400.0


def now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def wait_for(deadline: float, now: float) -> float:
    """The seconds to sleep towards `deadline`, which may be past or infinite."""
    return min(max(deadline - now, 0), _LONGEST_WAIT)


class Deadline:
    """Readable from the time that it is set to. The kernel holds it, so a fork shares it."""

    def __init__(self) -> None:
        self._timer = linux.open_timer(time.CLOCK_BOOTTIME)

    def fileno(self) -> int:
        return self._timer

    def set(self, when: float) -> None:
        """`when` is a time of `now`, or infinity for never. Never blocks."""
        linux.set_timer(self._timer, 0 if when == math.inf else max(int(max(when, 0) * 1e9), 1))

    @property
    def passed(self) -> bool:
        timer = select.poll()
        timer.register(self._timer, select.POLLIN)
        return bool(timer.poll(0))

    def close(self) -> None:
        os.close(self._timer)
