"""Where to cut a row of layers so that no stage keeps the others waiting.

Costs are integers. Estimated ones let every rank of a `Pipeline` reach the same answer on its own;
measured ones serve a `Pipe`, which has only one process.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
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
    prefix = [0, *accumulate(costs)]

    def fits(bound: int) -> bool:
        end = 0
        for _ in range(stages):
            end = bisect_right(prefix, prefix[end] + bound) - 1
        return end == len(costs)

    slowest = bisect_left(range(prefix[-1]), True, key=fits)
    # Many splits share that slowest stage. The most even one leaves a stage without weights, which
    # optimizers dislike, only where it must. For each number of leading layers, a row has the least
    # sum of squares over the stages so far, and minus the start of the last of them: ties go to the
    # later cut, which keeps an activation with the layer that feeds it.
    rows = [{0: (0, 0)}]
    for left in reversed(range(stages)):
        row: dict[int, tuple[int, int]] = {}
        for start, (before, _) in rows[-1].items():
            reach = min(bisect_right(prefix, prefix[start] + slowest) - 1, len(costs) - left)
            for end in range(start + 1, reach + 1):
                if prefix[-1] - prefix[end] <= left * slowest:
                    option = before + (prefix[end] - prefix[start]) ** 2, -start
                    row[end] = min(option, row.get(end, option))
        rows.append(row)
    cuts = [len(costs)]
    for row in reversed(rows[2:]):
        cuts.append(-row[cuts[-1]][1])
    return cuts[:0:-1]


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
