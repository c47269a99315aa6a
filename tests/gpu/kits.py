"""The few things that a scenario does with arrays and streams, in each library.

So one scenario runs on the stand-in, and on a real card with torch and with CuPy.
"""

import ctypes
import threading
import warnings
from contextlib import contextmanager

from stagewire.transport.gpu.device import device_at
from stagewire.transport.gpu.libraries import named

_LONGEST_STALL = 10


class Stall:
    """Holds up a stream. It ends by itself, in case the host should come to wait for the device."""

    _words = None

    def __init__(self, stream):
        device = device_at(0)
        if Stall._words is None:
            start = device.allocate_pinned(4096)
            ctypes.memset(start, 0, 4096)
            Stall._words = iter(range(start, start + 4096, 4))
        address = next(Stall._words)
        self._word = ctypes.c_uint32.from_address(address)
        with device:
            device.cu.cuStreamWaitValue32(stream, address, 1, 0)
        self._timer = threading.Timer(_LONGEST_STALL, self.end)
        self._timer.daemon = True
        self._timer.start()

    def end(self):
        self._word.value = 1
        self._timer.cancel()

    def end_soon(self):
        """Late enough that whatever fails to wait for the stream reads too early."""
        threading.Timer(0.05, self.end).start()

    @property
    def holds(self):
        return not self._word.value


class Kit:
    @contextmanager
    def stalled(self):
        """The current stream. Nothing may be done for the first time meanwhile: CUDA loads a kernel
        when it is first used, and may then wait for the device."""
        library = named(self.name)
        stall = Stall(library.handle_of(library.current_stream(0)))
        try:
            yield stall
        finally:
            stall.end()

    def device_of(self, array):
        on_cpu = type(array).__module__ == "numpy"
        return -1 if on_cpu else named(self.name).device_of(array)


class CuPyKit(Kit):
    name = "cupy"

    def __init__(self):
        with warnings.catch_warnings(action="ignore"):  # about how it was installed
            import cupy

        self._cupy = cupy

    def array(self, host, device=0):
        with self._cupy.cuda.Device(device):
            return self._cupy.asarray(host)

    def host(self, array):
        return array if self.device_of(array) < 0 else array.get()

    def fill(self, array, value):
        array.fill(value)

    def copy(self, array):
        return array.copy()

    def address_of(self, array):
        return array.data.ptr

    def new_stream(self):
        return self._cupy.cuda.Stream(non_blocking=True)

    def on(self, stream):
        return stream

    def allocated(self):
        return self._cupy.get_default_memory_pool().used_bytes()


class TorchKit(Kit):
    name = "torch"

    def __init__(self):
        import torch

        self._torch = torch

    def array(self, host, device=0):
        return self._torch.from_numpy(host.copy()).to(f"cuda:{device}")

    def host(self, array):
        return array.cpu().numpy()

    def fill(self, array, value):
        array.fill_(value)

    def copy(self, array):
        return array.clone()

    def address_of(self, array):
        return array.data_ptr()

    def new_stream(self):
        return self._torch.cuda.Stream()

    def on(self, stream):
        return self._torch.cuda.stream(stream)

    def allocated(self):
        return self._torch.cuda.memory_allocated()


_kit = None


def install(name, library, hooks):
    """In a child process. With no `library`, it is the real driver that runs."""
    global _kit
    if library:
        from tests.gpu import stand_in

        stand_in.install(library)
    if hooks:
        from tests.gpu.stand_in import torch_cuda

        torch_cuda.install(hooks)
    _kit = TorchKit() if name == "torch" else CuPyKit()


def kit():
    return _kit
