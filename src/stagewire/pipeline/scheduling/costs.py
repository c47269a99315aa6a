"""What layers are expected to cost before a real step has been timed, and what memory they may use.

Without a sample only the number of weights is known. It is turned into seconds for a typical
micro-batch, because the choices that rest on it weigh compute against fixed overheads.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Real

from stagewire.pipeline.scheduling.balance import balance
from stagewire.pipeline.scheduling.schedule import Placement
from stagewire.pipeline.scheduling.simulator import Load

# Orders of magnitude, in seconds and bytes. Timelines of real steps replace them.
_FORWARD_PER_WEIGHT = 1e-8  # A few hundred tokens on one core.
_PER_PASS = 50e-6
_PER_MESSAGE = 20e-6
_PER_BYTE = 2e-10
_TYPICAL_MESSAGE = 256 * 1024
_PER_HALF_OF_A_SPLIT = 100e-6
PER_TIED_WEIGHT = 5e-9  # Each step, a second copy has its gradient sent, added and applied.


@dataclass(frozen=True)
class Cost:
    """Of a run of layers, for one micro-batch. All but `work` are measured, so need a sample."""

    work: int
    """The number of weights that a sample meets."""
    forward: float | None = None
    backward: float | None = None
    held: int | None = None
    """Bytes of activations that are kept for the backward pass."""
    sent: int | None = None
    """Bytes of output."""

    @property
    def seconds(self) -> tuple[float, float]:
        """Of the forward and the backward pass, measured or else estimated."""
        if self.forward is not None and self.backward is not None:
            return self.forward, self.backward
        return self.work * _FORWARD_PER_WEIGHT, 2 * self.work * _FORWARD_PER_WEIGHT


def merge(costs: Sequence[Cost], cuts: Sequence[int]) -> list[Cost]:
    """The cost of each chunk, where `cuts` are the indices at which those after the first begin."""

    def total(run: Sequence[Cost]) -> Cost:
        forward = [cost.forward for cost in run if cost.forward is not None]
        backward = [cost.backward for cost in run if cost.backward is not None]
        held = [cost.held for cost in run if cost.held is not None]
        return Cost(
            sum(cost.work for cost in run),
            sum(forward) if forward else None,
            sum(backward) if backward else None,
            sum(held) if held else None,
            run[-1].sent,
        )

    return [total(costs[start:end]) for start, end in pairwise([0, *cuts, len(costs)])]


def nanoseconds(costs: Sequence[Cost]) -> list[int]:
    """Whole numbers to balance."""
    times = [round(sum(cost.seconds) * 1e9) for cost in costs]
    return times if any(times) else [1] * len(times)


def halves(backward: float) -> tuple[float, float]:
    """The expected times of the input pass and the weight pass, which both walk the graph."""
    return 0.55 * backward + _PER_HALF_OF_A_SPLIT, 0.5 * backward + _PER_HALF_OF_A_SPLIT


def whole(forward: float, input: float, weight: float) -> float:
    """The expected time of a backward pass that has only been run in halves.

    It errs low, so that a split which is in fact wasteful is soon tried whole.
    """
    both = (input + weight - 2 * _PER_HALF_OF_A_SPLIT) / 1.05
    return max(input, weight, min(both, 2 * forward))


def expect(chunks: Sequence[Cost], placement: Placement) -> list[Load]:
    """The load on each chunk, with the traffic that `placement` causes."""
    messages = [
        _PER_MESSAGE + _PER_BYTE * (_TYPICAL_MESSAGE if cost.sent is None else cost.sent)
        if here != there
        else 0.0
        for cost, (here, there) in zip(chunks, pairwise(placement), strict=False)
    ]
    loads = []
    for cost, held, before, after in zip(
        chunks, _held(chunks), [0.0, *messages], [*messages, 0.0], strict=True
    ):
        forward, backward = cost.seconds
        input, weight = halves(backward)
        extra = _PER_PASS + (before + after) / 2  # The two ends of a message share its cost.
        loads.append(Load(forward + extra, backward + extra, input + extra, weight, held, after))
    return loads


def check_memory(memory: float) -> None:
    if isinstance(memory, bool) or not isinstance(memory, Real):
        raise TypeError(f"memory must be a number, a multiple of what 1F1B holds, not {memory!r}")
    if not memory > 0:
        raise ValueError(f"memory must be positive, a multiple of what 1F1B holds, not {memory}")


def peak_of_1f1b(chunks: Sequence[Cost], stages: int, microbatches: int) -> float:
    """The most that any stage would hold under 1F1B, with `chunks` joined into one for each."""
    held = _held(chunks)
    bounds = pairwise([0, *balance(nanoseconds(chunks), stages), len(chunks)])
    return max(
        min(stages - stage, microbatches) * sum(held[start:end])
        for stage, (start, end) in enumerate(bounds)
    )


def leeway(chunks: Sequence[Cost], stages: int) -> float:
    """How far two figures for memory may differ and still count as equal.

    Weights are a rough guide to activations. A V of nearly even chunks should not lose a whole
    micro-batch to so small a difference in them.
    """
    if len(chunks) == stages or all(cost.held is not None for cost in chunks):
        return 0.0
    return sum(_held(chunks)) / len(chunks) / 2


def memory_limit(chunks: Sequence[Cost], stages: int, microbatches: int, memory: float) -> float:
    """The most that `auto` lets a stage hold, in the unit of `Load.held`."""
    return memory * peak_of_1f1b(chunks, stages, microbatches) + leeway(chunks, stages)


def _held(chunks: Sequence[Cost]) -> list[int]:
    # Never zero: even a chunk that keeps nothing has messages queueing for it.
    return [max(1, cost.work if cost.held is None else cost.held) for cost in chunks]
