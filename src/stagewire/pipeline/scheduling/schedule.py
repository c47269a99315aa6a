"""The order in which each stage runs its passes, and the schedules that have a name.

A schedule is data: `executor` runs it and `simulator` checks it, and neither knows which one it
was given. In all of them a chunk takes micro-batches in counting order in each kind of pass, so
gradients are summed in one order, and the choice of schedule cannot change a result.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from enum import Enum
from itertools import pairwise
from typing import NamedTuple


class Pass(Enum):
    FORWARD = "F"
    BACKWARD = "B"
    """`INPUT` and `WEIGHT` at once, which costs less than one after the other."""
    INPUT = "I"
    """The gradient of the chunk's input, for which the chunk before it is waiting."""
    WEIGHT = "W"
    """The gradients of the chunk's weights, for which nobody waits."""


class Action(NamedTuple):
    kind: Pass
    chunk: int
    microbatch: int

    def __repr__(self) -> str:
        return f"{self.chunk}{self.kind.value}{self.microbatch}"


Program = tuple[Action, ...]
"""What one stage does in one step, in order."""

Schedule = tuple[Program, ...]
"""A program for each stage."""

Placement = tuple[int, ...]
"""The stage of each chunk."""

NAMES = "auto", "gpipe", "1f1b", "interleaved", "zb-h1", "zb-v"

F, B, I, W = Pass  # noqa: E741


def parse_schedule(name: str) -> str:
    """The entry of `NAMES` that the user means."""
    if not isinstance(name, str):
        raise TypeError(f"schedule must be one of {', '.join(NAMES)}, not {name!r}")
    for known in NAMES:
        if name.strip().lower().replace("_", "").replace("-", "") == known.replace("-", ""):
            return known
    raise ValueError(f"schedule must be one of {', '.join(NAMES)}, not {name!r}")


def in_rounds(stages: int, rounds: int = 1) -> Placement:
    return tuple(range(stages)) * rounds


def in_a_v(stages: int) -> Placement:
    return *range(stages), *reversed(range(stages))


def named(name: str, placement: Placement, microbatches: int) -> Schedule:
    """The schedule called `name`, on a placement that suits it."""
    stages = max(placement) + 1
    if name == "interleaved":
        return interleaved(stages, microbatches, len(placement) // stages)
    return {
        "gpipe": gpipe,
        "1f1b": one_forward_one_backward,
        "zb-h1": zero_bubble_h1,
        "zb-v": zero_bubble_v,
    }[name](stages, microbatches)


def forwards_first(actions: Iterable[Action]) -> Program:
    """Put off every backward pass until the forward passes are done, keeping the order of each.

    This cannot make a schedule deadlock: forward passes wait only for one another, and both halves
    keep an order that worked.
    """
    return tuple(sorted(actions, key=lambda action: action.kind is not F))


def count_splits(schedule: Schedule) -> int:
    return sum([action.kind is W for program in schedule for action in program])


def gpipe(stages: int, microbatches: int) -> Schedule:
    """Every forward pass, then every backward pass. Each stage holds all the micro-batches."""
    return tuple(map(forwards_first, one_forward_one_backward(stages, microbatches)))


def one_forward_one_backward(stages: int, microbatches: int) -> Schedule:
    """1F1B: fill the pipeline, then alternate, so stage `s` holds at most `stages - s` graphs.

    ```
    stage 0   F0 F1 F2 .. .. B0 F3 B1 .. B2 .. B3
    stage 1   .. F0 F1 .. B0 F2 B1 F3 B2 .. B3 ..
    stage 2   .. .. F0 B0 F1 B1 F2 B2 F3 B3 .. ..
    ```
    """
    return tuple(
        _count([(F, s)] * (stages - 1 - s) + [(F, s), (B, s)] * microbatches, microbatches)
        for s in range(stages)
    )


def interleaved(stages: int, microbatches: int, rounds: int = 2) -> Schedule:
    """1F1B over `rounds` chunks a stage, which divides the bubble by `rounds`.

    Micro-batches go round in groups. One smaller than `stages` would leave the ring part empty, so
    a remainder is spread over the other groups.
    """
    groups = max(1, microbatches // stages)
    sizes = [b - a for a, b in pairwise(microbatches * g // groups for g in range(groups + 1))]
    turns = [turn for size in sizes for turn in range(rounds) for _ in range(size)]

    def passes(stage: int) -> Iterator[tuple[Pass, int]]:
        lead = (rounds - 1) * max(sizes) + 2 * (stages - 1 - stage)
        for tick in range(len(turns) + lead):
            if tick < len(turns):
                yield F, turns[tick] * stages + stage
            if tick >= lead:
                yield B, (rounds - 1 - turns[tick - lead]) * stages + stage

    return tuple(_count(passes(stage), microbatches) for stage in range(stages))


def zero_bubble_h1(stages: int, microbatches: int) -> Schedule:
    """ZB-H1: 1F1B in which stage `s` runs `s` weight passes late, in the time it would have idled.

    ```
    stage 0   F0 F1 F2 .. .. .. B0 B0 F3 B1 B1 .. B2 B2 B3 B3
    stage 1   .. F0 F1 .. I0 F2 I1 W0 F3 I2 W1 .. I3 W2 W3 ..
    stage 2   .. .. F0 I0 F1 I1 F2 I2 W0 F3 I3 W1 W2 W3 .. ..
    ```
    """
    return tuple(
        _count(
            [(F, s)] * (stages - 1 - s)
            + [(F, s), (I, s)] * s
            + [(F, s), (I, s), (W, s)] * microbatches,
            microbatches,
        )
        for s in range(stages)
    )


def zero_bubble_v(stages: int, microbatches: int) -> Schedule:
    """ZB-V: chunks run down the stages and back up, so the first stage also begins each backward.

    Where the three kinds of pass take equally long, and there are `2 * stages - 1` micro-batches or
    more, no stage waits between its first pass and its last. Each holds what 1F1B's first does.
    """

    def passes(stage: int) -> Iterator[tuple[Pass, int]]:
        down, up = stage, 2 * stages - 1 - stage
        below = stages - stage
        yield from [(F, down)] * (2 * below - 1)
        yield from [(F, up), (F, down)] * stage
        yield from [(F, up), (I, up), (W, up)] * below
        steady = [(F, down), (I, down), (W, down), (F, up), (I, up), (W, up)]
        yield from steady * (max(microbatches, 2 * stages - 1) - stages)
        yield from [(I, down), (I, up)] * stage
        yield from [(I, down), (W, down)] * below
        yield from [(W, up), (W, down)] * stage

    return tuple(_count(passes(stage), microbatches) for stage in range(stages))


def _count(passes: Iterable[tuple[Pass, int]], microbatches: int) -> Program:
    """Give each pass its micro-batch, and drop those beyond the last."""
    program = []
    seen: Counter[tuple[Pass, int]] = Counter()
    for kind, chunk in passes:
        microbatch = seen[kind, chunk]
        seen[kind, chunk] += 1
        # The first chunk has no input gradient: its weight pass is the whole of its backward pass.
        if microbatch < microbatches and (chunk or kind is not I):
            program.append(Action(B if kind is W and not chunk else kind, chunk, microbatch))
    return tuple(program)
