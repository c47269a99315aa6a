"""Improves a schedule by small changes to one stage's program at a time.

A stage that always takes the most urgent pass cannot see that a moment's wait, or a weight pass put
off, would spare its neighbour a longer wait. Trying changes in the simulator can.
"""

from collections.abc import Sequence
from random import Random

from stagewire.pipeline.errors import PipelineError
from stagewire.pipeline.scheduling.schedule import (
    B,
    I,
    Placement,
    Program,
    Schedule,
    W,
    count_splits,
)
from stagewire.pipeline.scheduling.simulator import Load, simulate

_REACH = 3


def polish(
    schedule: Schedule, placement: Placement, loads: Sequence[Load], limit: float, effort: int
) -> Schedule:
    """A schedule that is no slower, and holds no more than `limit` or than it did.

    Most gains take several changes, so those that make no difference are kept as well.
    """
    # Of the generator's methods only this one gives the same numbers in every version of Python.
    draw = Random(0).random
    result = simulate(schedule, placement, loads)
    limits = [max(limit, peak) for peak in result.peaks]
    best, record = schedule, (result.pace, count_splits(schedule))
    passes = sum(map(len, schedule))
    for _ in range(passes and effort // passes):
        stage = int(draw() * len(schedule))
        changed = _change(schedule[stage], draw(), draw(), draw())
        other = *schedule[:stage], changed, *schedule[stage + 1 :]
        try:
            result = simulate(other, placement, loads)
        except PipelineError:
            continue
        # The same times, added in another order, may round differently.
        if result.pace <= record[0] * (1 + 1e-9) and result.peaks[stage] <= limits[stage]:
            schedule, splits = other, count_splits(other)
            if result.pace < record[0] * (1 - 1e-9) or splits < record[1]:
                best, record = other, (result.pace, splits)
    return best


def _change(program: Program, where: float, what: float, how_far: float) -> Program:
    """Split, join or move one pass, as three fractions say. The result may be faulty."""
    actions = list(program)
    index = int(where * len(actions))
    action = actions[index]
    if action.kind is B and action.chunk and what < 0.5:
        actions[index] = action._replace(kind=I)
        actions.insert(index + 1 + int(how_far * 2 * _REACH), action._replace(kind=W))
    elif action.kind in (I, W) and what < 0.35:
        actions[index] = action._replace(kind=B)
        actions.remove(action._replace(kind=W if action.kind is I else I))
    else:
        distance = int(how_far * 2 * _REACH) - _REACH
        actions.insert(max(0, index + distance + (distance >= 0)), actions.pop(index))
    return tuple(actions)
