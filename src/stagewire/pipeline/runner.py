"""What `step` and `evaluate` share: taking a batch in, probing the model, and handing out results.

An error that leaves all ranks in step, such as a bad batch, must not cost the training so far. Each
is raised on every rank, and the pipeline stays open.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from stagewire.pipeline.devices import moved
from stagewire.pipeline.errors import PipelineError, Refusal
from stagewire.pipeline.executor import Calls
from stagewire.pipeline.group import Group
from stagewire.pipeline.loss import Collector, Loss
from stagewire.pipeline.loss.probe import MOST_ROWS
from stagewire.pipeline.microbatch import Batch, Call
from stagewire.pipeline.nested import take_apart_locally
from stagewire.pipeline.randomness import derive
from stagewire.pipeline.ready import AnyBatch, Microbatch, ReadyBatch, microbatches_in
from stagewire.pipeline.rehearsal import coarsest_epsilon, rehearsing
from stagewire.pipeline.stage import Stage
from stagewire.pipeline.stale import Stale, Watch


class Work(NamedTuple):
    batch: AnyBatch
    calls: Calls
    seed: int
    """Of this call's random numbers."""


class _Declined(NamedTuple):
    """Travels in place of a result."""

    reason: str


class Runner:
    def __init__(
        self, stage: Stage, group: Group, loss: Loss, microbatches: int, *, per_replica: bool
    ) -> None:
        self._stage, self._group, self._loss = stage, group, loss
        self._microbatches, self._per_replica = microbatches, per_replica
        self._device = stage.executor.device
        self._stale = Stale()
        self._model_takes_target = (
            not loss.has_function
            and "target" in inspect.signature(stage.layout.model.forward).parameters
        )

    @contextmanager
    def taking(self, call: str, given: Microbatch, *keys: int) -> Iterator[Work]:
        """Wrap the work on one call's arguments. `keys` tell its random numbers from others'."""
        group = self._group
        try:
            batch = self._batch(given)
            self._loss.check(batch)
            watch = Watch(batch.passed)
            self._stale.check(watch)
            fingerprint = batch.fingerprint() if group.size > 1 else 0
        except Exception as error:
            group.decline(call, error)
        if isinstance(batch, ReadyBatch):
            call += " on micro-batches"
        needs_samples = batch.has_target or call.startswith("step")
        seed = group.agree(
            call,
            fingerprint,
            torch.initial_seed(),
            per_replica=self._per_replica,
            is_empty=needs_samples and not batch.samples,
        )
        seed = derive(seed, *keys, group.replica)
        if self._device.type == "cuda" and self._stage.executor.needs_batch:
            # Only now, since the fingerprint of a batch on the GPU would wait for the GPU.
            batch = self._batch(*moved((given,), self._device))
        if isinstance(batch, Batch):
            self._probe(batch, seed, for_output=not needs_samples)
        calls = partial(watch.following, batch.calls) if watch.objects else batch.calls
        yield Work(batch, Calls(calls), seed)
        if self._device.type == "cuda":
            group.confirm()
        if watch.objects:
            among = group.replica_ranks if self._per_replica else None
            for name in set().union(*group.gather(watch.changed(), among)):
                self._stale.add(watch.objects[name])

    def forward(self, calls: Calls, count: int, seed: int, collector: Collector | None) -> Any:
        """Run forward passes alone, and return what the last stage's `collector` made of them."""
        with self._stage.running(), self._stage.gradients.copies.guarded():
            self._stage.executor.evaluate(calls, count, seed, collector)
            try:
                result = None if collector is None else collector.finish()
            except PipelineError as error:
                # Other replicas may be waiting for this one, unless the error says otherwise.
                if self._group.replicas > 1 and not isinstance(error, Refusal):
                    raise
                result = _Declined(str(error))
            result = self.share(result)
        if isinstance(result, _Declined):
            raise Refusal(result.reason)
        return result

    def share(self, result: Any) -> Any:
        """The last stage's `result`, on every stage."""
        group = self._group
        return group.broadcast(result, self._stage.executor.last_rank, group.replica_ranks)

    def _batch(self, given: Microbatch) -> AnyBatch:
        group, per_replica = self._group, self._per_replica
        share = (0, 1) if per_replica else (group.replica, group.replicas)
        if (pieces := microbatches_in(given.args, given.kwargs, given.target)) is not None:
            return ReadyBatch([*map(self._routed, pieces)], share, may_be_empty=per_replica)
        given = self._routed(given)
        arguments = given.args, given.kwargs, given.target
        return Batch(*arguments, self._microbatches, share, may_be_empty=per_replica)

    def _routed(self, given: Microbatch) -> Microbatch:
        if given.target is None or not self._model_takes_target:
            return given
        routed = Microbatch(*given.args)
        routed.kwargs = {**given.kwargs, "target": given.target}
        return routed

    def _probe(self, batch: Batch, seed: int, *, for_output: bool) -> None:
        loss, model = self._loss, self._stage.layout.model
        if not (probes := loss.probe(batch, for_output=for_output)):
            return
        has_last, epsilon = self._stage.executor.has_last, coarsest_epsilon(model, self._device)

        with_graph = loss.has_function and torch.is_grad_enabled()

        def run(probes: list[Call], collector: Collector | None) -> Any:
            return self.forward(Calls(lambda: map(_copy, probes)), len(probes), seed, collector)

        try:
            with rehearsing(model, with_graph=with_graph, is_large=batch.sizes[0] < MOST_ROWS):
                if run(probes, loss.checking(batch, epsilon) if has_last else None):
                    collector = loss.checking_again(batch, epsilon) if has_last else None
                    run(loss.probe_again(batch), collector)
        except Refusal:
            loss.forget(batch)
            raise
        except Exception as error:
            error.add_note(
                "This was in the first call's check, which runs the model in eval mode on batches "
                "of one to five samples. A list of Microbatch is not checked."
            )
            raise


def _copy(call: Call) -> Call:
    rebuild, tensors = take_apart_locally(call)
    return Call(*rebuild([tensor.clone() for tensor in tensors]))
