"""A worker's pulse file: a small header that it shares with the keeper, then any stack dumps."""

import _signal  # type: ignore[import-not-found]
import atexit
import faulthandler
import mmap
import os
import time

from . import PULSE_VARIABLE

#: The header is two doubles: the monotonic time of the last report, and the process to ask for
#: stacks, which under a wrapper is not the one that the keeper started.
TIME, PID, HEADER_BYTES = 0, 1, 16
#: Asks for stacks. A process with no handler for it, perhaps after an `exec`, is unharmed.
DUMP_SIGNAL: int = _signal.SIGURG
# Seconds that an exit may take on top of the deadline.
_EXIT_ALLOWANCE = 30.0


def map_header(descriptor: int) -> "memoryview[float]":
    return memoryview(mmap.mmap(descriptor, HEADER_BYTES)).cast("d")


def open_pulse() -> "memoryview[float] | None":
    """The header of this worker's file, if it has one. From now on it can dump its stacks."""
    try:
        descriptor = os.open(os.environ[PULSE_VARIABLE], os.O_RDWR | os.O_APPEND)
    except (KeyError, OSError):  # No deadline, or the variable was copied to another host.
        return None
    header = map_header(descriptor)
    if header[PID] and header[TIME]:
        os.close(descriptor)  # The worker is reporting already, and this is a child of it.
    else:
        # The handler is native, so it works while the interpreter is stuck holding its lock.
        faulthandler.register(DUMP_SIGNAL, descriptor, all_threads=True)
        header[PID] = os.getpid()
        atexit.register(_allow_for_exit, header)
    return header


def _allow_for_exit(header: "memoryview[float]") -> None:
    """Tearing torch down takes seconds, in which the script can no longer report."""
    if header[TIME] and header[PID] == os.getpid():
        header[TIME] = time.monotonic() + _EXIT_ALLOWANCE
