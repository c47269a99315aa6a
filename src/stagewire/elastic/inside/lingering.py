"""Keeping torch's store, which lives in rank 0, for as long as another rank may use it.

Under torchrun it lives in the agent, so scripts let rank 0 destroy its group and finish early.
Here rank 0 holds on to the store, and after a clean end its process waits for the other ranks.
Each of them shows that it still runs by an idle connection to the store, which even SIGKILL
closes. Its real connections would not do, since its forked children keep those open.
"""

import atexit
import os
import sys

from . import PULSE_VARIABLE
from .errors import ErrorReporter

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from socket import socket as Socket
    from types import FrameType
    from typing import Any

# Holds the client's port of each idle connection.
_PRESENT = "stagewire/present"
# Milliseconds after which rank 0 takes it that the others are not simply finishing too.
_TOGETHER = 500


class StoreHolder:
    def __init__(self, reporter: ErrorReporter) -> None:
        self._reporter, self._pid = reporter, os.getpid()
        self._is_installed = False
        # How often a group has been made, by port.
        self._uses: dict[int, int] = {}
        self._presence: list[Socket] = []
        # Rank 0's store, and the outermost frame of its script.
        self._store: Any = None
        self._script: FrameType | None = None
        atexit.register(self._at_exit)  # Ahead of the script's handlers, so it runs after them.
        os.register_at_fork(after_in_child=self._leave)
        self.find_spec()
        if not self._is_installed:
            sys.meta_path.insert(0, self)

    def find_spec(self, *_: object) -> None:
        """Finds no module, but is asked at each import, and so learns when torch has come."""
        module: Any = sys.modules.get("torch.distributed.distributed_c10d")
        if self._is_installed or not (meet := getattr(module, "rendezvous", None)):
            return

        def rendezvous(*arguments: "Any", **options: "Any") -> "Iterator[tuple[Any, int, int]]":
            for store, rank, size in meet(*arguments, **options):
                is_the_jobs = str(getattr(store, "port", "")) == os.environ.get("MASTER_PORT")
                if is_the_jobs and size > 1 and os.getpid() == self._pid:
                    store = self._hold(store, rank)
                yield store, rank, size

        module.rendezvous, self._is_installed = rendezvous, True

    def _hold(self, store: "Any", rank: int) -> "Any":
        import socket
        import threading

        from torch.distributed import PrefixStore  # type: ignore[attr-defined]

        if rank == 0:
            self._store = store
            self._script = sys._current_frames().get(threading.main_thread().ident or 0)
            while self._script and self._script.f_back:
                self._script = self._script.f_back
        else:
            self._leave()
            self._presence.append(socket.create_connection((store.host, store.port)))
            store.append(_PRESENT, f"{self._presence[0].getsockname()[1]} ")
        # A later group uses the same keys as the first, and must not find its values.
        uses = self._uses[store.port] = self._uses.get(store.port, 0) + 1
        return store if uses == 1 else PrefixStore(f"stagewire/{uses}", store)

    def _leave(self) -> None:
        while self._presence:
            self._presence.pop().close()

    def _at_exit(self) -> None:
        self._leave()
        store, script, self._store, self._script = self._store, self._script, None, None
        if store is None or os.getpid() != self._pid:
            return
        # Python tells exit handlers no status, and a failure must not wait.
        succeeded = self._reporter.exited_cleanly or (script and _has_returned(script))
        if succeeded and store.check([_PRESENT]):
            _await_others(store.port, set(map(int, store.get(_PRESENT).split())))


def _has_returned(frame: "FrameType") -> bool:
    from opcode import opname

    return opname[frame.f_code.co_code[frame.f_lasti]] in ("RETURN_VALUE", "RETURN_CONST")


def _await_others(port: int, idle_ports: set[int]) -> None:
    import select
    import signal
    import socket
    from contextlib import ExitStack, suppress

    if PULSE_VARIABLE in os.environ:
        from .pulse import TIME, open_pulse

        if (header := open_pulse()) is not None:
            header[TIME] = 0  # No deadline, as before the first report.
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        # The job is being stopped. Dying of that would lose what the script's open files hold.
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
        stack.callback(signal.signal, signal.SIGTERM, previous or signal.SIG_DFL)
        events, awaited, unrelated = select.poll(), 0, []
        for connection, near, far in _connections():
            stack.enter_context(connection)
            if near == port and far in idle_ports:
                events.register(connection, select.POLLRDHUP)
                awaited += 1
            elif port not in (near, far):
                unrelated.append(connection)
        # NCCL would take a hang-up on its own sockets for a fault.
        if sys.modules["torch"].cuda.is_initialized():
            unrelated = []
        while awaited:
            for descriptor, _ in (ready := events.poll(_TOGETHER if unrelated else None)):
                events.unregister(descriptor)
                awaited -= 1
            # A rank that waits for this one in a collective must fail, as it would at an exit.
            while unrelated and not ready:
                with suppress(OSError):
                    unrelated.pop().shutdown(socket.SHUT_WR)


def _connections() -> "Iterator[tuple[Socket, int, int]]":
    """A copy of each network connection of this process, with its near and far ports."""
    import socket

    for number in map(int, os.listdir("/proc/self/fd")):
        connection = None
        try:
            if number > 2 and os.readlink(f"/proc/self/fd/{number}").startswith("socket:"):
                connection = socket.socket(fileno=os.dup(number))
                if connection.family in (socket.AF_INET, socket.AF_INET6):
                    yield connection, connection.getsockname()[1], connection.getpeername()[1]
                    continue
        except OSError:  # It has closed meanwhile, or has no peer.
            pass
        if connection:
            connection.close()
