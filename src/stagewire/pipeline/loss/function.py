"""Gets the whole batch's loss and gradients out of a `loss_fn` that sees micro-batches.

There are two ways, and both are exact:

- *By shares.* Where `trace` understands the function, each micro-batch's share of the loss is known
  as soon as its output is, so its backward pass can start at once.
- *Joined.* Any other function is called once, on the joined outputs. No backward pass can start
  before the last forward pass, so every stage holds the activations of the whole batch.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewire.errors import PeerError
from stagewire.pipeline.batches.microbatch import Batch
from stagewire.pipeline.batches.ready import AnyBatch
from stagewire.pipeline.errors import PipelineError
from stagewire.pipeline.loss.joined import Joined, check_rows, join_targets
from stagewire.pipeline.loss.protocol import (
    Collector,
    Gather,
    LossFunction,
    Notices,
    Scale,
    Seeds,
    Shares,
    StepLoss,
    one_element,
    trained_nothing,
)
from stagewire.pipeline.loss.trace import NotSeparable, Trace
from stagewire.pipeline.tensors.nested import Skeleton, put_together, take_apart


class _Survey(NamedTuple):
    """What the loss function will do with each of one replica's micro-batches."""

    calls: list[str]
    counts: list[list[float]]
    """For each micro-batch, what each of the function's means divides by."""
    row_shape: torch.Size | None
    """Set if the loss is a single mean over one output tensor: that tensor's shape per sample."""


class Function:
    """A loss function, with what has been learned about it on earlier steps."""

    def __init__(self, function: LossFunction, gather: Gather, notices: Notices) -> None:
        self.function = function
        self.gather = gather
        self._notices = notices
        self._separable = True
        self._verified: set[tuple[str, ...]] = set()
        self._used: dict[Skeleton, list[int]] = {}

    def join(self, batch: AnyBatch) -> Joined:
        return Joined(self.function, batch, self.gather, self._used)

    def survey(self, output: Any, targets: list[Any], sizes: list[int]) -> _Survey | None:
        """Plan a step by shares from its first output, or return None if it must be joined."""
        if not self._separable:
            return None
        try:
            with torch.no_grad():
                first = Trace(self.function, output, targets[0])
                stand_ins = _StandIns(output, first.used, sizes[0])
                counts = [first.counts]
                for i in range(1, len(sizes)):
                    if first.recount is not None:
                        counts.append([first.recount(targets[i])])
                    elif first.counts_vary or sizes[i] != sizes[i - 1]:
                        counts.append(Trace(self.function, stand_ins(sizes[i]), targets[i]).counts)
                    else:
                        counts.append(counts[-1])
                if sizes[-1] == 1:
                    # Counting skips torch's shape checks, which `squeeze` fails on one sample.
                    self.function(stand_ins(1), targets[-1])
            if tuple(first.calls) not in self._verified:
                # The two fullest micro-batches, since a masked one would prove nothing.
                order = sorted(range(len(sizes)), key=lambda i: -min(counts[i], default=0))
                pair = [(sizes[i], targets[i], counts[i]) for i in (order * 2)[:2]]
                if not self._verify(stand_ins, *zip(*pair, strict=True)):
                    return None
                self._verified.add(tuple(first.calls))
            is_plain = first.is_one_mean and isinstance(output, Tensor)
            return _Survey(first.calls, counts, output.shape[1:] if is_plain else None)
        except NotSeparable as reason:
            self._separable = False
            self.warn(str(reason))
        except (PipelineError, PeerError):
            raise
        except Exception as error:
            # It may work on whole batches only. If it is simply broken, it will raise again there.
            self.warn(f"on a micro-batch it raised {error!r}")
        return None

    def _verify(
        self,
        stand_ins: "_StandIns",
        sizes: Sequence[int],
        targets: Sequence[Any],
        counts: Sequence[list[float]],
    ) -> bool:
        """Check on two micro-batches that shares add up. Returns False if these prove nothing.

        A trace cannot see Python's own arithmetic, as in `total / len(target)`, and does not
        follow the batch dimension through a transpose.
        """
        leaves: list[Tensor] = []

        def differentiable(tensor: Tensor, scale: float) -> Tensor:
            if not (tensor.is_floating_point() or tensor.is_complex()):
                return tensor
            leaves.append((tensor.detach() * scale).requires_grad_())
            return leaves[-1]

        def measure(loss: Tensor) -> list[Tensor]:
            gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
            return [loss.detach(), torch.cat([gradient.flatten() for gradient in gradients])]

        with torch.enable_grad():
            # Both stand in for real outputs. Halving one makes them differ, and keeps it in range
            # whether it holds probabilities or their logarithms.
            pair = [
                [differentiable(tensor, scale) for tensor in stand_ins.rows(size)]
                for size, scale in zip(sizes, (1.0, 0.5), strict=True)
            ]
            both = stand_ins.around([torch.cat(column) for column in zip(*pair, strict=True)])
            wanted = measure(one_element(self.function(both, join_targets(targets))))
            first, second = (
                Trace(self.function, stand_ins.around(rows), target, add_counts(counts)).result
                for rows, target in zip(pair, targets, strict=True)
            )
            found = measure(first + second)

        if not all(value.isfinite().all() and value.any() for value in wanted):
            return False
        tolerance = max(1e-5, *(4 * torch.finfo(t.dtype).eps for t in (*leaves, *wanted)))
        for ours, theirs in zip(found, wanted, strict=True):
            if not (ours - theirs).abs().max() <= tolerance * theirs.abs().max():
                raise NotSeparable("its values on two micro-batches do not add up to that on both")
        return True

    def warn(self, reason: str) -> None:
        self._notices.warn(
            "joined",
            f"loss_fn cannot be computed one micro-batch at a time, because {reason}. It will be "
            "called on the whole batch, which is exact but holds all micro-batches' activations "
            "at once.",
        )


