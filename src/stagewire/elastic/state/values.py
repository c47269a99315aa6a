"""Plain values, restored into the objects that the script passed and may know by other names.

That is right only for an object that was still in its place at the commit. One that had been
replaced may have another life, as a model's weight for instance, and must be left alone.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from stagewire.checkpoints.torch_values import ItemReader, entry_of, overwrite
from stagewire.elastic.state.items import Changes, Item

#: The keys and indices that lead to a member.
_Path = tuple[Any, ...]

_REPLACED = "replaced"
_MAY_CHANGE = Tensor, np.ndarray, list, dict, set, tuple


class _Passed(NamedTuple):
    """An object as the script passed it, with those of its members that can change."""

    value: Any
    members: dict[Any, "_Passed"]


class Value(Item):
    """An attribute of the `State`."""

    def __init__(self, name: str, values: dict[str, Any]) -> None:
        self._name, self._values = name, values
        value = values[name]
        self.is_none = value is None
        self._passed = _passed(value, ()) if isinstance(value, _MAY_CHANGE) else None

    def changing(self) -> Changes:
        value = self._values[self._name]
        entries = {"value": entry_of(value, self._name)}
        if self._passed and (paths := set(_replaced(self._passed, value, ()))):
            entries[_REPLACED] = entry_of(paths, _REPLACED)
        return entries

    def may_differ(self, entry: str) -> bool:
        return entry == _REPLACED

    def prepare(self, saved: ItemReader) -> Callable[[], None]:
        value = saved.read_verified("value")
        replaced = saved.read_verified(_REPLACED) if _REPLACED in saved.entries else set()

        def load() -> None:
            self._values[self._name] = _restored(self._passed, value, (), replaced)

        return load


def _members(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict):
        return iter(value.items())
    return enumerate(value if isinstance(value, list | tuple) else ())


def _passed(value: Any, around: tuple[int, ...]) -> _Passed:
    around = *around, id(value)  # One that contains itself is refused when it is encoded.
    members = {
        key: _passed(member, around)
        for key, member in _members(value)
        if isinstance(member, _MAY_CHANGE) and id(member) not in around
    }
    return _Passed(value, members)


def _replaced(passed: _Passed, value: Any, path: _Path) -> Iterator[_Path]:
    if value is not passed.value and not isinstance(value, tuple):
        yield path
    for key, member in _members(value) if passed.members else ():
        if key in passed.members:
            yield from _replaced(passed.members[key], member, (*path, key))


def _restored(passed: _Passed | None, value: Any, path: _Path, replaced: set[_Path]) -> Any:
    if passed is None:
        return value
    old, stays = passed.value, path not in replaced
    if isinstance(old, Tensor) and isinstance(value, Tensor):
        if not stays or (old.dtype, old.layout) != (value.dtype, value.layout):
            return value.to(old.device)
        if old.shape == value.shape:
            overwrite(old, value)
        else:
            old.data = value.to(old.device)
        return old
    if isinstance(old, np.ndarray) and isinstance(value, np.ndarray):
        if not (stays and old.flags.writeable):
            return value
        if (old.shape, old.dtype) != (value.shape, value.dtype):
            return value
        np.copyto(old, value)
        return old

    members = {
        key: _restored(passed.members.get(key), member, (*path, key), replaced)
        for key, member in _members(value)
    }
    if type(value) in (list, tuple):
        if stays and type(old) is type(value) is list:
            old[:] = members.values()
            return old
        return type(value)(members.values())
    if isinstance(value, dict | set):
        # A copy keeps what a subclass adds, such as a defaultdict's factory.
        is_alike = isinstance(old, type(value))
        target = old if is_alike and stays else copy.copy(old if is_alike else value)
        target.clear()
        target.update(members if isinstance(value, dict) else value)
        return target
    return value
