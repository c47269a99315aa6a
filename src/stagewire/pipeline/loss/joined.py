"""Calls `loss_fn` once, on the outputs of all micro-batches of all replicas.

An output may hold far more than the loss reads: a cache that lies on other ranks, or tensors with
no row for each sample. Each tensor is therefore joined only when the function is seen to need it.
Until then a tripwire stands in its place, which stops the function so that it can start again.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewire.pipeline.batches.microbatch import concatenate
from stagewire.pipeline.batches.ready import AnyBatch, ReadyBatch
from stagewire.pipeline.errors import PipelineError
from stagewire.pipeline.loss.protocol import Gather, LossFunction, Scale, Seeds, one_element
from stagewire.pipeline.tensors.nested import Skeleton, put_together, take_apart


class _Needed(BaseException):
    """Not an `Exception`, so that the loss cannot catch it."""


class _Tripwire(Tensor):
    place: int

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        values = [*args, *(kwargs or {}).values()]
        for value in values:
            if isinstance(value, _Tripwire):
                raise _Needed(value.place)
            if isinstance(value, tuple | list):
                values.extend(value)
        return NotImplemented


class _Part(NamedTuple):
    """What one replica tells the others about its micro-batches."""

    skeletons: set[Skeleton]
    tensors: int
    targets: list[Any]


class Joined:
    """One call's outputs. `used` lists the places of the tensors that earlier calls needed."""

    def __init__(
        self,
        function: LossFunction,
        batch: AnyBatch,
        gather: Gather,
        used: dict[Skeleton, list[int]],
    ) -> None:
        self._function = function
        self._batch = batch
        self._gather = gather
        self._used = used
        self._skeletons: set[Skeleton] = set()
        self._tensors: dict[int, list[Tensor]] = {}
        # For each micro-batch, its tensors and the leaves that stand for them in the loss's graph.
        self._cuts: dict[int, list[tuple[Tensor, Tensor]]] = {}
        self._replicas = 1

    def add(self, microbatch: int, output: Any) -> None:
        skeleton, self._tensors[microbatch] = take_apart(output)
        self._skeletons.add(skeleton)
        self._cuts[microbatch] = []

    def loss(self) -> Tensor:
        """Joint. Every replica computes the same loss, from its own leaves and the others' data."""
        own = _Part(self._skeletons, len(self._tensors.get(0, ())), self._batch.targets())
        parts = [part for part in self._gather(own) if part.targets]
        self._replicas = len(parts)
        skeleton = one_skeleton({skeleton for part in parts for skeleton in part.skeletons})
        targets = [target for part in parts for target in part.targets]
        if skeleton not in self._used:
            self._used.clear()
        used = self._used.setdefault(skeleton, [0] if skeleton is None else [])
        columns: dict[int, list[Tensor]] = {}
        while True:
            columns.update({place: self._column(place) for place in used if place not in columns})
            tensors = [
                concatenate(columns[place]) if place in columns else _tripwire(place)
                for place in range(parts[0].tensors)
            ]
            try:
                output = put_together(skeleton, tensors)
                loss = one_element(self._function(output, join_targets(targets, own.targets)))
            except _Needed as needed:
                used.append(needed.args[0])
            else:
                self._tensors.clear()
                return loss

    def backward(self, loss: Tensor, scale: Scale | None) -> None:
        # A weight that loss_fn reads directly gets its gradient here, on every replica that has
        # samples, and these are summed later.
        seed = torch.full_like(loss, 1 / self._replicas)
        torch.autograd.backward(loss, seed if scale is None else scale(seed))

    def seeds(self, microbatch: int) -> Seeds:
        cuts = [(t, leaf.grad) for t, leaf in self._cuts.pop(microbatch) if leaf.grad is not None]
        share = self._replicas
        return [root for root, _ in cuts], [g * share if share > 1 else g for _, g in cuts]

    def _column(self, place: int) -> list[Tensor]:
        leaves = []
        for microbatch, tensors in self._tensors.items():
            if isinstance(self._batch, ReadyBatch):
                tensor = _check_table(tensors[place])
            else:
                tensor = check_rows(tensors[place], self._batch.sizes[microbatch])
            leaves.append(tensor.detach().requires_grad_(tensor.requires_grad))
            self._cuts[microbatch].append((tensor, leaves[-1]))
        own = [leaf.detach() for leaf in leaves]
        column = [t for part in self._gather(own) for t in (leaves if part is own else part)]
        return [tensor.to((leaves or column)[0].device) for tensor in column]


def _tripwire(place: int) -> Tensor:
    tensor = torch.empty(0).as_subclass(_Tripwire)
    tensor.place = place
    return tensor


def check_rows(tensor: Tensor, size: int) -> Tensor:
    if tensor.ndim == 0 or tensor.shape[0] != size:
        raise PipelineError(
            f"loss_fn uses an output of shape {list(tensor.shape)} from a micro-batch of {size} "
            "samples. It needs the batch on dimension 0: reshape or reduce outputs in loss_fn, "
            "leave loss_fn out to train on the model's own loss, or declare normalizer=."
        )
    return tensor


def _check_table(tensor: Tensor) -> Tensor:
    """With more dimensions, the first might be time, and joining along it wrong."""
    if tensor.ndim not in (1, 2):
        raise PipelineError(
            f"loss_fn must be called on the whole batch, and uses an output of shape "
            f"{list(tensor.shape)}. From ready-made micro-batches, only vectors and tables with a "
            "row for each sample are joined: flatten the output in the model, write loss_fn as a "
            "mean or a sum over elements, or declare normalizer=."
        )
    return tensor


def one_skeleton(skeletons: set[Skeleton]) -> Skeleton:
    if len(skeletons) > 1:
        raise PipelineError(
            "the model's outputs for two micro-batches differ in something other than their "
            "tensors, so they cannot be joined: return per-sample values as tensors"
        )
    if not skeletons:
        raise ValueError("the batch is empty on every replica")
    return next(iter(skeletons))


def join_targets(targets: Sequence[Any], own: Sequence[Any] = ()) -> Any:
    """Other replicas' targets move to the devices of this one's `own`."""
    skeleton, models = take_apart((own or targets)[0])
    columns = zip(*[take_apart(target)[1] for target in targets], strict=True)
    joined = [
        torch.cat([tensor.to(model.device) for tensor in column]) if model.ndim else model
        for model, column in zip(models, columns, strict=True)
    ]
    return put_together(skeleton, joined)
