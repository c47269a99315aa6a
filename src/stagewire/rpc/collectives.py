"""Exchanges among several workers: gathering values, and agreeing that all work is done."""

import hashlib
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from stagewire._native import Parcel
from stagewire.errors import CallTimeoutError, ClosedError, PeerClosedError, PeerError
from stagewire.locks import signal_safe
from stagewire.rpc.envelopes import Envelopes
from stagewire.transport.codec import pack, unpack
from stagewire.transport.group import Member, Peer

FINISHED = "it has shut down"
SHUTDOWN_TAG = 0
_LOST_KEPT = 1024


def tag_for(*purpose: object) -> int:
    """A stream tag that both sides can work out, and that no other purpose has."""
    return int.from_bytes(hashlib.blake2b(repr(purpose).encode(), digest_size=8).digest()) | 1


class Gatherer:
    def __init__(self, me: Member, envelopes: Envelopes) -> None:
        self._me = me
        self._envelopes = envelopes
        self._lock = signal_safe(threading.Lock())
        self._rounds: Counter[tuple[int, ...]] = Counter()
        self._lost: list[int] = []
        # The values that failed rounds did not wait for. They may hold tensors and RRefs.
        self._unread: list[tuple[Peer, int]] = []

    def all_gather(self, value: object, peers: list[Peer], timeout: float) -> dict[str, Any]:
        # Each round of each set of workers has its own tag, so one that timed out spoils no other.
        ids = tuple(sorted(peer.member.id for peer in peers))
        with self._lock:
            self._rounds[ids] += 1
            tag = tag_for(ids, self._rounds[ids])
        deadline = time.monotonic() + timeout
        awaited = [peer for peer in peers if peer.member != self._me]
        values = dict.fromkeys((peer.member.name for peer in peers), value)
        try:
            for peer in awaited:
                # The others must still get the value; this peer's failure is raised below.
                with suppress(PeerError):
                    packet = self._envelopes.seal(value, peer)
                    peer.link.put(tag, packet, deadline - time.monotonic())
            while awaited:
                parcel = _receive(awaited[0], tag, deadline)
                name, left = awaited.pop(0).member.name, deadline - time.monotonic()
                values[name] = self._envelopes.open(parcel, parcel.note, left)
        finally:
            self._discard([(peer, tag) for peer in awaited])
        return values

    def on_lost(self, worker: int) -> None:
        # Values that it sent before it left can still be gathered, so its rounds are kept a while.
        with self._lock:
            self._lost.append(worker)
            if len(self._lost) > _LOST_KEPT:
                forgotten = self._lost.pop(0)
                for ids in [ids for ids in self._rounds if forgotten in ids]:
                    del self._rounds[ids]
        self._discard([])

    def _discard(self, more: list[tuple[Peer, int]]) -> None:
        with self._lock:
            unread, self._unread = self._unread + more, []
        for peer, tag in unread:
            try:
                if note := peer.link.get(tag, 0).note:
                    self._envelopes.discard(note)
            except CallTimeoutError:
                with self._lock:
                    self._unread.append((peer, tag))
            except (PeerError, ClosedError):
                pass


def _receive(peer: Peer, tag: int, deadline: float) -> Parcel:
    try:
        return peer.link.get(tag, deadline - time.monotonic())
    except CallTimeoutError:
        raise CallTimeoutError(
            f"timed out, waiting for {peer.member} to call barrier or all_gather with the same "
            "workers; pass a longer timeout, or 0 for none"
        ) from None
    except PeerError as error:
        raise type(error)(f"barrier or all_gather failed: {error}") from None


def wait_until(condition: Callable[[], bool], deadline: float, what: str) -> None:
    pause = 0.0002
    while not condition():
        if time.monotonic() > deadline:
            raise CallTimeoutError(f"shutdown timed out, waiting for {what}")
        time.sleep(pause := min(pause * 2, 0.05))


def has_finished(error: PeerError) -> bool:
    return isinstance(error, PeerClosedError) and str(error).endswith(FINISHED)


def await_quiet(peers: list[Peer], settle: Callable[[], int], deadline: float) -> list[PeerError]:
    """Return once no live worker has a call in flight. Returns the failures of the others.

    `settle` waits until this worker has none, and says how many it has made in all. In each round
    everyone says whether that number has changed. If nobody's has, then there was a moment between
    the two rounds at which nobody had a call in flight, and so nothing could start another.
    """
    missing: list[PeerError] = []
    made = -1
    while True:
        before, made = made, settle()
        anyone_changed = changed = made != before
        for peer in peers:
            with suppress(PeerError):
                peer.link.put(SHUTDOWN_TAG, pack(changed), deadline - time.monotonic())
        for peer in list(peers):
            try:
                anyone_changed |= unpack(peer.link.get(SHUTDOWN_TAG, deadline - time.monotonic()))
            except CallTimeoutError:
                raise CallTimeoutError(
                    f"shutdown timed out, waiting for {peer.member} to finish and call shutdown"
                ) from None
            except PeerError as error:
                peers = [other for other in peers if other is not peer]
                if not has_finished(error):
                    missing.append(error)
        if not anyone_changed:
            return missing
