"""What a round trip costs with no runtime at all."""

import socket
import time

import numpy as np

from benchmarks.harness import mean_seconds
from stagewire import rpc


def two_copies(size: int) -> float:
    """Same host: one thread copies the payload there and back, between buffers in its own cache."""
    first, second, third = (np.ones(size, np.uint8) for _ in range(3))
    return mean_seconds(lambda: (np.copyto(second, first), np.copyto(third, second)))


def plain_socket(size: int) -> float:
    """TCP: the other worker echoes the bytes through a blocking socket, into reused buffers."""
    sent, received = (np.ones(max(size, 1), np.uint8) for _ in range(2))
    with socket.create_server(("127.0.0.1", 0)) as server:
        done = rpc.rpc_async("w1", _echo, (server.getsockname()[1], len(sent)))
        with server.accept()[0] as sock:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            time.sleep(0.01)  # the runtime's threads go to sleep
            seconds = mean_seconds(
                lambda: (sock.sendall(sent), sock.recv_into(received, 0, socket.MSG_WAITALL))
            )
    done.wait()
    return seconds


def _echo(port: int, size: int) -> None:
    buffer = np.ones(size, np.uint8)
    with socket.create_connection(("127.0.0.1", port)) as sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while sock.recv_into(buffer, 0, socket.MSG_WAITALL):
            sock.sendall(buffer)
