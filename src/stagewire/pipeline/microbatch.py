"""Cuts a batch into micro-batches, and joins their outputs into the whole batch's output.

Dimension 0 of every tensor counts samples. Whatever else a batch holds, 0-d tensors included, is
given to every micro-batch. `Pipeline` uses `Batch` and `join`, which look inside structures; `Pipe`
uses `scatter` and `gather`, which keep PyTorch's rules and look only at the top level.
"""

import zlib
from collections.abc import Container, Iterator, Sequence
from math import gcd
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stagewire.pipeline.errors import PipelineError
from stagewire.pipeline.nested import Skeleton, put_together, take_apart

_FINGERPRINT_ELEMENTS = 4096


class NoChunk:
    """Marks an input tensor that every micro-batch gets whole."""

    __slots__ = ("tensor",)

    def __init__(self, inp: Tensor) -> None:
        if not isinstance(inp, Tensor):
            raise TypeError(f"NoChunk takes a tensor; a {type(inp).__name__} is never cut anyway")
        self.tensor = inp


class Call(NamedTuple):
    """The first layer's arguments for one micro-batch."""

    args: tuple[Any, ...]
    keywords: dict[str, Any] | None


class Batch:
    """The input and the target of one call."""

    def __init__(self, inputs: Any, target: Any, microbatches: int) -> None:
        self.target = target
        skeleton, found = take_apart(inputs, refuse=(np.ndarray,), also=(NoChunk,))
        self._inputs = skeleton, [v.tensor if isinstance(v, NoChunk) else v for v in found]
        self._whole = {place for place, value in enumerate(found) if isinstance(value, NoChunk)}
        self._target = take_apart(target, refuse=(np.ndarray, NoChunk))
        lengths = [len(value) for value in found if isinstance(value, Tensor) and value.ndim]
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
        for pieces in self._cut(tensors, self._whole):
            yield put_together(skeleton, _separate(pieces))

    def targets(self) -> list[Any]:
        skeleton, tensors = self._target
        if not tensors:
            return [None] * len(self.sizes)
        return [put_together(skeleton, pieces) for pieces in self._cut(tensors)]

    def _cut(
        self, tensors: list[Tensor], whole: Container[int] = ()
    ) -> Iterator[tuple[Tensor, ...]]:
        columns = [
            tensor.split_with_sizes(self.sizes)
            if tensor.ndim and place not in whole
            else [tensor] * len(self.sizes)
            for place, tensor in enumerate(tensors)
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


def scatter(args: tuple[Any, ...], keywords: dict[str, Any], chunks: int) -> list[Call]:
    """Cut a call's tensors as `Tensor.chunk` does, which may make fewer than `chunks` pieces."""
    pieces = {
        id(value): _separate(value.chunk(chunks if len(value) else 1)) if chunks > 1 else [value]
        for value in (*args, *keywords.values())
        if isinstance(value, Tensor) and value.ndim
    }
    if len(counts := {len(column) for column in pieces.values()}) > 1:
        raise PipelineError(
            f"the inputs make different numbers of micro-batches, {sorted(counts)}: give them one "
            "batch size, or wrap in NoChunk those that have no batch dimension"
        )

    def piece(value: Any, microbatch: int) -> Any:
        if (column := pieces.get(id(value))) is not None:
            return column[microbatch]
        return value.tensor if isinstance(value, NoChunk) else value

    return [
        Call(
            tuple([piece(value, i) for value in args]),
            {name: piece(value, i) for name, value in keywords.items()} if keywords else None,
        )
        for i in range(counts.pop())
    ]


def gather(outputs: Sequence[Any]) -> Any:
    """Join tensors, alone or in a tuple. Any other output becomes a list, by micro-batch."""
    first = outputs[0]
    if not isinstance(first, tuple):
        return _gather_column(outputs)
    if not all(isinstance(output, tuple) and len(output) == len(first) for output in outputs):
        raise TypeError("the last layer must return as many values for every micro-batch")
    columns = map(_gather_column, zip(*outputs, strict=True))
    return getattr(first, "_make", tuple)(columns)


def _gather_column(column: Sequence[Any]) -> Any:
    tensors = [value for value in column if isinstance(value, Tensor)]
    if not tensors:
        return list(column)
    if len(tensors) < len(column):
        raise TypeError("an output of the last layer is a tensor for only some micro-batches")
    return tensors[0] if len(tensors) == 1 else _concatenate(tensors)


def _separate(pieces: Sequence[Tensor]) -> list[Tensor]:
    # Views share one version counter, so a layer that works in place on one micro-batch would spoil
    # the graphs of the others, and change the caller's batch.
    return [piece.clone() for piece in pieces]


def _concatenate(column: Sequence[Tensor]) -> Tensor:
    if not column[0].ndim:
        raise PipelineError(
            "the model returned a 0-d tensor, which has no batch dimension to join micro-batches "
            "along: reduce the output afterwards"
        )
    if len(shapes := {tuple(tensor.shape[1:]) for tensor in column}) > 1:
        raise PipelineError(
            f"the model's output has per-sample shapes {sorted(shapes)} within one batch, so "
            "its micro-batches cannot be joined: pad the output to one shape"
        )
    return torch.cat(tuple(column))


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
    return put_together(skeletons[0], [_concatenate(column) for column in zip(*rows, strict=True)])
