"""Turns records into bytes that only a holder of the job's secret can have made.

etcd and Kubernetes know nothing of the secret, so every record carries its own proof, bound to its
job and key. Nothing is parsed before the proof is checked.
"""

import hmac
from dataclasses import fields, replace
from typing import Any

import msgpack

from stagewire.elastic.rendezvous.events import Cause, Failure, Member
from stagewire.elastic.rendezvous.records import (
    BOARD,
    Board,
    Entry,
    Fate,
    Foreign,
    Phase,
    Record,
    Seat,
    Tally,
    Terms,
)
from stagewire.errors import SettingError

_PROOF = 32
# In bytes. With these, the board of the largest group stays within a Kubernetes object's 1 MiB.
LARGEST_MEMBER = 420
_TRACEBACK = 16 << 10
_TEXT = 512
_MOST_EXTRAS = 8


class Codec:
    def __init__(self, secret: bytes, run_id: str) -> None:
        self._key = hmac.digest(secret, _pack(["stagewire rendezvous 1", run_id]), "sha256")

    def seal(self, key: str, record: Record) -> bytes:
        body = _pack(record)
        return self._proof(key, body) + body

    def open(self, key: str, sealed: bytes) -> Record:
        proof, body = sealed[:_PROOF], sealed[_PROOF:]
        if not hmac.compare_digest(proof, self._proof(key, body)):
            return Foreign()
        values = msgpack.unpackb(body)
        return _board(*values) if key == BOARD else _entry(*values)

    def _proof(self, key: str, body: bytes) -> bytes:
        return hmac.digest(self._key, _pack(key) + body, "sha256")


def check_size(member: Member) -> None:
    if (size := len(_pack(member))) > LARGEST_MEMBER:
        raise SettingError(
            f"this node's host name, address and role take {size} bytes together, "
            f"and the rendezvous has room for {LARGEST_MEMBER}"
        )


def bounded(failure: Failure) -> Failure:
    extras = list(failure.extras.items())[:_MOST_EXTRAS]
    return replace(
        failure,
        host=_cut(failure.host, _TEXT),
        summary=_cut(failure.summary, _TEXT),
        traceback=_cut(failure.traceback, _TRACEBACK),
        extras={_cut(name, 64): _cut(value, _TEXT) for name, value in extras},
    )


def _cut(text: str, size: int) -> str:
    data = text.encode(errors="backslashreplace")
    if len(data) > size:  # A traceback's last lines say most.
        data = data[: size // 4] + b" [...] " + data[-(size * 3 // 4 - 7) :]
    return data.decode(errors="ignore")


def _pack(value: object) -> bytes:
    packed: bytes = msgpack.packb(value, default=_values, unicode_errors="backslashreplace")
    return packed


def _values(record: Any) -> list[object]:
    return [getattr(record, field.name) for field in fields(record)]


def _entry(*values: Any) -> Entry:
    entry = Entry(*values)
    raw: Any = entry
    return replace(
        entry,
        member=Member(*raw.member),
        terms=Terms(*raw.terms),
        tally=Tally(*raw.tally),
        report=raw.report and Failure(*raw.report),
    )


def _board(*values: Any) -> Board:
    board = Board(*values)
    raw: Any = board
    return replace(
        board,
        terms=Terms(*raw.terms),
        phase=Phase(raw.phase),
        tally=Tally(*raw.tally),
        seats=tuple(Seat(n, t, Member(*member), Fate(fate)) for n, t, member, fate in raw.seats),
        troubled=tuple(raw.troubled),
        cause=raw.cause and Cause(raw.cause),
        reports={name: Failure(*report) for name, report in raw.reports.items()},
    )
