"""Listening and dialling. Only authenticated connections come out of this module."""

import os
import resource
import select
import socket
import time
import weakref

from stagewire.addresses import join_host_port
from stagewire.errors import JoinError
from stagewire.transport.handshake import ANSWER_SIZE, Challenge, Connection, Credentials, prove

# Past this many strangers the oldest is dropped, so idle ones cannot keep real peers out.
_MOST_STRANGERS = 128
# Nor may more than a few of them take the process's last descriptors, which a link needs.
_FEW_STRANGERS, _RESERVED_DESCRIPTORS = 8, 32
_LONGEST_CONNECT = 10.0

_listeners: "weakref.WeakSet[Listener]" = weakref.WeakSet()


def connect(host: str, port: int, deadline: float) -> Connection:
    timeout = min(max(deadline - time.monotonic(), 0.001), _LONGEST_CONNECT)
    sock = socket.create_connection((host, port), timeout)
    # Dialling a free local port can pick that very port as the source, and connect to itself.
    if sock.getsockname() == sock.getpeername():
        sock.close()
        raise ConnectionRefusedError("nothing listens there")
    return Connection(sock, deadline)


def dial(host: str, port: int, credentials: Credentials, deadline: float) -> Connection:
    """One attempt. An `OSError` may pass, and a `JoinError` will not; both name the address."""
    connection = None
    try:
        connection = connect(host, port, deadline)
        prove(connection, credentials)
    except BaseException as error:
        if connection:
            connection.close()
        if isinstance(error, OSError | JoinError):
            named = type(error)(f"dialled {join_host_port(host, port)}: {error}")
            named.errno = getattr(error, "errno", None)  # type: ignore[union-attr]
            raise named from None
        raise
    return connection


class Listener:
    """Accepts connections, and keeps those that prove the secret. `host` None: all interfaces."""

    def __init__(self, host: str | None, port: int, credentials: Credentials) -> None:
        if host is None:
            both = socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if both else socket.AF_INET
            self._socket = socket.create_server(
                ("", port), family=family, dualstack_ipv6=both, backlog=socket.SOMAXCONN
            )
        else:
            # Of a name's addresses, IPv4's is the one that every container has.
            family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
            self._socket = socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
        self._socket.setblocking(False)
        self._credentials = credentials
        self._strangers: dict[int, tuple[socket.socket, Challenge]] = {}
        self.port: int = self._socket.getsockname()[1]
        self.refused = 0
        _listeners.add(self)

    def accept(self, until: float, deadline: float) -> Connection | None:
        """The next authenticated connection, with that `deadline`; None at `until`."""
        while (left := until - time.monotonic()) > 0:
            poll = select.poll()
            for fd in *self._strangers, self._socket.fileno():
                poll.register(fd, select.POLLIN)
            for fd, _ in poll.poll(min(left, 60) * 1000):
                if fd == self._socket.fileno():
                    self._greet()
                elif fd in self._strangers and (connection := self._hear(fd, deadline)):
                    return connection
        return None

    def interrupt(self) -> None:
        """Make another thread's `accept` raise `OSError`."""
        self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()
        while self._strangers:
            self._drop(next(iter(self._strangers)))

    def _greet(self) -> None:
        if len(self._strangers) >= _MOST_STRANGERS:
            self._drop(next(iter(self._strangers)))
        try:
            sock, _ = self._socket.accept()
        except (BlockingIOError, ConnectionError):
            return
        # A new descriptor has the lowest free number, so a high one means that few are left.
        left = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - sock.fileno()
        if left < _RESERVED_DESCRIPTORS:
            for fd in list(self._strangers)[:-_FEW_STRANGERS]:
                self._drop(fd)
        sock.setblocking(False)
        challenge = Challenge(self._credentials)
        self._strangers[sock.fileno()] = sock, challenge
        try:
            sock.sendall(challenge.greeting)
        except OSError:
            self._drop(sock.fileno())

    def _hear(self, fd: int, deadline: float) -> Connection | None:
        sock, challenge = self._strangers[fd]
        key = None
        try:
            challenge.answer += (more := sock.recv(ANSWER_SIZE - len(challenge.answer)))
            if more and len(challenge.answer) < ANSWER_SIZE:
                return None
            if more:
                response, verdict = challenge.judge()
                self.refused += verdict is None
                sock.sendall(response)
                key = verdict
        except BlockingIOError:
            return None
        except OSError:
            pass
        if key is None:
            self._drop(fd)
            return None
        del self._strangers[fd]
        connection = Connection(sock, deadline)
        connection.key = key
        return connection

    def _drop(self, fd: int) -> None:
        self._strangers.pop(fd)[0].close()


def _close_listeners() -> None:
    """A forked child that kept a listener would keep its dead parent's port, and swallow dials."""
    for listener in list(_listeners):
        listener.close()


os.register_at_fork(after_in_child=_close_listeners)
