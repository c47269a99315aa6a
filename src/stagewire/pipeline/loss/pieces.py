"""Gets the whole batch's loss out of a `loss_fn` and ready-made micro-batches.

Their outputs need not have one shape, so the function's means are weighted one micro-batch at a
time wherever `trace` understands it. If the targets tell what each mean divides by, backward passes
start at once. If not, they wait until every output has been counted.
"""

import math
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewire.errors import PeerError
from stagewire.pipeline.batches.ready import ReadyBatch
from stagewire.pipeline.errors import PipelineError
from stagewire.pipeline.loss.function import Function, add_counts
from stagewire.pipeline.loss.joined import Joined
from stagewire.pipeline.loss.protocol import (
    Scale,
    Seeds,
    Shares,
    StepLoss,
    one_element,
    trained_nothing,
)
from stagewire.pipeline.loss.trace import NotSeparable, Trace
from stagewire.pipeline.tensors.nested import put_together, take_apart

_REMEDY = (
    "Write it as a mean or a sum over elements, or declare what it divides by with normalizer=."
)


class _Plan(NamedTuple):
    form: tuple[list[str], list[float]] | None
    """The function's calls and coefficients, or None if it needs the outputs joined."""
    counts: list[list[float]] | None
    """For each micro-batch, what each mean divides by, if the targets tell."""


class PiecesStep(StepLoss):
    def __init__(
        self, function: Function, batch: ReadyBatch, scale: Scale | None, *, training: bool
    ) -> None:
        self._function = function
        self._batch = batch
        self._scale = scale
        self._training = training
        self._targets = batch.targets()
        self._shares = Shares(function.gather, scale)
        self._plan = _Plan(None, None)
        self._totals: list[float] = []
        self._waiting: list[Any] = []
        self._whole: Joined | None = None
        self._loss: Tensor | None = None
        if not batch.sizes:  # The other replicas cannot wait for this one to reach `finish`.
            self._agree(None)
            with torch.no_grad():
                self._settle()

    def forward(self, microbatch: int, output: Any) -> None:
        if microbatch == 0:
            with torch.no_grad():
                self._agree(self._survey(output))
        if self._whole is not None:
            self._whole.add(microbatch, output)
        elif self.joined:
            self._waiting.append(output)
        else:
            self._add_share(microbatch, output)
        if microbatch == len(self._targets) - 1:
            self._settle()

    def seeds(self, microbatch: int) -> Seeds:
        return (self._shares if self._whole is None else self._whole).seeds(microbatch)

    def finish(self) -> Tensor:
        if self._loss is not None:
            return self._loss
        if self._training and self._targets and not self._shares.had_gradient:
            raise trained_nothing()
        return self._shares.total()

    def _survey(self, output: Any) -> _Plan:
        function, target = self._function.function, self._targets[0]
        try:
            first = Trace(function, output, target)
            if self._reads_size(first, output, 0):
                raise NotSeparable("it has a coefficient that depends on the size of the batch")
        except NotSeparable as reason:
            if self._training:
                self._function.warn(str(reason))
            return _Plan(None, None)
        if self._reads_size(first, output, 1):
            raise PipelineError(
                "loss_fn has a coefficient that depends on the size of dimension 1, which in "
                f"ready-made micro-batches may or may not count samples. {_REMEDY}"
            )
        counts = self._predict(first, output)
        if counts is None and self._training:
            self._function.warn("the targets do not tell what its means divide by")
        return _Plan((first.calls, first.numbers), counts)

    def _reads_size(self, first: Trace, output: Any, dim: int) -> bool:
        """Whether doubling a dimension changes a Python number, as in `total / len(target)`."""
        if not first.numbers:
            return False
        skeleton, tensors = take_apart((output, self._targets[0]))
        used = [t for t in tensors if id(t) in first.used and t.ndim > dim]
        # The function may take a target's length without using its values, and may reshape.
        for chosen in (used + take_apart(self._targets[0])[1], used[-1:], used[:1]):
            doubled = {id(t): torch.cat([t, t], dim) for t in chosen if t.ndim > dim}
            if trace := self._try(
                *put_together(skeleton, [doubled.get(id(t), t) for t in tensors])
            ):
                return trace.numbers != first.numbers
        return False

    def _predict(self, first: Trace, output: Any) -> list[list[float]] | None:
        target, *others = self._targets
        if not first.counts or not others:
            return [first.counts] * len(self._targets)
        if not all(isinstance(each, Tensor) for each in self._targets):
            return None
        if first.recount is not None:
            return [first.counts, *([first.recount(other)] for other in others)]
        skeleton, tensors = take_apart(output)
        used = {i: t for i, t in enumerate(tensors) if id(t) in first.used}
        if not all(target.shape in (t.shape, t.shape[:-1]) for t in used.values()):
            return None
        counts = [first.counts]
        for other in others:
            for i, t in used.items():
                tensors[i] = t.new_zeros(()).expand((*other.shape, *t.shape[target.ndim :]))
            if (trace := self._try(put_together(skeleton, tensors), other)) is None:
                return None
            counts.append(trace.counts)
        return counts

    def _try(self, output: Any, target: Any) -> Trace | None:
        """A trace on made-up values, which the function is free to reject."""
        try:
            return Trace(self._function.function, output, target)
        except (PipelineError, PeerError):
            raise
        except (NotSeparable, Exception):
            return None

    def _agree(self, own: _Plan | None) -> None:
        """Joint. If one replica must wait, or be joined, all do."""
        plans = [plan for plan in self._function.gather(own) if plan is not None]
        self._plan = own or self._plan
        if not plans or any(plan.form is None or plan.form != plans[0].form for plan in plans):
            self.joined, self._whole = True, self._function.join(self._batch)
        elif any(plan.counts is None for plan in plans):
            self.joined = True
        else:
            self._totals = add_counts([counts for plan in plans for counts in plan.counts])

    def _settle(self) -> None:
        """Joint, after the last forward pass."""
        if self._whole is not None:
            loss = self._whole.loss()
            if self._training and self._targets:
                if not loss.requires_grad:
                    raise trained_nothing()
                self._whole.backward(loss, self._scale)
            self._loss = loss.detach().reshape(())
        elif self.joined:
            outputs, self._waiting = self._waiting, []
            with torch.no_grad():
                counts = [self._trace(i, output, None).counts for i, output in enumerate(outputs)]
            self._plan = self._plan._replace(counts=counts)
            self._totals = add_counts([c for part in self._function.gather(counts) for c in part])
            for microbatch, output in enumerate(outputs):
                self._add_share(microbatch, output)

    def _add_share(self, microbatch: int, output: Any) -> None:
        trace = self._trace(microbatch, output, self._totals)
        assert self._plan.counts is not None
        if not all(map(math.isclose, trace.counts, self._plan.counts[microbatch])):
            raise _treated_differently(microbatch)
        self._shares.add(microbatch, one_element(trace.result), 1.0)

    def _trace(self, microbatch: int, output: Any, totals: list[float] | None) -> Trace:
        with suppress(NotSeparable):
            trace = Trace(self._function.function, output, self._targets[microbatch], totals)
            if (trace.calls, trace.numbers) == self._plan.form:
                return trace
        raise _treated_differently(microbatch)


def _treated_differently(microbatch: int) -> PipelineError:
    return PipelineError(
        f"loss_fn treated micro-batch {microbatch} differently from the first, so the whole "
        f"batch's loss is not known. {_REMEDY}"
    )
