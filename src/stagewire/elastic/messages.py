"""What the agent and its keeper tell each other, as lines of JSON on a socket pair.

One generation, in which rank 1 raises:

    agent   [Prepare] Start ------------------------------> Stop ---------------------------->
    keeper                Started.. Raised(1) Exited(1) ---^      [Overdue] Exited(0) Cleared

`Cleared` follows the generation's first `Stop`, `Kill` or `Fenced`, once, and no report on a worker
follows it. Every `rank` here is a local one: an index into `Start.overrides`. Reports come in the
order that things happened on this node, so the first `Raised`, `Stuck` or failed `Exited` is the
cause, unless it is an echo. The keeper stops nothing until it is told to, or the lease runs out.
"""

import json
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from stagewire.elastic.options import Output, Program, Streams, WorkerOptions


@dataclass(frozen=True)
class Prepare:
    """Start importing now, while the rendezvous forms. Optional, and never answered.

    `environment` is `Start.environment` as far as it is known. What a rendezvous decides (ranks,
    sizes, MASTER_*, TORCHELASTIC_*, STAGEWIRE_*) may be missing or change. If anything else
    differs at `Start`, such as OMP_NUM_THREADS, the importing starts again.
    """

    program: Program
    environment: dict[str, str]
    options: WorkerOptions = field(default_factory=WorkerOptions)


@dataclass(frozen=True)
class Start:
    """Start a generation. The one before it must have been `Cleared`.

    Output is tagged with each worker's RANK and ROLE_NAME, as its environment gives them.
    """

    program: Program
    environment: dict[str, str]
    #: One entry for each rank, laid over `environment`.
    overrides: list[dict[str, str]]
    options: WorkerOptions = field(default_factory=WorkerOptions)
    #: Names the directory of this generation's log files.
    attempt: int = 0


@dataclass(frozen=True)
class Replace:
    """Start `rank` again, after its `Exited`, while the others run on.

    What it left behind is killed first, and its log files are appended to. Ignored after `Stop`.
    """

    rank: int
    #: Laid over the environment that the rank had at `Start`.
    overrides: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class KillWorker:
    """Kill one rank, such as a stuck one, if it still runs. Its `Exited` follows as usual."""

    rank: int


@dataclass(frozen=True)
class Forward:
    """Signal the workers. A SIGUSR1 or SIGUSR2 that finds none waits for the next."""

    signal: int


@dataclass(frozen=True)
class Stop:
    """Send `signal`, and kill whatever is left after `grace` seconds."""

    signal: int
    grace: float
    #: Ranks that the agent signals itself. Their children get SIGTERM once all workers have ended.
    spared: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Kill:
    """Kill everything now."""


@dataclass(frozen=True)
class StartFailed:
    """A worker could not be started. Those that were still need a `Stop` or `Kill`."""

    reason: str


@dataclass(frozen=True)
class Started:
    """A worker runs. A rank that is stopped before it could start has no `Exited` either."""

    rank: int
    pid: int
    warm: bool


@dataclass(frozen=True)
class Raised:
    """An exception has ended a worker's script, though its process may take long to exit.

    It comes at most once for a process, ahead of its `Exited` and of any later failure. What
    torch's `@record` wrote to TORCHELASTIC_ERROR_FILE is reported in the same way.
    """

    rank: int
    pid: int
    #: As Python prints it, in several lines. It may hold any character.
    traceback: str
    #: The type and the message alone.
    error: str
    #: The error only says that a peer has gone, so any other failure is a likelier cause.
    echo: bool = False


#: From the likeliest culprit to the least likely.
State = Literal["suspended", "stuck", "waiting", "reporting"]


@dataclass(frozen=True)
class Stall:
    """One worker, as it was when a progress deadline passed."""

    rank: int
    pid: int
    #: Seconds since its last report.
    silence: float
    #: "waiting" is inside a collective or a remote call, so probably for another worker.
    #: "reporting" has kept the deadline, or has none yet.
    state: State
    #: The Python stack of each thread; empty if the worker could not give them.
    stacks: str


@dataclass(frozen=True)
class Stuck:
    """A progress deadline has passed. A culprit is not named again until it has reported."""

    #: Every running worker, the likeliest culprit first. If that one is "waiting", the cause is
    #: probably on another node.
    workers: list[Stall]


@dataclass(frozen=True)
class Notice:
    """One line for the user, such as why workers start cold. It may come at any time."""

    text: str


@dataclass(frozen=True)
class Exited:
    rank: int
    pid: int
    #: The exit code, or minus the number of the signal that killed the worker.
    status: int
    #: The kernel's count of memory kills in this cgroup rose as the worker was killed.
    out_of_memory: bool = False


@dataclass(frozen=True)
class Signalled:
    """The keeper got a stop signal, perhaps from a worker that signalled its parent."""

    signal: int


@dataclass(frozen=True)
class Overdue:
    """The grace period is over, and the keeper is killing what is left."""


@dataclass(frozen=True)
class Fenced:
    """The lease has run out, and the keeper is killing everything. It comes before those exits."""


@dataclass(frozen=True)
class Cleared:
    """Every process of the generation is gone, except for those that SIGKILL could not end."""

    survivors: list[int]


Command = Prepare | Start | Replace | KillWorker | Forward | Stop | Kill
_Ending = Overdue | Fenced | Cleared
Report = StartFailed | Started | Raised | Stuck | Notice | Exited | Signalled | _Ending
Message = Command | Report

_PARTS = (Program, WorkerOptions, Output, Streams, Stall)
_KINDS = {kind.__name__: kind for kind in (*get_args(Message), *_PARTS)}
# No environment variable can have this name.
_KIND = "="


def _encode(value: object) -> dict[str, Any]:
    return {_KIND: type(value).__name__, **vars(value)}


def _decode(fields: dict[str, Any]) -> Any:
    return _KINDS[fields.pop(_KIND)](**fields) if _KIND in fields else fields


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._partial = b""

    def fileno(self) -> int:
        return self._connection.fileno()

    def send(self, message: Message) -> None:
        line = json.dumps(message, default=_encode) + "\n"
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
        return [json.loads(line, object_hook=_decode) for line in lines]

    def close(self) -> None:
        self._connection.close()
