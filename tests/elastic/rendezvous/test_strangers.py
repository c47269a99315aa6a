"""Clients without the secret cost the embedded service little, and keep no node out."""

import socket
import threading

import grpc
import psutil
import pytest

from stagewire.elastic.rendezvous.embedded import wire_pb2 as wire
from stagewire.elastic.rendezvous.embedded.proof import METHOD, SERVICE
from tests.elastic.rendezvous.agents import PATIENCE, Place, formed
from tests.elastic.rendezvous.test_embedded import serve
from tests.servers import hold_port

MIB = 1 << 20
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"


def test_idle_oversized_and_garbled_clients(stack):
    service = psutil.Process(serve(stack, port := hold_port(stack)).pid)
    before = service.memory_info().rss
    for number in range(300):
        idle = stack.enter_context(socket.create_connection(("127.0.0.1", port), PATIENCE))
        idle.sendall(PREFACE[: number % (len(PREFACE) + 1)])
    with (
        socket.create_connection(("127.0.0.1", port), PATIENCE) as sock,
        pytest.raises(ConnectionError),
    ):
        sock.sendall(bytes(64 * MIB))

    options = [("grpc.enable_http_proxy", 0)]
    channel = stack.enter_context(grpc.insecure_channel(f"127.0.0.1:{port}", options))
    attend, over = channel.stream_stream(f"/{SERVICE}/{METHOD}"), threading.Event()
    stack.callback(over.set)

    def say(message):
        yield message
        over.wait()

    long_hello = wire.Request(hello=wire.Hello(job="x" * MIB)).SerializeToString()
    for message in bytes(64 * MIB), b"\xff" * 100, long_hello:
        with pytest.raises(grpc.RpcError) as caught:
            next(attend(say(message), timeout=PATIENCE))
        assert caught.value.code() != grpc.StatusCode.DEADLINE_EXCEEDED
    hello = wire.Request(hello=wire.Hello(job="x")).SerializeToString()
    waiting = [attend(say(hello), timeout=PATIENCE) for _ in range(100)]
    for stream in waiting:
        next(stream, None)
    assert service.memory_info().rss - before < 50 * MIB

    place = Place(stack, "c10d", f"127.0.0.1:{port}", "close_timeout=0")
    formed(place.agent("a", (2, 2)), place.agent("b", (2, 2)))
