"""The threads that read an endpoint's links and run its tasks.

The native scheduler decides which thread does what, and when one more is needed.
"""

import ctypes
import logging
import threading
import time
from collections.abc import Callable

from stagewire._native import Endpoint, Parcel

_log = logging.getLogger("stagewire")


def make_exit(thread: threading.Thread) -> None:
    """Raise SystemExit in `thread`.

    A thread that returns from one of torch's operators after the interpreter has ended aborts the
    process.
    """
    ident = ctypes.c_ulong(thread.ident or 0)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(SystemExit))


class Workers:
    def __init__(self, endpoint: Endpoint, run: Callable[[Parcel], None]) -> None:
        self._endpoint = endpoint
        self._run = run
        self._threads: set[threading.Thread] = set()
        self._start_thread()

    def join(self, patience: float) -> bool:
        """Wait a while for the threads of a stopped endpoint. Returns whether all have ended."""
        deadline = time.monotonic() + patience
        # One that was just starting may appear while the others end.
        while others := self._threads - {threading.current_thread()}:
            if (left := deadline - time.monotonic()) <= 0:
                break
            others.pop().join(left)
        return not self._threads

    def cancel(self) -> None:
        """End the handlers that still run."""
        for thread in self._threads - {threading.current_thread()}:
            make_exit(thread)

    def _start_thread(self) -> None:
        threading.Thread(target=self._work, name="stagewire-worker", daemon=True).start()

    def _work(self) -> None:
        endpoint, run = self._endpoint, self._run
        next_task, claim_spare = endpoint.next_task, endpoint.claim_spare
        self._threads.add(threading.current_thread())
        try:
            task = next_task(False)
            while task is not None:
                if claim_spare():
                    self._start_spare()
                try:
                    run(task)
                except Exception:
                    _log.exception("a task failed inside Stagewire")
                del task  # its tensors must not wait here for the next one
                task = next_task(True)
        finally:
            self._threads.discard(threading.current_thread())
            if not endpoint.inherited:
                endpoint.retire()

    def _start_spare(self) -> None:
        try:
            self._start_thread()
        except RuntimeError:  # the system's limit; the threads that exist carry on
            self._endpoint.spare_failed()
