"""Takes the tensors out of any value, and puts other tensors in their places.

Walking the usual containers would miss a tensor inside a dataclass or a user's own object, and its
gradient would be lost without a word. Pickle reaches everything.
"""

import io
import pickle
from collections.abc import Sequence
from typing import Any

from torch import Tensor

Skeleton = bytes | None
"""A value without its tensors. None stands for a bare tensor, the case that has to be fast."""


def take_apart(value: Any, *, refuse: tuple[type, ...] = ()) -> tuple[Skeleton, list[Tensor]]:
    """Separate `value` from its tensors, listing each once. Raises on meeting a refused type."""
    if isinstance(value, Tensor):
        return None, [value]
    file = io.BytesIO()
    extractor = _Extractor(file, refuse)
    extractor.dump(value)
    return file.getvalue(), extractor.tensors


def put_together(skeleton: Skeleton, tensors: Sequence[Tensor]) -> Any:
    return tensors[0] if skeleton is None else _Inserter(skeleton, tensors).load()


class _Extractor(pickle.Pickler):
    def __init__(self, file: io.BytesIO, refuse: tuple[type, ...]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[Tensor] = []
        self._places: dict[int, int] = {}
        self._refuse = refuse

    def persistent_id(self, obj: Any) -> int | None:
        if isinstance(obj, Tensor):
            place = self._places.setdefault(id(obj), len(self.tensors))
            if place == len(self.tensors):
                self.tensors.append(obj)
            return place
        if isinstance(obj, self._refuse):
            raise TypeError(f"expected tensors, but found a {type(obj).__name__}: convert it")
        return None


class _Inserter(pickle.Unpickler):
    def __init__(self, skeleton: bytes, tensors: Sequence[Tensor]) -> None:
        super().__init__(io.BytesIO(skeleton))
        self._tensors = tensors

    def persistent_load(self, pid: int) -> Tensor:
        return self._tensors[pid]
