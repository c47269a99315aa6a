"""What a failed worker leaves behind to say why: its exception, or a count of memory kills."""

import json
import os
import re
from contextlib import suppress
from itertools import product

from stagewire.elastic.inside.errors import END, shorten
from stagewire.elastic.messages import Raised
from stagewire.linux import memory_cgroups

# How torch, gloo, NCCL and Stagewire say that another process has gone.
_ECHO = re.compile(
    r"^(\w+\.)*Peer(Died|Closed|Silent)Error\b"
    r"|^(\w+\.)*(RuntimeError|Dist\w+Error)\b.*"
    r"(Connection (closed|reset) by (remote )?peer|Broken pipe|Connection was likely closed"
    r"|remote process exited|ncclRemoteError)",
    re.DOTALL,
)


def _raised(rank: int, pid: int, error: str, traceback: str) -> Raised:
    error = error.strip()
    return Raised(rank, pid, traceback.rstrip(), error, echo=bool(_ECHO.search(error)))


class ErrorPipe:
    """The FIFO on which one worker's interpreter reports its uncaught exception."""

    def __init__(self, path: str) -> None:
        self.path = path
        os.mkfifo(path, 0o600)
        # Opened to write as well, so that it never reads as closed.
        self._descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        self._received = b""

    def fileno(self) -> int:
        return self._descriptor

    def read(self, rank: int, pid: int) -> Raised | None:
        """The report, once it is whole."""
        with suppress(BlockingIOError):
            while True:
                self._received += os.read(self._descriptor, 1 << 16)
        if self._received.count(END) < 2:
            return None
        error, traceback = (p.decode(errors="replace") for p in self._received.split(END)[:2])
        self._received = b""
        return _raised(rank, pid, error, traceback)

    def close(self) -> None:
        os.close(self._descriptor)
        with suppress(FileNotFoundError):  # A cleaner of old temporary files may have been here.
            os.unlink(self.path)


def recorded_error(path: str, rank: int, pid: int) -> Raised | None:
    """What torch's `@record` wrote to a worker's TORCHELASTIC_ERROR_FILE, if anything."""
    try:
        with open(path, "rb") as file:
            message = json.load(file)["message"]
        if not isinstance(message, dict):
            message = {"message": message}
        error = str(message["message"])
        traceback = str(message.get("extraInfo", {}).get("py_callstack", error))
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None  # The worker may have died writing it.
    return _raised(rank, pid, shorten(error), shorten(traceback))


def memory_kills(root: str = "/") -> int:
    """How many processes of this cgroup the kernel has killed for memory; zero if it is hidden."""
    for group, name in product(memory_cgroups(root), ("memory.events", "memory.oom_control")):
        with suppress(OSError), open(os.path.join(group, name)) as file:
            if count := re.search(r"^oom_kill (\d+)$", file.read(), re.MULTILINE):
                return int(count[1])
    return 0
