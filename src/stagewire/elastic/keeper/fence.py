"""Kills this node's workers when its lease runs out, so that two groups never run together.

The rendezvous moves a `Deadline` forward with each heartbeat that is answered. The fence waits for
it in a thread of the keeper that does nothing else. So the workers die in time even if the agent is
suspended or broken, or the keeper's own loop waits for a disk. The agent's death counts as the
lease's end, since the embedded service misses a closed connection sooner.
"""

import os
import select
import signal
import threading
from collections.abc import Callable, Container

from stagewire.elastic.system.clock import Deadline
from stagewire.elastic.system.descendants import descendants, send_signal
from stagewire.elastic.system.signals import start_thread

# Seconds between sweeps, which go on until the keeper's loop has ended the generation.
_SWEEP = 0.05


class Fence:
    """Readable once it has closed, until `release`."""

    def __init__(self, lease: Deadline, agent: int) -> None:
        self._lease, self._agent = lease, agent
        self._bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        # Guards the fields below. A sweep holds it, so that none reaches into the next generation.
        self._changed = threading.Condition()
        self._spared: Callable[[], Container[int]] | None = None
        self._closed = False
        start_thread(self._run)

    def fileno(self) -> int:
        return self._bell

    def guard(self, spared: Callable[[], Container[int]]) -> None:
        """From now on, every process below this one depends on the lease, but for `spared()`."""
        with self._changed:
            self._spared = spared
            self._changed.notify()

    def release(self) -> None:
        with self._changed:
            if self._closed:
                os.eventfd_read(self._bell)
            self._spared, self._closed = None, False

    @property
    def closed(self) -> bool:
        """True before the first kill, and whatever becomes of the lease afterwards."""
        with self._changed:
            if self._spared and self._lease.passed:
                self._close()
            return self._closed

    def _close(self) -> None:
        self._closed = True
        os.eventfd_write(self._bell, 1)

    def _run(self) -> None:
        ends = select.poll()
        ends.register(self._lease, select.POLLIN)
        ends.register(self._agent, select.POLLRDHUP)
        while True:
            ends.poll()
            with self._changed:
                self._changed.wait_for(lambda: self._spared)
                if ends.poll(0):
                    self._close()
                while self._closed and self._spared:
                    for process in descendants(self._spared()):
                        send_signal(process.pid, signal.SIGKILL)
                    self._changed.wait(_SWEEP)
