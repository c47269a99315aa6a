"""Plain gRPC in the shape of an `rpc` module: one unary method for each handler, and pickle."""

import functools
import io
import pickle
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import grpc
import torch

from benchmarks.handlers import GRPC, SERVED
from benchmarks.networks import address_of

# The network is the benchmark's own, so these are free. They lie below the ephemeral ports.
_FIRST_PORT = 20000
_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    # By default a server cancels calls once a thousand are waiting.
    ("grpc.server.max_pending_requests", 1 << 20),
    ("grpc.server.max_pending_requests_hard_limit", 1 << 20),
]


class _Pickler(pickle.Pickler):
    """Sends a tensor's bytes as an array, since torch's own pickling is far slower."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor:
            return NotImplemented
        return _tensor, (value.contiguous().view(torch.uint8).numpy(), value.dtype)


def _tensor(data: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.from_numpy(data).view(dtype)


def _dumps(value: object) -> bytes:
    _Pickler(file := io.BytesIO(), protocol=5).dump(value)
    return file.getvalue()


def _endpoint(worker: str) -> str:
    rank = int(worker[1:])
    return f"{address_of(rank)}:{_FIRST_PORT + rank}"


@functools.cache
def _channel(api: Any, worker: str) -> Any:
    return api.insecure_channel(_endpoint(worker), _OPTIONS)


@functools.cache
def _stub(api: Any, worker: str, func: Callable[..., Any]) -> Any:
    # gRPC takes a bare None for a failure to decode, so replies travel in a tuple.
    return _channel(api, worker).unary_unary(f"/bench/{func.__name__}", _dumps, pickle.loads)


class Client:
    name, raises = GRPC, (grpc.RpcError,)

    def rpc_sync(self, to: str, func: Callable[..., Any], args: tuple[Any, ...] = ()) -> Any:
        return _stub(grpc, to, func)(args)[0]

    def rpc_async(self, to: str, func: Callable[..., Any], args: tuple[Any, ...] = ()) -> Any:
        return _stub(grpc, to, func).future(args)

    def wait_all(self, futures: list[Any]) -> list[Any]:
        return [future.result()[0] for future in futures]

    def awaitable(self, to: str, func: Callable[..., Any]) -> Any:
        return _stub(grpc.aio, to, func)(())


@contextmanager
def serving(rank: int) -> Iterator[Client]:
    def method(func: Callable[..., Any]) -> grpc.RpcMethodHandler:
        return grpc.unary_unary_rpc_method_handler(
            lambda args, _: (func(*args),), pickle.loads, _dumps
        )

    server = grpc.server(ThreadPoolExecutor(16), options=_OPTIONS)
    server.add_registered_method_handlers("bench", {func.__name__: method(func) for func in SERVED})
    server.add_insecure_port(_endpoint(f"w{rank}"))
    server.start()
    try:
        yield Client()
    finally:
        server.stop(None).wait()
