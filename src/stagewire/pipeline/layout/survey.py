"""Runs a model on a sample, to see in which order it uses its layers and what each costs.

It leaves no trace on the model, and holds one layer's graph at a time. Weights are on the device
only while their layer runs, with random values if they are meta tensors.
"""

import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from stagewire.pipeline.aliasing import alias, storage_sizes
from stagewire.pipeline.costs import Cost
from stagewire.pipeline.interception import (
    Function,
    active_modes,
    checkpoint_region,
    intercepting_layers,
    set_modes,
)
from stagewire.pipeline.layout.layers import Use, estimate_cost
from stagewire.pipeline.metadata import FORM, HISTORY, PLACE, without_templates
from stagewire.pipeline.microbatch import Batch
from stagewire.pipeline.nested import flatten
from stagewire.pipeline.randomness import own_python_numbers, own_random_numbers, restart_at
from stagewire.pipeline.reach import Reach
from stagewire.pipeline.snapshot import LayerState

_RUNS = 5
_ENOUGH_SECONDS = 2.0


class Sighting(NamedTuple):
    name: str
    cost: Cost | None
    """None for a use of a weight."""
    is_tangled: bool = True


def survey(
    model: nn.Module, uses: Iterable[Use], sample: Batch, device: torch.device
) -> list[Sighting]:
    """Each call of one of the layers in `uses`, and each use of their weights from outside them."""
    names = {use.layer: use.name for use in reversed([*uses]) if use.layer is not None}
    runs: list[list[Sighting]] = []
    deadline = time.perf_counter() + _ENOUGH_SECONDS
    # The first run warms up, and noise only ever adds, so the fastest of several is the cost.
    while len(runs) < 2 or (len(runs) < _RUNS and time.perf_counter() < deadline):
        with ExitStack() as undo:
            undo.enter_context(own_random_numbers(device))
            undo.enter_context(own_python_numbers())
            restart_at(0, device)
            LayerState([*model.modules()]).restore(undo)
            # A table that a layer builds on first use might be made from stand-in weights.
            undo.callback(_revert, Reach.of_attributes(model.modules()))
            call, run = next(sample.calls()), _Run(model, names, device)
            with torch.enable_grad(), intercepting_layers(names, run.call), run:
                model(*call.args, **call.keywords or {})
        runs.append(run.finish())
    alike = [run for run in runs if [s.name for s in run] == [s.name for s in runs[-1]]]
    return [
        min(column, key=lambda entry: sum(entry.cost.seconds) if entry.cost else 0)
        for column in zip(*alike, strict=True)
    ]


def _revert(reach: Reach) -> None:
    with ExitStack() as undo:
        reach.revert(undo, keep_flags=True)


class _Run(TorchFunctionMode):
    def __init__(self, model: nn.Module, names: dict[nn.Module, str], device: torch.device) -> None:
        super().__init__()
        self._names = names
        self._all = {id(t): name for name, t in (*model.named_parameters(), *model.named_buffers())}
        owned = (id(t) for layer in names for t in (*layer.parameters(), *layer.buffers()))
        self._weights = {key: self._all[key] for key in owned}
        self._like = torch.empty(0, device=device)
        self._found: list[Sighting] = []
        self._glue: dict[int, float] = defaultdict(float)  # By the layer's call that came before.
        self._latest = 0
        self._in_layer = False
        self._region: object = None

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in PLACE:
            return func(self._like if self._is_away(args[0]) else args[0])
        if func in FORM or func in HISTORY:
            return func(*args, **kwargs or {})
        args = without_templates(func, args, lambda value: id(value) in self._weights, self._like)
        operands = flatten([args, [*(kwargs or {}).values()]])
        self._found += [
            Sighting(self._weights[id(o)], None) for o in operands if id(o) in self._weights
        ]
        if any(isinstance(operand, Tensor) and self._is_away(operand) for operand in operands):
            args, kwargs = tree_map_only(Tensor, self._with_values, (args, kwargs))
        start = self._now()
        result = func(*args, **kwargs or {})
        self._glue[self._latest] += self._now() - start
        return result

    def call(self, layer: nn.Module, run: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._in_layer:
            return run(*args, **kwargs)
        modes, self._in_layer = active_modes(), True
        set_modes([mode for mode in modes if mode is not self])
        try:
            output, cost = self._measure(layer, args, kwargs)
            self._latest = len(self._found)
            # No cut may fall inside one call of torch's checkpoint.
            region, self._region = self._region, checkpoint_region()
            is_tangled = region is not None and region is self._region
            self._found.append(Sighting(self._names[layer], cost, is_tangled))
            return tree_map_only(Tensor, _cut_from_graph, output)
        finally:
            self._in_layer = False
            set_modes(modes)

    def finish(self) -> list[Sighting]:
        """Code between layers, such as the loss, is charged to the layer before it."""
        for place, extra in self._glue.items():
            if self._found and (cost := self._found[place].cost) is not None:
                forward, backward = (seconds + extra for seconds in cost.seconds)
                cost = replace(cost, forward=forward, backward=backward)
                self._found[place] = self._found[place]._replace(cost=cost)
        return self._found

    def _measure(self, layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Cost]:
        weights = {
            name: self._with_values(tensor).detach().requires_grad_(tensor.requires_grad)
            for name, tensor in (*layer.named_parameters(), *layer.named_buffers())
        }
        inputs = [*_tensors((args, kwargs)), *weights.values()]
        saved: list[Tensor] = []

        def save(tensor: Tensor) -> Tensor:
            saved.append(tensor.detach())
            return saved[-1]

        start = self._now()
        with saved_tensors_hooks(save, lambda tensor: tensor):
            output = torch.func.functional_call(layer, weights, tuple(args), kwargs)
        middle = self._now()
        roots = [tensor for tensor in _tensors(output) if tensor.grad_fn is not None]
        leaves = [tensor for tensor in inputs if tensor.requires_grad]
        if roots and leaves:
            seeds = [torch.ones_like(root) for root in roots]
            torch.autograd.grad(roots, leaves, seeds, retain_graph=True, allow_unused=True)
        end = self._now()

        held = storage_sizes(saved)
        for address in storage_sizes([*weights.values()]):
            held.pop(address, None)
        sent = sum(storage_sizes(_tensors(output)).values())
        # A cache that the layer wrote to keeps its graph alive, and with that all of these.
        for tensor in (*saved, *weights.values()):
            if tensor.layout is torch.strided:
                tensor.data = tensor.new_empty(0)
        return output, Cost(
            estimate_cost(layer), middle - start, end - middle, sum(held.values()), sent
        )

    def _is_away(self, tensor: Tensor) -> bool:
        """Whether it is a weight, or made from one, that is not on the device yet."""
        return tensor.is_meta or (id(tensor) in self._all and tensor.device != self._like.device)

    def _now(self) -> float:
        if self._like.is_cuda:
            torch.cuda.synchronize(self._like.device)
        return time.perf_counter()

    def _with_values(self, tensor: Tensor) -> Tensor:
        if not tensor.is_meta:
            return tensor.to(self._like.device) if self._is_away(tensor) else tensor
        made = torch.zeros_like(tensor, device=self._like.device)
        return made.uniform_(0.001, 0.02) if made.is_floating_point() else made


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _cut_from_graph(tensor: Tensor) -> Tensor:
    return alias(tensor.detach().requires_grad_()) if tensor.grad_fn is not None else tensor
