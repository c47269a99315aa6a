"""Remembers the arguments, such as a cache, whose copies the model has changed.

The model only ever sees copies. A caller who passes such an object again expects it to hold what
the model put there, and would decode with no history.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from stagewire.pipeline.changes import version
from stagewire.pipeline.microbatch import Call
from stagewire.pipeline.nested import take_apart

Name = int | str


class Watch:
    """Follows one call's objects through its first micro-batch."""

    def __init__(self, passed: Call) -> None:
        # The first argument brings the samples, and a model may use it as scratch space.
        self.objects = {n: v for n, v in [*_named(passed).items()][1:] if _may_hold_state(v)}
        self._copies: list[tuple[Name, Any, Any, list[Tensor]]] = []

    def following(self, calls: Callable[[], Iterator[Call]]) -> Iterator[Call]:
        for microbatch, call in enumerate(calls()):
            for name, value in _named(call).items() if microbatch == 0 else ():
                if name in self.objects:
                    self._copies.append((name, value, *_state(value)))
            yield call

    def changed(self) -> set[Name]:
        return {name for name, value, state, _ in self._copies if _state(value)[0] != state}


class Stale:
    def __init__(self) -> None:
        self._objects: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._others: deque[Any] = deque(maxlen=64)  # Lists and dicts take no weak reference.

    def add(self, value: Any) -> None:
        try:
            self._objects[id(value)] = value
        except TypeError:
            self._others.append(value)

    def check(self, watch: Watch) -> None:
        for name, value in watch.objects.items():
            if id(value) in self._objects or any(value is other for other in self._others):
                raise ValueError(
                    f"argument {name!r} is a {type(value).__name__} that was passed before. The "
                    "model changed a copy of it then, so it lacks those changes: pass the one in "
                    "the model's output, such as output.past_key_values, or a new one."
                )


def _named(call: Call) -> dict[Name, Any]:
    return dict([*enumerate(call.args), *(call.keywords or {}).items()])


def _may_hold_state(value: Any) -> bool:
    if type(value) in (list, dict):
        return not take_apart(value)[1]  # With tensors, it is part of the batch.
    return hasattr(value, "__dict__") and not (isinstance(value, Tensor) or callable(value))


def _state(value: Any) -> tuple[Any, list[Tensor]]:
    """Something to compare, and the tensors, to be held so that their ids stay theirs."""
    try:
        skeleton, tensors = take_apart(value)
    except Exception:  # It could be pickled when it was passed, so it has changed.
        return None, []
    return (skeleton, [(id(tensor), version(tensor)) for tensor in tensors]), tensors