class _StandIns:
    """Outputs for other micro-batches, made from the first. Tensors not in use are not touched."""

    def __init__(self, output: Any, used: set[int], size: int) -> None:
        self._skeleton, self._tensors = take_apart(output)
        self._used = {i: check_rows(t, size) for i, t in enumerate(self._tensors) if id(t) in used}

    def __call__(self, size: int) -> Any:
        return self.around(self.rows(size))

    def rows(self, size: int) -> list[Tensor]:
        return [tensor[:size] for tensor in self._used.values()]

    def around(self, rows: list[Tensor]) -> Any:
        new = dict(zip(self._used, rows, strict=True))
        return put_together(self._skeleton, [new.get(i, t) for i, t in enumerate(self._tensors)])


class FunctionStep(StepLoss):
    def __init__(self, function: Function, batch: Batch, scale: Scale | None) -> None:
        self._function = function
        self._batch = batch
        self._scale = scale
        self._targets = batch.targets()
        self._shares = Shares(function.gather, scale)
        self._survey: _Survey | None = None
        self._totals: list[float] = []
        self._whole: Joined | None = None
        self._loss = torch.empty(0)
        if not batch.sizes:  # The other replicas cannot wait for this one to reach `finish`.
            self._plan(None)
            if self._whole is not None:
                with torch.no_grad():
                    self._loss = self._whole.loss()

    def forward(self, microbatch: int, output: Any) -> None:
        if microbatch == 0:
            self._plan(self._function.survey(output, self._targets, self._batch.sizes))
        if self._whole is None:
            self._shares.add(microbatch, *self._share(microbatch, output))
            return
        self._whole.add(microbatch, output)
        if microbatch == len(self._targets) - 1:
            loss = self._whole.loss()
            if not loss.requires_grad:
                raise trained_nothing()
            self._whole.backward(loss, self._scale)
            self._loss = loss.detach().reshape(())

    def seeds(self, microbatch: int) -> Seeds:
        return (self._shares if self._whole is None else self._whole).seeds(microbatch)

    def finish(self) -> Tensor:
        if self._whole is not None:
            return self._loss
        if self._targets and not self._shares.had_gradient:
            raise trained_nothing()
        return self._shares.total()

    def _plan(self, survey: _Survey | None) -> None:
        """Joint. If one replica must be joined, all are."""
        own = survey and (survey.calls, add_counts(survey.counts))
        plans = [plan for plan in self._function.gather(own if self._targets else ()) if plan != ()]
        if plans and None not in plans and all(plan[0] == plans[0][0] for plan in plans):
            self._survey, self._totals = survey, add_counts([plan[1] for plan in plans])
        else:
            self.joined, self._whole = True, self._function.join(self._batch)

    def _share(self, microbatch: int, output: Any) -> tuple[Tensor, float]:
        survey, totals, function = self._survey, self._totals, self._function.function
        assert survey is not None
        target, counts = self._targets[microbatch], survey.counts[microbatch]
        if (
            isinstance(output, Tensor)
            and output.shape[1:] == survey.row_shape
            and counts[0]
            and totals[0]
        ):
            # The usual case needs no watching: weighting the result is weighting its one mean.
            return function(output, target), counts[0] / totals[0]
        try:
            trace = Trace(function, output, target, totals)
        except NotSeparable:
            pass
        else:
            if trace.calls == survey.calls and all(map(math.isclose, trace.counts, counts)):
                return one_element(trace.result), 1.0
        raise PipelineError(
            f"loss_fn treated micro-batch {microbatch} differently from the first, so the whole "
            "batch's loss is not known. It must depend only on its arguments, and the model's "
            "output must have one shape per sample throughout a batch."
        )


class FunctionEvaluation(Collector):
    """With no backward pass to hurry for, every function is joined."""

    def __init__(self, function: Function, batch: Batch) -> None:
        self._whole = function.join(batch)

    def forward(self, microbatch: int, output: Any) -> None:
        self._whole.add(microbatch, output)

    def finish(self) -> Tensor:
        return self._whole.loss()


def add_counts(counts: Sequence[Sequence[float]]) -> list[float]:
    return [sum(column) for column in zip(*counts, strict=True)]
