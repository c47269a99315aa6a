"""The CUDA driver, loaded when it is first needed: Stagewire builds and imports without it.

Handles and addresses are plain integers. A call lets other Python threads run.
"""

import ctypes
import functools
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any

from stagewire.errors import DeviceError

LIBRARY = "libcuda.so.1"

CUDA_ERROR_OUT_OF_MEMORY = 2
CUDA_ERROR_NOT_READY = 600
CU_EVENT_DISABLE_TIMING = 2
CU_STREAM_NON_BLOCKING = 1
CU_STREAM_WAIT_VALUE_GEQ = 0
CU_STREAM_CAPTURE_MODE_RELAXED = 2
CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS = 1
CU_MEMHOSTALLOC_PORTABLE = 1
CU_MEMHOSTALLOC_DEVICEMAP = 2
CU_MEMHOSTREGISTER_PORTABLE = 1
CU_MEMHOSTREGISTER_DEVICEMAP = 2


class IpcHandle(ctypes.Structure):
    _fields_ = [("reserved", ctypes.c_ubyte * 64)]


_P = c_void_p  # any pointer, handle or device address

# By exported symbol. The names without a suffix are older functions, some with other arguments.
SIGNATURES: dict[str, tuple[type[Any], ...]] = {
    "cuInit": (c_uint,),
    "cuGetErrorName": (c_int, _P),
    "cuDeviceGetCount": (_P,),
    "cuDeviceGet": (_P, c_int),
    "cuDeviceGetName": (_P, c_int, c_int),
    "cuDeviceGetPCIBusId": (_P, c_int, c_int),
    "cuDevicePrimaryCtxRetain": (_P, c_int),
    "cuCtxGetCurrent": (_P,),
    "cuCtxSetCurrent": (_P,),
    "cuCtxPushCurrent_v2": (_P,),
    "cuCtxPopCurrent_v2": (_P,),
    "cuCtxRecordEvent": (_P, _P),  # from CUDA 12.5 on
    "cuThreadExchangeStreamCaptureMode": (_P,),
    "cuMemGetInfo_v2": (_P, _P),
    "cuMemAlloc_v2": (_P, c_size_t),
    "cuMemFree_v2": (_P,),
    "cuMemHostAlloc": (_P, c_size_t, c_uint),
    "cuMemFreeHost": (_P,),
    "cuMemHostRegister_v2": (_P, c_size_t, c_uint),
    "cuMemHostUnregister": (_P,),
    "cuMemHostGetDevicePointer_v2": (_P, _P, c_uint),
    "cuMemcpyAsync": (_P, _P, c_size_t, _P),
    "cuIpcGetMemHandle": (_P, _P),
    "cuIpcOpenMemHandle_v2": (_P, IpcHandle, c_uint),
    "cuIpcCloseMemHandle": (_P,),
    "cuStreamCreate": (_P, c_uint),
    "cuStreamDestroy_v2": (_P,),
    "cuStreamQuery": (_P,),
    "cuStreamWaitEvent": (_P, _P, c_uint),
    "cuStreamWriteValue32_v2": (_P, _P, c_uint, c_uint),
    "cuStreamWaitValue32_v2": (_P, _P, c_uint, c_uint),
    "cuEventCreate": (_P, c_uint),
    "cuEventRecord": (_P, _P),
    "cuEventQuery": (_P,),
    "cuEventDestroy_v2": (_P,),
    "cuModuleLoadData": (_P, c_char_p),
    "cuModuleGetFunction": (_P, _P, c_char_p),
    "cuLaunchKernel": (_P, *[c_uint] * 7, _P, _P, _P),
}


class OutOfMemoryError(DeviceError):
    pass


class Driver:
    """Each function is an attribute, without its suffix. It raises unless it succeeds.

    The two queries return whether the work is done.
    """

    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL(LIBRARY)
        except OSError as error:
            raise DeviceError(f"no NVIDIA driver ({error})") from None
        self.cuInit(0)

    def __getattr__(self, name: str) -> Callable[..., bool]:
        function = self._find(name)

        def call(*arguments: object) -> bool:
            if (result := function(*arguments)) and result != CUDA_ERROR_NOT_READY:
                raise self.error(name, result)
            return not result

        setattr(self, name, call)
        return call

    def address_of(self, name: str) -> int | None:
        """For the native module, which makes the calls of every transfer."""
        return ctypes.cast(self._find(name), c_void_p).value

    def error(self, function: str, result: int) -> DeviceError:
        name = c_char_p()
        self._library.cuGetErrorName(result, ctypes.byref(name))
        kind = OutOfMemoryError if result == CUDA_ERROR_OUT_OF_MEMORY else DeviceError
        return kind(f"{function} gave {name.value.decode() if name.value else result}")

    def _find(self, name: str) -> Any:
        symbol = name if name in SIGNATURES else f"{name}_v2"
        if symbol not in SIGNATURES:
            raise AttributeError(name)
        try:
            function = self._library[symbol]
        except AttributeError:
            raise DeviceError(f"the NVIDIA driver is too old: it lacks {symbol}") from None
        function.argtypes = SIGNATURES[symbol]
        return function


def made_by(function: Callable[..., bool], *arguments: object) -> int:
    """What `function` writes to its first argument: a handle, an address, or an int from 0 up."""
    result = c_void_p()
    function(ctypes.byref(result), *arguments)
    return result.value or 0


@functools.cache
def load() -> Driver:
    return Driver()


def is_loaded() -> bool:
    return bool(load.cache_info().currsize)


def spare_graph_captures() -> c_int:
    """Keep this thread's calls from spoiling a CUDA graph that another thread is capturing.

    Returns the mode that the thread had.
    """
    mode = c_int(CU_STREAM_CAPTURE_MODE_RELAXED)
    load().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    return mode


def describe(function: Callable[..., bool], ordinal: int) -> str:
    """A device's name or address, by the function that gives it."""
    text = ctypes.create_string_buffer(256)
    function(text, len(text), made_by(load().cuDeviceGet, ordinal))
    return text.value.decode(errors="replace")


def count_devices() -> int:
    try:
        return made_by(load().cuDeviceGetCount)
    except DeviceError:  # no driver, or no device for it
        return 0
