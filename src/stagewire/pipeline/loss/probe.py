"""Finds out by experiment how each part of a model's loss grows with the batch.

The model runs on a few samples A, on a few others B, and on both. A part that is the same all three
times is a constant; one whose third value is the sum of the others adds up; and so on. A part that
fits no rule mixes samples. A runs once more, to show whether chance plays a role.
"""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from torch import Tensor

from stagewire.pipeline.loss.output import find_loss
from stagewire.pipeline.loss.protocol import Collector
from stagewire.pipeline.loss.scalars import Kind, Scalar
from stagewire.pipeline.loss.tape import Tape
from stagewire.pipeline.microbatch import Batch, Call

Key = tuple[str, str, str, int]
"""Names one part of the formula in every call: its line, its kind, its function, and a number."""

EXACT = 1e-6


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


def probe_rows(batch: Batch) -> list[list[int]]:
    """A, B, both, and A again. They differ in size, and are few so as to need little memory."""
    first = min(2, batch.sizes[0])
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


class Probe(Collector):
    """Takes the outputs for `probe_rows`, and fills in `findings`."""

    def __init__(self, batch: Batch, findings: Findings) -> None:
        self._sizes = [len(rows) for rows in probe_rows(batch)]
        self._findings = findings
        self._tapes: list[Tape] = []
        self._parts: list[dict[Key, Scalar]] = []
        self._tolerance = 1e-4

    def watching(self, microbatch: int, call: Call) -> AbstractContextManager[Any]:
        self._tapes.append(Tape(probing=True))
        return self._tapes[-1]

    def forward(self, microbatch: int, output: Any) -> None:
        if (loss := find_loss(output)) is not None:
            tape = self._tapes[-1]
            keys = keyed(tape.finish(loss).history())
            self._parts.append({key: part for part, key in keys.items() if part.func is None})
            # Accelerators may round the operands of a float32 product to ten bits.
            floor = 0.0 if loss.device.type == "cpu" else 2e-3
            self._tolerance = max(self._tolerance, floor, 4 * tape.epsilon)

    def finish(self) -> None:
        findings = self._findings
        findings.has_loss = len(self._parts) == len(self._sizes)
        if not findings.has_loss:
            return
        columns = {
            key: [parts[key] for parts in self._parts]
            for key in self._parts[0]
            if all(key in parts for parts in self._parts)
        }
        findings.is_noisy = not all(
            self._agree(column, column[0].number(), column[3].number())
            for column in columns.values()
        )
        irregular = any(tape.irregular for tape in self._tapes)
        findings.rules = {key: None for parts in self._parts for key in parts}
        findings.rules |= {key: self._rule(column, irregular) for key, column in columns.items()}

    def _rule(self, column: list[Scalar], irregular: bool) -> Rule | None:
        part = column[0]
        a, b, both, _ = values = [scalar.number() for scalar in column]
        size_a, size_b, size_both, _ = self._sizes
        if any(scalar.mixed for scalar in column):
            return None  # It may add up on these samples by luck, such as a lack of padding.
        grows = part.extent + column[1].extent == column[2].extent
        is_empty = part.kind in (Kind.SUM, Kind.COUNT) and not any(values) and grows
        if is_empty or all(scalar.is_floor for scalar in column):
            return Rule.SUM  # Everything was masked.
        if all(math.isclose(a, value, rel_tol=EXACT) for value in values):
            return Rule.CONSTANT
        a, b, both, _ = [0.0 if scalar.is_floor else scalar.number() for scalar in column]
        if self._agree(column, a + b, both) and (part.kind is not Kind.OPAQUE or (a and b)):
            in_proportion = math.isclose(a * size_b, b * size_a, rel_tol=EXACT)
            return Rule.SIZE if part.from_shape and in_proportion else Rule.SUM
        if (
            part.kind is Kind.NUMBER
            and all(values)
            and self._agree(column, 1 / a + 1 / b, 1 / both)
        ):
            return Rule.RECIPROCAL
        if self._findings.is_noisy and part.kind is not Kind.OPAQUE:
            return Rule.SUM if (grows and not part.from_shape) or irregular else None
        # A mean over tokens passes for one over samples until a batch is padded, so this rule is
        # only for sums where no count can have been hidden.
        if part.kind is Kind.SUM and not irregular:
            mean = (a * size_a + b * size_b) / size_both
            return Rule.MEAN if self._agree(column, mean, both) else None
        return None

    def _agree(self, column: list[Scalar], ours: float, theirs: float) -> bool:
        value = column[0].value
        is_rounded = isinstance(value, Tensor) and value.dtype.is_floating_point
        scale = max(max(abs(scalar.number()), scalar.magnitude) for scalar in column)
        if not is_rounded:
            return math.isclose(ours, theirs, rel_tol=EXACT)
        return abs(ours - theirs) <= self._tolerance * scale
