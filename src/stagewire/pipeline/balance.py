"""Where to cut a row of layers so that no stage keeps the others waiting.

Costs are integers, so that every rank of a `Pipeline` reaches the same answer on its own.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate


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
