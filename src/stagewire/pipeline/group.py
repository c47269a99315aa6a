"""Keeps the ranks of one pipeline in step, and ends all of them when one fails.

A rank that raised and stayed silent would leave the others waiting for ever, and ranks that made
different calls would wait for each other. Every joint operation therefore runs inside `operation`.
"""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from stagewire.errors import ClosedError, PeerError
from stagewire.pipeline.errors import PipelineError, Refusal
from stagewire.transport import Streams


class Tag:
    """Each kind of traffic has its own, so that none ever queues behind another."""

    CALLS, RESULTS, ORDER, REQUESTS, ANSWERS, REPLICAS, SILENT_REPLICAS, FIRST_CHUNK = range(8)


class Group:
    """The ranks of all replicas. Those of one are neighbours, in the order of its stages."""

    def __init__(self, streams: Streams, replicas: int = 1) -> None:
        self.streams = streams
        self.rank: int = streams.rank
        self.size: int = streams.world_size
        self.replicas = replicas
        self.stages = self.size // replicas
        self.replica, self.stage = divmod(self.rank, self.stages)
        self.replica_ranks = range(self.rank_of(0), self.rank_of(self.stages))
        """Those of this rank's own replica."""
        self.name = f"stage {self.stage}" + f" of replica {self.replica}" * (replicas > 1)
        self._closed_because: str | None = None
        self._agreed: Exception | None = None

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
        except Refusal:
            raise
        except PeerError as error:
            self.close(str(error))  # Ranks that wait on this one should see the first cause.
            raise
        except BaseException as error:
            if error is not self._agreed:
                self.close(f"{self.name} failed in {name}:\n{traceback.format_exc()}")
            self._agreed = None
            raise

    def agree(
        self,
        call: str,
        batch: int = 0,
        seed: int = 0,
        *,
        per_replica: bool = False,
        is_empty: bool = False,
    ) -> int:
        """Check that the previous rank is making the same call, on a batch of the same fingerprint.

        Comparing neighbours compares everyone, and costs no round trip: the first rank never
        waits, and the others would be waiting for its activations anyway. Returns rank 0's `seed`.
        With `per_replica`, each replica may have a batch of its own. If all of those `is_empty`,
        every rank raises and the group stays open.
        """
        their_call, their_batch, none_so_far = call, batch, True
        if self.rank > 0:
            their_call, their_batch, seed, none_so_far = self.streams.recv(self.rank - 1, Tag.CALLS)
        if their_call != call:
            raise PipelineError(
                f"rank {self.rank - 1} called {their_call} while rank {self.rank} called {call}: "
                "every rank must make the same calls in the same order"
            )
        if their_batch != batch and not (per_replica and self.stage == 0):
            remedy = (
                "The ranks of one replica must pass the same rows: choose them by pipe.replica."
                if per_replica
                else "Every rank must pass the whole batch: use no DistributedSampler, give an "
                "ElasticDataLoader num_replicas=1, and seed whatever draws or shuffles batches "
                "alike on every rank."
            )
            raise PipelineError(
                f"ranks {self.rank - 1} and {self.rank} passed different batches to {call}. "
                + remedy
            )
        none = none_so_far and is_empty
        if self.rank + 1 < self.size:
            self.streams.send(self.rank + 1, (call, batch, seed, none), Tag.CALLS)
            # Only ranks that know of no sample yet wait to hear from the later ones.
            none = none and self.streams.recv(self.rank + 1, Tag.CALLS)
        if none_so_far and self.rank > 0:
            self.streams.send(self.rank - 1, none, Tag.CALLS)
        if none:
            self._agreed = ValueError("the batch is empty on every replica")
            raise self._agreed
        return seed

    def decline(self, call: str, error: Exception) -> NoReturn:
        """Raise `error`, found in a call's arguments. If all ranks did, the group stays open."""
        try:
            self.agree(f"{call} with bad arguments")
        except PipelineError:
            raise error from error.__cause__
        self.gather(None)
        self._agreed = error
        raise error

    def broadcast(self, value: Any, source: int, among: Sequence[int] | None = None) -> Any:
        """The value that `source` passed."""
        if self.rank != source:
            return self.streams.recv(source, Tag.RESULTS)
        for peer in range(self.size) if among is None else among:
            if peer != source:
                self.streams.send(peer, value, Tag.RESULTS)
        return value

    def gather(self, value: Any, among: Sequence[int] | None = None) -> list[Any]:
        """The value that each rank passed, in rank order, on all of them."""
        ranks = range(self.size) if among is None else among
        self.broadcast(value, self.rank, ranks)
        return [value if peer == self.rank else self.broadcast(None, peer) for peer in ranks]

    def confirm(self) -> None:
        """Joint. Returns only if no rank has computed with a tensor that was never filled.

        A GPU may be handed its input before the sender's has produced it. If that sender dies, the
        rubbish spreads to ranks that never heard from it, so every rank must vouch for its own.
        """
        self.streams.confirm()
        self.gather(None)

    def close(self, reason: str) -> None:
        if self._closed_because is None:
            self._closed_because = reason
            self.streams.close(reason)
