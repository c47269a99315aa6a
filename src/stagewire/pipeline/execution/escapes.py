"""Catches a chunk that leaves a differentiable result where no later chunk will look.

A layer may add its balancing loss to a global list, for the loss function to sum. On another rank
that list lacks the term, and the model would train without it. The sign is a tensor of this pass's
graph that, once the pass is over, is held by some Python object from before the pass.
"""

import gc
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn

from stagewire.locks import signal_safe
from stagewire.pipeline.errors import PipelineError
from stagewire.pipeline.execution.chunk import Chunk, Passed

_PLAIN = (list, dict, tuple, deque)
_lock = signal_safe(threading.Lock())
_pauses: list[bool] = []  # For each thread in an audit, whether it found the collector on.


def audited(forward: Callable[[], Passed], chunk: Chunk, names: Mapping[int, str]) -> Passed:
    """Run `forward`. `names` has the parameters of this stage's layers, by id."""
    with _collector_paused():  # So whatever the pass makes stays in the youngest generation.
        start = torch._C._autograd._get_sequence_nr()
        passed = forward()
        sources = {**dict.fromkeys(map(id, passed.leaves), "its input"), **names}
        carriers, excused = chunk.carriers(passed)
        # Weight norm and pruning set a weight in a hook before each call, and an RNN lists its own.
        carriers |= {
            id(vars(module))
            for module in chunk.modules
            if module._forward_pre_hooks or isinstance(module, nn.RNNBase)
        }

        def source_of(value: Any) -> str | None:
            if type(value) is not Tensor or value.grad_fn is None or id(value) in excused:
                return None
            if value.grad_fn._sequence_nr() < start:
                return None
            return _nearest(value.grad_fn, sources)

        for suspect in _held_from_outside():
            contents = [suspect] if type(suspect) is Tensor else gc.get_referents(suspect)
            source = next(filter(None, map(source_of, contents)), None)
            if source is not None and _has_old_holder(suspect, carriers):
                raise PipelineError(
                    f"a layer keeps a tensor that it computed from {source} where no later stage "
                    "can see it, such as in a global, so a loss that used it would be wrong. "
                    "Return it, or detach() it if it is only for show."
                )
    return passed


@contextmanager
def _collector_paused() -> Iterator[None]:
    with _lock:
        if not _pauses:
            gc.collect(0)  # A list that was made a moment ago must count as from before the pass.
        _pauses.append(gc.isenabled())
        gc.disable()
    try:
        yield
    finally:
        with _lock:
            if _pauses.pop():
                gc.enable()


def _held_from_outside() -> list[Any]:
    """Young tensors and containers with more references than young objects account for.

    This spares searching the whole heap, which `_has_old_holder` does.
    """
    young = gc.get_objects(0)
    inside = Counter(map(id, gc.get_referents(*young)))
    young.append([])  # Nothing else refers to this one, so it shows what counting itself adds.
    surplus = [sys.getrefcount(value) - inside[id(value)] for value in young]
    return [
        value
        for value, count in zip(young, surplus, strict=True)
        if (type(value) in _PLAIN and count > surplus[-1])
        # While C++ holds a tensor, it has one reference to the Python object.
        or (type(value) is Tensor and count > surplus[-1] + (cast(Any, value)._use_count() > 1))
    ]


def _has_old_holder(value: Any, carriers: Container[int]) -> bool:
    gc.unfreeze()  # A warm start freezes libraries' globals, which hides them from the search.
    holders = gc.get_referrers(value)
    young = set(map(id, gc.get_objects(0)))
    return any(id(holder) not in young and id(holder) not in carriers for holder in holders)


def _nearest(node: Any, sources: Mapping[int, str]) -> str | None:
    waiting, seen = deque([node]), {None}
    while waiting:
        if (node := waiting.popleft()) not in seen:
            seen.add(node)
            if (source := sources.get(id(getattr(node, "variable", None)))) is not None:
                return source
            waiting.extend(parent for parent, _ in node.next_functions)
    return None
