"""Where to cut a row of layers so that no stage keeps the others waiting.

Costs are integers. Estimated ones let every rank of a `Pipeline` reach the same answer on its own;
measured ones serve a `Pipe`, which has only one process.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from math import inf
from typing import Any

import torch
from torch import nn

from stagewire.pipeline.partition import Device
from stagewire.pipeline.profiling import measure_sizes, measure_times
from stagewire.pipeline.sequence import children_of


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
    return _counts(measure_times(module, sample, timeout, _choose(device)), partitions)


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
    return _counts(measure_sizes(module, input, chunks, param_scale, _choose(device)), partitions)


def estimate_cost(layer: nn.Module) -> int:
    """Work per sample, taken to be the number of weights that the sample meets."""
    cost = 0
    for module in layer.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            cost += module.embedding_dim  # A look-up reads one row, however long the table is.
        else:
            cost += sum(parameter.numel() for parameter in module.parameters(recurse=False))
    return cost


def balance(costs: Sequence[int], stages: int) -> list[int]:
    """The index at which each stage after the first begins. No stage is left without a layer."""
    slowest, _ = _best_cuts(costs, stages, max)
    # Many splits share that slowest stage. The most even one leaves a stage without weights, which
    # optimizers dislike, only where it must.
    _, cuts = _best_cuts(
        costs, stages, lambda before, cost: before + cost**2 if cost <= slowest else inf
    )
    return cuts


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


def _best_cuts(
    costs: Sequence[int], stages: int, extend: Callable[[float, int], float]
) -> tuple[float, list[int]]:
    """The split with the lowest score, where `extend` adds one stage's cost to a score."""
    prefix = [0, *accumulate(costs)]
    # For each number of leading layers, their best split into the stages placed so far.
    best: dict[int, tuple[float, list[int]]] = {0: (0, [])}
    for placed in range(1, stages + 1):
        previous, best = best, {}
        for end in range(placed, len(costs) - (stages - placed) + 1):
            # Ties go to the later cut, which keeps an activation with the layer that feeds it.
            score, back = min(
                (extend(before, prefix[end] - prefix[start]), -start)
                for start, (before, _) in previous.items()
                if start < end
            )
            best[end] = score, [*previous[-back][1], -back]
    score, starts = best[len(costs)]
    return score, starts[1:]
