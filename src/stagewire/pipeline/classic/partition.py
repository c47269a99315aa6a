"""Which device runs each layer of a `Pipe`, and which layers run together."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

import torch
from torch import nn

from stagewire.pipeline.errors import BalanceError
from stagewire.pipeline.model.sequence import children_of, is_plain_sequence
from stagewire.pipeline.skip.skippable import crossing_skips
from stagewire.pipeline.skip.store import thread

Device = torch.device | str | int
CPU = torch.device("cpu")


class WithDevice(nn.Module):
    """Tells `Pipe` where to run `module`, which it moves there. For layers without weights."""

    def __init__(self, module: nn.Module, device: Device) -> None:
        super().__init__()
        self._module = module
        self._device = torch.device(device)

    @property
    def module(self) -> nn.Module:
        return self._module

    @property
    def device(self) -> torch.device:
        return self._device

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._module(*args, **kwargs)


class Partition(nn.Sequential):
    """Layers on one device that are recomputed as one. A tuple is the next layer's arguments."""

    def __init__(self, layers: Sequence[nn.Module], device: torch.device) -> None:
        super().__init__(*layers)
        self.device = device
        self.stashes, self.pops = crossing_skips(layers)

    def __getitem__(self, index: slice | int) -> Any:
        layers = list(self)
        return Partition(layers[index], self.device) if isinstance(index, slice) else layers[index]

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        return call_layers(self, inputs, keywords)

    def run(
        self, value: Any, keywords: dict[str, Any] | None, popped: list[Any] | None
    ) -> tuple[Any, list[Any] | None]:
        """Takes a value and the skips in `pops`. Returns a value and those in `stashes`."""
        if not (popped or self.stashes):
            return self._call(value, keywords), None
        outer = thread.store
        store = thread.store = dict(zip(self.pops, popped or (), strict=True))
        try:
            return self._call(value, keywords), [store[key] for key in self.stashes]
        finally:
            thread.store = outer

    def _call(self, value: Any, keywords: dict[str, Any] | None) -> Any:
        # A module call for each layer and micro-batch is worth its cost only if it is watched.
        if not (
            self._forward_hooks
            or self._forward_pre_hooks
            or self._backward_hooks
            or self._backward_pre_hooks
        ):
            return call_layers(self._modules.values(), value, keywords)
        return self(*(value if isinstance(value, tuple) else (value,)), **(keywords or {}))


def call_layers(layers: Iterable[Any], value: Any, keywords: dict[str, Any] | None = None) -> Any:
    for layer in layers:
        if keywords:
            value, keywords = layer(*value, **keywords), None
        else:
            value = layer(*value) if isinstance(value, tuple) else layer(value)
    return value


def unwrap(child: nn.Module) -> list[nn.Module]:
    """The layers that a child of the model stands for."""
    if isinstance(child, WithDevice):
        child = child.module
    return list(children_of(child).values()) if is_plain_sequence(child) else [child]


def find_partitions(module: nn.Module) -> list[Partition]:
    """Group the children: neighbours on one GPU together, and each on the CPU alone."""
    children = children_of(module)
    devices = {name: _device_of(name, child) for name, child in children.items()}
    users: dict[int, str] = {}
    for name, child in children.items():
        for tensor in chain(child.parameters(), child.buffers()):
            other = users.setdefault(id(tensor), name)
            if devices[other] != devices[name]:
                raise ValueError(
                    f"layers {other} and {name} share a weight, but are on {devices[other]} and "
                    f"{devices[name]}: put them on one device"
                )
    groups: list[tuple[list[nn.Module], torch.device]] = []
    for name, child in children.items():
        device = devices[name]
        if isinstance(child, WithDevice):
            child.to(storage_device(device))
        if groups and groups[-1][1] == device and device.type != "cpu":
            groups[-1][0].extend(unwrap(child))
        else:
            groups.append((unwrap(child), device))
    return [Partition(*group) for group in groups]


def partition_model(
    module: nn.Sequential, balance: Sequence[int], devices: Sequence[Device] | None = None
) -> nn.Sequential:
    """Group `module`'s layers for a `Pipe`, `balance[i]` of them on `devices[i]`.

    The default devices are the GPUs in order, or the CPU where there is none.
    """
    layers, balance = list(children_of(module).items()), list(balance)
    if sum(balance) != len(layers) or any(count < 1 for count in balance):
        raise BalanceError(
            f"balance={balance} must be positive counts that add up to the model's {len(layers)} "
            "layers; balance_by_time and balance_by_size find such counts"
        )
    if devices is None:
        devices = range(torch.cuda.device_count()) or [CPU] * len(balance)
    if len(devices) < len(balance):
        raise IndexError(f"{len(balance)} partitions need as many devices, not {len(devices)}")
    groups: list[nn.Module] = []
    for (start, end), wanted in zip(pairwise([0, *accumulate(balance)]), devices, strict=False):
        device = _resolve(wanted)
        group = nn.Sequential(OrderedDict(layers[start:end])).to(storage_device(device))
        groups.append(group if _device_of("", group) == device else WithDevice(group, device))
    return nn.Sequential(*groups)


def storage_device(device: torch.device) -> torch.device:
    """Where the tensors are: `cpu:1` names a thread, and not another memory."""
    return CPU if device.type == "cpu" else device


def _resolve(wanted: Device) -> torch.device:
    device = torch.device(wanted)
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return CPU if device == torch.device("cpu", 0) else device


def _device_of(name: str, child: nn.Module) -> torch.device:
    if isinstance(child, WithDevice):
        return _resolve(child.device)
    devices = {p.device for p in child.parameters()} or {b.device for b in child.buffers()}
    if len(devices) > 1:
        raise ValueError(
            f"layer {name} has weights on {sorted(map(str, devices))}: move it to one device"
        )
    return devices.pop() if devices else CPU
