"""Cuts a batch into micro-batches, and joins their outputs into the whole batch's output.

Dimension 0 of every tensor counts samples. Whatever else a batch holds, 0-d tensors included, is
given to every micro-batch.
"""

import zlib
from collections.abc import Iterator, Sequence
from math import gcd
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stagewire.pipeline.errors import PipelineError
from stagewire.pipeline.nested import Skeleton, put_together, take_apart

_FINGERPRINT_ELEMENTS = 4096


class Batch:
    """The input and the target of one call."""

    def __init__(self, inputs: Any, target: Any, microbatches: int) -> None:
        self.target = target
        self._inputs = take_apart(inputs, refuse=(np.ndarray,))
        self._target = take_apart(target, refuse=(np.ndarray,))
        lengths = [len(tensor) for tensor in self._inputs[1] if tensor.ndim]
        target_lengths = [len(tensor) for tensor in self._target[1] if tensor.ndim]
        if not lengths or (target is not None and not target_lengths):
            raise TypeError(
                f"the {'target' if lengths else 'input'} holds no tensor with a batch dimension"
            )
        if len({*lengths, *target_lengths}) > 1:
            raise ValueError(
                "dimension 0 of every tensor must be the batch size, but it is "
                f"{lengths} in the input and {target_lengths} in the target"
            )
        if lengths[0] == 0:
            raise ValueError("the batch is empty")
        count = min(microbatches, lengths[0])
        size, larger = divmod(lengths[0], count)
        self.sizes = [size + 1] * larger + [size] * (count - larger)
        """Samples in each micro-batch. None is empty, and none is larger than the first."""

    def inputs(self) -> Iterator[Any]:
        skeleton, tensors = self._inputs
        for pieces in self._cut(tensors):
            # Views share one version counter, so a layer that works in place on one micro-batch
            # would spoil the graphs of the others, and change the batch on this rank alone.
            yield put_together(skeleton, [piece.clone() for piece in pieces])

    def targets(self) -> list[Any]:
        skeleton, tensors = self._target
        if not tensors:
            return [None] * len(self.sizes)
        return [put_together(skeleton, pieces) for pieces in self._cut(tensors)]

    def _cut(self, tensors: list[Tensor]) -> Iterator[tuple[Tensor, ...]]:
        columns = [
            tensor.split_with_sizes(self.sizes) if tensor.ndim else [tensor] * len(self.sizes)
            for tensor in tensors
        ]
        return zip(*columns, strict=True)

    def fingerprint(self) -> int:
        """A checksum of the structure, the shapes and an even spread of each tensor's elements."""
        checksum = 0
        for skeleton, tensors in (self._inputs, self._target):
            checksum = zlib.crc32(skeleton or b"", checksum)
            for tensor in tensors:
                checksum = zlib.crc32(f"{tensor.dtype}{tensor.shape}".encode(), checksum)
                checksum = zlib.crc32(_spread(tensor).view(torch.uint8).numpy().data, checksum)
        return checksum


def _spread(tensor: Tensor) -> Tensor:
    elements = tensor.detach().reshape(-1)
    stride = max(1, len(elements) // _FINGERPRINT_ELEMENTS)
    # A stride that divides the row length would read the same few columns, perhaps all padding.
    while stride > 1 and gcd(stride, len(elements)) > 1:
        stride += 1
    return elements[::stride].clone(memory_format=torch.contiguous_format)


def take_apart_output(output: Any, size: int) -> tuple[Skeleton, list[Tensor]]:
    """Take apart what the model made of `size` samples, checking that it has a row for each."""
    skeleton, tensors = take_apart(output)
    for tensor in tensors:
        if tensor.ndim == 0 or len(tensor) != size:
            raise PipelineError(
                f"the model returned a tensor of shape {list(tensor.shape)} for a micro-batch of "
                f"{size} samples. Outputs need the batch on dimension 0: reshape or reduce them "
                "in loss_fn."
            )
    return skeleton, tensors


def join(outputs: Sequence[Any], sizes: Sequence[int]) -> Any:
    """What the model would have returned for all the micro-batches at once."""
    if len(outputs) == 1:
        return outputs[0]
    skeletons, rows = zip(*map(take_apart_output, outputs, sizes), strict=True)
    if len(set(skeletons)) > 1:
        raise PipelineError(
            "the model's outputs for two micro-batches differ in something other than their "
            "tensors, so they cannot be joined: return per-sample values as tensors"
        )
    columns = list(zip(*rows, strict=True))
    for column in columns:
        if len(shapes := {tuple(tensor.shape[1:]) for tensor in column}) > 1:
            raise PipelineError(
                f"the model's output has per-sample shapes {sorted(shapes)} within one batch, so "
                "its micro-batches cannot be joined: pad the output to one shape"
            )
    return put_together(skeletons[0], [torch.cat(column) for column in columns])
