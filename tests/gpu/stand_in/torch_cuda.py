"""Gives torch dense CUDA tensors without a card, in the stand-in driver's memory.

The tensors, their devices and the autograd engine are torch's own. An operator copies its arguments
to the host and runs there. There is only the default stream, so this shows nothing about races.
"""

import ctypes
import functools
import threading
import time
import warnings
import weakref
from collections import defaultdict
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch.utils._pytree import tree_map

from stagewire.transport.gpu.device import device_at
from tests.gpu.stand_in import launch

_aten = torch.ops.aten
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# These would resize an empty result, which only memory from torch's own allocator allows.
_RESIZING = "abs", "arange", "complex", "dot", "eye", "mv", "stack"
_generator = torch.Generator()  # the device's
_free, _used = defaultdict(list), {}
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _bytes(size):
    """A DLPack tensor begins with its address and its device's type."""
    size = -(-max(size, 1) // 512) * 512
    try:
        address = _free[size].pop()
    except IndexError:
        address = device_at(0).allocate(size)
    _used[address], owner = size, np.empty(size, np.uint8)
    weakref.finalize(owner, lambda: _free[_used.pop(address)].append(address)).atexit = False
    head = _pointer_in(capsule := owner.__dlpack__(), b"dltensor")
    ctypes.c_void_p.from_address(head).value = address
    ctypes.c_int32.from_address(head + 8).value = 2
    return torch._C._from_dlpack(capsule)


def _empty_strided(shape, strides, dtype=None, **ignored):
    dtype = dtype or torch.float32
    last = sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
    flat = _aten.view.dtype(_bytes((last + 1) * dtype.itemsize), dtype)
    return _aten.as_strided.default.redispatch(_CPU_KERNEL, flat, shape, strides, 0)


def _empty(shape, dtype=None, memory_format=None, **ignored):
    model = torch.empty(shape, device="meta", memory_format=memory_format)
    return _empty_strided(shape, model.stride(), dtype)


class _Twin:
    """A copy on the host of a tensor's whole storage."""

    def __init__(self, tensor):
        self.tensor, self._storage = tensor, tensor.untyped_storage()
        self._bytes = np.empty(self._storage.nbytes(), np.uint8)
        self._on_device(lambda memory: np.copyto(self._bytes, memory))
        self._before = self._bytes.copy()
        layout = tensor.shape, tensor.stride(), tensor.storage_offset()
        host = torch.from_numpy(self._bytes).view(tensor.dtype).as_strided(*layout)
        self.host = host.conj() if tensor.is_conj() else host

    def write_back(self):
        if not np.array_equal(self._bytes, self._before):
            self._on_device(lambda memory: np.copyto(memory, self._bytes))

    def _on_device(self, function):
        def kernel(memory):
            function(np.frombuffer(memory, np.uint8))
            done.set()

        done = threading.Event()
        with device_at(0):
            launch(kernel, self._storage.data_ptr(), self._storage.nbytes(), 0)
        done.wait()


@contextmanager
def _own_numbers():
    hosts = torch.get_rng_state()
    torch.set_rng_state(_generator.get_state())
    yield
    _generator.set_state(torch.get_rng_state())
    torch.set_rng_state(hosts)


def _run(name, *args, **kwargs):
    packet, _, overload = name.partition(".")
    operator, twins = getattr(getattr(_aten, packet), overload or "default"), {}
    if any(r.alias_info and not r.alias_info.is_write for r in operator._schema.returns):
        return operator.redispatch(_CPU_KERNEL, *args, **kwargs)  # a view reads no memory

    def to_host(value):
        if isinstance(value, torch.Tensor) and value.is_cuda:
            twin = _Twin(value)
            twins[id(twin.host)] = twin
            return twin.host
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def to_device(value):
        if twin := twins.get(id(value)):
            return twin.tensor
        if name == "copy_" or not isinstance(value, torch.Tensor):
            return value
        return torch.empty_like(value, device="cuda:0").copy_(value)

    args, kwargs = tree_map(to_host, (args, kwargs))
    with _own_numbers() if torch.Tag.nondeterministic_seeded in operator.tags else nullcontext():
        result = operator(*args, **kwargs)
    for twin in twins.values():
        twin.write_back()
    return tree_map(to_device, result)


class _Stream(torch.Stream):
    cuda_stream = 0

    def query(self):
        return True


class _Event:
    """Operators wait for their results, so the host's clock will do."""

    def __init__(self, enable_timing=False):
        self._time = None

    def record(self, stream=None):
        self._time = time.perf_counter()

    def synchronize(self):
        _synchronize()

    def elapsed_time(self, later):
        return 1000 * (later._time - self._time)


def _synchronize(device=None):
    torch.empty(1, device="cuda:0").cpu()


_library = torch.library.Library("aten", "IMPL")


def install(hooks):
    ctypes.CDLL(hooks)
    kernels = {name: functools.partial(_run, name) for name in (*_RESIZING, "copy_")}
    for name in torch._C._dispatch_get_all_op_names():
        has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
        if name[:6] == "aten::" and (has_kernel("CPU") or has_kernel("CUDA")):
            kernels[name[6:]] = functools.partial(_run, name[6:])
    kernels |= {"empty.memory_format": _empty, "empty_strided": _empty_strided}
    kernels["record_stream"] = lambda tensor, stream: None
    with warnings.catch_warnings(action="ignore"):
        for name, kernel in kernels.items():
            _library.impl(name, kernel, "CUDA")
    stream = _Stream(stream_id=0, device_index=0, device_type=1)
    vars(torch.cuda).update(
        _lazy_init=lambda: None,
        get_allocator_backend=lambda: "native",
        is_available=lambda: True,
        is_bf16_supported=lambda: True,
        is_current_stream_capturing=lambda: False,
        device_count=lambda: 1,
        device=lambda device: nullcontext(),
        set_device=lambda device: None,
        default_generators=(_generator,),
        manual_seed_all=_generator.manual_seed,
        Event=_Event,
        synchronize=_synchronize,
        max_memory_allocated=lambda: sum(_used.copy().values()),
        is_initialized=lambda: bool(_used or _free),
        current_stream=lambda device=None: stream,
        stream=lambda stream: nullcontext(),
        memory_allocated=lambda: sum(_used.copy().values()),
        mem_get_info=lambda: (0, sum(_used.copy().values())),
    )
    torch._C._cuda_getCurrentRawStream = lambda device: stream.cuda_stream
    torch.optim.Optimizer._accelerator_graph_capture_health_check = lambda self: None
