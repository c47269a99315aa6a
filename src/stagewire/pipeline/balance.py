"""Where to cut a row of layers so that no stage keeps the others waiting.

Costs are integers and nothing is measured, so every rank reaches the same answer on its own.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from math import inf

from torch import nn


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
