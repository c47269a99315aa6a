"""The thread that carries on with a peer's transfers after their senders have returned."""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress

from stagewire.errors import ClosedError, DeviceError, PeerError
from stagewire.transport.gpu.device import spare_graph_captures
from stagewire.transport.gpu.waiting import pause_after

_log = logging.getLogger("stagewire")
_TICK = 5.0

Errand = Iterator[None]
"""It yields whenever it must wait, and never waits for a device itself."""


class Courier:
    """Errands of one line run in order. One that waits holds up no other line."""

    def __init__(self, tick: Callable[[], None], uses_gpu: Callable[[], bool]) -> None:
        self._tick, self._uses_gpu = tick, uses_gpu
        self._inbox: queue.SimpleQueue[tuple[Hashable, Errand] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="stagewire-gpu", daemon=True)
        self._thread.start()

    def run(self, line: Hashable, errand: Errand) -> None:
        self._inbox.put((line, errand))

    def stop(self) -> None:
        """Drop the errands that remain."""
        self._inbox.put(None)
        self._thread.join(1)

    def _work(self) -> None:
        lines: dict[Hashable, deque[Errand]] = {}
        progress = ticked = time.monotonic()
        spared = False
        while True:
            pause = pause_after(time.monotonic() - progress) if lines else _TICK
            with suppress(queue.Empty):
                while news := self._inbox.get(timeout=pause):
                    lines.setdefault(news[0], deque()).append(news[1])
                    progress, pause = time.monotonic(), 0
                return
            if not spared and (spared := self._uses_gpu()):
                with suppress(DeviceError):  # then the lane fails to open, and says why
                    spare_graph_captures()
            for line, errands in list(lines.items()):
                while errands and _advance(errands[0]):
                    errands.popleft()
                    progress = time.monotonic()
                if not errands:
                    del lines[line]
            if time.monotonic() - ticked >= _TICK:
                ticked = time.monotonic()
                with suppress(DeviceError):  # whoever uses the device next is told
                    self._tick()


def _advance(errand: Errand) -> bool:
    """Returns whether it has ended."""
    try:
        next(errand)
    except (StopIteration, PeerError, ClosedError):
        return True
    except Exception:
        _log.exception("a GPU transfer failed")
        return True
    return False
