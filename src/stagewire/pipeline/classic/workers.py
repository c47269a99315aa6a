"""The threads that run a `Pipe`'s devices. They start on first use and end with their owner.

They outlive a batch because torch keeps thread pools and convolution plans by thread.
"""

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any

import torch

from stagewire.locks import signal_safe

Job = Callable[[], None]

# A thread that is inside torch when the interpreter ends aborts the process, so exit waits for a
# layer that is still running after Ctrl-C. It does not wait for one that is stuck.
_EXIT_WAIT_SECONDS = 2.0


class Workers:
    def __init__(self) -> None:
        self._queues: list[SimpleQueue[Job | None]] = []
        self._process = os.getpid()
        self._lock = signal_safe(threading.Lock())

    def start(self, jobs: Sequence[Job]) -> None:
        """Give the nth job, which must not raise, to the nth thread."""
        if self._process != os.getpid():  # Threads do not survive a fork.
            self._queues, self._process, self._lock = [], os.getpid(), signal_safe(threading.Lock())
        # A batch's jobs wait for each other, so all threads must see batches in the same order.
        with self._lock:
            while len(self._queues) < len(jobs):
                queue: SimpleQueue[Job | None] = SimpleQueue()
                thread = threading.Thread(
                    target=_serve, args=(queue,), name="stagewire-pipe", daemon=True
                )
                weakref.finalize(self, _stop, queue, thread)
                thread.start()
                self._queues.append(queue)
            for queue, job in zip(self._queues, jobs, strict=False):
                queue.put(job)

    def __reduce__(self) -> Any:
        return Workers, ()


def _serve(queue: SimpleQueue[Job | None]) -> None:
    while (job := queue.get()) is not None:
        torch.init_num_threads()  # A thread's BLAS ignores `set_num_threads` until it does this.
        job()
        del job  # An idle thread must not keep the last batch alive.


def _stop(queue: SimpleQueue[Job | None], thread: threading.Thread) -> None:
    queue.put(None)
    if thread.is_alive() and thread is not threading.current_thread():
        thread.join(_EXIT_WAIT_SECONDS)
