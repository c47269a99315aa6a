"""Finds out by experiment how each part of a model's loss grows with the batch.

The model runs on a few samples A, on a few others B, and on both. A part that is the same all three
times is a constant; one whose third value is the sum of the others adds up; and so on. A part that
fits no rule mixes samples. A runs once more, to show whether chance plays a role.
"""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from torch import Tensor

from stagewire.pipeline.batches.microbatch import Batch, Call
from stagewire.pipeline.loss.output import find_loss
from stagewire.pipeline.loss.protocol import Collector
from stagewire.pipeline.loss.rows import Axes, Joining
from stagewire.pipeline.loss.scalars import Kind, Scalar
from stagewire.pipeline.loss.tape import Tape

Key = tuple[str, str, str, int]
"""Names one part of the formula in every call: its line, its kind, its function, and a number."""

MOST_ROWS = 5
_EXACT = 1e-6
_GROWING = (Kind.SUM, Kind.COUNT)


class Rule(Enum):
    """How a part's value for the whole batch follows from its values in the micro-batches."""

    CONSTANT = auto()
    SUM = auto()
    SIZE = auto()
    """A sum that is in proportion to the number of samples."""
    RECIPROCAL = auto()
    """One over it adds up, as in `total * (1 / count)`."""
    MEAN = auto()
    """A mean over samples."""
    AUXILIARY = auto()
    """None does. It is averaged over samples all the same."""


@dataclass
class Findings:
    """What the probe showed for one form of call."""

    has_loss: bool = False
    is_noisy: bool = False
    """If so, the rules rest on what the tape saw and not on the values."""
    rules: dict[Key, Rule | None] = field(default_factory=dict)
    axes: Axes = field(default_factory=list)

    def sums(self) -> set[Key]:
        """The parts that were shown to be sums or means over samples."""
        kinds, rules = (Kind.SUM.value, Kind.OPAQUE.value), (Rule.SUM, Rule.MEAN)
        return {key for key, rule in self.rules.items() if key[1] in kinds and rule in rules}


