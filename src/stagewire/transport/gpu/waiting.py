"""Waiting for what announces nothing: an event, a word in shared memory, a slot."""

import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from stagewire import cuda
from stagewire._native import Link, begin_blocking, end_blocking
from stagewire.errors import CallTimeoutError, DeviceError

_SPIN = 1e-3  # a card takes some 0.2 ms to turn from one process to another
_LONGEST_PAUSE = 1e-3


def pause_after(waited: float) -> float:
    """Spins at first. Later it returns a time to sleep, which adds a tenth at most to the wait."""
    if waited < _SPIN:
        os.sched_yield()
        return 0
    return min(waited / 10, _LONGEST_PAUSE)


def soon(ready: Callable[[], object], patience: float = _SPIN) -> bool:
    start = time.monotonic()
    while not ready():
        if (waited := time.monotonic() - start) >= patience:
            return False
        if pause := pause_after(waited):
            time.sleep(pause)
    return True


def wait_for(ready: Callable[[], object], link: Link, what: str, timeout: float = math.inf) -> None:
    """Raises the link's failure if that comes first. A handler that waits here leaves its place."""
    if soon(ready):
        return
    begin_blocking()
    try:
        in_time = soon(lambda: ready() or link.failure(), timeout)
    finally:
        end_blocking()
    if not in_time:
        raise CallTimeoutError(f"timed out after {timeout:g} s, waiting for {what}")
    if (failure := link.failure()) and not ready():
        raise failure


def patience_to_close() -> float:
    """How long to wait before leaving memory allocated. An ending process frees it anyway."""
    return 60.0 if threading.main_thread().is_alive() else 0.5


def spare_captures_if_loaded() -> bool:
    """For a thread of ours, which may run during a capture. Returns whether CUDA is in use."""
    if loaded := cuda.is_loaded():
        with suppress(DeviceError):  # whatever uses the device next fails too, and says why
            cuda.spare_graph_captures()
    return loaded


def in_background(work: Callable[..., object], *arguments: object) -> threading.Thread | None:
    """For rare work that may wait for the whole device, as freeing memory does."""

    def run() -> None:
        spare_captures_if_loaded()
        work(*arguments)

    thread = threading.Thread(target=run, name="stagewire-gpu", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # the interpreter is ending, or the system has no more threads
        work(*arguments)
        return None
    return thread
