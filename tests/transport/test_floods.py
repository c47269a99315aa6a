"""A listener with little memory and few descriptors refuses what is too much, and carries on."""

import resource
import socket
import struct
from contextlib import ExitStack, closing, suppress

import pytest

from stagewire import rpc
from stagewire.errors import JoinError, ProtocolError
from stagewire.transport.handshake import KNOCK
from tests.rpc import scenes
from tests.transport.forger import Forger, dial_when_listening, fragment, header, message, tensor
from tests.transport.peers import MIB, PATIENCE, address_of, descriptors, join, memory
from tests.transport.test_trust import connect, read_to_end

pytestmark = pytest.mark.unsanitized  # a sanitizer's own memory counts against the cap


def cap_memory():
    """The stacks of new threads count too."""
    resource.setrlimit(resource.RLIMIT_DATA, (memory("VmData") + 200 * MIB,) * 2)


def serve(spare_descriptors):
    scenes.join("server", 0)
    cap_memory()
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(descriptors()) + spare_descriptors,) * 2)
    scenes.wait_at_gate()
    rpc.shutdown()


def call():
    scenes.join("client", 1, init_timeout=PATIENCE)
    assert scenes.on("server", scenes.echo, "hello") == "hello"
    scenes.on("server", scenes.open_gate)
    rpc.shutdown()


@pytest.mark.parametrize("spare_descriptors", [400, 50])
def test_strangers_neither_exhaust_an_open_group_nor_keep_a_worker_out(job, spare_descriptors):
    server, address = job.start(serve, spare_descriptors), address_of(job)
    with connect(address) as sock, pytest.raises(ConnectionError):
        sock.sendall(bytes(256 * MIB))
    with connect(address) as sock:
        sock.sendall(KNOCK + bytes(95))
        sock.shutdown(socket.SHUT_WR)
        read_to_end(sock)
    with ExitStack() as idle:
        for number in range(300):
            idle.enter_context(connect(address)).sendall(KNOCK[: number % 5])
        job.start(call).result()
        server.result()


def be_refused(error):
    cap_memory()
    with pytest.raises(error) as caught, closing(join(0)) as streams:
        streams.recv(1, timeout=PATIENCE)
    return str(caught.value)


def sized(record):
    return struct.pack("<I", len(record)) + record


RECORDS = {
    "the limit is 16 MiB": b"\xff" * 4,
    "not valid msgpack": sized(((b"\xdd" + struct.pack(">I", MIB)) * 1000).ljust(MIB, b"\xc1")),
    "connection closed": sized(bytes(16 * MIB))[:100],
}


@pytest.mark.parametrize("complaint", RECORDS)
def test_a_record_that_promises_much(job, complaint):
    rank_0 = job.start(be_refused, JoinError)
    with closing(dial_when_listening(address_of(job))) as connection:
        connection.write(RECORDS[complaint])
        with suppress(OSError):
            connection.socket.shutdown(socket.SHUT_WR)
        assert complaint in rank_0.result()


FRAMES = {
    "one tensor": fragment(message(b"", tensor(2**39))),
    "many payloads": b"".join(fragment(header(payload=2**30), i) for i in range(2**14)),
}


@pytest.mark.parametrize("frames", FRAMES)
def test_messages_that_do_not_fit_in_memory_drop_only_their_link(job, frames):
    rank_0 = job.start(be_refused, ProtocolError)
    with Forger() as forger:
        forger.introduce(address_of(job))
        forger.link("tcp")
        forger.report_linked()
        forger.connection.read(1)  # the group has formed
        with suppress(ConnectionError):
            forger.write(FRAMES[frames])
        assert "not enough memory" in rank_0.result()
