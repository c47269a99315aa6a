"""The order in which each stage runs its forward and backward passes.

A schedule is data: `executor` runs it and `simulator` checks it, and neither knows which one it
was given.
"""

from collections.abc import Iterable
from enum import Enum
from functools import lru_cache
from typing import NamedTuple


class Pass(Enum):
    FORWARD = "F"
    BACKWARD = "B"


class Action(NamedTuple):
    kind: Pass
    microbatch: int

    def __repr__(self) -> str:
        return f"{self.kind.value}{self.microbatch}"


Program = tuple[Action, ...]
"""What one stage does in one step, in order."""

Schedule = tuple[Program, ...]
"""A program for each stage."""


@lru_cache(maxsize=64)
def one_forward_one_backward(stages: int, microbatches: int) -> Schedule:
    """1F1B: fill the pipeline, then alternate, so stage `s` holds at most `stages - s` graphs.

    ```
    stage 0   F0 F1 F2 .. .. B0 F3 B1 .. B2 .. B3
    stage 1   .. F0 F1 .. B0 F2 B1 F3 B2 .. B3 ..
    stage 2   .. .. F0 B0 F1 B1 F2 B2 F3 B3 .. ..
    ```
    """

    def program(lead: int) -> Iterable[Action]:
        for tick in range(microbatches + lead):
            if tick < microbatches:
                yield Action(Pass.FORWARD, tick)
            if tick >= lead:
                yield Action(Pass.BACKWARD, tick - lead)

    return tuple(tuple(program(lead=stages - 1 - stage)) for stage in range(stages))


def forwards_first(actions: Iterable[Action]) -> Program:
    """Put off every backward pass until the forward passes are done, keeping the order of each."""
    return tuple(sorted(actions, key=lambda action: action.kind is Pass.BACKWARD))
