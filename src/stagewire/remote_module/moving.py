"""Moves every tensor in a value to a device, keeping its place in the autograd graph.

Walking the usual containers would miss a tensor inside a dataclass or a user's own object. These
values are about to travel or have just arrived, so pickle can reach all of them.
"""

import io
import pickle
from collections.abc import Callable
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from stagewire.rpc import RRef

# A packed sequence moves itself, because its batch sizes must stay on the CPU.
_MOVED = Tensor, PackedSequence
_KEPT = RRef, FunctionType, ModuleType, type


def move(value: Any, device: torch.device | None, detach: bool = False) -> Any:
    """`value` is left as it was. A tensor that it holds twice is still one tensor in the result.

    With no `device`, tensors stay where they are.
    """
    convert = partial(_to, device, detach)
    if isinstance(value, _MOVED):
        return convert(value)
    file = io.BytesIO()
    pickler = _Pickler(file, convert)
    pickler.dump(value)
    if not pickler.moved_any:
        return value
    file.seek(0)
    return _Unpickler(file, pickler.set_aside).load()


def _to(device: torch.device | None, detach: bool, value: Any) -> Any:
    if isinstance(value, PackedSequence):
        packed: Any = value._replace(data=value.data.detach()) if detach else value
        return packed.to(device) if device else packed
    value = value.detach() if detach else value
    return value if value.is_meta or not device else value.to(device)  # meta has no data to move


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, convert: Callable[[Any], Any]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._convert = convert
        # By id: the original, which keeps that id from being reused, and what takes its place.
        self.set_aside: dict[int, tuple[object, object]] = {}
        self.moved_any = False

    def persistent_id(self, value: object) -> int | None:
        if id(value) not in self.set_aside:
            if isinstance(value, _MOVED):
                moved = self._convert(value)
                self.moved_any |= moved is not value
                self.set_aside[id(value)] = value, moved
            elif isinstance(value, _KEPT):
                self.set_aside[id(value)] = value, value
            else:
                return None
        return id(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, set_aside: dict[int, tuple[object, object]]) -> None:
        super().__init__(file)
        self._set_aside = set_aside

    def persistent_load(self, pid: int) -> object:
        return self._set_aside[pid][1]