def probe_rows(batch: Batch) -> list[list[int]]:
    """A, B, both, and A again. They differ in size, and are few so as to need little memory."""
    first = min(MOST_ROWS // 2, batch.sizes[0])
    count = 2 * first + 1
    rows = [i * batch.samples // count if batch.samples > count else i for i in range(count)]
    rows = [row % batch.samples for row in rows]
    return [rows[:first], rows[first:], rows, rows[:first]]


def keyed(history: Sequence[Scalar]) -> dict[Scalar, Key]:
    seen: Counter[tuple[str, str, str]] = Counter()
    keys = {}
    for scalar in history:
        name = scalar.site, scalar.kind.value, scalar.name
        keys[scalar] = (*name, seen[name])
        seen[name] += 1
    return keys


class FirstCall(Collector):
    """Takes the outputs for `probe_rows`, and fills in `findings`. Returns whether rows may mix.

    The model's own loss is looked into if it `is_own`, and then speaks for the other outputs.
    """

    def __init__(
        self, batch: Batch, findings: Findings, epsilon: float, *, is_own: bool, judges: bool
    ) -> None:
        self._findings = findings
        self._judges = judges
        self._joining = Joining(probe_rows(batch), epsilon)
        self._loss = _LossProbe(batch, findings) if is_own else None

    def watching(self, microbatch: int, call: Call) -> AbstractContextManager[Any]:
        return (self._loss or self._joining).watching(microbatch, call)

    def forward(self, microbatch: int, output: Any) -> None:
        self._joining.forward(microbatch, output)
        if self._loss is not None:
            self._loss.forward(microbatch, output)

    def finish(self) -> bool:
        self._findings.axes = self._joining.axes()
        if self._loss is not None:
            self._loss.finish()
        return self._judges and not self._findings.has_loss and self._joining.finish()


class _LossProbe(Collector):
    def __init__(self, batch: Batch, findings: Findings) -> None:
        self._sizes = [len(rows) for rows in probe_rows(batch)]
        self._findings = findings
        self._tapes: list[Tape] = []
        self._parts: list[dict[Key, Scalar]] = []
        self._is_zero: list[bool] = []
        self._tolerance = 1e-4

    def watching(self, microbatch: int, call: Call) -> AbstractContextManager[Any]:
        self._tapes.append(Tape(probing=True))
        return self._tapes[-1]

    def forward(self, microbatch: int, output: Any) -> None:
        if (loss := find_loss(output)) is not None:
            tape = self._tapes[-1]
            keys = keyed(tape.finish(loss).history())
            self._parts.append({key: part for part, key in keys.items() if part.func is None})
            self._is_zero.append(not loss.any())
            # Accelerators may round the operands of a float32 product to ten bits.
            floor = 0.0 if loss.device.type == "cpu" else 2e-3
            self._tolerance = max(self._tolerance, floor, 4 * tape.epsilon)

    def finish(self) -> None:
        findings = self._findings
        findings.has_loss = len(self._parts) == len(self._sizes)
        if not findings.has_loss:
            return
        columns = {key: self._column(key) for key in self._parts[2]}
        findings.is_noisy = not all(
            self._agree(column, column[0].number(), column[3].number())
            for column in filter(None, columns.values())
        )
        findings.rules = {key: None for parts in self._parts for key in parts}
        findings.rules |= {key: self._rule(column) for key, column in columns.items() if column}

    def _column(self, key: Key) -> list[Scalar]:
        """The part in each run, or nothing if one lacks it."""
        both, column = self._parts[2][key], []
        for parts, size, is_zero in zip(self._parts, self._sizes, self._is_zero, strict=True):
            if key in parts:
                column.append(parts[key])
            elif is_zero:  # A model may skip its loss where there are no targets.
                extent = both.extent * size // self._sizes[2]
                value = 0.0 if both.kind in _GROWING else both.value
                column.append(replace(both, value=value, extent=extent))
            else:
                return []
        return column

    def _rule(self, column: list[Scalar]) -> Rule | None:
        part, is_noisy = column[0], self._findings.is_noisy
        has_read = any(tape.reads.any for tape in self._tapes)
        has_selected = any(tape.reads.has_selected for tape in self._tapes)
        values = [scalar.number() for scalar in column]
        excess = column[2].extent - column[0].extent - column[1].extent
        # These may add up by luck: on samples with no padding, or to within a coarse rounding.
        is_pairwise = excess > 0 and not (is_noisy and has_selected)
        if is_pairwise or any(scalar.mixed for scalar in column):
            return None
        is_empty = part.kind in _GROWING and not any(values) and not excess
        if is_empty or all(scalar.is_floor for scalar in column):
            return Rule.SUM  # Everything was masked.
        if all(math.isclose(values[0], value, rel_tol=_EXACT) for value in values):
            return Rule.CONSTANT
        if is_noisy and part.kind is Kind.SUM:
            return Rule.SUM if has_selected or not excess else None

        a, b, both, _ = [0.0 if scalar.is_floor else scalar.number() for scalar in column]
        size_a, size_b, size_both, _ = self._sizes
        guesses = {Rule.SUM: a + b}
        if part.kind is Kind.SUM:
            guesses[Rule.MEAN] = (a * size_a + b * size_b) / size_both
        elif part.kind is Kind.NUMBER and a * b > 0:
            guesses[Rule.RECIPROCAL] = 1 / (1 / a + 1 / b)
        rule = min(guesses, key=lambda rule: abs(guesses[rule] - both))
        if not self._agree(column, guesses[rule], both):
            return Rule.SUM if is_noisy and part.kind is Kind.COUNT else None
        # A mean over tokens passes for one over samples until a batch is padded, and for a sum if
        # one side is masked. So neither is believed where a count may be hidden.
        if (rule is Rule.MEAN and has_read) or (part.kind is Kind.OPAQUE and not (a and b)):
            return None
        is_size = part.from_shape and not (part.kind is Kind.COUNT and has_selected)
        if rule is Rule.SUM and is_size and math.isclose(a * size_b, b * size_a, rel_tol=_EXACT):
            return Rule.SIZE
        return rule

    def _agree(self, column: list[Scalar], ours: float, theirs: float) -> bool:
        value = column[2].value
        is_rounded = isinstance(value, Tensor) and value.dtype.is_floating_point
        scale = max(max(abs(scalar.number()), scalar.magnitude) for scalar in column)
        if not is_rounded:
            return math.isclose(ours, theirs, rel_tol=_EXACT)
        return abs(ours - theirs) <= self._tolerance * scale
