"""Gets the whole batch's loss and gradients out of a function that sees micro-batches.

There are two ways, and both are exact:

- *By shares.* Where `loss_trace` understands the function, each micro-batch's share of the loss is
  known as soon as its output is, so its backward pass can start at once.
- *Joined.* Any other function is called once, on the joined outputs. No backward pass can start
  before the last forward pass, so every stage holds the activations of the whole batch.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stagewire.pipeline.boundary import backpropagate
from stagewire.pipeline.errors import PipelineError
from stagewire.pipeline.loss_trace import LossFunction, NotSeparable, Trace
from stagewire.pipeline.microbatch import Batch, join, take_apart_output
from stagewire.pipeline.nested import put_together, take_apart

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Survey:
    """What the loss function will do with each micro-batch of one step."""

    calls: list[str]
    counts: list[list[float]]
    """For each micro-batch, what each of the function's means divides by."""
    totals: list[float]
    row_shape: torch.Size | None
    """Set if the loss is a single mean over one output tensor: that tensor's shape per sample."""


class Loss:
    """A loss function, with what has been learned about it on earlier steps."""

    def __init__(self, function: LossFunction) -> None:
        self.function = function
        self._separable = True
        self._has_warned = False
        self._verified: set[tuple[str, ...]] = set()

    def __call__(self, output: Any, target: Any) -> Tensor:
        return _scalar(self.function(output, target))

    def survey(self, output: Any, targets: list[Any], sizes: list[int]) -> _Survey | None:
        """Plan a step by shares from its first output, or return None if it must be joined."""
        if not self._separable:
            return None
        skeleton, tensors = take_apart_output(output, sizes[0])

        def stand_in(microbatch: int) -> Any:
            return put_together(skeleton, [tensor[: sizes[microbatch]] for tensor in tensors])

        try:
            with torch.no_grad():
                first = Trace(self.function, stand_in(0), targets[0])
                counts = [first.counts]
                for i in range(1, len(sizes)):
                    if first.recount is not None:
                        counts.append([first.recount(targets[i])])
                    elif first.counts_vary or sizes[i] != sizes[i - 1]:
                        counts.append(Trace(self.function, stand_in(i), targets[i]).counts)
                    else:
                        counts.append(counts[-1])
                if sizes[-1] == 1:
                    # Counting skips torch's shape checks, which `squeeze` fails on one sample.
                    self.function(stand_in(-1), targets[-1])
            if tuple(first.calls) not in self._verified:
                # The two fullest micro-batches, since a masked one would prove nothing.
                pair = sorted(range(len(sizes)), key=lambda i: -min(counts[i], default=0))[:2]
                outputs = [stand_in(i) for i in pair]
                if not self._verify(outputs, [targets[i] for i in pair], [counts[i] for i in pair]):
                    return None
                self._verified.add(tuple(first.calls))
            row_shape = output.shape[1:] if first.is_one_mean and skeleton is None else None
            return _Survey(first.calls, counts, _totals(counts), row_shape)
        except NotSeparable as reason:
            self._separable = False
            self._warn(str(reason))
        except Exception as error:
            # It may work on whole batches only. If it is simply broken, it will raise again there.
            self._warn(f"on a micro-batch it raised {error!r}")
        return None

    def _verify(self, outputs: list[Any], targets: list[Any], counts: list[list[float]]) -> bool:
        """Check on two micro-batches that shares add up. Returns False if these prove nothing.

        A trace cannot see Python's own arithmetic, as in `total / len(target)`, and does not
        follow the batch dimension through a transpose.
        """
        leaves: list[Tensor] = []
        sizes = [len(take_apart(output)[1][0]) for output in outputs]

        def differentiable(output: Any, scale: float) -> Any:
            skeleton, tensors = take_apart(output)
            for place, tensor in enumerate(tensors):
                if tensor.is_floating_point() or tensor.is_complex():
                    tensors[place] = (tensor.detach() * scale).requires_grad_()
                    leaves.append(tensors[place])
            return put_together(skeleton, tensors)

        def measure(loss: Tensor) -> list[Tensor]:
            gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
            return [loss.detach(), torch.cat([gradient.flatten() for gradient in gradients])]

        with torch.enable_grad():
            # Both stand in for real outputs. Halving one makes them differ, and keeps it in range
            # whether it holds probabilities or their logarithms.
            outputs = [differentiable(outputs[0], 1.0), differentiable(outputs[1], 0.5)]
            wanted = measure(self(join(outputs, sizes), _join_targets(targets)))
            first, second = (
                Trace(self.function, output, target, _totals(counts)).result
                for output, target in zip(outputs, targets, strict=True)
            )
            found = measure(first + second)

        if not all(value.isfinite().all() and value.any() for value in wanted):
            return False
        tolerance = max(1e-5, *(4 * torch.finfo(t.dtype).eps for t in (*leaves, *wanted)))
        for ours, theirs in zip(found, wanted, strict=True):
            if not (ours - theirs).abs().max() <= tolerance * theirs.abs().max():
                raise NotSeparable("its values on two micro-batches do not add up to that on both")
        return True

    def _warn(self, reason: str) -> None:
        if self._has_warned:
            return
        self._has_warned = True
        logger.warning(
            "loss_fn cannot be computed one micro-batch at a time, because %s. It will be called "
            "on the whole batch, which is exact but holds all micro-batches' activations at once.",
            reason,
        )


