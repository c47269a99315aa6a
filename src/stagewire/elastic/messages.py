"""What the agent and its keeper tell each other, as lines of JSON on a socket pair.

One generation, in which rank 1 fails:

    agent   Start ---------------> Stop ----------------------------->
    keeper          Exited(1) ---^        [Overdue]  Exited(0)  Cleared

`Cleared` answers the generation's first `Stop` or `Kill`, once, and no `Exited` follows it.
"""

import json
import socket
from contextlib import suppress
from dataclasses import dataclass
from typing import get_args


@dataclass(frozen=True)
class Start:
    command: list[str]
    environment: dict[str, str]
    #: One entry for each rank, laid over `environment`.
    overrides: list[dict[str, str]]


@dataclass(frozen=True)
class Forward:
    signal: int


@dataclass(frozen=True)
class Stop:
    """Send `signal`, and kill whatever is left after `grace` seconds."""

    signal: int
    grace: float


@dataclass(frozen=True)
class Kill:
    """Kill everything now."""


@dataclass(frozen=True)
class StartFailed:
    reason: str


@dataclass(frozen=True)
class Exited:
    rank: int
    pid: int
    #: The exit code, or minus the number of the signal that killed the worker.
    status: int


@dataclass(frozen=True)
class Signalled:
    """The keeper got a stop signal, perhaps from a worker that signalled its parent."""

    signal: int


@dataclass(frozen=True)
class Overdue:
    """The grace period is over, and the keeper is killing what is left."""


@dataclass(frozen=True)
class Cleared:
    """Every process of the generation is gone, except for those that SIGKILL could not end."""

    survivors: list[int]


Message = Start | Forward | Stop | Kill | StartFailed | Exited | Signalled | Overdue | Cleared
_KINDS = {kind.__name__: kind for kind in get_args(Message)}


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._partial = b""

    def fileno(self) -> int:
        return self._connection.fileno()

    def send(self, message: Message) -> None:
        line = json.dumps([type(message).__name__, vars(message)]) + "\n"
        with suppress(ConnectionError):  # `receive` is the one place that reports a lost peer.
            self._connection.sendall(line.encode(), socket.MSG_NOSIGNAL)

    def receive(self) -> list[Message]:
        """The messages that have arrived. Never blocks; raises `EOFError` if the peer has gone."""
        try:
            data = self._connection.recv(1 << 16, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return []
        except ConnectionError:
            data = b""
        if not data:
            raise EOFError
        *lines, self._partial = (self._partial + data).split(b"\n")
        return [_KINDS[kind](**fields) for kind, fields in map(json.loads, lines)]

    def close(self) -> None:
        self._connection.close()
