"""Holding `MASTER_PORT` for rank 0, which listens on it only after seconds of imports.

A port that was merely found free could go to another job in that time. A socket that is bound
with `SO_REUSEADDR` and never listens keeps the kernel from handing the port out, yet lets rank 0,
which sets the same option, bind it.
"""

import errno
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from stagewire.elastic.job import LaunchError


@contextmanager
def reserve_port(port: int = 0) -> Iterator[int]:
    """Holds `port`, or any free one for zero, and yields its number."""
    with ExitStack() as held:
        try:
            holder = held.enter_context(_socket_for_all_addresses())
            # With the option, a chosen port binds despite an earlier run's closing connections.
            # Without it, the kernel picks a port that nobody else has bound.
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, port != 0)
            holder.bind(("", port))
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
            port = holder.getsockname()[1]
            # Two jobs that choose the same port would both get this far. An abstract name has
            # one owner, the same scope as the port, and vanishes with its process.
            held.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0stagewire-port-{port}")
        except OSError as error:
            raise LaunchError(_explain(port, error)) from error
        yield port


def _socket_for_all_addresses() -> socket.socket:
    # torch's store listens on every address, so the port must be free on every one.
    try:
        holder = socket.socket(socket.AF_INET6)
    except OSError:
        return socket.socket(socket.AF_INET)
    holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)
    return holder


def _explain(port: int, error: OSError) -> str:
    if port == 0:
        return f"no free port for rank 0: {error.strerror}"
    reason = "is in use" if error.errno == errno.EADDRINUSE else f"is refused ({error.strerror})"
    return f"master port {port} {reason}; choose another, or leave it unset to get a free one"
