"""A batch that the caller has cut, because dimension 0 of its tensors does not count samples."""

import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from stagewire.pipeline.batches.microbatch import Batch, Call, Rows, even_parts
from stagewire.pipeline.tensors.nested import put_together


class Microbatch:
    """The arguments of `step` or `evaluate` for one micro-batch, which is run as it is.

    Pass a list of these in place of a batch. Each may have shapes and lengths of its own.
    """

    __slots__ = ("args", "kwargs", "target")

    def __init__(self, /, *args: Any, target: Any = None, **kwargs: Any) -> None:
        self.args, self.kwargs, self.target = args, kwargs, target


def microbatches_in(
    args: tuple[Any, ...], keywords: dict[str, Any], target: Any
) -> Sequence[Microbatch] | None:
    """The micro-batches that a call was given, or None if it was given a batch to cut."""
    is_list = bool(args) and isinstance(args[0], list | tuple)
    is_alone = len(args) == 1 and not keywords and target is None
    if is_list and is_alone and all(isinstance(piece, Microbatch) for piece in args[0]):
        return list(args[0])
    given = [*args, *keywords.values(), target, *(args[0] if is_list else ())]
    if any(isinstance(value, Microbatch) for value in given):
        raise TypeError(
            "pass micro-batches as one list and nothing else: each Microbatch holds all of its "
            "arguments, and its target"
        )
    return None


class ReadyBatch:
    """Offers what a `Batch` does, except rows. Replicas take even shares of the micro-batches."""

    def __init__(
        self, pieces: Sequence[Microbatch], share: tuple[int, int], *, may_be_empty: bool
    ) -> None:
        if not pieces and not may_be_empty:
            raise ValueError("the batch is empty")
        if len({piece.target is None for piece in pieces}) > 1:
            raise ValueError("only some of the micro-batches have a target")
        sizes = [_length(piece) for piece in pieces]
        if 0 in sizes:
            raise ValueError(f"micro-batch {sizes.index(0)} is empty")
        self.share = share
        self.samples = sum(sizes)
        self.has_target = any(piece.target is not None for piece in pieces)
        self._all = [(Rows((p.args, p.kwargs or None), ()), Rows(p.target, ())) for p in pieces]
        counts = even_parts(len(pieces), share[1])
        own = slice(sum(counts[: share[0]]), sum(counts[: share[0] + 1]))
        self.sizes = sizes[own]
        self._pieces, self._own = pieces[own], self._all[own]
        self.passed = Call(pieces[0].args, pieces[0].kwargs) if pieces else Call((), None)

    def calls(self) -> Iterator[Call]:
        """Each micro-batch's arguments, as copies that the model may write to."""
        for inputs, _ in self._own:
            yield Call(*put_together(inputs.skeleton, [t.clone() for t in inputs.tensors]))

    def targets(self) -> list[Any]:
        return [piece.target for piece in self._pieces]

    def inputs(self, microbatch: int) -> list[Tensor]:
        """The tensors of one call, in the order in which it is taken apart."""
        return self._own[microbatch][0].tensors

    def arguments(self, microbatch: int) -> dict[int | str, Any]:
        piece = self._pieces[microbatch]
        return dict([*enumerate(piece.args), *piece.kwargs.items()])

    def counterpart(self, place: int, microbatch: int) -> Tensor:
        """What stands in this micro-batch where `inputs(0)[place]` stands in the first."""
        if self._own[microbatch][0].skeleton == self._own[0][0].skeleton:
            return self.inputs(microbatch)[place]
        theirs = self.arguments(microbatch)
        for key, value in self.arguments(0).items():
            if value is self.inputs(0)[place] and isinstance(other := theirs.get(key), Tensor):
                return other
        raise IndexError(f"micro-batch {microbatch} has no such input")

    def fingerprint(self) -> int:
        checksum = zlib.crc32(b"ready")
        for inputs, target in self._all:
            checksum = target.fingerprint(inputs.fingerprint(checksum))
        return checksum


AnyBatch = Batch | ReadyBatch


def _length(piece: Microbatch) -> int:
    """That of its target or else its first argument, which stands for its number of samples."""
    pending = [piece.target, *piece.args, *piece.kwargs.values()]
    lengths = []
    while pending:
        value = pending.pop(0)
        if isinstance(value, list) or (isinstance(value, Tensor) and value.ndim):
            lengths.append(len(value))
        if isinstance(value, tuple | dict):
            pending[:0] = value.values() if isinstance(value, dict) else value
    # An empty target, such as an image's boxes, does not make an empty micro-batch.
    return next(filter(None, lengths), 0) if lengths else 1
