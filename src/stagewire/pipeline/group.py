"""Keeps the ranks of one pipeline in step, and ends all of them when one fails.

A rank that raised and stayed silent would leave the others waiting for ever, and ranks that made
different calls would wait for each other. Every joint operation therefore runs inside `operation`.
"""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from stagewire.errors import ClosedError, PeerError
from stagewire.pipeline.errors import PipelineError
from stagewire.transport import Streams

# Each kind of traffic has its own tag, so that none ever queues behind another.
_CALLS = 1
_RESULTS = 2
FIRST_FREE_TAG = 3


class Group:
    """The ranks of all replicas. Those of one replica are neighbours, in the order of its stages."""

    def __init__(self, streams: Streams, replicas: int = 1) -> None:
        self.streams = streams
        self.rank: int = streams.rank
        self.size: int = streams.world_size
        self.replicas = replicas
        self.stages = self.size // replicas
        self.replica, self.stage = divmod(self.rank, self.stages)
        self._closed_because: str | None = None

    def rank_of(self, stage: int) -> int:
        """The rank that runs `stage` in this replica."""
        return self.replica * self.stages + stage

    def copies_of(self, stage: int) -> range:
        """The ranks that run `stage`, one in each replica."""
        return range(stage, self.size, self.stages)

    @contextmanager
    def operation(self, name: str) -> Iterator[None]:
        """Close the group if the body raises, with the traceback as the reason that peers see."""
        if self._closed_because is not None:
            raise ClosedError(f"cannot run {name} on a closed pipeline: {self._closed_because}")
        try:
            yield
        except PeerError as error:
            self.close(str(error))  # Ranks that wait on this one should see the first cause.
            raise
        except BaseException:
            self.close(f"stage {self.rank} failed in {name}:\n{traceback.format_exc()}")
            raise

    def agree(self, call: str, batch: int = 0) -> None:
        """Check that the previous rank is making the same call, on a batch of the same fingerprint.

        Comparing neighbours compares everyone, and costs no round trip: the first rank never
        waits, and the others would be waiting for its activations anyway.
        """
        if self.rank + 1 < self.size:
            self.streams.send(self.rank + 1, (call, batch), _CALLS)
        if self.rank == 0:
            return
        their_call, their_batch = self.streams.recv(self.rank - 1, _CALLS)
        if their_call != call:
            raise PipelineError(
                f"rank {self.rank - 1} called {their_call} while rank {self.rank} called {call}: "
                "every rank must make the same calls in the same order"
            )
        if their_batch != batch:
            raise PipelineError(
                f"ranks {self.rank - 1} and {self.rank} passed different batches to {call}. Every "
                "rank must pass the whole batch: use no DistributedSampler, and draw random "
                "batches from a torch.Generator of their own with the same seed on every rank."
            )

    def broadcast(self, value: Any, source: int, among: Sequence[int] | None = None) -> Any:
        """The value that `source` passed."""
        if self.rank != source:
            return self.streams.recv(source, _RESULTS)
        for peer in range(self.size) if among is None else among:
            if peer != source:
                self.streams.send(peer, value, _RESULTS)
        return value

    def gather(self, value: Any, among: Sequence[int] | None = None) -> list[Any]:
        """The value that each rank passed, in rank order, on all of them."""
        ranks = range(self.size) if among is None else among
        self.broadcast(value, self.rank, ranks)
        return [value if peer == self.rank else self.broadcast(None, peer) for peer in ranks]

    def close(self, reason: str) -> None:
        if self._closed_because is None:
            self._closed_because = reason
            self.streams.close(reason)
