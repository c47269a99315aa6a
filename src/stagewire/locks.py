"""Keeps Ctrl-C from leaving a lock held.

Python 3.14 runs signal handlers between a native `__enter__` and the block that it guards. One that
raises there skips `__exit__`, and every other thread then waits for the lock for ever.
"""

import sys
from typing import Any, cast

_BLOCKING = (True,)


class _Guarded:
    # `__exit__` is the lock's own, since handlers also run as a Python function starts.
    __slots__ = ("__exit__", "_acquire", "locked")

    def __init__(self, lock: Any) -> None:
        self._acquire, self.__exit__, self.locked = lock.acquire, lock.__exit__, lock.locked

    def __enter__(self) -> None:
        # Handlers get no turn after unpacking, nor when a Python function returns.
        (_,) = map(self._acquire, _BLOCKING)


def signal_safe[Lock](lock: Lock) -> Lock:
    """For a lock that the main thread takes. The result offers only `with` and `locked`."""
    return cast(Lock, _Guarded(lock)) if sys.version_info[:2] == (3, 14) else lock
