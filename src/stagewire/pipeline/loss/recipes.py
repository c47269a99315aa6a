"""Predicts a count for micro-batches that have not run yet.

The first backward pass needs the number of targets in the whole batch. The model works that number
out from its inputs in a few cheap calls: it shifts, pads or clamps the labels. Those calls are
recorded on the first micro-batch, as a recipe, and repeated on the others' inputs.
"""

from collections.abc import Sequence
from functools import partial
from operator import getitem
from typing import Any

import torch
from torch import Tensor

from stagewire.pipeline.loss.reductions import names
from stagewire.pipeline.loss.steps import Step, leaves, replay, substitute
from stagewire.pipeline.microbatch import Batch, Call
from stagewire.pipeline.nested import take_apart
from stagewire.pipeline.replay.operations import may_be_random

_FACTORIES = names("arange empty eye full linspace ones scalar_tensor zeros")


class Recipes:
    """How each tensor that depends on nothing but the inputs was made."""

    def __init__(self, call: Call) -> None:
        self._steps: dict[int, tuple[Tensor, int, Step]] = {}
        self._inputs: dict[Step, tuple[int, torch.device]] = {}
        self._read: set[Any] = set()
        for place, tensor in enumerate(take_apart(tuple(call))[1]):
            if not tensor.is_inference():
                self._inputs[self._add(tensor, Step())] = place, tensor.device

    def of(self, tensor: Tensor) -> Step | None:
        # A write that left no record, as through a view, shows in the version.
        known = self._steps.get(id(tensor))
        return known[2] if known is not None and known[1] == tensor._version else None

    def note_read(self, values: Any) -> None:
        """Numbers that Python took from a tensor look like constants when they come back."""
        self._read.update(leaves([values]))

    def prepare(
        self, name: str, func: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> Step | None:
        """Before a call on `tensors`: the step to `record` after it, if it can be repeated."""
        if not tensors and name not in _FACTORIES and not _is_constant(name, args):
            return None
        if not all(map(self.of, tensors)) or may_be_random(name) or kwargs.get("out") is not None:
            return None
        if self._read and any(map(self._may_be_read, leaves((args, kwargs)))):
            return None
        args, kwargs = substitute((args, kwargs), lambda value: self.of(value) or value)
        return Step(func, args, kwargs)

    def record(self, step: Step, first: Any, result: Any) -> None:
        """`first` is the call's first argument."""
        if id(first) in self._steps and self.of(first) is None:
            step.writes = True
            self._add(first, step)
        elif isinstance(result, Tensor):
            self._add(result, step)
        elif isinstance(result, tuple | list):
            for index, item in enumerate(result):
                if isinstance(item, Tensor):
                    self._add(item, Step(getitem, (step, index)))

    def forget_tensors(self) -> None:
        self._steps.clear()

    def predict(self, recipe: Step, batch: Batch) -> list[float] | None:
        """The count for each micro-batch after the first, or None if the recipe fails on one."""
        count = partial(self._count, recipe.history(), batch)
        full, counts = batch.sizes[0], []
        try:
            # The recipe has the first micro-batch's size built in. Counts add up, so a smaller one
            # can be filled with a row whose count is then taken off.
            filler = count([0] * full) / full if batch.sizes[-1] < full else 0.0
            for microbatch, size in enumerate(batch.sizes[1:], start=1):
                rows = [*batch.rows(microbatch), *[0] * (full - size)]
                counts.append(count(rows) - filler * (full - size))
        except (RuntimeError, IndexError):  # Some other size was built in too.
            return None
        return counts

    def _may_be_read(self, value: Any) -> bool:
        # Python may have added to a length that it read, but shifts and markers are small.
        return type(value) in (int, float) and (value in self._read or value > 1)

    def _count(self, history: list[Step], batch: Batch, rows: Sequence[int]) -> float:
        values = {
            step: batch.input_on(self._inputs[step][0], rows).to(self._inputs[step][1])
            for step in history
            if step in self._inputs
        }
        with torch.no_grad():
            return float(replay(history, values))

    def _add(self, tensor: Tensor, step: Step) -> Step:
        if not tensor.is_inference():
            self._steps[id(tensor)] = tensor, tensor._version, step  # Held to keep its id unique.
        return step


def _is_constant(name: str, args: Sequence[Any]) -> bool:
    return name == "tensor" and bool(args) and isinstance(args[0], int | float)
