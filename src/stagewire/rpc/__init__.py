"""Remote procedure calls, under the names of `torch.distributed.rpc`."""

from stagewire.rpc import constants, functions
from stagewire.rpc.api import (
    all_gather,
    barrier,
    get_rpc_timeout,
    get_worker_info,
    get_worker_infos,
    init_rpc,
    is_available,
    is_initialized,
    remote,
    rpc_async,
    rpc_sync,
    shutdown,
    stats,
)
from stagewire.rpc.directory import WorkerInfo
from stagewire.rpc.futures import Future
from stagewire.rpc.options import BackendType, RpcBackendOptions, TensorPipeRpcBackendOptions
from stagewire.rpc.rref import RRef

PyRRef = RRef

__all__ = [
    "BackendType",
    "Future",
    "PyRRef",
    "RRef",
    "RpcBackendOptions",
    "TensorPipeRpcBackendOptions",
    "WorkerInfo",
    "all_gather",
    "barrier",
    "constants",
    "functions",
    "get_rpc_timeout",
    "get_worker_info",
    "get_worker_infos",
    "init_rpc",
    "is_available",
    "is_initialized",
    "remote",
    "rpc_async",
    "rpc_sync",
    "shutdown",
    "stats",
]
