"""Forking a template, and making each fork what a newly started worker would have been."""

import atexit
import ctypes
import gc
import os
import signal
import socket
import sys
from collections.abc import Mapping
from contextlib import suppress

from . import TEMPLATE_VARIABLE, wire
from .store import dial_promptly

_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_GET_NAME = 1, 15, 16
_libc = ctypes.CDLL(None)


class ProcessTitle:
    """What `top` and /proc/PID/environ show, by which people tell the ranks apart."""

    def __init__(self) -> None:
        self._name = ctypes.create_string_buffer(16)
        _libc.prctl(_PR_GET_NAME, self._name)
        _libc.prctl(_PR_SET_NAME, b"stagewire-warm")
        # The kernel shows the memory that held the environment at `exec`, whatever is set later.
        _libc.getenv.restype = ctypes.c_void_p
        prefix = len(TEMPLATE_VARIABLE) + 1
        self._address = _libc.getenv(TEMPLATE_VARIABLE.encode()) - prefix
        self._room = prefix + len(os.environ[TEMPLATE_VARIABLE])

    def show_worker(self, variables: Mapping[str, str | None]) -> None:
        _libc.prctl(_PR_SET_NAME, self._name)
        entries = [f"{name}={value}" for name, value in variables.items() if value is not None]
        text = os.fsencode("\0".join([*entries, f"{TEMPLATE_VARIABLE}="]))
        ctypes.memmove(self._address, text.ljust(self._room), self._room)


def flush_c_streams() -> None:
    _libc.fflush(None)


def fork_orphans(sockets: list[int]) -> list[int] | socket.socket:
    """Forks once for each socket. Returns the ids here, and in each fork its socket.

    By the time that it returns here, every fork leads a session and has been adopted.
    """
    reader, writer = os.pipe()
    if (go_between := os.fork()) == 0:
        os.close(reader)
        for index, own in enumerate(sockets):
            if (pid := os.fork()) == 0:
                os.setsid()
                for descriptor in (writer, *sockets[index + 1 :]):
                    os.close(descriptor)
                os.set_inheritable(own, False)
                return socket.socket(fileno=own)
            os.close(own)
            os.write(writer, b"%d " % pid)
        os._exit(0)
    for descriptor in (writer, *sockets):
        os.close(descriptor)
    with open(reader, "rb") as file:
        pids = [int(pid) for pid in file.read().split()]
    os.waitpid(go_between, 0)
    if len(pids) < len(sockets):
        raise ChildProcessError("the template could not fork")
    return pids


def become_worker(keeper: socket.socket, title: ProcessTitle, output: dict[int, bytes]) -> None:
    """Waits until the keeper has a use for this fork."""
    _reseed()
    dial_promptly()
    # `__main__` is among the frozen objects. Unless it is collected, its open files lose data.
    atexit.register(gc.unfreeze)
    with keeper:
        assignment, streams = wire.receive(keeper)
    if not assignment:
        os._exit(0)
    parent, variables, arguments = assignment
    _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)
    title.show_worker(variables)
    for target, stream in enumerate(streams, 1):
        os.dup2(stream, target)
        os.close(stream)
        with suppress(OSError), open(target, "wb", closefd=False) as file:
            file.write(output.get(target, b""))
    for variable, value in variables.items():
        if value is None:
            os.environ.pop(variable, None)
        else:
            os.environ[variable] = value
    if arguments is not None:
        sys.argv[1:] = arguments
    # Python remembers which directories on its path did not exist, and one may exist by now.
    for path in [path for path, finder in sys.path_importer_cache.items() if finder is None]:
        del sys.path_importer_cache[path]


def _reseed() -> None:
    """Python does this for `random` at every fork. These libraries do not."""
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed()
    if torch := sys.modules.get("torch.random"):
        torch.default_generator.seed()  # `torch.seed` would also queue that seed for every GPU.
    if processes := sys.modules.get("multiprocessing.process"):
        processes.current_process().authkey = os.urandom(32)
