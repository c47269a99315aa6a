"""Messages between the keeper, a template and its forks, which all run the same interpreter.

keeper to template   (target, is_module, limit), once; then (changed,) with a socket for each
                     fork that it wants
template to keeper   ("forked", pids), or as its last word ("retreat", limit, reason),
                     ("cold", reason) or ("stale",)
keeper to a fork     (parent, variables, arguments) with its stdout and stderr; the arguments are
                     None if they are the template's
"""

import marshal
import socket
from collections.abc import Sequence
from typing import Any

#: The most descriptors in one message. Linux allows 253.
MOST_DESCRIPTORS = 128


def pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def send(peer: socket.socket, message: tuple[Any, ...], descriptors: Sequence[int] = ()) -> bool:
    """False if the peer has gone."""
    try:
        socket.send_fds(peer, [marshal.dumps(message)], descriptors)
    except ConnectionError:
        return False
    return True


def receive(peer: socket.socket) -> tuple[tuple[Any, ...], list[int]]:
    """The next message and its descriptors. The message is empty if the peer has gone."""
    try:
        data, descriptors, _, _ = socket.recv_fds(peer, 1 << 18, MOST_DESCRIPTORS)
    except ConnectionResetError:
        # Reported once if the peer left a message unread, and ahead of its own last words.
        return receive(peer)
    return marshal.loads(data) if data else (), descriptors
