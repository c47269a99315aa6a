"""Finds out, without running a model, whether a schedule finishes and what it costs.

The rules are the executor's: a send never waits, a receive does, and each chunk has an ordered
stream of its own in each direction.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import sub
from typing import NamedTuple

from stagewire.pipeline.errors import PipelineError
from stagewire.pipeline.scheduling.schedule import Action, B, F, I, Placement, Schedule, W


class Load(NamedTuple):
    """What one micro-batch asks of one chunk. A pass's time includes sending and receiving."""

    forward: float = 1.0
    backward: float = 2.0
    input: float = 1.0
    weight: float = 1.0
    held: int = 1
    """The memory that it takes from the forward pass until the weights have their gradients."""
    latency: float = 0.0
    """How long a message is under way between this chunk and the next, in either direction."""


@dataclass(frozen=True)
class Simulation:
    duration: float
    bubble: float
    """The fraction of the stages' time that is spent waiting."""
    peaks: tuple[int, ...]
    """For each stage, the most that it holds at once."""
    period: float
    """The longest that a stage takes from its first pass to its last. Steps follow one another at
    this interval unless something between them, such as clipping, makes the stages wait."""

    @property
    def pace(self) -> float:
        """What an order is judged by, since either kind of training loop is as likely."""
        return (self.duration + self.period) / 2


def simulate(
    schedule: Schedule, placement: Placement, loads: Sequence[Load] | None = None
) -> Simulation:
    """Play `schedule`. Raises `PipelineError` if it is faulty."""
    loads = loads or [Load()] * len(placement)
    peaks = _check(schedule, placement, loads)
    last = len(placement) - 1
    # When each micro-batch's activations, and its gradients, reach each chunk.
    activations: list[list[float]] = [[] for _ in placement]
    gradients: list[list[float]] = [[] for _ in placement]
    clocks = [0.0] * len(schedule)
    positions = [0] * len(schedule)
    busy = 0.0

    runnable = set(range(len(schedule)))
    while runnable:
        stage = runnable.pop()
        program, position, clock = schedule[stage], positions[stage], clocks[stage]
        while position < len(program):
            kind, chunk, microbatch = program[position]
            load = loads[chunk]
            if kind is not W and chunk != (0 if kind is F else last):
                arrivals = (activations if kind is F else gradients)[chunk]
                if microbatch >= len(arrivals):
                    break
                clock = max(clock, arrivals[microbatch])
            if kind is F:
                clock += (cost := load.forward)
                if chunk < last:
                    activations[chunk + 1].append(clock + load.latency)
                    runnable.add(placement[chunk + 1])
            elif kind is W:
                clock += (cost := load.weight)
            else:
                clock += (cost := load.backward if kind is B else load.input)
                if chunk:
                    gradients[chunk - 1].append(clock + loads[chunk - 1].latency)
                    runnable.add(placement[chunk - 1])
            busy += cost
            position += 1
        positions[stage], clocks[stage] = position, clock

    stuck = [
        f"stage {stage} at {program[position]}"
        for stage, (program, position) in enumerate(zip(schedule, positions, strict=True))
        if position < len(program)
    ]
    if stuck:
        raise PipelineError(f"the schedule deadlocks with {', '.join(stuck)}")
    duration = max(clocks)
    bubble = 1 - busy / (duration * len(schedule)) if duration else 0.0
    # A stage's first pass starts as soon as its input has come.
    starts = [sum(activations[program[0].chunk][:1]) if program else 0.0 for program in schedule]
    return Simulation(duration, bubble, peaks, max(map(sub, clocks, starts)))


def _check(schedule: Schedule, placement: Placement, loads: Sequence[Load]) -> tuple[int, ...]:
    """Check that every pass runs once, where and when it may. Returns each stage's peak memory."""
    forwards, inputs, weights = ([0] * len(placement) for _ in range(3))
    peaks = []
    for stage, program in enumerate(schedule):
        held = peak = 0
        for action in program:
            kind, chunk, microbatch = action
            if placement[chunk] != stage:
                raise _fault(stage, action, f"but stage {placement[chunk]} has that chunk")
            if kind is F:
                if microbatch != forwards[chunk]:
                    raise _fault(stage, action, "out of order")
                forwards[chunk] += 1
                held += loads[chunk].held
                peak = max(peak, held)
                continue
            if kind is not W:
                if microbatch != inputs[chunk]:
                    raise _fault(stage, action, "out of order")
                if microbatch >= forwards[chunk]:
                    raise _fault(stage, action, "before its forward pass")
                if kind is I and not chunk:
                    raise _fault(stage, action, "but the first chunk has no input gradient")
                inputs[chunk] += 1
            if kind is not I:
                if microbatch != weights[chunk]:
                    raise _fault(stage, action, "out of order")
                if microbatch >= inputs[chunk]:
                    raise _fault(stage, action, "before its input pass")
                weights[chunk] += 1
                held -= loads[chunk].held
        peaks.append(peak)
    microbatches = max(forwards)
    for chunk, finished in enumerate(weights):
        if finished < microbatches:
            raise PipelineError(f"chunk {chunk} never finishes micro-batch {finished}")
    return tuple(peaks)


def _fault(stage: int, action: Action, problem: str) -> PipelineError:
    return PipelineError(f"stage {stage} runs {action} {problem}")
