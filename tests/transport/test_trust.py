"""Nothing is read from a connection until it has proved the job's secret."""

import os
import pickle
import socket
import time
from contextlib import ExitStack, closing, suppress
from urllib.parse import urlsplit

import pytest

from stagewire.errors import AuthenticationError, JoinError
from stagewire.transport.handshake import GREETING, KNOCK, Challenge, Credentials
from stagewire.transport.sockets import Listener, dial
from tests.transport import forger as wire
from tests.transport.peers import PATIENCE, address_of, eventually, in_thread, join, listening


class Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def connect(address):
    def attempt():
        with suppress(ConnectionRefusedError):
            return socket.create_connection(("127.0.0.1", urlsplit(address).port), PATIENCE)

    return eventually(attempt)


def read_to_end(sock):
    data = b""
    with suppress(ConnectionResetError):
        while more := sock.recv(4096):
            data += more
    return data


def assert_the_job_carries_on(rank_0, address):
    with closing(join(1, 2, address)) as second, closing(rank_0.result(PATIENCE)) as first:
        second.send(0, "hello")
        assert first.recv(1, timeout=PATIENCE) == "hello"


@pytest.mark.parametrize("opening", [b"", KNOCK + bytes(96)], ids=["no proof", "wrong proof"])
def test_a_stranger_is_refused_before_anything_is_unpickled(address, tmp_path, opening):
    rank_0 = in_thread(join, 0, 2, address)
    data = pickle.dumps((Marker(tmp_path / "unpickled"), []))
    with connect(address) as sock:
        body = wire.message(wire.payload(b""), wire.tensor(len(data)) + data)
        sock.sendall(opening + wire.fragment(body))
        assert read_to_end(sock).startswith(GREETING)
    assert_the_job_carries_on(rank_0, address)
    assert not (tmp_path / "unpickled").exists()


def try_to_join():
    with pytest.raises(AuthenticationError) as caught:
        join(1)
    return str(caught.value)


@pytest.mark.parametrize("secret", ["guessed", ""], ids=["wrong", "missing"])
def test_a_worker_without_the_secret_is_told_the_remedy(job, tmp_path, secret):
    rank_0 = in_thread(join, 0, 2, address_of(job))
    environment = {"STAGEWIRE_SECRET": secret, "XDG_CONFIG_HOME": str(tmp_path)}
    complaint = job.start(try_to_join, env=environment).result()
    assert f"dialled 127.0.0.1:{job.port}" in complaint
    assert "the same STAGEWIRE_SECRET" in complaint
    assert "guessed" not in complaint
    assert_the_job_carries_on(rank_0, address_of(job))


def test_another_job_with_the_same_secret_is_refused(address):
    rank_0 = in_thread(join, 0, 2, address)
    with pytest.raises(ConnectionError, match="another job"):
        wire.dial_when_listening(address, job="test of run x, generation 1")
    assert_the_job_carries_on(rank_0, address)


def test_idle_connections_do_not_keep_real_peers_out(address):
    rank_0 = in_thread(join, 0, 2, address)
    with ExitStack() as idle:
        for number in range(200):
            idle.enter_context(connect(address)).sendall(KNOCK[: number % 5])
        assert_the_job_carries_on(rank_0, address)


@pytest.mark.parametrize(
    ("reply", "error", "complaint"),
    [
        (GREETING + bytes(32) + b"+" + bytes(32), AuthenticationError, "different secret"),
        (b"stagewire/9\n", JoinError, "another version"),
        (b"HTTP/1.1 400\r\n", JoinError, "not Stagewire"),
    ],
    ids=["impostor", "version", "other program"],
)
def test_the_listener_must_prove_itself_too(reply, error, complaint):
    with socket.create_server(("127.0.0.1", 0)) as server:
        joining = in_thread(join, 1, 2, f"tcp://127.0.0.1:{server.getsockname()[1]}")
        with server.accept()[0] as sock:
            sock.sendall(reply)
            with pytest.raises(error, match=complaint):
                joining.result(PATIENCE)
            assert os.environ["STAGEWIRE_SECRET"].encode() not in read_to_end(sock)


def test_a_proof_cannot_be_replayed():
    credentials, deadline = Credentials(b"hush", "job"), time.monotonic() + PATIENCE
    first, second = Challenge(credentials), Challenge(credentials)
    with socket.create_server(("127.0.0.1", 0)) as server:
        dialling = in_thread(dial, *server.getsockname(), credentials, deadline)
        with server.accept()[0] as sock:
            sock.sendall(first.greeting)
            first.answer = second.answer = sock.recv(len(KNOCK) + 96, socket.MSG_WAITALL)
            response, key = first.judge()
            sock.sendall(response)
            with closing(dialling.result(PATIENCE)) as connection:
                assert connection.key == key
    assert second.judge()[1] is None
    assert "hush" not in repr(credentials)


def watch_listeners(rank, init_method):
    hosts, listen = [], Listener.__init__

    def record(*args):
        listen(*args)
        hosts.extend(listening())

    Listener.__init__ = record
    with closing(join(rank, 3, init_method)):
        return set(hosts), listening()


@pytest.mark.parametrize("meeting", ["loopback", "launcher", "file"])
def test_one_machine_listens_on_loopback_and_only_until_formed(job, tmp_path, meeting):
    init_method = f"file://{tmp_path}/job" if meeting == "file" else "env://"
    launcher = {"MASTER_ADDR": "node.invalid", "WORLD_SIZE": "3", "LOCAL_WORLD_SIZE": "3"}
    results = job.run(
        watch_listeners, 3, init_method, env=launcher if meeting == "launcher" else {}
    )
    assert results == [({"127.0.0.1"}, [])] * 3
