"""Carries a value from one stage to the next as if there were no cut in the autograd graph.

Both sides list the tensors that require gradients in the same order; the gradients come back as a
tuple in that order, with None for a tensor that nothing used.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stagewire.pipeline.aliasing import sharing_memory, writable
from stagewire.pipeline.errors import PipelineError
from stagewire.pipeline.nested import put_together, take_apart

ALIAS_WRITTEN = (
    "a layer changed in place a tensor that shared memory with another before they crossed to "
    "this stage: clone it first, or split elsewhere"
)


def pack(value: Any) -> tuple[Any, list[Tensor]]:
    """The message for the next stage, and the tensors that it will send gradients for."""
    if isinstance(value, Tensor):
        return value, [value] if value.requires_grad else []
    skeleton, tensors = take_apart(value)
    message = skeleton, tuple(tensors), sharing_memory(tensors)
    return message, [tensor for tensor in tensors if tensor.requires_grad]


class Arrival:
    """A message from the previous stage, made ready for this stage's first layer."""

    __slots__ = ("_aliases", "leaves", "value")

    def __init__(self, message: Any) -> None:
        skeleton, tensors, shared = (
            (None, (message,), ()) if isinstance(message, Tensor) else message
        )
        self.leaves: list[Tensor] = [tensor for tensor in tensors if tensor.requires_grad]
        usable = [writable(tensor) if tensor.requires_grad else tensor for tensor in tensors]
        self.value = put_together(skeleton, usable)
        self._aliases = [(usable[place], usable[place]._version) for place in shared]

    def check_aliases(self) -> None:
        """Views of one tensor arrive as separate copies, which is wrong once one is written to."""
        for tensor, version in self._aliases:
            if tensor._version != version:
                raise PipelineError(ALIAS_WRITTEN)


def backpropagate(tensors: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> None:
    # Skipping a None, where zeros might do, leaves unused parameters without a gradient, and
    # optimizers treat the two differently.
    used = [pair for pair in zip(tensors, gradients, strict=True) if pair[1] is not None]
    if used:
        roots, seeds = zip(*used, strict=True)
        torch.autograd.backward(roots, seeds)
