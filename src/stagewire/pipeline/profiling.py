"""Balances a `Pipe` by measuring what each layer costs, leaving no trace on the model.

Layers are copied to the device one at a time, since the whole model may not fit there.
"""

import copy
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from stagewire.pipeline.aliasing import storage_sizes
from stagewire.pipeline.balance import balance
from stagewire.pipeline.boundary import backpropagate
from stagewire.pipeline.nested import take_apart_locally
from stagewire.pipeline.partition import Device, call_layers, unwrap
from stagewire.pipeline.sequence import children_of
from stagewire.pipeline.skip.store import thread


def balance_by_time(
    partitions: int,
    module: nn.Sequential,
    sample: Any,
    *,
    timeout: float = 1.0,
    device: Device | None = None,
) -> list[int]:
    """Layer counts for `partition_model` that even out the time of forward and backward.

    Measures for about `timeout` seconds on `device`, by default the current GPU or else the CPU.
    """
    _check_partitions(partitions, module)
    return _counts(_measure_times(module, sample, timeout, _choose(device)), partitions)


def balance_by_size(
    partitions: int,
    module: nn.Sequential,
    input: Any,
    *,
    chunks: int = 1,
    param_scale: float = 2.0,
    device: Device | None = None,
) -> list[int]:
    """Layer counts for `partition_model` that even out memory.

    That is the activations of one of `chunks` micro-batches of `input`, plus `param_scale` times
    the parameters: 2 covers their gradients, and 4 Adam's state as well.
    """
    _check_partitions(partitions, module)
    return _counts(_measure_sizes(module, input, chunks, param_scale, _choose(device)), partitions)


class _Trial:
    """One run of a layer, on fresh copies of a value and of the skip tensors in flight."""

    def __init__(self, layer: nn.Module, state: tuple[Any, ...], device: torch.device) -> None:
        self._layers = unwrap(layer)
        rebuild, tensors = take_apart_locally(state)
        # Cloning makes them writable, for a layer that works in place.
        self.inputs = [
            t.detach().to(device).requires_grad_(t.requires_grad).clone() for t in tensors
        ]
        self.state = rebuild(self.inputs)

    def forward(self) -> list[Tensor]:
        """Returns the tensors that the layer passes on, and leaves the next layer's `state`."""
        value, waiting = self.state
        outer, thread.store = thread.store, dict(waiting)
        try:
            self.state = call_layers(self._layers, value), thread.store
        finally:
            thread.store = outer
        stashed = [skip for key, skip in self.state[1].items() if key not in waiting]
        return take_apart_locally((self.state[0], *stashed))[1]


def _measure_times(
    module: nn.Module, sample: Any, seconds: float, device: torch.device
) -> list[int]:
    """Nanoseconds for each layer's forward and backward pass."""

    def now() -> int:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter_ns()

    def measure(layer: nn.Module, prepare: Callable[[], _Trial]) -> int:
        deadline = now() + 1e9 * seconds / len(module._modules)
        times: list[int] = []
        # The first run warms up, and noise only ever adds, so the fastest of several is the cost.
        while len(times) < 2 or now() < deadline:
            trial, start = prepare(), now()
            roots = [tensor for tensor in trial.forward() if tensor.requires_grad]
            backpropagate(roots, [torch.ones_like(root) for root in roots])
            times.append(now() - start)
        return min(times)

    return _measure_layers(module, sample, device, measure)


def _measure_sizes(
    module: nn.Module, sample: Any, chunks: int, param_scale: float, device: torch.device
) -> list[int]:
    """Bytes for each layer's weights, times `param_scale`, and one micro-batch's activations."""
    rebuild, tensors = take_apart_locally((sample,))
    (microbatch,) = rebuild(
        [tensor.chunk(chunks)[0] if tensor.ndim else tensor for tensor in tensors]
    )

    def measure(layer: nn.Module, prepare: Callable[[], _Trial]) -> int:
        trial = prepare()
        held: list[Tensor] = []

        def hold(tensor: Tensor) -> Tensor:
            held.append(tensor.detach())
            return held[-1]

        with saved_tensors_hooks(hold, lambda tensor: tensor):
            outputs = trial.forward()
        weights, buffers = (
            storage_sizes(list(layer.parameters())),
            storage_sizes(list(layer.buffers())),
        )
        activations = storage_sizes(held + outputs)
        # An input is counted as the output of the layer that made it.
        for address in (*weights, *buffers, *storage_sizes(trial.inputs)):
            activations.pop(address, None)
        scaled = int(param_scale * sum(weights.values()))
        return scaled + sum(buffers.values()) + sum(activations.values())

    return _measure_layers(module, microbatch, device, measure)


def _measure_layers(
    module: nn.Module,
    sample: Any,
    device: torch.device,
    measure: Callable[[nn.Module, Callable[[], _Trial]], int],
) -> list[int]:
    costs = []
    state: tuple[Any, ...] = (sample, {})
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
        for child in children_of(module).values():
            layer = copy.deepcopy(child).to(device).train()
            prepare = partial(_Trial, layer, state, device)
            trial = prepare()
            trial.forward()
            costs.append(measure(layer, prepare))
            state = trial.state
    return costs


def _check_partitions(partitions: int, module: nn.Module) -> None:
    layers = len(children_of(module))
    if not 1 <= partitions <= layers:
        raise ValueError(
            f"partitions must be from 1 to the model's {layers} layers, not {partitions}"
        )


def _choose(device: Device | None) -> torch.device:
    default = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.device(default if device is None else device)


def _counts(costs: Sequence[int], stages: int) -> list[int]:
    return [end - start for start, end in pairwise([0, *balance(costs, stages), len(costs)])]
