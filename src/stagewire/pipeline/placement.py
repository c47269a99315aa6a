"""Where to cut a model, and which stage gets each chunk.

This is decided once, since weights and optimizer state stay where they are put. One chunk a stage
has the least traffic and overhead. A V, in which each stage has two, halves the time that the
pipeline takes to fill, and is chosen where simulation shows that to be worth more.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate
from math import inf

from stagewire.pipeline.balance import balance
from stagewire.pipeline.costs import (
    PER_TIED_WEIGHT,
    Cost,
    check_memory,
    expect,
    leeway,
    memory_limit,
    merge,
    nanoseconds,
    peak_of_1f1b,
)
from stagewire.pipeline.ordering import MOST_EFFORT, best_order
from stagewire.pipeline.schedule import Placement, in_a_v, in_rounds, named
from stagewire.pipeline.simulator import simulate

# Simulation knows too little of traffic and of the code between layers to be trusted for less.
_WORTH_A_V = 0.018
_WORTH_AN_UNEVEN_CUT = 0.01
# In passes played: for the order of one candidate, and for all the candidates of one placement.
_EFFORT_OF_ONE = 8_000
_EFFORT_OF_ALL = 160_000
_EFFORT_PER_NANOSECOND = 0.001  # Of a step: a tiny model is not worth a search.


def place(schedule: str, stages: int, chunks: int) -> Placement:
    """The placement for a split that the user chose."""
    rounds, rest = divmod(chunks, stages)
    if rounds and not rest:
        if rounds == 2 and schedule in ("auto", "zb-v"):
            return in_a_v(stages)
        if schedule in ("auto", *(("interleaved",) if rounds > 1 else ("gpipe", "1f1b", "zb-h1"))):
            return in_rounds(stages, rounds)
    wanted = {
        "auto": f"{stages - 1} (or {2 * stages - 1}, for two chunks a stage)",
        "interleaved": f"{2 * stages - 1} (or {3 * stages - 1}, and so on)",
        "zb-v": f"{2 * stages - 1}",
    }.get(schedule, f"{stages - 1}")
    raise ValueError(
        f"split makes {chunks} chunks, which schedule={schedule!r} cannot place on {stages} "
        f"stages: name the first layer of each chunk after the first, {wanted} in all"
    )


def arrange(
    costs: Sequence[Cost],
    stages: int,
    schedule: str,
    microbatches: int,
    memory: float,
    tied: int = 0,
) -> tuple[list[int], Placement]:
    """The index in `costs` at which each chunk after the first begins, and the chunks' stages.

    `tied` counts the trained weights that the model's two ends share. A V keeps one copy of them.
    """
    check_memory(memory)
    chunks = 2 * stages if schedule in ("interleaved", "zb-v") else stages
    if len(costs) < stages:
        raise ValueError(
            f"a model of {len(costs)} layers cannot fill {stages} stages: start fewer processes"
        )
    if len(costs) < chunks:
        raise ValueError(
            f"schedule={schedule!r} needs {chunks} layers for {stages} stages, and the model has "
            f"{len(costs)}: leave schedule at 'auto'"
        )
    placement = place(schedule, stages, chunks)
    duration, cuts = best_cuts(costs, placement, schedule, microbatches, memory)
    if schedule == "auto" and stages > 1 and len(costs) >= 2 * stages:
        in_two, v_cuts = best_cuts(costs, in_a_v(stages), schedule, microbatches, memory)
        if in_two * (1 + _WORTH_A_V) < duration + tied * PER_TIED_WEIGHT:
            return v_cuts, in_a_v(stages)
    return cuts, placement


def predict(
    chunks: Sequence[Cost],
    placement: Placement,
    schedule: str,
    microbatches: int,
    memory: float,
    effort: int = MOST_EFFORT,
) -> float:
    """How long a step would take, in seconds."""
    loads = expect(chunks, placement)
    if schedule == "auto":
        limit = memory_limit(chunks, max(placement) + 1, microbatches, memory)
        order = best_order(placement, loads, microbatches, limit, most_effort=effort).schedule
    else:
        order = named(schedule, placement, microbatches)
    return simulate(order, placement, loads).duration


def best_cuts(
    costs: Sequence[Cost], placement: Placement, schedule: str, microbatches: int, memory: float
) -> tuple[float, list[int]]:
    """The shortest step found for `placement`, and its cuts.

    The search begins with even stages, and moves one cut at a time while the step gets shorter.
    """
    stages, times = max(placement) + 1, nanoseconds(costs)
    peak = peak_of_1f1b(costs, stages, microbatches)
    effort = min(_EFFORT_OF_ALL, sum(times) * microbatches / stages * _EFFORT_PER_NANOSECOND)
    tries = effort // max(_EFFORT_OF_ONE, 30 * len(placement) * microbatches)

    @cache
    def duration(cuts: tuple[int, ...]) -> float:
        chunks = merge(costs, cuts)
        # The planner works out its limit from the chunks, so uneven ones would raise it.
        if schedule == "auto" and (
            peak_of_1f1b(chunks, stages, microbatches) > peak + leeway(chunks, stages)
            and len(chunks) > stages
        ):
            return inf
        return predict(chunks, placement, schedule, microbatches, memory, _EFFORT_OF_ONE)

    starts = [tuple(balance(times, len(placement)))]
    if placement == in_a_v(stages):
        starts.append(_fold(times, stages))
    best, before = min(starts, key=duration), None
    while best != before:
        before = best
        for cuts in _nudged(best, times):
            if duration.cache_info().currsize >= tries:
                break
            if duration(cuts) * (1 + _WORTH_AN_UNEVEN_CUT) < duration(best):
                best = cuts
                break
    if duration(best) == inf or not tries:
        return duration(best), list(best)
    return predict(merge(costs, best), placement, schedule, microbatches, memory), list(best)


def _fold(times: Sequence[int], stages: int) -> tuple[int, ...]:
    """Cuts for a V. From the outside in, each stage takes its share of what is left off both ends.

    Even chunks would not do: the stage with a heavy head must get less of the model's beginning.
    """
    prefix = [0, *accumulate(times)]
    low, high = 0, len(times)
    cuts = []
    for left in range(stages, 1, -1):
        share = (prefix[high] - prefix[low]) / left
        inner = 2 * (left - 1)
        options = []
        for a in range(low + 1, high - inner):
            front = prefix[a] - prefix[low]
            near = bisect_left(prefix, prefix[high] - (share - front))
            for b in {min(max(b, a + inner), high - 1) for b in (near - 1, near)}:
                back = prefix[high] - prefix[b]
                options.append((abs(front + back - share) + abs(front - back) / 8, -a, b))
        _, a, high = min(options)
        low = -a
        cuts += [low, high]
    return tuple(sorted([*cuts, low + balance(times[low:high], 2)[0]]))


def _nudged(cuts: tuple[int, ...], times: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """`cuts` with one of them moved past the nearest layer that costs anything."""
    bounds = [0, *cuts, len(times)]
    for index, (low, high) in enumerate(zip(bounds, bounds[2:], strict=False)):
        cut = cuts[index]
        earlier = (c for c in range(cut - 1, low, -1) if times[c])
        later = (c for c in range(cut + 1, high) if times[c] and any(times[cut:c]))
        for moved in next(earlier, None), next(later, None):
            if moved is not None:
                yield *cuts[:index], moved, *cuts[index + 1 :]
