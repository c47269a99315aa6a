"""Keeps apart what each chunk adds to a weight's gradient.

Two chunks on one stage share a tied weight's `grad`. If both added to it, the order of the terms,
and so the last bits of the sum, would depend on the schedule and on the placement.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from stagewire.pipeline.model.weight import Weight


class Parts:
    """The parts of one weight's gradient on this stage, one for each chunk, during a step."""

    __slots__ = ("_aside", "_current", "chunks", "weight")

    def __init__(self, weight: Weight, chunks: tuple[int, ...]) -> None:
        self.weight = weight
        self.chunks = chunks
        # The part of the current chunk is the weight's `grad`, and the others are set aside.
        self._current = chunks[0]
        self._aside: dict[int, Tensor | None] = {}

    def begin(self, first_replica: bool) -> None:
        """Earlier steps' gradient is on every copy, and must count once: in the very first part."""
        self._current = self.chunks[0]
        tensor = self.weight.tensor
        if tensor.grad is None or (first_replica and self._current == self.weight.chunks[0]):
            return
        if tensor.grad.layout is torch.strided:
            tensor.grad.zero_()
        else:
            tensor.grad = None

    def turn_to(self, chunk: int) -> None:
        if chunk != self._current:
            tensor = self.weight.tensor
            self._aside[self._current], tensor.grad = tensor.grad, self._aside.pop(chunk, None)
            self._current = chunk

    def take(self, chunk: int) -> Tensor | None:
        if chunk != self._current:
            return self._aside.pop(chunk, None)
        tensor = self.weight.tensor
        part, tensor.grad = tensor.grad, None
        return part

    def put(self, chunk: int, part: Tensor | None) -> None:
        if chunk == self._current:
            self.weight.tensor.grad = part
        else:
            self._aside[chunk] = part


def add_up(parts: Iterable[Tensor | None]) -> Tensor | None:
    """The sum, from left to right, which is dense if any part is. It may overwrite the parts."""
    present = [part for part in parts if part is not None]
    if any(part.layout is torch.strided for part in present):
        present = [part.to_dense() for part in present]
    for part in present[1:]:
        present[0].add_(part)
    return present[0] if present else None


def empty_gradient(weight: Tensor) -> Tensor:
    return torch.empty_like(weight, dtype=weight.grad_dtype)


def unshare(weight: Tensor) -> None:
    """Give a weight's first gradient memory of its own.

    Autograd adopts it without a copy even if it is a view of another weight's, or an activation's.
    One pass over the whole batch never writes to it again, but later micro-batches and sums do.
    """
    gradient = weight.grad
    if type(gradient) is Tensor and gradient.layout is torch.strided:
        storage = gradient.untyped_storage()
        if torch._C._storage_Use_Count(storage._cdata) > 2:  # `gradient` and `storage`
            weight.grad = gradient.clone()
