"""Cuts a batch into micro-batches, and joins their outputs into the whole batch's output.

Dimension 0 of every tensor counts samples. Whatever else a batch holds, 0-d tensors included, is
given to every micro-batch. `Pipeline` uses `Batch`, which looks inside structures; `Pipe` uses
`scatter` and `gather`, which keep PyTorch's rules and look only at the top level.
"""

import zlib
from collections.abc import Hashable, Iterator, Sequence
from itertools import compress
from math import gcd
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stagewire.pipeline.errors import PipelineError
from stagewire.pipeline.tensors.nested import put_together, take_apart

_FINGERPRINT_ELEMENTS = 4096


class NoChunk:
    """Marks an input tensor that every micro-batch gets whole."""

    __slots__ = ("tensor",)

    def __init__(self, inp: Tensor) -> None:
        if not isinstance(inp, Tensor):
            raise TypeError(f"NoChunk takes a tensor; a {type(inp).__name__} is never cut anyway")
        self.tensor = inp


class Call(NamedTuple):
    """The model's arguments for one micro-batch."""

    args: tuple[Any, ...]
    keywords: dict[str, Any] | None


class Batch:
    """The arguments and the target of one call.

    `share`, which is (replica, replicas), cuts one replica's rows from a batch that all were given.
    A replica that loads its own rows may have none, which `may_be_empty` allows.
    """

    def __init__(
        self,
        args: tuple[Any, ...],
        keywords: dict[str, Any] | None,
        target: Any,
        microbatches: int,
        share: tuple[int, int] = (0, 1),
        *,
        may_be_empty: bool = False,
    ) -> None:
        self.share = share
        self.passed = Call(args, keywords)
        inputs = args[0] if len(args) == 1 and not keywords else None
        self._inputs = Rows(inputs if isinstance(inputs, Tensor) else (args, keywords or None))
        self._target = Rows(target, refuse=(np.ndarray, NoChunk))
        lengths, target_lengths = self._inputs.lengths(), self._target.lengths()
        if not lengths or (target is not None and not target_lengths):
            raise TypeError(
                f"the {'target' if lengths else 'input'} holds no tensor with a batch dimension"
            )
        if len({*lengths, *target_lengths}) > 1:
            raise ValueError(
                "dimension 0 of every tensor must be the batch size, but it is "
                f"{lengths} in the input and {target_lengths} in the target. Wrap in NoChunk an "
                "input that every sample shares, or cut the batch yourself and pass a list of "
                "Microbatch."
            )
        if lengths[0] == 0 and not may_be_empty:
            raise ValueError("the batch is empty")
        self.samples = lengths[0]
        """How many were passed, of which only a share may be this replica's."""
        self.has_target = target is not None
        replica, replicas = share
        shares = even_parts(self.samples, replicas)
        self._start, own = sum(shares[:replica]), shares[replica]
        self.sizes = even_parts(own, min(microbatches, own)) if own else []
        """Samples in each micro-batch. None is empty, and none is larger than the first."""

    def calls(self) -> Iterator[Call]:
        """Each micro-batch's arguments, as copies that the model may write to."""
        for pieces in self._inputs.cut(self._start, self.sizes):
            yield self._call(_separate(pieces))

    def call_on(self, rows: Sequence[int]) -> Call:
        """The arguments for any rows of all that was passed, in any order."""
        return self._call([self.input_on(i, rows) for i in range(len(self._inputs.tensors))])

    def input_on(self, place: int, rows: Sequence[int]) -> Tensor:
        """One tensor of `call_on(rows)`, by its place in the call when that is taken apart."""
        return self._inputs.select(place, rows)

    def rows(self, microbatch: int) -> range:
        start = self._start + sum(self.sizes[:microbatch])
        return range(start, start + self.sizes[microbatch])

    def targets(self) -> list[Any]:
        """Each micro-batch's target, as views."""
        if not self.has_target:
            return [None] * len(self.sizes)
        skeleton = self._target.skeleton
        return [put_together(skeleton, p) for p in self._target.cut(self._start, self.sizes)]

    def form(self) -> Hashable:
        """What may choose a path through the model: names, flags and types, but no sizes."""
        args, keywords = self.passed
        named = [*enumerate(args), *(keywords or {}).items()]
        flags = [(k, v if isinstance(v, bool | str) else type(v)) for k, v in named]
        return frozenset(flags), tuple([(t.dtype, t.ndim) for t in self._inputs.tensors])

    def fingerprint(self) -> int:
        """A checksum of the structure, the shapes and an even spread of each tensor's elements."""
        return self._target.fingerprint(self._inputs.fingerprint(0))

    def _call(self, tensors: list[Tensor]) -> Call:
        if self._inputs.skeleton is None:
            return Call((tensors[0],), None)
        return Call(*put_together(self._inputs.skeleton, tensors))


