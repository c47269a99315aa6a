"""The module-level functions. Each only checks its arguments and forwards to the runtime."""

import re
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from stagewire.errors import StagewireError, UnknownWorkerError
from stagewire.locks import signal_safe
from stagewire.rpc import current
from stagewire.rpc.calls import make_request
from stagewire.rpc.constants import DEFAULT_SHUTDOWN_TIMEOUT, UNSET_RPC_TIMEOUT
from stagewire.rpc.directory import Destination, WorkerInfo, find_peer, info_of
from stagewire.rpc.futures import Future
from stagewire.rpc.options import BackendType, RpcBackendOptions, TensorPipeRpcBackendOptions
from stagewire.rpc.rref import RRef
from stagewire.rpc.runtime import Runtime
from stagewire.transport.plan import make_plan

_Args = Iterable[Any] | None
_Kwargs = Mapping[str, Any] | None

_starting = signal_safe(threading.Lock())
_init_failed = False


def is_available() -> bool:
    return True


def init_rpc(
    name: str,
    backend: BackendType | None = None,
    rank: int = -1,
    world_size: int | None = None,
    rpc_backend_options: RpcBackendOptions | None = None,
) -> None:
    """Join the group as `name`, and start serving calls.

    `rank` and `world_size` default to the launcher's. With no world size from either, the group is
    open: workers may join, leave and come back at any time.
    """
    global _init_failed
    with _starting:
        if is_initialized():
            raise StagewireError("RPC is already running here; call rpc.shutdown first")
        _init_failed = True
        options = _checked(name, backend, rank, world_size, rpc_backend_options)
        plan = make_plan(
            "rpc",
            options.init_method,
            None if rank == -1 else rank,
            None if world_size == -1 else world_size,
            options.advertise,
        )
        current.active = Runtime(name, plan, options)
        current.active.serve()
        _init_failed = False


def _checked(
    name: object, backend: object, rank: object, world_size: object, options: object
) -> TensorPipeRpcBackendOptions:
    if backend is not None and not isinstance(backend, BackendType):
        raise TypeError(f"backend must be a member of BackendType, not {backend!r}")
    if options is None:
        options = TensorPipeRpcBackendOptions()
    if not isinstance(options, TensorPipeRpcBackendOptions):
        raise TypeError(f"rpc_backend_options must be TensorPipeRpcBackendOptions, not {options!r}")
    # PyTorch reports these three as RuntimeErrors.
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9_:-]{1,127}", name):
        raise StagewireError(
            f"a worker's name must be 1 to 127 letters, digits, '_', ':' or '-', not {name!r}"
        )
    if not isinstance(rank, int):
        raise StagewireError(f"rank must be an int, not {rank!r}")
    if not isinstance(world_size, int | None):
        raise StagewireError(f"world_size must be an int or None, not {world_size!r}")
    options.check()
    return options


def shutdown(graceful: bool = True, timeout: float = DEFAULT_SHUTDOWN_TIMEOUT) -> None:
    """Stop RPC here. If `graceful`, first serve until all workers have finished and called this.

    Workers that were lost are not waited for: a `PeerError` names them, after the stop.
    """
    if current.active is None and _init_failed:
        return  # so that a `finally` clause does not hide why init_rpc failed
    runtime = current.runtime()
    try:
        if not runtime.group.endpoint.inherited:
            runtime.shutdown(graceful, timeout)
    finally:
        if current.active is runtime and (runtime.group.closed or runtime.group.endpoint.inherited):
            current.active = None


def rpc_sync(
    to: Destination,
    func: Callable[..., Any],
    args: _Args = None,
    kwargs: _Kwargs = None,
    timeout: float = UNSET_RPC_TIMEOUT,
) -> Any:
    """Run `func(*args, **kwargs)` on `to`, and return a copy of its result."""
    runtime = current.active or current.runtime()
    peer = find_peer(runtime.group, to)
    return runtime.calls.call(peer, make_request(func, args, kwargs), timeout)


def rpc_async(
    to: Destination,
    func: Callable[..., Any],
    args: _Args = None,
    kwargs: _Kwargs = None,
    timeout: float = UNSET_RPC_TIMEOUT,
) -> Future[Any]:
    """Like `rpc_sync`, but return a future. The arguments are captured before this returns."""
    runtime = current.active or current.runtime()
    peer = find_peer(runtime.group, to)
    return runtime.calls.call_async(peer, make_request(func, args, kwargs), timeout)


def remote(
    to: Destination,
    func: Callable[..., Any],
    args: _Args = None,
    kwargs: _Kwargs = None,
    timeout: float = UNSET_RPC_TIMEOUT,
) -> RRef[Any]:
    """Like `rpc_async`, but leave the result on `to`, and return a reference to it."""
    runtime = current.active or current.runtime()
    peer = find_peer(runtime.group, to)
    return runtime.remote(peer, make_request(func, args, kwargs), timeout)


def get_worker_info(worker_name: Destination | None = None) -> WorkerInfo:
    """This worker, or the named one. One that has left an open group is not found."""
    runtime = current.runtime()
    if worker_name is None:
        return info_of(runtime.group.me)
    peer = find_peer(runtime.group, worker_name)
    if runtime.is_open and not peer.alive:
        raise UnknownWorkerError(f"there is no worker {worker_name!r} now: {peer.link.failure()}")
    return info_of(peer.member)


def get_worker_infos() -> list[WorkerInfo]:
    """The group's workers by rank: in an open group, those that are there now."""
    return [info_of(peer.member) for peer in current.runtime().participants(None)]


def is_initialized() -> bool:
    return current.active is not None and not current.active.group.endpoint.inherited


def get_rpc_timeout() -> float:
    return current.runtime().options.rpc_timeout


def all_gather(
    value: object,
    worker_names: Iterable[Destination] | None = None,
    timeout: float = UNSET_RPC_TIMEOUT,
) -> dict[str, Any]:
    """Every named worker calls this, and gets all their values by name. The default is everyone."""
    runtime = current.runtime()
    peers = runtime.participants(worker_names)
    return runtime.gatherer.all_gather(value, peers, runtime.calls.limit(timeout))


def barrier(worker_names: Iterable[Destination] | None = None, timeout: float = 0) -> None:
    """Wait until every named worker has called this. The default is everyone."""
    all_gather(None, worker_names, timeout)


def stats() -> dict[str, Any]:
    """Each peer's channel, calls and bytes; the pools' use; and the numbers of live RRefs."""
    return current.runtime().stats()
