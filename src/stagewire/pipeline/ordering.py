"""Searches for a fast order of passes for chunks of uneven cost, within a limit on memory.

Named schedules assume that all chunks cost the same and that splitting a backward pass is free.
They compete here with what a few policies make of the real costs, and the winner is polished.
Effort is counted in passes played, never in seconds, so that every rank finds the same order.
"""

from collections.abc import Iterator, Sequence
from itertools import islice, product
from typing import NamedTuple

from stagewire.pipeline.policy import Policy, play
from stagewire.pipeline.polishing import polish
from stagewire.pipeline.schedule import (
    Placement,
    Schedule,
    count_splits,
    in_a_v,
    in_rounds,
    named,
)
from stagewire.pipeline.simulator import Load, simulate

# A pass is played in a microsecond or two, so a search takes a fraction of the step that it plans.
# Every restart pays for several.
_EFFORT_PER_SECOND = 120_000
_LEAST_EFFORT = 1_000
MOST_EFFORT = 150_000

# What a step must gain before it leaves a simpler order: estimates are no better than this.
_WORTH_SPLITTING = 0.005
_WORTH_REORDERING = 0.002
# Passes vary by about this much. An order with no slack for that is slower than it looks.
_JITTER = 0.03


class Order(NamedTuple):
    name: str
    schedule: Schedule


def best_order(
    placement: Placement,
    loads: Sequence[Load],
    microbatches: int,
    limit: float,
    known: Sequence[Order] = (),
    most_effort: int = MOST_EFFORT,
) -> Order:
    """The best order found in which no stage holds more than `limit`, or one micro-batch.

    The `known` orders, which must fit, take part too.
    """
    stages = max(placement) + 1
    seconds = microbatches * sum(load.forward + load.backward for load in loads) / stages
    effort = int(min(most_effort, max(_LEAST_EFFORT, seconds * _EFFORT_PER_SECOND)))
    passes = max(1, 2 * len(placement) * microbatches)

    orders = [Order(name, named(name, placement, microbatches)) for name in _names_for(placement)]
    orders = [o for o in orders if max(simulate(o.schedule, placement, loads).peaks) <= limit]
    cushioned = _cushion(loads, placement)
    played = _best_played(placement, cushioned, microbatches, limit, max(2, effort // passes // 3))
    orders += [*known, Order("custom", played)]
    best = min(orders, key=lambda order: score(order, placement, loads))
    if effort < passes**2 // 4:
        return best  # Too few changes to come upon one that matters.
    polished = Order("custom", polish(best.schedule, placement, cushioned, limit, effort * 2 // 3))
    return min(best, polished, key=lambda order: score(order, placement, loads))


def score(order: Order, placement: Placement, loads: Sequence[Load]) -> float:
    """The time of a step, made a little worse for all that is less than plain about `order`."""
    splits = count_splits(order.schedule)
    share = splits and 1 + 3 * splits / sum(map(len, order.schedule))
    handicap = 1 + _WORTH_SPLITTING * share + _WORTH_REORDERING * (order.name == "custom")
    return simulate(order.schedule, placement, _cushion(loads, placement)).pace * handicap


def _cushion(loads: Sequence[Load], placement: Placement) -> list[Load]:
    return [
        load._replace(latency=load.latency + _JITTER * load.forward * (here != there))
        for load, here, there in zip(loads, placement, placement[1:] + placement[-1:], strict=True)
    ]


def _best_played(
    placement: Placement, loads: Sequence[Load], microbatches: int, limit: float, tries: int
) -> Schedule:
    """Take the best of some likely policies, and change one choice at a time while that helps."""
    tried: dict[Policy, tuple[float, Schedule]] = {}

    def rank(policy: Policy) -> tuple[float, int]:
        if policy not in tried:
            tried[policy] = play(policy, placement, loads, microbatches, limit)
        return tried[policy][0], len(policy.split)

    openings = _openings(len(placement), max(placement) + 1, microbatches)
    best, before = min(islice(openings, tries), key=rank), None
    while best != before:
        before = best
        for choice in _choices(len(placement), microbatches):
            if len(tried) < tries:
                best = min(best, _change(best, choice), key=rank)
    return tried[best][1]


def _names_for(placement: Placement) -> tuple[str, ...]:
    stages = max(placement) + 1
    if placement == in_rounds(stages):
        return "1f1b", "zb-h1"
    return ("zb-v",) if placement == in_a_v(stages) else ("interleaved",)


def _openings(chunks: int, stages: int, microbatches: int) -> Iterator[Policy]:
    """Splitting pays while the pipeline fills and drains, and seldom between."""
    ends = (microbatches, 0), (0, 1), (stages, stages), (1, stages), (0, stages), (0, 0)
    for (head, tail), forward_first in product(ends, (True, False)):
        passes = product(range(1, chunks), range(microbatches))
        split = frozenset((c, m) for c, m in passes if m < head or m >= microbatches - tail)
        yield Policy(split, forward_first, 0.0)


def _choices(chunks: int, microbatches: int) -> Iterator[tuple[int, int] | float]:
    yield from (0.0, 0.1, 0.25, 0.5)
    for microbatch in sorted(range(microbatches), key=lambda m: min(m, microbatches - 1 - m)):
        for chunk in range(1, chunks):
            yield chunk, microbatch


def _change(policy: Policy, choice: tuple[int, int] | float) -> Policy:
    if isinstance(choice, tuple):
        return policy._replace(split=policy.split ^ {choice})
    return policy._replace(patience=choice)
