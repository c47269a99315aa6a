"""Predicts a count for micro-batches that have not run yet.

The first backward pass needs the number of targets in the whole batch. The model works that number
out from its inputs in a few cheap calls: it shifts, pads or clamps the labels. Those calls are
recorded on the first micro-batch, as a recipe, and repeated on the others' inputs.
"""

from collections.abc import Callable, Sequence
from functools import partial
from operator import getitem, mul
from typing import Any

import torch
from torch import Tensor

from stagewire.pipeline.batches.microbatch import Call
from stagewire.pipeline.batches.ready import AnyBatch, ReadyBatch
from stagewire.pipeline.loss.reads import Reads
from stagewire.pipeline.loss.reductions import name_of, names
from stagewire.pipeline.loss.steps import Step, leaves, replay, substitute
from stagewire.pipeline.tensors.nested import take_apart
from stagewire.pipeline.tensors.operations import may_be_random

_FACTORIES = names("arange empty eye full linspace ones scalar_tensor zeros")
_TAKE_LABELS = names("count_labels eq masked_fill masked_fill_ ne where")


class Recipes:
    """How each tensor that depends on nothing but the inputs was made."""

    def __init__(self, call: Call, reads: Reads) -> None:
        self._steps: dict[int, tuple[Tensor, int, Step]] = {}
        self._inputs: dict[Step, tuple[int, torch.device]] = {}
        self._reads = reads
        self._selections: dict[int, tuple[Tensor, Step]] = {}
        for place, tensor in enumerate(take_apart(tuple(call))[1]):
            if not tensor.is_inference():
                self._inputs[self._add(tensor, Step())] = place, tensor.device

    def of(self, tensor: Tensor) -> Step | None:
        # A write that left no record, as through a view, shows in the version.
        known = self._steps.get(id(tensor))
        return known[2] if known is not None and known[1] == tensor._version else None

    def of_size(self, tensor: Tensor) -> Step | None:
        """A recipe for how many elements it has, if the inputs, or a mask made from them, tell."""
        if id(tensor) in self._selections:
            return self._selections[id(tensor)][1]
        recipe = self.of(tensor)
        return None if recipe is None else Step(torch.numel, (recipe,))

    def note_indexing(self, index: Any, result: Tensor) -> None:
        if (mask := self.of(index)) is not None and index.dtype is torch.bool:
            size = Step(mul, (Step(torch.count_nonzero, (mask,)), result.shape[1:].numel()))
            self._selections[id(result)] = result, size

    def prepare(
        self, name: str, func: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> Step | None:
        """Before a call on `tensors`: the step to `record` after it, if it can be repeated."""
        if not tensors and name not in _FACTORIES and not _is_constant(name, args):
            return None
        if not all(map(self.of, tensors)) or may_be_random(name) or kwargs.get("out") is not None:
            return None
        if self._reads.any and any(map(self._reads.may_have_given, leaves((args, kwargs)))):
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
        self._selections.clear()

    def predict(self, recipe: Step, batch: AnyBatch) -> list[float] | None:
        """The count for each micro-batch after the first, or None if the recipe fails on one."""
        history = recipe.history()
        if isinstance(batch, ReadyBatch):
            return self._predict_ready(history, batch)

        def count(rows: list[int]) -> float:
            return self._count(history, partial(batch.input_on, rows=rows))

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

    def _predict_ready(self, history: list[Step], batch: ReadyBatch) -> list[float] | None:
        places = [self._inputs[step][0] for step in history if step in self._inputs]
        inputs = [partial(batch.counterpart, microbatch=i) for i in range(len(batch.sizes))]
        try:
            if any(map(_may_hold_size, history)):
                # It is right only for inputs of the first one's shapes.
                forms = {tuple([t.shape for t in batch.inputs(i)]) for i in range(len(inputs))}
                if len(forms) > 1:
                    return None
            return [self._count(history, each) for each in inputs[1:]] if places else None
        except (RuntimeError, IndexError):
            return None

    def _count(self, history: list[Step], input_at: Callable[[int], Tensor]) -> float:
        values = {
            step: input_at(self._inputs[step][0]).to(self._inputs[step][1])
            for step in history
            if step in self._inputs
        }
        with torch.no_grad():
            return float(replay(history, values))

    def _add(self, tensor: Tensor, step: Step) -> Step:
        if not tensor.is_inference():
            self._steps[id(tensor)] = tensor, tensor._version, step  # Held to keep its id unique.
        return step


def _may_hold_size(step: Step) -> bool:
    if step.func is None or name_of(step.func) in _TAKE_LABELS:
        return False
    return any(type(v) is int and v > 1 for v in leaves((step.args, step.kwargs)))


def _is_constant(name: str, args: Sequence[Any]) -> bool:
    return name == "tensor" and bool(args) and isinstance(args[0], int | float)
