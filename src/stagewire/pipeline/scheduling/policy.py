"""Turns a rule for what a stage does next into a schedule, by playing a step with real costs.

Whenever a stage is free it takes the most urgent pass whose input has come and that fits in its
memory. What comes out cannot deadlock, since it has just been played to the end.
"""

from collections.abc import Sequence
from heapq import heappop, heappush
from math import inf
from typing import NamedTuple

from stagewire.pipeline.scheduling.schedule import Action, B, F, I, Placement, Schedule, W
from stagewire.pipeline.scheduling.simulator import Load


class Policy(NamedTuple):
    split: frozenset[tuple[int, int]]
    """The chunks and micro-batches whose backward pass is done in two."""
    forward_first: bool
    """Whether a forward pass is more urgent than a backward pass."""
    patience: float
    """A pass gives way to a more urgent one that is due within this fraction of its own length."""


def play(
    policy: Policy, placement: Placement, loads: Sequence[Load], microbatches: int, limit: float
) -> tuple[float, Schedule]:
    """How long the step takes, and its order. A stage holds at most `limit`, or one micro-batch."""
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
    return max(clocks), tuple(map(tuple, programs))
