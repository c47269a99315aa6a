"""Finds out, without running a model, whether a schedule finishes and what it costs.

The rules are the executor's: a send never waits, a receive does, and messages between two stages
arrive in the order in which they were sent.
"""

from collections import deque
from dataclasses import dataclass

from stagewire.pipeline.errors import PipelineError
from stagewire.pipeline.schedule import Action, Pass, Schedule


@dataclass(frozen=True)
class Simulation:
    duration: float
    bubble: float
    """The fraction of the stages' time that is spent waiting."""
    peak_microbatches: tuple[int, ...]
    """For each stage, the most micro-batches whose activations it holds at once."""


def simulate(schedule: Schedule, *, forward: float = 1.0, backward: float = 2.0) -> Simulation:
    """Play `schedule` with the given cost for each pass. Raises `PipelineError` if it is faulty."""
    _check_order(schedule)
    cost = {Pass.FORWARD: forward, Pass.BACKWARD: backward}
    waiting = [deque(program) for program in schedule]
    clocks = [0.0] * len(schedule)
    finished: dict[tuple[int, Action], float] = {}

    while any(waiting):
        progress = len(finished)
        for stage, actions in enumerate(waiting):
            while actions:
                action = actions[0]
                source = stage - 1 if action.kind is Pass.FORWARD else stage + 1
                ready = finished.get((source, action)) if 0 <= source < len(schedule) else 0.0
                if ready is None:
                    break
                clocks[stage] = max(clocks[stage], ready) + cost[action.kind]
                finished[stage, actions.popleft()] = clocks[stage]
        if len(finished) == progress:
            stuck = (f"stage {stage} at {left[0]}" for stage, left in enumerate(waiting) if left)
            raise PipelineError(f"the schedule deadlocks with {', '.join(stuck)}")

    busy = sum(cost[action.kind] for _, action in finished)
    return Simulation(
        duration=max(clocks),
        bubble=1 - busy / (max(clocks) * len(schedule)),
        peak_microbatches=tuple(_peak(schedule, stage) for stage in range(len(schedule))),
    )


def _check_order(schedule: Schedule) -> None:
    """Messages carry no micro-batch number, so every stage must take them in counting order."""
    expected = list(range(len(schedule[0]) // 2))
    for stage, program in enumerate(schedule):
        for kind in Pass:
            found = [action.microbatch for action in program if action.kind is kind]
            if found != expected:
                raise PipelineError(
                    f"stage {stage} runs {kind.name.lower()} passes {found}, not {expected}"
                )


def _peak(schedule: Schedule, stage: int) -> int:
    held = peak = 0
    for action in schedule[stage]:
        held += 1 if action.kind is Pass.FORWARD else -1
        if held < 0:
            raise PipelineError(f"stage {stage} runs {action} before its forward pass")
        peak = max(peak, held)
    return peak
