"""Keeps the ranks' commits within one of each other, without making them wait.

At the end of each call of `commit`, a rank reports to all others. It reads their reports at the
start of its next call, a whole training step later. All read the same, and so decide the same.
"""

import logging
from typing import NamedTuple

from stagewire.checkpoints import CheckpointError
from stagewire.elastic.state.peers import Tag
from stagewire.errors import CallTimeoutError, ClosedError, PeerError
from stagewire.transport import Streams

logger = logging.getLogger(__name__)

_PATIENCE = 60.0


class Consensus(NamedTuple):
    any_stops: bool
    all_stop: bool
    #: Every rank's share of time in commits allows another.
    affordable: bool


class Reports:
    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._others = [rank for rank in range(streams.world_size) if rank != streams.rank]
        self._own = 0, False, True
        self._consensus: Consensus | None = None

    def send(self, number: int, stops: bool, affordable: bool) -> None:
        """Says that this rank has completed that commit."""
        self._own, self._consensus = (number, stops, affordable), None
        for rank in self._others:
            try:
                self._streams.send(rank, self._own, Tag.REPORTS)
            except (PeerError, ClosedError):
                continue  # It may have made its last call, and left. If not, `read` raises.

    def read(self) -> Consensus:
        """Waits for every rank's answer to the last `send`."""
        if self._consensus is None:
            numbers, stops, affordable = zip(self._own, *map(self._hear, self._others), strict=True)
            if min(numbers) != max(numbers):
                raise CheckpointError("every rank must call commit with the same arguments")
            self._consensus = Consensus(any(stops), all(stops), all(affordable))
        return self._consensus

    def _hear(self, rank: int) -> tuple[int, bool, bool]:
        while True:
            try:
                report: tuple[int, bool, bool] = self._streams.recv(rank, Tag.REPORTS, _PATIENCE)
                return report
            except CallTimeoutError:
                logger.warning("commit is waiting for rank %d: every rank must call it", rank)
