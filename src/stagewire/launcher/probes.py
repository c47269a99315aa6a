"""What `stagewire doctor` tries. Each probe does the real thing, or raises why it could not.

A probe may crash or hang in a driver, so each runs as `python -m stagewire.launcher.probes NAME`.
It prints a line of JSON for each finding.
"""

import ctypes
import json
import logging
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pickle import PickleBuffer

from stagewire import cuda
from stagewire.errors import DeviceError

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


def _gpus(subject: str) -> Iterator[Finding]:
    try:
        if not (count := cuda.made_by(cuda.load().cuDeviceGetCount)):
            raise DeviceError("the driver sees no device")
    except DeviceError as error:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        hint = "" if visible is None else f"; CUDA_VISIBLE_DEVICES is {visible!r}"
        raise DeviceError(f"{error}{hint}") from None
    for ordinal in range(count):
        try:
            yield f"{subject} {ordinal}", True, _exercise(ordinal)
        except DeviceError as error:
            yield f"{subject} {ordinal}", False, str(error)


def _exercise(ordinal: int) -> str:
    from stagewire.transport.gpu.device import device_at

    name, device = cuda.describe(cuda.load().cuDeviceGetName, ordinal), device_at(ordinal)
    sent = os.urandom(size := 1 << 20)
    with device.trial(2 * size) as (host, memory, stream), device:
        ctypes.memmove(host, sent + bytes(size), 2 * size)
        device.cu.cuMemcpyAsync(memory, host, size, stream)
        device.cu.cuMemcpyAsync(host + size, memory, size, stream)
        device.finish(stream)
        if ctypes.string_at(host + size, size) != sent:
            raise DeviceError("the bytes that came back were not those sent")
    return f"{name}: 1 MiB went to its memory and back"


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
    logging.disable()  # The doctor takes what a probe last printed for the cause of its crash.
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
