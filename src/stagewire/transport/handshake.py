"""Mutual proof of the job's secret, before anything else is read from a connection.

    dialer                                         listener
    KNOCK                                   ->
                                            <-     GREETING, nonce
    nonce, proof of secret, proof of job    ->
                                            <-     verdict, proof of secret and job

Every part has a fixed size. Each proof is an HMAC over both nonces, so none can be replayed.
"""

import hmac
import secrets
import socket
import struct
import time
from dataclasses import dataclass, field
from typing import Any

import msgpack

from stagewire.errors import AuthenticationError, JoinError
from stagewire.secret import REMEDY

GREETING = b"stagewire/4\n"
# torch's TCPStore may be listening where we dial. It takes these bytes for a valid client's ping,
# and answers with the last four, where it would log anything else as an error.
_ECHO = b"wire"
KNOCK = struct.pack("<BIB", 0, 0x3C85F7CE, 13) + _ECHO

_SIZE = 32  # of a nonce, and of a proof
ANSWER_SIZE = len(KNOCK) + 3 * _SIZE
_WELCOME, _WRONG_SECRET, _WRONG_JOB = b"+", b"s", b"j"
_LONGEST_RECORD = 16 << 20
_MOST_WORKERS = 1 << 16


class TorchStoreFoundError(ConnectionError):
    """torch's TCPStore answered, in place of a Stagewire listener."""


@dataclass(frozen=True)
class Credentials:
    secret: bytes = field(repr=False)
    job: str  # names the group's purpose, its job and its generation

    def sign(self, *parts: bytes) -> bytes:
        return hmac.digest(self.secret, msgpack.packb(parts), "sha256")

    def sign_for_job(self, *parts: bytes) -> bytes:
        return self.sign(self.job.encode(), *parts)


class Connection:
    """A socket that carries records. It reads no byte ahead, so a channel can take it over."""

    def __init__(self, sock: socket.socket, deadline: float) -> None:
        self.socket = sock
        self.deadline = deadline
        self.key = b""  # once authenticated, known to the two ends alone
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def close(self) -> None:
        self.socket.close()

    def send(self, record: object) -> None:
        data = msgpack.packb(record)
        self.write(struct.pack("<I", len(data)) + data)

    def receive(self) -> Any:
        (size,) = struct.unpack("<I", self.read(4))
        if size > _LONGEST_RECORD:
            raise JoinError(f"a peer sent a record of {size} bytes; the limit is 16 MiB")
        try:
            # A list takes its room at once, however few of its members follow.
            return msgpack.unpackb(self.read(size), max_array_len=_MOST_WORKERS, max_map_len=0)
        except ValueError:
            raise JoinError("a peer sent a record that is not valid msgpack") from None

    def write(self, data: bytes) -> None:
        self._set_timeout()
        self.socket.sendall(data)

    def read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            self._set_timeout()
            if not (more := self.socket.recv(size - len(data))):
                raise ConnectionError("the connection closed")
            data += more
        return bytes(data)

    def _set_timeout(self) -> None:
        self.socket.settimeout(max(self.deadline - time.monotonic(), 0.001))


def knock(connection: Connection) -> bytes:
    """Find out who is listening. Returns a Stagewire listener's nonce."""
    connection.write(KNOCK)
    start = connection.read(len(_ECHO))
    if start == _ECHO:
        raise TorchStoreFoundError("torch's store is listening there")
    if not GREETING.startswith(start):
        raise JoinError("the program that listens there is not Stagewire")
    if start + connection.read(len(GREETING) - len(start)) != GREETING:
        raise JoinError("another version of Stagewire listens there; install the same everywhere")
    return connection.read(_SIZE)


def prove(connection: Connection, credentials: Credentials) -> None:
    """The dialer's side."""
    theirs, ours = knock(connection), secrets.token_bytes(_SIZE)
    proofs = (
        credentials.sign(b"dial", theirs, ours),
        credentials.sign_for_job(b"dial", theirs, ours),
    )
    connection.write(b"".join((ours, *proofs)))
    verdict, proof = connection.read(1), connection.read(_SIZE)
    if verdict == _WRONG_JOB:
        # Not final: an earlier generation may still be on its way out.
        raise ConnectionError(f"it belongs to another job than {credentials.job!r}")
    if not hmac.compare_digest(proof, credentials.sign_for_job(b"accept", theirs, ours)):
        raise AuthenticationError(f"it holds a different secret; {REMEDY}")
    connection.key = credentials.sign(b"key", theirs, ours)


class Challenge:
    """The listener's side, without I/O, so that one thread can greet many strangers."""

    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self._nonce = secrets.token_bytes(_SIZE)
        self.greeting = GREETING + self._nonce
        self.answer = b""  # grows to ANSWER_SIZE

    def judge(self) -> tuple[bytes, bytes | None]:
        """The response to the whole answer, and the connection's key if it was right."""
        theirs, of_secret, of_job = struct.unpack_from(f"{_SIZE}s" * 3, self.answer, len(KNOCK))
        credentials, nonces = self._credentials, (self._nonce, theirs)
        if not hmac.compare_digest(of_secret, credentials.sign(b"dial", *nonces)):
            return _WRONG_SECRET + bytes(_SIZE), None
        if not hmac.compare_digest(of_job, credentials.sign_for_job(b"dial", *nonces)):
            return _WRONG_JOB + bytes(_SIZE), None
        proof = credentials.sign_for_job(b"accept", *nonces)
        return _WELCOME + proof, credentials.sign(b"key", *nonces)
