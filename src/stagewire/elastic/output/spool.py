"""Writing the agent's messages and events without ever waiting for whoever reads them.

A pager, a stalled log reader, Ctrl-S or a network disk can block a write for any time, while the
agent must go on restarting workers and obeying signals.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Callable

from stagewire.elastic.output.console import CONSOLE_PATIENCE, write_some
from stagewire.elastic.system.signals import start_thread

# Bytes that may wait. Beyond it the oldest go, since a job's last words say most.
_MOST_HELD = 1 << 22


class Spool:
    """Owns `descriptor`. `say` is told, from another thread, what could not be written."""

    def __init__(self, descriptor: int, what: str, where: str, say: Callable[[str], None]) -> None:
        self._descriptor, self._what, self._where, self._say = descriptor, what, where, say
        # Guards the fields below.
        self._changed = threading.Condition()
        self._waiting: deque[bytes] = deque()
        self._held = self._dropped = 0
        #: Since when the descriptor has taken nothing. None while nothing waits.
        self._stalled_since: float | None = None
        self._closed = False
        start_thread(self._run)

    def write(self, data: bytes) -> None:
        """Goes out in one piece if the descriptor allows, so that several agents can share it."""
        with self._changed:
            if self._closed:
                return
            self._waiting.append(data)
            self._held += len(data)
            while self._held > _MOST_HELD and len(self._waiting) > 1:
                self._held -= len(self._waiting.popleft())
                self._dropped += 1
            self._stalled_since = self._stalled_since or time.monotonic()
            self._changed.notify_all()

    def wait(self, timeout: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._stalled_since, timeout)

    def close(self) -> None:
        """Waits until all is written, unless the descriptor stalls."""
        with self._changed:
            while (since := self._stalled_since) and time.monotonic() < since + CONSOLE_PATIENCE:
                self.wait(since + CONSOLE_PATIENCE - time.monotonic())
        self._stop()

    def _stop(self) -> None:
        with self._changed:
            self._closed, self._stalled_since = True, None
            self._changed.notify_all()

    def _run(self) -> None:
        try:
            while data := memoryview(self._next()):
                while data := write_some(self._descriptor, data):
                    with self._changed:
                        self._stalled_since = None if self._closed else time.monotonic()
                with self._changed:
                    dropped, self._dropped = self._dropped, 0
                if dropped:
                    self._say(f"{dropped} {self._what} were dropped while {self._where} stalled")
        except OSError as error:  # A full disk or a terminal that has hung up must not end the job.
            self._say(f"no more {self._what} go to {self._where}: {error.strerror}")
            self._stop()
        os.close(self._descriptor)

    def _next(self) -> bytes:
        with self._changed:
            self._stalled_since = None
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._waiting or self._closed)
            if self._closed:
                return b""
            self._stalled_since = time.monotonic()
            self._held -= len(self._waiting[0])
            return self._waiting.popleft()
