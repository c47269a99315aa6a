"""Takes the tensors out of any value, and puts other tensors in their places.

Walking the usual containers would miss a tensor inside a dataclass or a user's own object, and its
gradient would be lost without a word. Pickle reaches everything.
"""

import io
import pickle
from collections.abc import Callable, Iterable, Sequence
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

Skeleton = bytes | None
"""A value without its tensors. None stands for a bare tensor, the case that has to be fast."""

ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_CONTAINERS = frozenset({tuple, list, dict, set, frozenset, bytearray, pickle.PickleBuffer})
_CODE = (type, FunctionType, BuiltinFunctionType, MethodType, nn.Module)


def flatten(values: Iterable[Any]) -> list[Any]:
    """What is in nested tuples, lists and slices, which is as deep as torch's functions look."""
    found = []
    for value in values:
        if isinstance(value, tuple | list):
            found += flatten(value)
        elif type(value) is slice:
            found += value.start, value.stop, value.step
        else:
            found.append(value)
    return found


def take_apart(
    value: Any, *, refuse: tuple[type, ...] = (), also: tuple[type, ...] = ()
) -> tuple[Skeleton, list[Any]]:
    """Separate `value` from its tensors and objects of the types in `also`, listing each once.

    Raises on meeting a refused type.
    """
    if isinstance(value, Tensor):
        return None, [value]
    file = io.BytesIO()
    extractor = _Extractor(file, refuse, also)
    extractor.dump(value)
    return file.getvalue(), extractor.tensors


def put_together(skeleton: Skeleton, tensors: Sequence[Tensor]) -> Any:
    return tensors[0] if skeleton is None else _Inserter(skeleton, tensors).load()


def take_apart_locally(
    values: tuple[Any, ...],
) -> tuple[Callable[[Sequence[Tensor]], Any], list[Tensor]]:
    """Like `take_apart`, for values that stay in this process and so need not be picklable.

    Returns a function that builds a copy of `values` around other tensors, and the tensors.
    """
    tensors = [value for value in values if type(value) not in ATOMS]
    if len(tensors) == 1 and isinstance(tensors[0], Tensor):
        place = next(i for i, value in enumerate(values) if value is tensors[0])
        before, after = values[:place], values[place + 1 :]
        return lambda new: (*before, new[0], *after), tensors
    file = io.BytesIO()
    extractor = _LocalExtractor(file)
    extractor.dump(values)
    skeleton, kept = file.getvalue(), extractor.kept[::-1]
    return lambda new: _Inserter(skeleton, [*new, *kept]).load(), extractor.tensors


class _Extractor(pickle.Pickler):
    def __init__(self, file: io.BytesIO, refuse: tuple[type, ...], also: tuple[type, ...]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[Any] = []
        self._places: dict[int, int] = {}
        self._refuse = refuse
        self._wanted = (Tensor, *also)

    def persistent_id(self, obj: Any) -> int | None:
        if isinstance(obj, self._wanted):
            place = self._places.setdefault(id(obj), len(self.tensors))
            if place == len(self.tensors):
                self.tensors.append(obj)
            return place
        if isinstance(obj, self._refuse):
            raise TypeError(f"expected tensors, but found a {type(obj).__name__}: convert it")
        return None


class _LocalExtractor(_Extractor):
    """Keeps by reference, at negative places, whatever cannot or should not be copied."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, refuse=(), also=())
        self.kept: list[Any] = []

    def persistent_id(self, obj: Any) -> int | None:
        if type(obj) in ATOMS or type(obj) in _CONTAINERS:
            return None
        if isinstance(obj, Tensor):
            return super().persistent_id(obj)
        if _is_data(obj):
            return None
        self.kept.append(obj)
        return -len(self.kept)


def _is_data(obj: Any) -> bool:
    if type(obj) is object or isinstance(obj, _CODE):
        return False
    try:
        return not isinstance(obj.__reduce_ex__(pickle.HIGHEST_PROTOCOL), str)
    except Exception:  # Each class refuses in its own way.
        return False


class _Inserter(pickle.Unpickler):
    def __init__(self, skeleton: bytes, tensors: Sequence[Tensor]) -> None:
        super().__init__(io.BytesIO(skeleton))
        self._tensors = tensors

    def persistent_load(self, pid: int) -> Tensor:
        return self._tensors[pid]