class Rows:
    """A value taken apart, so that copies of it can be built around some of its samples."""

    def __init__(self, value: Any, refuse: tuple[type, ...] = (np.ndarray,)) -> None:
        also = () if NoChunk in refuse else (NoChunk,)
        self.skeleton, found = take_apart(value, refuse=refuse, also=also)
        self.tensors: list[Tensor] = [v.tensor if isinstance(v, NoChunk) else v for v in found]
        self._has_rows = [not isinstance(v, NoChunk) and v.ndim > 0 for v in found]

    def lengths(self) -> list[int]:
        return [tensor.shape[0] for tensor in compress(self.tensors, self._has_rows)]

    def fingerprint(self, checksum: int) -> int:
        checksum = zlib.crc32(self.skeleton or b"", checksum)
        for tensor in self.tensors:
            shape = len(tensor) if tensor.is_nested else tensor.shape  # Its ragged size has an id.
            checksum = zlib.crc32(f"{tensor.dtype}{shape}".encode(), checksum)
            checksum = zlib.crc32(_spread(tensor).view(torch.uint8).numpy().data, checksum)
        return checksum

    def cut(self, start: int, sizes: list[int]) -> Iterator[tuple[Tensor, ...]]:
        samples = sum(sizes)
        columns = [
            (t if samples == t.shape[0] else t.narrow(0, start, samples)).split_with_sizes(sizes)
            if has_rows
            else [t] * len(sizes)
            for t, has_rows in zip(self.tensors, self._has_rows, strict=True)
        ]
        return zip(*columns, strict=True)

    def select(self, place: int, rows: Sequence[int]) -> Tensor:
        tensor = self.tensors[place]
        return tensor[list(rows)] if self._has_rows[place] else tensor.clone()


def even_parts(total: int, count: int) -> list[int]:
    size, larger = divmod(total, count)
    return [size + 1] * larger + [size] * (count - larger)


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
    return tensors[0] if len(tensors) == 1 else concatenate(tensors)


def _separate(pieces: Sequence[Tensor]) -> list[Tensor]:
    # Views share one version counter, so a layer that works in place on one micro-batch would spoil
    # the graphs of the others, and change the caller's batch.
    return [piece.clone() for piece in pieces]


def concatenate(column: Sequence[Tensor], dim: int = 0) -> Tensor:
    if not column[0].ndim:
        raise PipelineError(
            "the model returned a 0-d tensor, which has no batch dimension to join micro-batches "
            "along: reduce the output afterwards"
        )
    if len(shapes := {(*t.shape[:dim], *t.shape[dim + 1 :]) for t in column}) > 1:
        raise PipelineError(
            f"the model's output has per-sample shapes {sorted(shapes)} within one batch, so "
            "its micro-batches cannot be joined: pad the output to one shape"
        )
    return torch.cat(tuple(column), dim)


def _spread(tensor: Tensor) -> Tensor:
    if tensor.is_nested or tensor.layout is not torch.strided:  # Such as a graph's edges.
        tensor = (tensor if tensor.is_nested else tensor.to_sparse().coalesce()).values()
    elements = tensor.detach().reshape(-1)
    stride = max(1, len(elements) // _FINGERPRINT_ELEMENTS)
    # A stride that divides the row length would read the same few columns, perhaps all padding.
    while stride > 1 and gcd(stride, len(elements)) > 1:
        stride += 1
    return elements[::stride].clone(memory_format=torch.contiguous_format).cpu()
