"""Chooses a link's channel by trying it.

Two workers share memory exactly if one can hand the other a descriptor and that one can map it.
Host names say nothing about this: containers share and hide them at will.
"""

import hmac
import os
import socket
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from stagewire._native import Endpoint, Link, SharedMemory
from stagewire.errors import JoinError
from stagewire.transport.handshake import Connection

SHARED, TCP = "shm", "tcp"
IPC, NCCL, STAGING = "ipc", "nccl", "staging"  # for GPU arrays; see `gpu`
_FAMILIES = frozenset({SHARED, TCP}), frozenset({IPC, NCCL, STAGING})
_LARGEST_ARENA = 64 << 30


@dataclass(frozen=True)
class Choice:
    link: Link
    channel: str
    reason: str  # why no faster channel was chosen; empty for the fastest
    address: str = "127.0.0.1"  # this end's, on the connection that the link was made from


def allowed_channels() -> frozenset[str]:
    """Naming a channel of one family leaves the other family whole."""
    text = os.environ.get("STAGEWIRE_CHANNELS", "")
    names = frozenset(text.lower().replace(",", " ").split())
    if unknown := names.difference(*_FAMILIES):
        raise ValueError(
            f"STAGEWIRE_CHANNELS names {min(unknown)!r}; the channels are {SHARED} and {TCP}, "
            f"and for GPUs {IPC}, {NCCL} and {STAGING}"
        )
    return frozenset().union(*(names & family or family for family in _FAMILIES))


def arena_bytes() -> int:
    text = os.environ.get("STAGEWIRE_SHM_BYTES", "").strip()
    if text and not text.isdecimal():
        raise ValueError(f"STAGEWIRE_SHM_BYTES must be a whole number of bytes, not {text!r}")
    return min(int(text or _LARGEST_ARENA), _LARGEST_ARENA)


def _create_memory() -> SharedMemory:
    if SHARED not in allowed_channels():
        raise PermissionError("STAGEWIRE_CHANNELS excludes it")
    return SharedMemory.create(arena_bytes())


class _Trial:
    """One side's steps towards shared memory. Each raises `OSError` if it cannot be done."""

    socket: "socket.socket"

    def __init__(self, key: bytes, resources: ExitStack) -> None:
        # Both ends derive these from the handshake, so nobody else can guess or overhear them.
        self._address = b"\0stagewire-" + hmac.digest(key, b"address", "sha256")[:16].hex().encode()
        self._token = hmac.digest(key, b"token", "sha256")
        self._resources = resources

    def listen(self) -> None:
        self._prepare()
        self.socket.bind(self._address)
        self.socket.listen()

    def connect(self) -> None:
        self._prepare()
        try:
            self.socket.connect(self._address)
        except ConnectionRefusedError:
            raise OSError("the two are on different hosts, or network namespaces") from None
        self._give()

    def accept(self) -> None:
        # The peer's connection is already queued, perhaps behind those of strangers.
        listener = self.socket
        while True:
            self.socket = self._resources.enter_context(listener.accept()[0])
            self.socket.setblocking(False)
            try:
                self.take()
                break
            except (BlockingIOError, ConnectionError):
                self.socket.close()
        self._give()

    def take(self) -> None:
        token, descriptors, _, _ = socket.recv_fds(self.socket, len(self._token), 2)
        for descriptor in descriptors:
            self._resources.callback(os.close, descriptor)
        if not hmac.compare_digest(token, self._token):
            raise ConnectionError("a stranger answered on the local socket")
        if len(descriptors) != 2:
            raise OSError("descriptors could not be passed; is `ulimit -n` too low?")
        self.into = SharedMemory.attach(*descriptors)

    def _prepare(self) -> None:
        self.out = _create_memory()
        self.socket = self._resources.enter_context(socket.socket(socket.AF_UNIX))
        self.socket.setblocking(False)

    def _give(self) -> None:
        socket.send_fds(self.socket, [self._token], self.out.descriptors)


def _take_turns(
    connection: Connection, steps: list[Callable[[], None]], dialled: bool, me: str
) -> str:
    """Run every other step, telling the peer how each went. Returns the first failure."""
    reason = ""
    for number, step in enumerate(steps):
        if number % 2 == dialled:
            try:
                step()
            except OSError as error:
                reason = f"no shared memory at {me}: {error.strerror or error}"
            connection.send(reason)
        else:
            reason = connection.receive()
        if reason:
            break
    return reason


def negotiate(
    endpoint: Endpoint, connection: Connection, me: str, peer: str, dialled: bool
) -> Choice:
    """Turn the connection into a link, on the fastest channel that works. It is used up."""
    with ExitStack() as resources:
        resources.callback(connection.close)
        address = connection.socket.getsockname()[0]
        trial = _Trial(connection.key, resources)
        steps = [trial.listen, trial.connect, trial.accept, trial.take]
        reason = _take_turns(connection, steps, dialled, me)
        if not reason:
            link = endpoint.add_shared_link(peer, trial.socket.fileno(), trial.out, trial.into)
            return Choice(link, SHARED, "", address)
        ours = TCP in allowed_channels()
        connection.send(ours)
        if not connection.receive() or not ours:
            raise JoinError(
                f"{me} and {peer} have no channel: STAGEWIRE_CHANNELS excludes {TCP}, and there "
                f"is {reason}"
            )
        return Choice(endpoint.add_tcp_link(peer, connection.socket.fileno()), TCP, reason, address)


def link_to_self(endpoint: Endpoint, me: str) -> tuple[Choice, Link]:
    """Both ends of a link, so that a worker's calls to itself are like any others."""
    near, far = socket.socketpair()
    with near, far:
        try:
            there, back = _create_memory(), _create_memory()
            readers = [SharedMemory.attach(*way.descriptors) for way in (back, there)]
        except OSError as error:
            reason = f"no shared memory at {me}: {error.strerror or error}"
            choice = Choice(endpoint.add_tcp_link(me, near.fileno()), TCP, reason)
            return choice, endpoint.add_tcp_link(me, far.fileno())
        choice = Choice(endpoint.add_shared_link(me, near.fileno(), there, readers[0]), SHARED, "")
        return choice, endpoint.add_shared_link(me, far.fileno(), back, readers[1])
