"""Finds the loss in a model's output, and joins micro-batches' outputs for `evaluate`."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from stagewire.pipeline.batches.microbatch import Call, concatenate
from stagewire.pipeline.batches.ready import AnyBatch, ReadyBatch
from stagewire.pipeline.errors import PipelineError, Refusal
from stagewire.pipeline.loss.joined import one_skeleton
from stagewire.pipeline.loss.protocol import Collector, Gather, alone
from stagewire.pipeline.loss.rows import Axes
from stagewire.pipeline.tensors.nested import Skeleton, put_together, take_apart


def find_loss(output: Any) -> Tensor | None:
    if isinstance(output, Tensor):
        return output if _is_scalar(output) else None
    named = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(named, Tensor):
        return named if named.numel() == 1 else None
    scalars = [v for v in output if _is_scalar(v)] if isinstance(output, tuple | list) else []
    return scalars[0] if len(scalars) == 1 else None


def require_loss(output: Any, target: Any = None) -> Tensor:
    if (loss := find_loss(output)) is None:
        raise TypeError(
            "there is no loss to compute: pass loss_fn= to Pipeline, or call the model so that it "
            "returns its own (a Hugging Face model needs labels=). That is a scalar: the output, "
            'output.loss, output["loss"], or the only scalar in a tuple.'
        )
    return loss


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0 and value.is_floating_point()


class Outputs(Collector):
    """Makes the whole batch's output. `loss` works out the loss in it, if there is one."""

    def __init__(self, batch: AnyBatch, gather: Gather, loss: Collector | None, axes: Axes) -> None:
        self._axes = axes
        self._batch = batch
        self._gather = gather
        self._loss = loss
        self._loss_place: int | None = None
        self._pieces: list[tuple[int, Skeleton, list[Tensor]]] = []

    def watching(self, microbatch: int, call: Call) -> AbstractContextManager[Any]:
        if self._loss is None:
            return super().watching(microbatch, call)
        return self._loss.watching(microbatch, call)

    def forward(self, microbatch: int, output: Any) -> None:
        skeleton, tensors = take_apart(output)
        if self._loss is not None:
            self._loss.forward(microbatch, output)
            loss = find_loss(output)
            self._loss_place = next((i for i, t in enumerate(tensors) if t is loss), None)
        # Detaching is a use, which brings here what an earlier chunk withheld.
        self._pieces.append(
            (self._batch.sizes[microbatch], skeleton, [t.detach() for t in tensors])
        )

    def finish(self) -> Any:
        loss = None if self._loss is None else self._loss.finish()
        gather = self._gather if self._batch.share[1] > 1 else alone
        parts = gather((self._pieces, self._loss_place, self._axes))
        try:
            return self._joined(parts, loss)
        except PipelineError as error:  # No replica waits for another any more.
            raise Refusal(str(error)) from None

    def _joined(self, parts: list[Any], loss: Tensor | None) -> Any:
        pieces = [piece for part, _, _ in parts for piece in part]
        if isinstance(self._batch, ReadyBatch):
            return [
                put_together(skeleton, _with_loss(tensors, place, loss))
                for part, place, _ in parts
                for _, skeleton, tensors in part
            ]
        if not pieces:
            return None
        _, loss_place, axes = next(part for part in parts if part[0])
        sizes, skeletons, rows = zip(*pieces, strict=True)
        devices = [tensor.device for tensor in (self._pieces or pieces)[0][2]]
        skeleton = one_skeleton(set(skeletons))
        if len(axes) != len(rows[0]):  # The model returns other things in training mode.
            axes = [None] * len(rows[0])
        tensors = [
            loss.reshape(column[0].shape)
            if loss is not None and place == loss_place
            else _join(sizes, [tensor.to(devices[place]) for tensor in column], axes[place])
            for place, column in enumerate(zip(*rows, strict=True))
        ]
        return put_together(skeleton, tensors)


def _with_loss(tensors: list[Tensor], place: int | None, loss: Tensor | None) -> list[Tensor]:
    if loss is None:
        return tensors
    return [loss.reshape(t.shape) if i == place else t for i, t in enumerate(tensors)]


def _join(sizes: Sequence[int], column: list[Tensor], axes: tuple[int, ...] | None) -> Tensor:
    """`axes` are the dimensions that the probe saw grow with the batch."""
    first = column[0]
    if len(column) == 1:
        return first
    dim = axes[0] if axes else 0
    if (axes is None or len(axes) == 1) and all(tensor.ndim > dim for tensor in column):
        each = first.shape[dim] // sizes[0]
        # A table with a row for each token, such as router logits, has several for each sample.
        is_regular = each == 1 or (dim == 0 and first.ndim <= 2)
        if is_regular and [t.shape[dim] for t in column] == [each * n for n in sizes]:
            return concatenate(column, dim)
    if all(tensor.ndim == 0 for tensor in column):
        return torch.stack(column)  # Nothing says whether they add up or average.
    if all(torch.equal(tensor, first) for tensor in column):
        return first
    raise PipelineError(
        f"the model returned tensors of shapes {[list(t.shape) for t in column[:2]]} for "
        f"micro-batches of {list(sizes[:2])} samples. Outputs need the batch on dimension 0, or "
        "on one other."
    )
