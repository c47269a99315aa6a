"""The agent's part: it keeps descriptors open for its workers, so their memory outlives them.

It never looks inside. A worker says hello, gets back what earlier workers of its local rank left,
and from then on sends only what is new. The socket is abstract, so both ends check the other's
user.
"""

import json
import os
import select
import shlex
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

from stagewire.elastic.system.descendants import send_signal
from stagewire.errors import StagewireError
from stagewire.linux import peer_of

#: The holder's name, and the worker's local rank.
VARIABLE = "STAGEWIRE_HOLDER"
_CALLED = "stagewire.launcher.called"
_LONGEST_MESSAGE = 1 << 18
_LONGEST_COMMAND = 2000
_MOST_DESCRIPTORS = 253  # Linux's limit for one message.


def own_command() -> str:
    """How this process was started, for a shell. Empty if that could not be run, or shown."""
    main = sys.modules["__main__"]
    # A notebook has no file, and `elastic.launch` starts its agent with files that will be gone.
    if not hasattr(main, "__file__") or getattr(main.__spec__, "name", "") == _CALLED:
        return ""
    is_script = os.access(sys.argv[0], os.X_OK) and not sys.argv[0].endswith(".py")
    command = shlex.join(sys.argv if is_script else sys.orig_argv)
    return command if len(command) <= _LONGEST_COMMAND else ""


def _send(peer: socket.socket, message: dict[str, Any], descriptors: Sequence[int] = ()) -> None:
    socket.send_fds(peer, [json.dumps(message).encode()], descriptors)


def _receive(peer: socket.socket) -> tuple[dict[str, Any], list[int]]:
    data, descriptors, _, _ = socket.recv_fds(peer, _LONGEST_MESSAGE, _MOST_DESCRIPTORS)
    if not data:
        raise ConnectionError("the other end has gone")
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return json.loads(data), descriptors


@dataclass
class _Locker:
    """What one `State` of one local rank has left."""

    memo: dict[str, Any] = field(default_factory=dict)
    descriptors: dict[str, int] = field(default_factory=dict)

    def drop(self, names: Sequence[str]) -> None:
        for name in self.descriptors.keys() & names:
            os.close(self.descriptors.pop(name))


@dataclass
class _Client:
    connection: socket.socket
    pid: int
    rank: int | None = None
    locker: _Locker = field(default_factory=_Locker)
    #: It answers SIGTERM only at its next commit.
    defers: bool = False


