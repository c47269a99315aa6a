"""Chooses the order of each step's passes, and improves it from the timelines of real steps.

It does no I/O and reads no clock, so ranks that feed it the same timelines stay in agreement.
Timings are noisy. An order therefore gives way only to one that would have been faster in every
step that was observed, and after the first few steps only to one that is faster by a clear margin.
"""

from collections import deque
from collections.abc import Sequence
from statistics import median_low

from stagewire.pipeline.scheduling.costs import (
    Cost,
    check_memory,
    expect,
    halves,
    memory_limit,
    whole,
)
from stagewire.pipeline.scheduling.ordering import Order, best_order, score
from stagewire.pipeline.scheduling.schedule import B, F, I, Pass, Placement, Schedule, W, named
from stagewire.pipeline.scheduling.simulator import Load
from stagewire.pipeline.scheduling.timeline import (
    Timeline,
    count_microbatches,
    latencies,
    typical_times,
)

# The first step is never observed: it allocates, connects and compiles.
_EARLY_DECISIONS = 3, 5
# Later ones come after steps 64, 256 and 1024, and every 1024 from there.
_LATE_DECISIONS = 64, 256
_PERIOD = 1024
_WINDOW = 3
_EARLY_MARGIN = 0.003
_LATE_MARGIN = 0.03


class Planner:
    def __init__(
        self, schedule: str, placement: Placement, costs: Sequence[Cost], memory: float
    ) -> None:
        """`costs` has one entry for each chunk."""
        check_memory(memory)
        self.name = schedule
        """The schedule in use. Under `auto` it goes on to say which order that chose."""
        self._asked = schedule
        self._placement = placement
        self._stages = max(placement) + 1
        self._costs = costs
        self._memory = memory
        self._loads = expect(costs, placement)
        self._orders: dict[int, Order] = {}
        self._steps = 0
        # For each step and chunk, the times of its passes and the latency to the next chunk.
        self._observed: deque[list[tuple[dict[Pass, float], float]]] = deque(maxlen=_WINDOW)
        # Each kind of pass as last seen, in multiples of the chunk's forward pass. Without this, a
        # split that proved slow would look good again as soon as it was given up.
        self._ratios: list[dict[Pass, float]] = [{} for _ in placement]

    def schedule(self, microbatches: int) -> Schedule:
        order = self._orders.get(microbatches)
        if order is None:
            order = self._orders[microbatches] = self._plan(microbatches)
        if self._asked == "auto":
            self.name = f"auto ({order.name})"
        return order.schedule

    def end_step(self) -> bool:
        """Count a step. Returns whether its timelines should be passed to `observe`."""
        self._steps += 1
        if self._asked != "auto" or self._stages == 1 or self._steps == 1:
            return False
        return any(_decides_after(self._steps + ahead) for ahead in range(_WINDOW))

    def observe(self, timelines: Sequence[Timeline]) -> None:
        """Learn from the last step's timeline on each stage."""
        microbatches = count_microbatches(timelines)
        if not microbatches:
            return
        self._observed.append(
            list(zip(typical_times(timelines), latencies(timelines), strict=True))
        )
        if _decides_after(self._steps):
            self._decide(microbatches)

    def _decide(self, microbatches: int) -> None:
        for chunk, ratios in enumerate(self._ratios):
            seen = [times for times, _ in (step[chunk] for step in self._observed) if times[F]]
            for kind in B, I, W:
                if samples := [times[kind] / times[F] for times in seen if kind in times]:
                    ratios[kind] = median_low(samples)
        steps = [[self._load(c, *chunk) for c, chunk in enumerate(step)] for step in self._observed]
        current = self._orders.get(microbatches) or self._plan(microbatches)
        self._loads = [
            Load(*map(median_low, zip(*loads, strict=True))) for loads in zip(*steps, strict=True)
        ]
        challenger = self._plan(microbatches, current)
        margin = _EARLY_MARGIN if self._steps in _EARLY_DECISIONS else _LATE_MARGIN
        if all(
            score(challenger, self._placement, loads) * (1 + margin)
            < score(current, self._placement, loads)
            for loads in steps
        ):
            self._orders = {microbatches: challenger}
        elif self._steps == _EARLY_DECISIONS[0]:
            self._orders = {microbatches: current}  # Any others were planned from guesses.

    def _plan(self, microbatches: int, *known: Order) -> Order:
        if self._asked != "auto":
            return Order(self._asked, named(self._asked, self._placement, microbatches))
        limit = memory_limit(self._costs, self._stages, max(1, microbatches), self._memory)
        return best_order(self._placement, self._loads, microbatches, limit, known)

    def _load(self, chunk: int, times: dict[Pass, float], latency: float) -> Load:
        """In any one step, a chunk may have run its backward passes all whole, or all split."""
        times = {kind: times[F] * ratio for kind, ratio in self._ratios[chunk].items()} | times
        input, weight = (times[I], times[W]) if I in times else halves(times[B])
        backward = times[B] if B in times else whole(times[F], input, weight)
        # Noise must not make splitting look like a saving in itself.
        weight = max(weight, backward - input)
        return Load(times[F], backward, input, weight, self._loads[chunk].held, latency)


def _decides_after(step: int) -> bool:
    return step in _EARLY_DECISIONS or step in _LATE_DECISIONS or step % _PERIOD == 0
