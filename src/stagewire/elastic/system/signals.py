"""Signals as events on a descriptor, so that one `poll` waits for them and for sockets.

A handler that acted, or raised `KeyboardInterrupt`, could cut into any line of a clean-up.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Self

#: These end the job.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
#: These reach the workers and leave the job running. Schedulers send them to ask for a checkpoint.
NOTICE_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)


def job_signals() -> list[signal.Signals]:
    """The signals to catch for the workers: all of the above, but not SIGHUP under `nohup`."""
    numbers = [*STOP_SIGNALS, *NOTICE_SIGNALS]
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        numbers.remove(signal.SIGHUP)
    return numbers


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:  # Most real-time signals have no name.
        return f"signal {number}"


@contextmanager
def blocked(numbers: Iterable[int] | None = None) -> Iterator[None]:
    """Holds these signals back, or all. A thread that is started meanwhile never takes them."""
    held = signal.valid_signals() if numbers is None else numbers
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, held)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def start_thread(target: Callable[[], None], name: str | None = None) -> threading.Thread:
    """Starts a thread that takes no signals, since the main one waits for them."""
    thread = threading.Thread(target=target, name=name, daemon=True)
    with blocked():
        thread.start()
    return thread


class SignalInbox:
    """Queues the given signals while it is entered. For the main thread only."""

    def __init__(self, numbers: Iterable[signal.Signals]) -> None:
        self._numbers = tuple(numbers)

    def __enter__(self) -> Self:
        self._reader, self._writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._old_wakeup = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        # The interpreter writes to the pipe only for signals that have a Python handler.
        self._old_handlers = {n: signal.signal(n, lambda *_: None) for n in self._numbers}
        self._old_mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, self._numbers)
        return self

    def __exit__(self, *_: object) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._old_mask)
        for number, handler in self._old_handlers.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(self._old_wakeup)
        os.close(self._reader)
        os.close(self._writer)

    def fileno(self) -> int:
        return self._reader

    def take(self) -> list[int]:
        """The signals that have arrived since the last call. Never blocks."""
        try:
            return [number for number in os.read(self._reader, 4096) if number in self._numbers]
        except BlockingIOError:
            return []
