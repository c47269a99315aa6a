"""Torch calls kept as data, so that they can be made again on other values."""

import itertools
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

_CONTAINERS = (tuple, list, dict, slice)
_serials = itertools.count()


@dataclass(eq=False)
class Step:
    """A call whose arguments may hold earlier steps. One with no `func` is given its value."""

    func: Callable[..., Any] | None = None
    args: Sequence[Any] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    writes: bool = False
    """Whether the call changes its first argument, which is then its result."""
    serial: int = field(default_factory=_serials.__next__)

    def operands(self) -> list[Self]:
        return [v for v in leaves((self.args, self.kwargs)) if isinstance(v, type(self))]

    def history(self, given: Container[Self] = ()) -> list[Self]:
        """The steps that lead to this one, oldest first, going no further back than `given`."""
        found, pending = {self}, [self]
        while pending:
            if (step := pending.pop()) not in given:
                new = set(step.operands()) - found
                found |= new
                pending += new
        return sorted(found, key=lambda step: step.serial)


def replay(history: Iterable[Step], values: dict[Any, Any]) -> Any:
    """Add to `values` the result of each step that it lacks, and return the last."""
    for step in history:
        if step not in values:
            assert step.func is not None
            args, kwargs = substitute(
                (step.args, step.kwargs), lambda v: values[v] if isinstance(v, Step) else v
            )
            if step.writes:
                values[step] = args[0].clone()
                step.func(values[step], *args[1:], **kwargs)
            else:
                values[step] = step.func(*args, **kwargs)
    return values[step]


def leaves(values: Iterable[Any]) -> list[Any]:
    """Everything inside the containers that torch's functions take."""
    found = []
    for value in values:
        if not isinstance(value, _CONTAINERS):
            found.append(value)
        elif isinstance(value, slice):
            found += value.start, value.stop, value.step
        elif value:
            found += leaves(value.values() if isinstance(value, dict) else value)
    return found


def substitute(value: Any, change: Callable[[Any], Any]) -> Any:
    if not isinstance(value, _CONTAINERS):
        return change(value)
    if isinstance(value, dict):
        return {key: substitute(item, change) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(*substitute((value.start, value.stop, value.step), change))
    items = [substitute(item, change) for item in value]
    return items if isinstance(value, list) else tuple(items)