class StepLoss:
    """The loss of one step. Micro-batches come in order, in both directions."""

    def __init__(self, loss: Loss, batch: Batch) -> None:
        self._loss = loss
        self._batch = batch
        self._targets = batch.targets()
        self._survey: _Survey | None = None
        # A share is a tensor times a factor. Seeding the backward pass with the factor, where
        # multiplying would do, spares every micro-batch two operations and a graph node.
        self._shares: dict[int, tuple[Tensor, float]] = {}
        self._values: list[Tensor] = []
        self._factors: list[float] = []
        self._had_gradient = False
        # Joined steps only: the outputs so far, cut from the graph, and the two sides of each cut.
        self._outputs: list[Any] = []
        self._cuts: dict[int, tuple[list[Tensor], list[Tensor]]] = {}

    def value(self) -> Tensor:
        if not self._had_gradient:
            raise PipelineError(
                "the loss does not require gradients, so the step trained nothing: the model is "
                "frozen, or gradients are turned off. Use evaluate for a forward pass alone."
            )
        values = torch.stack(self._values).flatten()
        return (values * values.new_tensor(self._factors)).sum()

    def forward(self, microbatch: int, output: Any) -> None:
        sizes = self._batch.sizes
        if len(sizes) == 1:
            share = self._loss(output, self._batch.target), 1.0
        else:
            if microbatch == 0:
                self._survey = self._loss.survey(output, self._targets, sizes)
            if self._survey is None:
                self._hold(microbatch, output)
                return
            share = self._share(self._survey, microbatch, output)
        self._shares[microbatch] = share

    def backward(self, microbatch: int) -> bool:
        """Returns False, having done nothing, if it needs the outputs still to come."""
        if microbatch in self._shares:
            self._settle(*self._shares.pop(microbatch))
            return True
        if not self._values:
            if len(self._outputs) < len(self._targets):
                return False
            loss = self._loss(join(self._outputs, self._batch.sizes), self._batch.target)
            self._outputs.clear()
            self._settle(loss, 1.0)
        roots, leaves = self._cuts.pop(microbatch)
        backpropagate(roots, [leaf.grad for leaf in leaves])
        return True

    def _settle(self, loss: Tensor, factor: float) -> None:
        self._values.append(loss.detach())
        self._factors.append(factor)
        if loss.requires_grad:
            self._had_gradient = True
            torch.autograd.backward(loss, torch.full_like(loss, factor))

    def _share(self, survey: _Survey, microbatch: int, output: Any) -> tuple[Tensor, float]:
        target, counts = self._targets[microbatch], survey.counts[microbatch]
        if (
            isinstance(output, Tensor)
            and output.shape[1:] == survey.row_shape
            and counts[0]
            and survey.totals[0]
        ):
            # The usual case needs no watching: weighting the result is weighting its one mean.
            return self._loss(output, target), counts[0] / survey.totals[0]
        try:
            trace = Trace(self._loss.function, output, target, survey.totals)
        except NotSeparable:
            pass
        else:
            if trace.calls == survey.calls and all(map(math.isclose, trace.counts, counts)):
                return _scalar(trace.result), 1.0
        raise PipelineError(
            f"loss_fn treated micro-batch {microbatch} differently from the first, so the whole "
            "batch's loss is not known. It must depend only on its arguments, and the model's "
            "output must have one shape per sample throughout a batch."
        )

    def _hold(self, microbatch: int, output: Any) -> None:
        skeleton, tensors = take_apart(output)
        cut = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors]
        self._outputs.append(put_together(skeleton, cut))
        self._cuts[microbatch] = tensors, cut


def _totals(counts: Sequence[Sequence[float]]) -> list[float]:
    return [sum(column) for column in zip(*counts, strict=True)]


def _join_targets(targets: list[Any]) -> Any:
    skeletons, rows = zip(*map(take_apart, targets), strict=True)
    columns = zip(*rows, strict=True)
    return put_together(skeletons[0], [torch.cat(c) if c[0].ndim else c[0] for c in columns])


def _scalar(loss: object) -> Tensor:
    if isinstance(loss, Tensor) and loss.numel() == 1:
        return loss
    found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
    raise TypeError(f"loss_fn must return a tensor of one element, not {found}")
