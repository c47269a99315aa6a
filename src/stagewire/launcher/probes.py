"""What `stagewire doctor` tries. Each probe does the real thing, or raises why it could not.

A probe may crash or hang in a driver, so each runs as `python -m stagewire.launcher.probes NAME`.
It prints a line of JSON for each finding.
"""

import ctypes
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pickle import PickleBuffer

#: A subject, whether it works, and what was seen.
Finding = tuple[str, bool, str]

_PAYLOAD_BYTES = 4 << 20
_OLDEST_TORCH = "2.11"


def _secret(subject: str) -> Iterator[Finding]:
    from stagewire.secret import load_secret

    load_secret()
    variables = "STAGEWIRE_SECRET", "STAGEWIRE_SECRET_FILE"
    given = [name for name in variables if os.environ.get(name, "").strip()]
    own = "this user's own file; nodes that do not share it need STAGEWIRE_SECRET"
    yield subject, True, f"from {given[0] if given else own}"


def _channel(channel: str, subject: str) -> Iterator[Finding]:
    from stagewire.transport import Streams
    from stagewire.transport.channels import allowed_channels

    if channel not in allowed_channels():
        raise PermissionError("STAGEWIRE_CHANNELS excludes it")
    os.environ.update(STAGEWIRE_CHANNELS=channel, STAGEWIRE_SECRET=os.urandom(32).hex())
    payload = bytearray(os.urandom(_PAYLOAD_BYTES))
    with tempfile.TemporaryDirectory() as folder:
        join = partial(
            Streams.join, "doctor", world_size=2, init_method=f"file://{folder}/meeting", timeout=20
        )
        if os.fork() == 0:
            try:
                streams = join(rank=1)
                streams.send(0, PickleBuffer(streams.recv(0)))
                streams.recv(0)  # Until the other side has gone.
            finally:
                os._exit(0)
        streams = join(rank=0)
        streams.send(1, PickleBuffer(payload))
        if bytes(streams.recv(1)) != payload:
            raise ValueError("the bytes that came back were not those sent")
        streams.close()
    yield subject, True, f"{_PAYLOAD_BYTES >> 20} MiB went to another process and back"


class _Driver:
    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            raise OSError(f"no NVIDIA driver ({error})") from None

    def call(self, function: str, *arguments: object) -> None:
        if code := getattr(self._library, function)(*arguments):
            text = ctypes.c_char_p(b"unknown error")
            self._library.cuGetErrorString(code, ctypes.byref(text))
            raise OSError(f"{function} failed: {(text.value or b'').decode()} (code {code})")

    def exercise(self, index: int) -> str:
        device, context, memory = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_uint64()
        name, size = ctypes.create_string_buffer(256), ctypes.c_size_t(1 << 20)
        sent, received = os.urandom(size.value), ctypes.create_string_buffer(size.value)
        self.call("cuDeviceGet", ctypes.byref(device), index)
        self.call("cuDeviceGetName", name, len(name), device)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        self.call("cuCtxSetCurrent", context)
        self.call("cuMemAlloc_v2", ctypes.byref(memory), size)
        self.call("cuMemcpyHtoD_v2", memory, sent, size)
        self.call("cuMemcpyDtoH_v2", received, memory, size)
        self.call("cuDevicePrimaryCtxRelease_v2", device)
        if received.raw != sent:
            raise OSError("the bytes that came back were not those sent")
        return f"{name.value.decode()}: 1 MiB went to its memory and back"


def _gpus(subject: str) -> Iterator[Finding]:
    driver, count = _Driver(), ctypes.c_int()
    try:
        driver.call("cuInit", 0)
        driver.call("cuDeviceGetCount", ctypes.byref(count))
        if not count.value:
            raise OSError("the driver sees no device")
    except OSError as error:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        hint = "" if visible is None else f"; CUDA_VISIBLE_DEVICES is {visible!r}"
        raise OSError(f"{error}{hint}") from None
    for index in range(count.value):
        try:
            yield f"{subject} {index}", True, driver.exercise(index)
        except OSError as error:
            yield f"{subject} {index}", False, str(error)


def _torch(subject: str) -> Iterator[Finding]:
    import torch
    import torch.distributed as dist

    if torch.__version__ < _OLDEST_TORCH:
        raise ImportError(f"{torch.__version__} is older than {_OLDEST_TORCH}")
    yield subject, True, torch.__version__

    def reduce_on(backend: str, device: str) -> str:
        if device == "cuda" and not torch.version.cuda:
            raise RuntimeError("this torch was built without CUDA")
        values = torch.ones(1, device=device)
        store = dist.HashStore()  # type: ignore[attr-defined]
        dist.init_process_group(backend, store=store, rank=0, world_size=1)
        try:
            dist.all_reduce(values)
        finally:
            dist.destroy_process_group()
        return f"a group of one reduced a {device} tensor"

    # Left to itself, gloo would look the host's name up. Jobs on several nodes never need that.
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ.get("GLOO_SOCKET_IFNAME") or "lo"
    for backend, device in ("gloo", "cpu"), ("nccl", "cuda"):
        try:
            yield f"{subject} {backend}", True, reduce_on(backend, device)
        except (RuntimeError, ValueError) as error:
            yield f"{subject} {backend}", False, str(error)


def _rendezvous(backend: str, subject: str) -> Iterator[Finding]:
    from stagewire.elastic.rendezvous import backends

    backends.load(backend)
    yield subject, True, "its client loads; no server was asked"


PROBES: dict[str, Callable[[str], Iterator[Finding]]] = {
    "secret": _secret,
    **{f"channel {name}": partial(_channel, name) for name in ("shm", "tcp")},
    "gpu": _gpus,
    "torch": _torch,
    **{f"rendezvous {b}": partial(_rendezvous, b) for b in ("embedded", "etcd", "kubernetes")},
}


def _main(subject: str) -> None:
    # Libraries print banners of their own.
    with open(os.dup(1), "w", buffering=1) as findings:
        os.dup2(2, 1)
        try:
            for finding in PROBES[subject](subject):
                print(json.dumps(finding), file=findings)
        except Exception as error:
            print(json.dumps([subject, False, str(error) or repr(error)]), file=findings)


if __name__ == "__main__":
    _main(sys.argv[1])
