"""Finds out by experiment whether dimension 0 counts samples, in the input and in each output.

The model runs on a few rows A, on a few others B, and on both. If the rows are samples, the third
output is the first two joined. A model that takes `[time, batch]` fails that, but so may a right
one that branches on its data. A second experiment tells them apart: a branch ignores the order of
the rows, and has few outcomes.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stagewire.pipeline.errors import PipelineError
from stagewire.pipeline.loss.protocol import Collector, Notices
from stagewire.pipeline.tensors.nested import take_apart
from stagewire.pipeline.tensors.withheld import is_withheld

Axes = list[tuple[int, ...] | None]
"""For each output tensor, the dimensions that grow with the batch, or None if that is unclear."""

# Only what comes out alike this often is taken to be free of chance.
_REPEATS = 3
_COMPANIONS = 6
_TOO_MANY_OUTCOMES = 4


class _Experiment(Collector):
    def __init__(self, rows: Sequence[Sequence[int]], epsilon: float) -> None:
        """`epsilon` is that of the coarsest type in which the model computes."""
        self._sizes = [len(each) for each in rows]
        self._epsilon = epsilon
        self._outputs: list[list[Tensor]] = []

    def forward(self, microbatch: int, output: Any) -> None:
        try:
            tensors = take_apart(output)[1]
        except Exception:  # With a declared loss, an output need not be picklable.
            tensors = []
        self._outputs.append([t.detach() if _is_plain(t) else t for t in tensors])

    def _columns(self) -> list[tuple[Tensor, ...]]:
        is_regular = len({len(tensors) for tensors in self._outputs}) == 1
        return list(zip(*self._outputs, strict=True)) if is_regular else []

    def _comparable(self) -> list[tuple[Tensor, ...]]:
        """Those with a row of one shape for each sample. Rounding alone may change an integer."""
        return [
            column
            for column in self._columns()
            if all(map(_is_plain, column))
            and column[0].is_floating_point()
            and [t.shape for t in column] == [(n, *column[0].shape[1:]) for n in self._sizes]
        ]

    def _differ(self, one: Tensor, other: Tensor) -> bool:
        # Accelerators may round the operands of a float32 product to ten bits.
        floor = 2e-4 if one.is_cpu else 1e-2
        tolerance = max(floor, 4 * self._epsilon, 4 * torch.finfo(one.dtype).eps)
        one, other = (tensor.float().nan_to_num(0, 0, 0) for tensor in (one, other))
        return bool(torch.dist(one, other) > tolerance * torch.linalg.vector_norm(other))


class Joining(_Experiment):
    """Takes the outputs for `probe_rows`."""

    def axes(self) -> Axes:
        return [self._growing(column) for column in self._columns()]

    def finish(self) -> bool:
        """Whether a second experiment is called for."""
        return any(
            not self._differ(a, again) and self._differ(torch.cat([a, b]), both)
            for a, b, both, again in self._comparable()
        )

    def _growing(self, column: Sequence[Tensor]) -> tuple[int, ...] | None:
        if not all(is_withheld(t) or _is_plain(t) for t in column):
            return None
        if len({tensor.ndim for tensor in column}) > 1:
            return None
        shapes = [tensor.shape for tensor in column]
        growing = tuple(
            dim
            for dim, lengths in enumerate(zip(*shapes, strict=True))
            if lengths[0] and len({a / n for a, n in zip(lengths, self._sizes, strict=True)}) == 1
        )
        return growing if growing or len(set(shapes)) == 1 else None


def _is_plain(tensor: Tensor) -> bool:
    """Any other is left alone: to read a cache, for one, would fetch it from the stages before."""
    return type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested


def mixing_rows(rows: list[int], samples: int) -> list[list[int]]:
    """All of `rows`, the same backwards, and the batch's first row after each of some others."""
    others = [i * samples // _COMPANIONS for i in range(_COMPANIONS)]
    return [rows, rows[::-1], *([other, 0] for other in others)] * _REPEATS


class Mixing(_Experiment):
    """Takes the outputs for `mixing_rows`, and raises if the rows are not samples."""

    def __init__(self, rows: Sequence[Sequence[int]], epsilon: float, notices: Notices) -> None:
        super().__init__(rows, epsilon)
        self._notices = notices

    def finish(self) -> None:
        count = len(self._sizes) // _REPEATS
        for column in self._comparable():
            if any(map(self._differ, column, column[count:])):
                continue
            forwards, backwards, *pairs = column[:count]
            outcomes: list[Tensor] = []
            for pair in pairs:
                if all(self._differ(pair[1], known) for known in outcomes):
                    outcomes.append(pair[1])
            if self._differ(forwards, backwards.flip(0)) or len(outcomes) >= _TOO_MANY_OUTCOMES:
                raise PipelineError(
                    "the model's output for one row of the batch depends on the other rows, so "
                    "cutting the batch along dimension 0 would change it. If the input is [time, "
                    "batch], torch's default for LSTM and Transformer, use batch_first=True, or "
                    "cut the batch yourself and pass a list of Microbatch. Do the latter, too, if "
                    "the model is meant to mix the samples of each micro-batch."
                )
        self._notices.warn(
            "branch",
            "the model's output for a sample changes with the other samples, as when it branches "
            "on the data. It sees one micro-batch at a time, so results may differ from the "
            "unsplit model's.",
        )
