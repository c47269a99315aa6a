"""The thread that carries on with a peer's transfers after their senders have returned."""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress

from stagewire.errors import ClosedError, DeviceError, PeerError
from stagewire.transport.gpu.waiting import pause_after, spare_captures_if_loaded

_log = logging.getLogger("stagewire")
_TICK = 5.0

Task = Iterator[None]
"""It yields whenever it must wait, and never waits for a device itself."""


class ProgressThread:
    """Tasks of one line run in order. One that waits holds up no other line."""

    def __init__(self, tick: Callable[[], None]) -> None:
        self._tick = tick
        self._inbox: queue.SimpleQueue[tuple[Hashable, Task] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="stagewire-gpu", daemon=True)
        self._thread.start()

    def run(self, line: Hashable, task: Task) -> None:
        self._inbox.put((line, task))

    def stop(self) -> None:
        """Drop the tasks that remain."""
        self._inbox.put(None)
        self._thread.join(1)

    def _work(self) -> None:
        lines: dict[Hashable, deque[Task]] = {}
        progress = ticked = time.monotonic()
        spared = False
        while True:
            pause = pause_after(time.monotonic() - progress) if lines else _TICK
            with suppress(queue.Empty):
                while news := self._inbox.get(timeout=pause):
                    lines.setdefault(news[0], deque()).append(news[1])
                    progress, pause = time.monotonic(), 0
                return
            spared = spared or spare_captures_if_loaded()
            for line, tasks in list(lines.items()):
                while tasks and _advance(tasks[0]):
                    tasks.popleft()
                    progress = time.monotonic()
                if not tasks:
                    del lines[line]
            if time.monotonic() - ticked >= _TICK:
                ticked = time.monotonic()
                with suppress(DeviceError):  # whoever uses the device next is told
                    self._tick()


def _advance(task: Task) -> bool:
    """Returns whether it has ended."""
    try:
        next(task)
    except (StopIteration, PeerError, ClosedError):
        return True
    except Exception:
        _log.exception("a GPU transfer failed")
        return True
    return False