class Holder:
    def __init__(self) -> None:
        self._name = f"stagewire-holder-{os.urandom(8).hex()}"
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        self._listener.bind(f"\0{self._name}")
        self._listener.listen(socket.SOMAXCONN)
        self._events = select.epoll()
        self._events.register(self._listener, select.EPOLLIN)
        self._clients: dict[int, _Client] = {}
        self._lockers: dict[tuple[int, str], _Locker] = {}
        self._first_generation: int | None = None

    def fileno(self) -> int:
        return self._events.fileno()

    def environment(self, generation: int, rank: int) -> dict[str, str]:
        if self._first_generation is None:
            self._first_generation = generation
        return {VARIABLE: f"{self._name} {rank}"}

    @property
    def deferring(self) -> frozenset[int]:
        """The local ranks that would put off a SIGTERM until their next commit."""
        return frozenset(c.rank for c in self._clients.values() if c.defers and c.rank is not None)

    def ask_to_stop(self) -> None:
        """Signals those processes alone: a data loader's must live until that commit."""
        for pid in {client.pid for client in self._clients.values() if client.defers} - {0}:
            send_signal(pid, signal.SIGTERM)

    def serve(self) -> None:
        """Never blocks."""
        while ready := self._events.poll(0):
            for descriptor, _ in ready:
                if descriptor == self._listener.fileno():
                    self._accept()
                else:
                    self._hear(self._clients[descriptor])

    def close(self) -> None:
        for client in self._clients.values():
            client.connection.close()
        for locker in self._lockers.values():
            locker.drop(list(locker.descriptors))
        self._listener.close()
        self._events.close()

    def _accept(self) -> None:
        connection = self._listener.accept()[0]
        pid, user = peer_of(connection)
        if user != os.geteuid():
            connection.close()
            return
        connection.setblocking(False)
        self._clients[connection.fileno()] = _Client(connection, pid)
        self._events.register(connection, select.EPOLLIN)

    def _hear(self, client: _Client) -> None:
        try:
            self._obey(client, *_receive(client.connection))
        except OSError:
            self._events.unregister(client.connection)
            self._clients.pop(client.connection.fileno()).connection.close()

    def _obey(self, client: _Client, message: dict[str, Any], descriptors: list[int]) -> None:
        locker = client.locker
        match message:
            case {"rank": rank, "key": key}:
                client.rank = rank
                locker = client.locker = self._lockers.setdefault((rank, key), locker)
                welcome = {
                    "names": list(locker.descriptors),
                    "memo": locker.memo,
                    "first_generation": self._first_generation,
                    "command": own_command(),
                }
                _send(client.connection, welcome, list(locker.descriptors.values()))
            case {"keep": name}:
                locker.drop([name])
                locker.descriptors.update(zip([name], descriptors, strict=False))
            case {"drop": names}:
                locker.drop(names)
                _send(client.connection, {})
            case {"memo": memo}:
                locker.memo = memo
            case {"defers": defers}:
                client.defers = defers
                _send(client.connection, {})


class Holding:
    """A worker's end. With no agent it holds nothing, and all that it is given dies with it."""

    def __init__(self) -> None:
        self._connection: socket.socket | None = None
        #: The same for the workers of one agent, and empty without one.
        self.node = ""
        #: What earlier workers left. The descriptors are the caller's to close.
        self.descriptors: dict[str, int] = {}
        self.memo: dict[str, Any] = {}
        #: The first generation that the agent was in.
        self.first_generation = 0
        #: What started the job on this node, if that is known.
        self.command = "" if "RANK" in os.environ else own_command()

    @classmethod
    def connect(cls, key: str) -> Self:
        """For the `State` that `key` names in every generation."""
        self = cls()
        name, _, rank = os.environ.get(VARIABLE, "").partition(" ")
        if not name:
            return self
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            connection.connect(f"\0{name}")
            if peer_of(connection)[1] != os.geteuid():
                raise PermissionError("it runs as another user")
            _send(connection, {"rank": int(rank), "key": key})
            welcome, descriptors = _receive(connection)
        except OSError as error:
            connection.close()
            raise StagewireError(
                f"cannot reach the agent that is to hold this worker's state: {error}. To keep "
                f"state on the disk alone, unset {VARIABLE}"
            ) from None
        self._connection, self.node = connection, name
        self.descriptors = dict(zip(welcome["names"], descriptors, strict=True))
        self.memo, self.command = welcome["memo"], welcome["command"]
        self.first_generation = welcome["first_generation"]
        return self

    def keep(self, name: str, descriptor: int) -> None:
        self._tell({"keep": name}, [descriptor])

    def drop(self, names: Sequence[str]) -> None:
        """Returns once the agent has closed them."""
        self._ask({"drop": list(names)})

    def remember(self, **facts: Any) -> None:
        self.memo = self.memo | facts
        self._tell({"memo": self.memo})

    def defer(self, defers: bool) -> None:
        """Returns once the agent knows whether this process puts SIGTERM off."""
        self._ask({"defers": defers})

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _ask(self, message: dict[str, Any]) -> None:
        self._tell(message)
        if self._connection:
            with suppress(ConnectionError):
                _receive(self._connection)

    def _tell(self, message: dict[str, Any], descriptors: Sequence[int] = ()) -> None:
        if self._connection:
            with suppress(ConnectionError):  # The agent has died, and this process is next.
                _send(self._connection, message, descriptors)
