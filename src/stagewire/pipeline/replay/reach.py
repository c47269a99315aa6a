"""Finds what a layer did besides returning, so that its stand-in can do the same.

Layers append to a cache that they were handed, or leave a balancing loss in an attribute. Objects
are named by the path that leads to them from the call, since each rank has objects of its own.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from operator import is_
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from stagewire.pipeline.nested import ATOMS, flatten
from stagewire.pipeline.snapshot import version

Path = tuple[Any, ...]
"""Indices and keys, with `...` for the step from an object to its attributes."""

Locator = Callable[[Any], Path | None]

_OPAQUE = (type, FunctionType, BuiltinFunctionType, MethodType, ModuleType, nn.Module)
_TORCHS_OWN = frozenset(vars(nn.Module())) | {"_compiled_call_impl"}
# From a module's attributes: to an object, to that object's attributes, to a list among them.
_ATTRIBUTE_DEPTH = 3
_MISSING = object()


class Scene(NamedTuple):
    """Where paths start."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    skips: dict[Any, Any]
    attributes: Sequence[dict[str, Any]]
    """Of each module in the layer. These outlast the micro-batch; the rest is made anew."""


_ATTRIBUTES = Scene._fields.index("attributes")


class Change(NamedTuple):
    path: Path
    added: Any
    """A dict's new items, or a list's."""
    removed: Sequence[Any] | None
    """A dict's lost keys. For a list, None if it only grew, and otherwise `added` is all of it."""


class Reach:
    """What can be reached from a call, as it was before the call."""

    def __init__(self, scene: Scene) -> None:
        self._steps: dict[int, tuple[Any, int | None, Any]] = {}  # Object, parent and step.
        self._containers: list[tuple[Any, Any]] = []
        self.tensors: list[tuple[Tensor, int]] = []
        """Those in the arguments, with their versions."""
        for step, value in enumerate(scene[:_ATTRIBUTES]):
            self._walk(value, None, step, None)
        self._arguments = set(self._steps)
        self._steps[id(scene.attributes)] = scene.attributes, None, _ATTRIBUTES
        for step, attributes in enumerate(scene.attributes):
            self._steps[id(attributes)] = attributes, id(scene.attributes), step
            self._containers.append((attributes, attributes.copy()))
            for name in attributes.keys() - _TORCHS_OWN:
                self._walk(attributes[name], id(attributes), name, _ATTRIBUTE_DEPTH)

    def path_in_arguments(self, value: Any) -> Path | None:
        return self._path(id(value)) if id(value) in self._arguments else None

    def revert(self, undo: ExitStack) -> None:
        """Have `undo` take back what the layer has done to its attributes."""
        for container, before, added, _ in self._differences():
            if id(container) in self._arguments:
                continue
            if isinstance(container, dict):
                undo.callback(_restore, container, {k: before.get(k, _MISSING) for k in added})
            else:
                undo.callback(_remove, container, added)

    def changes(self, undo: ExitStack) -> list[Change]:
        changes = []
        for container, _, added, removed in self._differences():
            if id(container) not in self._arguments:
                # A layer's attributes hold all sorts, and only results are of use to other code.
                if isinstance(added, dict):
                    added = {key: value for key, value in added.items() if _is_result(value)}
                elif not _is_result(added):
                    continue
                elif removed is None:
                    # The code that would use these and empty the list lies past the cut.
                    undo.callback(_remove, container, [v for v in added if _has_graph(v)])
            changes.append(Change(self._path(id(container)), added, removed))
        return changes

    def _differences(self) -> Iterator[tuple[Any, Any, Any, list[Any] | None]]:
        for container, before in self._containers:
            compare: Any = _compare_dicts if isinstance(container, dict) else _compare_lists
            if (difference := compare(before, container)) is not None:
                yield container, before, *difference

    def _path(self, identity: int | None) -> Path:
        path = []
        while identity is not None:
            _, identity, step = self._steps[identity]
            path.append(step)
        return tuple(reversed(path))

    def _walk(self, value: Any, parent: int | None, step: Any, depth: int | None) -> None:
        if type(value) in ATOMS or depth == 0 or id(value) in self._steps:
            return
        here = id(value)
        self._steps[here] = value, parent, step
        if isinstance(value, Tensor):
            if depth is None:
                self.tensors.append((value, version(value)))
            return
        if isinstance(value, dict | list):
            self._containers.append((value, (dict if isinstance(value, dict) else list)(value)))
        depth = None if depth is None else depth - 1
        if isinstance(value, dict | list | tuple):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if type(item) not in ATOMS:
                    self._walk(item, here, key, depth)
        if hasattr(value, "__dict__") and not isinstance(value, _OPAQUE):
            self._walk(vars(value), here, ..., depth)


def follow(start: Any, path: Path) -> Any:
    for step in path:
        start = vars(start) if step is ... else start[step]
    return start


def apply(changes: Sequence[Change], scene: Scene, undo: ExitStack, *, is_held: bool) -> None:
    """Make the changes here. A layer that this stage holds gets its own attributes back later."""
    containers = [_find(scene, change.path) for change in changes]
    for container, (path, added, removed) in zip(containers, changes, strict=True):
        lasts = path[0] == _ATTRIBUTES
        if isinstance(container, dict):
            if lasts and is_held:
                undo.callback(_restore, container, {k: container.get(k, _MISSING) for k in added})
            container.update(added)
            _restore(container, dict.fromkeys(removed or (), _MISSING))
        elif container is not None:
            if lasts:
                undo.callback(_remove, container, added)
            container[len(container) if removed is None else 0 :] = added


def _find(scene: Scene, path: Path) -> Any:
    try:
        return follow(scene, path)
    except (LookupError, TypeError):
        if path[0] == _ATTRIBUTES:
            return (
                None  # The layer made it for itself in an earlier call, and only its owner has it.
            )
        raise


def _compare_dicts(before: dict[Any, Any], now: dict[Any, Any]) -> tuple[Any, list[Any]] | None:
    if len(before) == len(now) and all(map(is_, before.values(), now.values())):
        return None
    added = {key: value for key, value in now.items() if before.get(key, _MISSING) is not value}
    return added, [key for key in before if key not in now]


def _compare_lists(before: list[Any], now: list[Any]) -> tuple[Any, list[Any] | None] | None:
    if len(now) < len(before) or not all(map(is_, before, now)):
        return list(now), []
    return (now[len(before) :], None) if len(now) > len(before) else None


def _is_result(value: Any) -> bool:
    if type(value) in (tuple, list, dict):
        return all(map(_is_result, value.values() if type(value) is dict else value))
    return type(value) in ATOMS or isinstance(value, Tensor)


def _has_graph(value: Any) -> bool:
    return any(isinstance(item, Tensor) and item.requires_grad for item in flatten([value]))


def _remove(container: list[Any], items: Sequence[Any]) -> None:
    for item in items:
        places = (i for i in reversed(range(len(container))) if container[i] is item)
        if (place := next(places, None)) is not None:
            del container[place]


def _restore(container: dict[Any, Any], items: dict[Any, Any]) -> None:
    for key, value in items.items():
        if value is _MISSING:
            container.pop(key, None)
        else:
            container[key] = value
