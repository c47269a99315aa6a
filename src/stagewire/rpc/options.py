"""The settings of `init_rpc`."""

import enum
import math
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from stagewire.errors import SettingError
from stagewire.rpc import constants
from stagewire.transport.gpu.maps import name_of, ordinal
from stagewire.transport.group import DEFAULT_JOIN_TIMEOUT, DEFAULT_PEER_TIMEOUT


class BackendType(enum.Enum):
    """There is one backend. It has the name that PyTorch's programs spell."""

    TENSORPIPE = "TENSORPIPE"


def seconds(timeout: float, name: str = "timeout") -> float:
    """A timeout as the transport takes it. Zero, as in PyTorch, is no limit."""
    if not isinstance(timeout, Real):
        raise TypeError(f"{name} must be a number of seconds, not {timeout!r}")
    if not timeout >= 0:
        raise SettingError(f"{name} must be positive, or 0 for no limit, not {timeout}")
    return float(timeout) or math.inf


class RpcBackendOptions:
    def __init__(
        self,
        rpc_timeout: float = constants.DEFAULT_RPC_TIMEOUT_SEC,
        init_method: str = constants.DEFAULT_INIT_METHOD,
    ) -> None:
        self.rpc_timeout = rpc_timeout
        self.init_method = init_method


class TensorPipeRpcBackendOptions(RpcBackendOptions):
    """
    Args:
        num_worker_threads: How many handlers run at once. Nested calls are counted apart, and up
            to 1,024 handlers that wait for other calls not at all, so they cannot be exhausted.
        rpc_timeout: The default limit of a call, in seconds; 0 for none.
        init_method: Where the workers meet: `env://`, `tcp://HOST:PORT` or `file:///PATH`.
        device_maps, devices: Where this worker's GPU arrays arrive on each other worker, and the
            GPUs that it may use. Replies take the map backwards.
        peer_timeout: After how many seconds of silence a peer counts as lost; 0 for never.
        init_timeout: How long `init_rpc` waits for the other workers; 0 for ever.
        advertise: The address at which others reach this worker, where that is not the one from
            which it reaches rank 0.
        _transports, _channels: Accepted and unused: channels are chosen by trying them.
    """

    def __init__(
        self,
        *,
        num_worker_threads: int = constants.DEFAULT_NUM_WORKER_THREADS,
        rpc_timeout: float = constants.DEFAULT_RPC_TIMEOUT_SEC,
        init_method: str = constants.DEFAULT_INIT_METHOD,
        device_maps: Mapping[str, Mapping[Any, Any]] | None = None,
        devices: Iterable[Any] | None = None,
        peer_timeout: float = DEFAULT_PEER_TIMEOUT,
        init_timeout: float = DEFAULT_JOIN_TIMEOUT,
        advertise: str | None = None,
        _transports: list[str] | None = None,
        _channels: list[str] | None = None,
    ) -> None:
        super().__init__(rpc_timeout, init_method)
        self.num_worker_threads = num_worker_threads
        self.peer_timeout = peer_timeout
        self.init_timeout = init_timeout
        self.advertise = advertise
        self.device_maps: dict[str, dict[Any, Any]] = {}
        for to, device_map in (device_maps or {}).items():
            self.set_device_map(to, device_map)
        self.set_devices(devices or ())
        self.check()

    def set_device_map(self, to: str, device_map: Mapping[Any, Any]) -> None:
        """Add to the map from this worker's devices to those of `to`. It must stay one to one."""
        merged = dict(self.device_maps.get(to, {}))
        for ours, theirs in device_map.items():
            ours, theirs = _device(ours), _device(theirs)
            if merged.setdefault(ours, theirs) != theirs:
                raise ValueError(
                    f"{ours} is already mapped to {merged[ours]} on {to}, not {theirs}"
                )
        if len(set(merged.values())) < len(merged):
            raise ValueError(f"the device map to {to} must be one to one, but is {merged}")
        self.device_maps[to] = merged

    def set_devices(self, devices: Iterable[Any]) -> None:
        self.devices = [_device(device) for device in devices]

    def check(self) -> None:
        """Raise if a setting is invalid. They may have been assigned since construction."""
        if not isinstance(self.num_worker_threads, int):
            raise TypeError(f"num_worker_threads must be an int, not {self.num_worker_threads!r}")
        if self.num_worker_threads < 1:
            raise SettingError(
                f"num_worker_threads must be positive, not {self.num_worker_threads!r}"
            )
        if not isinstance(self.init_method, str):
            raise TypeError(f"init_method must be a string, not {self.init_method!r}")
        for name in "rpc_timeout", "peer_timeout", "init_timeout":
            seconds(getattr(self, name), name)

    def maps_by_ordinal(self) -> dict[str, dict[int, int]]:
        return {
            to: {ordinal(ours): ordinal(theirs) for ours, theirs in device_map.items()}
            for to, device_map in self.device_maps.items()
            if device_map
        }


def _device(device: Any) -> Any:
    """A `torch.device`, as in PyTorch; without torch, its name."""
    name = name_of(ordinal(device))
    try:
        import torch
    except ImportError:
        return name
    return torch.device(name)
