"""The process controls of Linux that Python lacks, or lacks in some builds."""

import ctypes
import os
import signal

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_SYS_PIDFD_OPEN = 434

_libc = ctypes.CDLL(None, use_errno=True)


def _prctl(option: int, value: int) -> None:
    if _libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))) != 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))


def adopt_orphans(enabled: bool = True) -> None:
    """Makes this process, rather than init, the parent of descendants that lose theirs."""
    _prctl(_PR_SET_CHILD_SUBREAPER, enabled)


def die_with(parent: int) -> None:
    """Has the kernel kill this process when its parent ends. The setting survives `exec`."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # It ended before the setting took hold.
        signal.raise_signal(signal.SIGKILL)


def open_pidfd(pid: int) -> int | None:
    """A descriptor that turns readable when `pid` ends, if the kernel offers one."""
    descriptor: int = _libc.syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0)))
    return descriptor if descriptor >= 0 else None
