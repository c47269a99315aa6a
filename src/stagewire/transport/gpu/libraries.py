"""What the channels need from torch and from CuPy: an array's bytes, a new array, and streams.

A received array comes from its library's own allocator, on the current stream, or lives in a buffer
that this process owns (`loans`). Either way, it does not depend on the sender.
"""

import functools
import importlib
import pickle
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from stagewire._native import Pieces, describe_tensors, make_tensors, tensor_over
from stagewire.transport.gpu.loans import Loan
from stagewire.transport.gpu.maps import CPU

# What a library needs to make some arrays again: a plain value that only it reads.
Layouts = Any


class Library(Protocol):
    def started(self) -> bool:
        """Whether its streams can be asked for without starting CUDA."""

    def device_of(self, array: Any) -> int: ...

    def describe(self, arrays: list[Any]) -> tuple[Layouts, Pieces, list[Any]]:
        """An array with gaps is copied first. The list holds such copies until they are read."""

    def make(self, layouts: Layouts, device: int) -> tuple[list[Any], Pieces]: ...
    def can_borrow(self) -> bool: ...
    def over(self, loan: Loan, layouts: Layouts, device: int) -> Any:
        """The one array, in the loan's buffer."""

    def current_stream(self, device: int) -> Any: ...
    def handle_of(self, stream: Any) -> int: ...
    def using(self, stream: Any, device: int) -> Any: ...

    def keep_for(self, arrays: Iterable[Any], stream: Any) -> None:
        """Keep their memory from being reused before the stream has done with it."""


class Torch:
    def __init__(self) -> None:
        import torch

        self._torch: Any = torch
        self._device = functools.cache(lambda d: torch.device("cpu" if d == CPU else f"cuda:{d}"))
        self._streams: dict[tuple[int, int], Any] = {}  # by device and handle
        self.device_of = torch.Tensor.get_device

    def started(self) -> bool:
        return bool(self._torch.cuda.is_initialized())

    def describe(self, arrays: list[Any]) -> tuple[Layouts, Pieces, list[Any]]:
        return describe_tensors(arrays, self._torch.empty_strided)

    def make(self, layouts: Layouts, device: int) -> tuple[list[Any], Pieces]:
        return make_tensors(layouts, self._torch.empty_strided, self._device(device))

    def can_borrow(self) -> bool:
        """`record_stream` ignores foreign memory under this allocator. Others may refuse it."""
        return bool(self._torch.cuda.get_allocator_backend() == "native")

    def over(self, loan: Loan, layouts: Layouts, device: int) -> Any:
        return tensor_over(layouts, self._torch.from_dlpack, loan.buffer.address, device, loan)

    def moved(self, array: Any, device: int) -> Any:
        """From the CPU. The driver has copied pageable memory by the time that this returns."""
        moved = array.detach().to(self._device(device), non_blocking=True)
        return moved.requires_grad_(array.requires_grad)

    def current_stream(self, device: int) -> Any:
        """torch takes microseconds to make a `Stream`, but gives its handle at once."""
        key = device, self._torch._C._cuda_getCurrentRawStream(device)
        if (stream := self._streams.get(key)) is None:
            stream = self._streams[key] = self._torch.cuda.current_stream(device)
        return stream

    def handle_of(self, stream: Any) -> int:
        return stream.cuda_stream  # type: ignore[no-any-return]

    def using(self, stream: Any, device: int) -> Any:
        return self._torch.cuda.stream(stream)

    def keep_for(self, arrays: Iterable[Any], stream: Any) -> None:
        for array in arrays:
            try:
                array.record_stream(stream)
            except RuntimeError:  # `cudaMallocAsync` refuses memory that is not its own to reuse
                continue


class CuPy:
    """On the CPU, its arrays are NumPy's."""

    @functools.cached_property
    def _cupy(self) -> Any:
        return importlib.import_module("cupy")

    def started(self) -> bool:
        return True

    def device_of(self, array: Any) -> int:
        return array.device.id  # type: ignore[no-any-return]

    def describe(self, arrays: list[Any]) -> tuple[Layouts, Pieces, list[Any]]:
        dense = [self._dense(array) for array in arrays]
        layouts = [
            (_name_of(array.dtype), array.shape, "C" if array.flags.c_contiguous else "F")
            for array in dense
        ]
        return layouts, Pieces([(array.data.ptr, array.nbytes) for array in dense]), dense

    @staticmethod
    def _dense(array: Any) -> Any:
        if array.flags.c_contiguous or array.flags.f_contiguous:
            return array
        with array.device:
            return array.copy(order="C")

    def make(self, layouts: Layouts, device: int) -> tuple[list[Any], Pieces]:
        recipes = [(shape, _dtype_named(name), order) for name, shape, order in layouts]
        if device == CPU:
            import numpy

            hosts = [numpy.empty(*recipe) for recipe in recipes]
            return hosts, Pieces([(array.ctypes.data, array.nbytes) for array in hosts])
        with self._cupy.cuda.Device(device):
            arrays = [self._cupy.empty(*recipe) for recipe in recipes]
        return arrays, Pieces([(array.data.ptr, array.nbytes) for array in arrays])

    def can_borrow(self) -> bool:
        return True

    def over(self, loan: Loan, layouts: Layouts, device: int) -> Any:
        [(name, shape, order)], cuda = layouts, self._cupy.cuda
        memory = cuda.UnownedMemory(loan.buffer.address, loan.buffer.size, loan, device)
        with cuda.Device(device):
            start = cuda.MemoryPointer(memory, 0)
            return self._cupy.ndarray(shape, _dtype_named(name), start, order=order)

    def current_stream(self, device: int) -> Any:
        return self._cupy.cuda.get_current_stream(device)

    def handle_of(self, stream: Any) -> int:
        return stream.ptr  # type: ignore[no-any-return]

    @contextmanager
    def using(self, stream: Any, device: int) -> Iterator[None]:
        with self._cupy.cuda.Device(device), stream:
            yield

    def keep_for(self, arrays: Iterable[Any], stream: Any) -> None:
        """CuPy has no such thing: it reuses memory on the stream that allocated it."""


def _name_of(dtype: Any) -> str | bytes:
    is_plain = dtype.kind in "biufc" and dtype.isbuiltin == 1
    return str(dtype.str) if is_plain else pickle.dumps(dtype)


def _dtype_named(name: str | bytes) -> Any:
    return name if isinstance(name, str) else pickle.loads(name)


@functools.cache
def named(name: str) -> Any:
    return {"torch": Torch, "cupy": CuPy}[name]()


def library_of(array: object) -> Library:
    library: Library = named(type(array).__module__)
    return library


def in_use() -> list[Library]:
    loaded = (named(name) for name in ("torch", "cupy") if sys.modules.get(name))
    return [library for library in loaded if library.started()]
