"""Turns values into packets, and parcels back into values.

Plain values are encoded natively. All others are pickled, with their arrays left out of the
pickle, so that array memory is copied only by the channel.
"""

import copyreg
import functools
import importlib
import io
import pickle
import sys
from collections.abc import Callable, Sequence
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from stagewire._native import Packet, Parcel, pack_plain
from stagewire.transport.names import find, name_of

_CODE = FunctionType, type
_CLOUDPICKLE_REDUCERS = cloudpickle.Pickler.dispatch_table.maps[0]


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
    """Also rebuilds unusual arrays from plain ones, which `persistent_id` sets aside."""

    __slots__ = ("persistent_id",)

    def __init__(self, file: _Chunks, packet: Packet) -> None:
        self.persistent_id = packet.attach
        self.graded: list[Any] = []  # of the tensors that were rebuilt
        super().__init__(file, protocol=5)

    def reducer_override(self, value: Any) -> Any:
        torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
        if issubclass(type(value), getattr(torch, "Tensor", ())):
            if value.requires_grad:
                self.graded.append(value)
            return _module("torch_tensors").reduce_tensor(value)
        if type(value) is getattr(numpy, "ndarray", None):
            return _module("numpy_arrays").reduce_array(value)
        return super().reducer_override(value)


class _PacketUnpickler(pickle.Unpickler):
    __slots__ = ("persistent_load",)
    persistent_load: Callable[[Any], Any]

    def __init__(self, data: bytes, attachments: list[Any]) -> None:
        self.persistent_load = attachments.__getitem__
        super().__init__(io.BytesIO(data))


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
        value, rebuilt = _PacketUnpickler(data, [*parcel.arrays, *reversed(handles)]).load()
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
