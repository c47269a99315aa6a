"""Turns values into packets, and parcels back into values.

Plain values are encoded natively. All others are pickled, with their arrays left out of the
pickle, so that array memory is copied only by the channel.
"""

import copyreg
import functools
import importlib
import pickle
import sys
from collections import OrderedDict
from collections.abc import Sequence
from contextvars import ContextVar
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from stagewire._native import Packet, Parcel, pack_plain
from stagewire.transport.names import find, name_of

_CODE = FunctionType, type
_CLOUDPICKLE_REDUCERS = cloudpickle.Pickler.dispatch_table.maps[0]
# The arrays and handles of the parcel that is being loaded.
_attachments: ContextVar[list[Any]] = ContextVar("attachments")


@functools.cache
def _module(name: str) -> ModuleType:
    """For the modules that import torch or NumPy, and so must wait until one is in use."""
    return importlib.import_module(f"stagewire.transport.{name}")


class _Chunks(list[bytes]):
    """A file that keeps what is written without copying it."""

    write = list.append


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends by value only what cannot be found by name: lambdas and local definitions."""

    # cloudpickle chains its reducers to this table, which costs microseconds for every object.
    dispatch_table = copyreg.dispatch_table

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, _CODE):
            reducer = _CLOUDPICKLE_REDUCERS.get(type(value))
            return reducer(value) if reducer else NotImplemented
        if name := name_of(value):
            if name.startswith("__main__:"):
                return find, (name,)
            if not cloudpickle.list_registry_pickle_by_value() and name.endswith(
                value.__qualname__
            ):
                return NotImplemented
        return super().reducer_override(value)


class _PacketPickler(_Pickler):
    """Also sets plain arrays and handles aside, and rebuilds unusual arrays from plain ones.

    `persistent_id` would be asked about every number and string. This is asked only about objects.
    """

    __slots__ = ("_attach", "_ordinary", "graded")

    def __init__(self, file: _Chunks, packet: Packet) -> None:
        self._attach = packet.attach
        self._ordinary: set[int] = set()  # ids of the types that pickle deals with unaided
        self.graded: list[Any] = []  # of the tensors that were rebuilt
        super().__init__(file, protocol=5)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if id(kind) in self._ordinary:
            return NotImplemented
        if (number := self._attach(value)) is not None:
            return _attachment, (number,)
        if value is _attachment or value is _state_dict:
            return NotImplemented
        if kind is OrderedDict:
            return self._reduce_ordered(value)
        torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
        if issubclass(kind, getattr(torch, "Tensor", ())):
            if value.requires_grad:
                self.graded.append(value)
            return _module("torch_tensors").reduce_tensor(value)
        if kind is getattr(numpy, "ndarray", None):
            return _module("numpy_arrays").reduce_array(value)
        if isinstance(value, _CODE) or kind in _CLOUDPICKLE_REDUCERS:
            return super().reducer_override(value)
        self._ordinary.add(id(kind))  # the memo keeps the value, and so its type, alive
        return NotImplemented

    def _reduce_ordered(self, value: OrderedDict[Any, Any]) -> Any:
        """A state dict's arrays are set aside at once, which costs half as much as one by one."""
        entries = dict(value.items())  # other threads may run while torch is asked about a tensor
        if set(map(type, entries)) != {str}:
            return NotImplemented
        numbers = list(map(self._attach, entries.values()))
        if None in numbers:  # those that were set aside keep their numbers
            return NotImplemented
        return _state_dict, (list(entries), numbers), vars(value) or None


def _state_dict(keys: list[str], numbers: list[int]) -> OrderedDict[str, Any]:
    return OrderedDict(zip(keys, map(_attachments.get().__getitem__, numbers), strict=True))


def _attachment(number: int) -> Any:
    return _attachments.get()[number]


def pack(value: object, graded: list[Any] | None = None) -> Packet:
    """`graded` receives the value's tensors that require gradients, in `unpack`'s order."""
    packet = pack_plain(value)
    if packet is None:
        packet, chunks = Packet(), _Chunks()
        pickler = _PacketPickler(chunks, packet)
        # The list fills while the value is being pickled, and so before its own turn comes.
        pickler.dump((value, pickler.graded))
        packet.set_pickle(b"".join(chunks))
        if graded is not None:
            graded += pickler.graded
    if graded is not None:
        graded += _requiring_grad(packet.arrays + packet.handles)
    return packet


def unpack(parcel: Parcel, handles: Sequence[object] = (), graded: list[Any] | None = None) -> Any:
    """The parcel's value. `handles` stand in for the sender's `packet.handles`, in order."""
    data = parcel.take_pickle()
    # Before loading, which may turn a plain array into a rebuilt tensor that requires gradients.
    plain = () if graded is None else _requiring_grad([*parcel.arrays, *handles])
    if data is None:
        value, rebuilt = parcel.plain(handles), ()
    else:
        token = _attachments.set([*parcel.arrays, *reversed(handles)])
        try:
            value, rebuilt = pickle.loads(data)
        finally:
            _attachments.reset(token)
    if graded is not None:
        graded += *rebuilt, *plain
    return value


def _requiring_grad(arrays: list[Any]) -> list[Any]:
    return [array for array in arrays if getattr(array, "requires_grad", False)]


def dumps(value: object) -> bytes:
    """A self-contained pickle, for a value that may fail to load without spoiling its message."""
    chunks = _Chunks()
    _Pickler(chunks, protocol=5).dump(value)
    return b"".join(chunks)
