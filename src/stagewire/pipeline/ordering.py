"""Finds a fast order of passes for chunks of uneven cost, within a limit on memory.

Named schedules assume that all chunks cost the same and that splitting a backward pass is free.
Here a step is played with the real costs, and whenever a stage is free it takes the most urgent
pass that it can. A few such policies are tried beside the named schedules, and the best is improved
one choice at a time. Effort is counted in passes played, never in seconds, so that every rank finds
the same order.
"""

from collections.abc import Iterator, Sequence
from heapq import heappop, heappush
from itertools import product
from math import inf
from typing import NamedTuple

from stagewire.pipeline.schedule import (
    Action,
    B,
    F,
    I,
    Placement,
    Schedule,
    W,
    in_a_v,
    in_rounds,
    named,
)
from stagewire.pipeline.simulator import Load, simulate

EFFORT = 20_000

# What a step must gain before it leaves a simpler order: estimates are no better than this.
_WORTH_SPLITTING = 0.01
_WORTH_REORDERING = 0.002


class Order(NamedTuple):
    name: str
    schedule: Schedule
    duration: float


class Policy(NamedTuple):
    split: frozenset[tuple[int, int]]
    """The chunks and micro-batches whose backward pass is done in two."""
    forward_first: bool
    """Whether a forward pass is more urgent than a backward pass."""
    patience: float
    """A pass gives way to a more urgent one that is due within this fraction of its own length."""


def best_order(
    placement: Placement,
    loads: Sequence[Load],
    microbatches: int,
    limit: float,
    effort: int = EFFORT,
) -> Order:
    """The fastest order found in which no stage holds more than `limit`, or one micro-batch."""
    orders = []
    for name in _names_for(placement):
        schedule = named(name, placement, microbatches)
        result = simulate(schedule, placement, loads)
        if max(result.peaks) <= limit:
            orders.append(Order(name, schedule, result.duration))

    tried: dict[Policy, Order] = {}
    tries = max(3, effort // max(1, 2 * len(placement) * microbatches))

    def duration(policy: Policy) -> float:
        if policy not in tried:
            if len(tried) >= tries:
                return inf
            tried[policy] = play(policy, placement, loads, microbatches, limit)
        return tried[policy].duration

    best = min(_openings(len(placement), max(placement) + 1, microbatches), key=duration)
    settled = False
    while not settled and len(tried) < tries:
        settled = True
        for choice in _choices(len(placement), microbatches):
            other = _change(best, choice)
            if (duration(other), len(other.split)) < (duration(best), len(best.split)):
                best, settled = other, False
    return min([*orders, *tried.values()], key=lambda order: order.duration * handicap(order))


def handicap(order: Order) -> float:
    """The factor by which `order` must beat the simplest kind, to be preferred to it."""
    splits = any(action.kind is W for program in order.schedule for action in program)
    return 1 + _WORTH_SPLITTING * splits + _WORTH_REORDERING * (order.name == "custom")


def play(
    policy: Policy, placement: Placement, loads: Sequence[Load], microbatches: int, limit: float
) -> Order:
    """The order in which stages that follow `policy` run their passes."""
    split, forward_first, patience = policy
    stages, last = max(placement) + 1, len(placement) - 1
    # Later chunks come first: their micro-batches are older, and nearer to giving memory back.
    owned: list[list[int]] = [[] for _ in range(stages)]
    for chunk in range(last, -1, -1):
        owned[placement[chunk]].append(chunk)
    activations: list[list[float]] = [[0.0] * microbatches] + [[] for _ in range(last)]
    gradients: list[list[float]] = [[] for _ in placement]
    forwards, inputs, weights = ([0] * len(placement) for _ in range(3))
    free = [max(limit, sum(loads[chunk].held for chunk in chunks)) for chunks in owned]
    clocks = [0.0] * stages
    programs: list[list[Action]] = [[] for _ in range(stages)]

    events = [(0.0, placement[0])]
    while events:
        now, stage = heappop(events)
        if now < clocks[stage]:
            continue
        ahead, back, spare = [], [], []
        room = free[stage]
        for chunk in owned[stage]:
            load, f, i, w = loads[chunk], forwards[chunk], inputs[chunk], weights[chunk]
            weight = (now, load.weight, W, chunk, w)
            if f < len(activations[chunk]):
                if load.held <= room:
                    ahead.append((activations[chunk][f], load.forward, F, chunk, f))
                elif w < i:
                    ahead.append(weight)
            if i < len(gradients[chunk]):
                if (chunk, i) in split:
                    back.append((gradients[chunk][i], load.input, I, chunk, i))
                elif w < i:  # Weights take their gradients in order, so these are in the way.
                    back.append(weight)
                else:
                    back.append((gradients[chunk][i], load.backward, B, chunk, i))
            if w < i:
                spare.append(weight)
            # Earlier chunks leave this one room for a micro-batch, so the oldest can always finish.
            if f == w < microbatches:
                room -= load.held

        start, chosen = inf, None
        for option in (ahead + back if forward_first else back + ahead) + spare:
            ready = max(now, option[0])
            if ready + patience * option[1] < start:
                start, chosen = ready, option
        if chosen is None or start > now:
            continue  # Every arrival is an event.

        _, cost, kind, chunk, microbatch = chosen
        programs[stage].append(Action(kind, chunk, microbatch))
        clocks[stage] = end = now + cost
        heappush(events, (end, stage))
        if kind is F:
            forwards[chunk] += 1
            free[stage] -= loads[chunk].held
            if chunk == last:
                gradients[chunk].append(end)
            else:
                activations[chunk + 1].append(arrival := end + loads[chunk].latency)
                heappush(events, (arrival, placement[chunk + 1]))
            continue
        if kind is not W:
            inputs[chunk] += 1
            if chunk:
                gradients[chunk - 1].append(arrival := end + loads[chunk - 1].latency)
                heappush(events, (arrival, placement[chunk - 1]))
        if kind is not I:
            weights[chunk] += 1
            free[stage] += loads[chunk].held
    return Order("custom", tuple(map(tuple, programs)), max(clocks))


def _names_for(placement: Placement) -> tuple[str, ...]:
    stages = max(placement) + 1
    if placement == in_rounds(stages):
        return "1f1b", "zb-h1"
    return ("zb-v",) if placement == in_a_v(stages) else ("interleaved",)


def _openings(chunks: int, stages: int, microbatches: int) -> Iterator[Policy]:
    """Splitting pays while the pipeline fills and drains, and seldom between."""
    ends = (0, stages), (microbatches, 0), (0, 0), (1, stages), (stages, stages), (0, 1)
    for patience, forward_first, (head, tail) in product((0.0, 0.4), (True, False), ends):
        passes = product(range(1, chunks), range(microbatches))
        split = frozenset((c, m) for c, m in passes if m < head or m >= microbatches - tail)
        yield Policy(split, forward_first, patience)


def _choices(chunks: int, microbatches: int) -> Iterator[tuple[int, int] | float]:
    yield from (0.0, 0.15, 0.4, 1.0)
    for microbatch in sorted(range(microbatches), key=lambda m: min(m, microbatches - 1 - m)):
        for chunk in range(1, chunks):
            yield chunk, microbatch


def _change(policy: Policy, choice: tuple[int, int] | float) -> Policy:
    if isinstance(choice, tuple):
        return policy._replace(split=policy.split ^ {choice})
    return policy._replace(patience=choice)
