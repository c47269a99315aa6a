"""Catches a chunk that leaves a differentiable result where no later chunk will look.

A layer may add its balancing loss to a global list, for the loss function to sum. On another rank
that list lacks the term, and the model would train without it. The sign is a tensor that is still
alive after the pass, hangs on the chunk's graph, and feeds nothing that the chunk sends on.
"""

import gc
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from stagewire.pipeline.chunk import Passed
from stagewire.pipeline.errors import PipelineError


def audited(forward: Callable[[], Passed], names: Mapping[int, str]) -> Passed:
    """Run `forward`. `names` has the parameters of this stage's layers, by id."""
    was_enabled = gc.isenabled()
    gc.disable()  # So whatever the pass makes stays in the youngest generation.
    try:
        start = torch.autograd._get_sequence_nr()
        passed = forward()
        made = [
            weakref.ref(young)
            for young in gc.get_objects(0)
            if type(young) is Tensor and young.grad_fn and young.grad_fn._sequence_nr() >= start
        ]
    finally:
        if was_enabled:
            gc.enable()
    sent = set(_ancestors(root.grad_fn for root in passed.roots))
    ours = {**dict.fromkeys(map(id, passed.leaves), "its input"), **names}
    if _escaped(made, sent, ours) is not None:
        gc.collect()
        if (source := _escaped(made, sent, ours)) is not None:
            raise PipelineError(
                f"a layer keeps a tensor that it computed from {source}, and does not pass it on. "
                "No later stage can see it, so a loss that used it would be wrong. Return it, or "
                "detach() it if it is only for show."
            )
    return passed


def _escaped(
    made: list[weakref.ref[Tensor]], sent: set[Any], ours: Mapping[int, str]
) -> str | None:
    for reference in made:
        if (tensor := reference()) is not None and tensor.grad_fn not in sent:
            for node in _ancestors([tensor.grad_fn]):
                if (source := ours.get(id(getattr(node, "variable", None)))) is not None:
                    return source
    return None


def _ancestors(nodes: Iterable[Any]) -> Iterator[Any]:
    """Nearest first."""
    waiting, seen = deque(nodes), {None}
    while waiting:
        if (node := waiting.popleft()) not in seen:
            seen.add(node)
            yield node
            waiting.extend(parent for parent, _ in node.next_functions)
