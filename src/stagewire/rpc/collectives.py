"""Exchanges among several workers: gathering values, and agreeing that all work is done."""

import hashlib
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from stagewire.errors import CallTimeoutError, PeerClosedError, PeerError
from stagewire.rpc.envelopes import Envelopes
from stagewire.transport.codec import pack, unpack
from stagewire.transport.group import Member, Peer

FINISHED = "it has shut down"
_SHUTDOWN_TAG = 0


def tag_for(*purpose: object) -> int:
    """A stream tag that both sides can work out, and that no other purpose has."""
    return int.from_bytes(hashlib.blake2b(repr(purpose).encode(), digest_size=8).digest()) | 1


class Gatherer:
    def __init__(self, me: Member, envelopes: Envelopes) -> None:
        self._me = me
        self._envelopes = envelopes
        self._rounds: Counter[tuple[int, ...]] = Counter()

    def all_gather(self, value: object, peers: list[Peer], timeout: float) -> dict[str, Any]:
        # Each round of each set of workers has its own tag, so one that timed out spoils no other.
        ids = tuple(sorted(peer.member.id for peer in peers))
        self._rounds[ids] += 1
        tag = tag_for(ids, self._rounds[ids])
        deadline = time.monotonic() + timeout
        others = [peer for peer in peers if peer.member != self._me]
        for peer in others:
            # The others must still get the value; this peer's failure is raised below.
            with suppress(PeerError):
                peer.link.put(tag, self._envelopes.seal(value, peer), deadline - time.monotonic())
        values = dict.fromkeys((peer.member.name for peer in peers), value)
        for peer in others:
            parcel = peer.link.get(tag, deadline - time.monotonic())
            values[peer.member.name] = self._envelopes.open(parcel, parcel.note)
        return values


def wait_until(condition: Callable[[], bool], deadline: float, what: str) -> None:
    pause = 0.0002
    while not condition():
        if time.monotonic() > deadline:
            raise CallTimeoutError(f"shutdown timed out, waiting for {what}")
        time.sleep(pause := min(pause * 2, 0.05))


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
                peer.link.put(_SHUTDOWN_TAG, pack(changed), deadline - time.monotonic())
        for peer in list(peers):
            try:
                anyone_changed |= unpack(peer.link.get(_SHUTDOWN_TAG, deadline - time.monotonic()))
            except CallTimeoutError:
                raise CallTimeoutError(
                    f"shutdown timed out, waiting for {peer.member} to finish and call shutdown"
                ) from None
            except PeerError as error:
                peers = [other for other in peers if other is not peer]
                if not (isinstance(error, PeerClosedError) and str(error).endswith(FINISHED)):
                    missing.append(error)
        if not anyone_changed:
            return missing
