"""Holds a SIGUSR1 or SIGUSR2 that found no worker, until one can handle it.

A scheduler sends its notice once, perhaps during a restart. A worker that got it before its script
had set a handler would die of it.
"""

import time
from collections.abc import Iterable, Mapping

from stagewire.elastic.system.descendants import descendants, send_signal

# Seconds between looks, which grow because a script may never set a handler.
_PAUSES = 0.05, 5.0


class Postponed:
    def __init__(self) -> None:
        #: Pairs of a local rank and a signal.
        self._owed: set[tuple[int, int]] = set()
        self._pause = 0.0
        self.wake_at: float | None = None

    def add(self, ranks: Iterable[int], numbers: Iterable[int]) -> None:
        self._owed.update((rank, number) for rank in ranks for number in numbers)
        self._pause = _PAUSES[0]
        self.wake_at = time.monotonic() if self._owed else None

    def deliver(self, groups: Mapping[int, int]) -> None:
        """`groups` has the process group of each rank that has started."""
        if self.wake_at is None or time.monotonic() < self.wake_at:
            return
        ranks = {group: rank for rank, group in groups.items()}
        # Parents come first, so a script gets it rather than the children that inherit its handler.
        for process in descendants():
            for rank, number in list(self._owed):
                if ranks.get(process.group) == rank and process.handles(number):
                    send_signal(process.pid, number)
                    self._owed.remove((rank, number))
        self._pause = min(1.2 * self._pause, _PAUSES[1])
        self.wake_at = time.monotonic() + self._pause if self._owed else None
