"""Damaged handshakes are never accepted, and damaged records are never more than a `JoinError`."""

import select
import socket
import struct
import time
from contextlib import closing, suppress
from unittest.mock import Mock

import msgpack
import pytest

from stagewire.errors import JoinError
from stagewire.secret import load_secret
from stagewire.transport.handshake import (
    ANSWER_SIZE,
    GREETING,
    KNOCK,
    Challenge,
    Credentials,
    prove,
)
from stagewire.transport.sockets import Listener
from tests.fuzz.mutations import fuzz, mutate, mutate_tree
from tests.transport.forger import dial_when_listening
from tests.transport.peers import PATIENCE, in_thread, join, reserved_address

CREDENTIALS = Credentials(b"hush", "job")


def test_a_listener_accepts_only_the_right_proofs():
    def trial(random):
        with socket.create_connection(("127.0.0.1", listener.port), PATIENCE) as sock:
            while not poll(sock):
                assert not listener.accept(time.monotonic() + 1e-4, 0)
            theirs, ours = sock.recv(4096).removeprefix(GREETING), random.randbytes(32)
            signers = CREDENTIALS.sign, CREDENTIALS.sign_for_job
            right = ours + b"".join(sign(b"dial", theirs, ours) for sign in signers)
            sock.sendall(answer := mutate(KNOCK + right, random))
            sock.shutdown(socket.SHUT_WR)
            while not (accepted := listener.accept(time.monotonic() + 1e-4, 0)) and not poll(sock):
                pass
            if accepted:
                accepted.close()
            assert bool(accepted) == (answer[len(KNOCK) : ANSWER_SIZE] == right)
            return bool(accepted)

    with closing(Listener("127.0.0.1", 0, CREDENTIALS)) as listener:
        assert fuzz(trial, 150) == {False, True}


def poll(sock):
    return select.select([sock], [], [], 0)[0]


class DamagedListener:
    """What a dialer reads from a listener that has the secret, with one of two parts damaged."""

    key = b""

    def __init__(self, random):
        self._random, self._challenge = random, Challenge(CREDENTIALS)
        self._damaged_part = random.randrange(2)
        self._unread = self._part(0, self._challenge.greeting)
        self.proof = self.last_read = None

    def _part(self, number, data):
        return mutate(data, self._random) if number == self._damaged_part else data

    def write(self, data):
        self._challenge.answer += data
        if len(self._challenge.answer) == ANSWER_SIZE:
            response, self.right_key = self._challenge.judge()
            self.proof = response[1:]
            self._unread += self._part(1, response)

    def read(self, size):
        if size > len(self._unread):
            raise ConnectionError("the connection closed")
        self.last_read, self._unread = self._unread[:size], self._unread[size:]
        return self.last_read


def test_a_dialer_accepts_only_the_right_proof():
    def trial(random):
        listener = DamagedListener(random)
        try:
            prove(listener, CREDENTIALS)
        except (JoinError, ConnectionError):
            assert not listener.key
            return False
        assert (listener.last_read, listener.key) == (listener.proof, listener.right_key)
        return True

    assert fuzz(trial, 1000) == {False, True}


def send_damaged(connection, records, random):
    """Then it hangs up, so the other side can only fail."""
    damaged = random.randrange(len(records))
    stream = b""
    for number, record in enumerate(records):
        data = msgpack.packb(record)
        if number == damaged and random.random() < 0.7:
            data = msgpack.packb(mutate_tree(record, random))
        elif number == damaged:
            data = mutate(data, random)
        stream += struct.pack("<I", len(data)) + data
    connection.write(stream)
    with suppress(OSError):
        connection.socket.shutdown(socket.SHUT_WR)


def test_rank_0_refuses_a_damaged_introduction():
    def trial(random):
        with reserved_address() as address:
            joining = in_thread(join, 0, 2, address)
            with closing(dial_when_listening(address)) as connection:
                card = ["", 1, 77, 2, "127.0.0.1", 1]
                send_damaged(connection, [card, "no shared memory", True], random)
                refused(joining)

    fuzz(trial, 40)


def test_a_worker_refuses_a_damaged_welcome(monkeypatch):
    # Damage could make up a third worker, at an address that is not ours to dial.
    monkeypatch.setattr("stagewire.transport.joining.dial", Mock(side_effect=ConnectionError))

    def trial(random):
        joining = in_thread(join, 1, 2, f"tcp://127.0.0.1:{listener.port}")
        deadline = time.monotonic() + PATIENCE
        with closing(listener.accept(deadline, deadline)) as connection:
            cards = [["", 0, 77, 2, None, 0]]
            send_damaged(connection, [cards, "no shared memory", True], random)
            refused(joining)

    with closing(Listener("127.0.0.1", 0, Credentials(load_secret(), "test"))) as listener:
        fuzz(trial, 100)


def refused(joining):
    with pytest.raises(JoinError):
        joining.result(PATIENCE / 2)
