"""Chooses the order of each step's passes, and improves it from the timelines of real steps.

It does no I/O and reads no clock, so ranks that feed it the same timelines stay in agreement.
Timings are noisy. An order therefore gives way only to one that would have been faster in every
step that was observed, and after the first few steps only to one that is faster by a clear margin.
"""

from collections import deque
from collections.abc import Sequence
from statistics import median_low

from stagewire.pipeline.costs import Cost, check_memory, expect, halves, memory_limit, whole
from stagewire.pipeline.ordering import Order, best_order, handicap
from stagewire.pipeline.schedule import B, F, I, Placement, Schedule, W, named
from stagewire.pipeline.simulator import Load, simulate
from stagewire.pipeline.timeline import Timeline, count_microbatches, latencies, typical_times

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
        self._observed: deque[list[Load]] = deque(maxlen=_WINDOW)
        # The latest measure of a chunk's input and weight passes, in multiples of its forward pass.
        self._halves: dict[int, tuple[float, float]] = {}

    def schedule(self, microbatches: int) -> Schedule:
        order = self._orders.get(microbatches)
        if order is None:
            order = self._orders[microbatches] = self._plan(self._loads, microbatches)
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
        self._observed.append(self._measure(timelines))
        if not _decides_after(self._steps):
            return
        loads = [
            Load(*map(median_low, zip(*samples, strict=True)))
            for samples in zip(*self._observed, strict=True)
        ]
        current = self._orders.get(microbatches) or self._plan(self._loads, microbatches)
        challenger = self._plan(loads, microbatches)
        margin = _EARLY_MARGIN if self._steps in _EARLY_DECISIONS else _LATE_MARGIN
        if all(
            self._score(challenger, sample) * (1 + margin) < self._score(current, sample)
            for sample in self._observed
        ):
            self._orders = {microbatches: challenger}
        elif self._steps == _EARLY_DECISIONS[0]:
            self._orders = {microbatches: current}  # Any others were planned from guesses.
        self._loads = loads

    def _plan(self, loads: Sequence[Load], microbatches: int) -> Order:
        if self._asked != "auto":
            return Order(self._asked, named(self._asked, self._placement, microbatches), 0.0)
        limit = memory_limit(self._costs, self._stages, max(1, microbatches), self._memory)
        return best_order(self._placement, loads, microbatches, limit)

    def _score(self, order: Order, loads: Sequence[Load]) -> float:
        return simulate(order.schedule, self._placement, loads).duration * handicap(order)

    def _measure(self, timelines: Sequence[Timeline]) -> list[Load]:
        """One step's loads. A chunk may have run its backward passes all whole, or all split."""
        loads = []
        for chunk, (times, latency) in enumerate(
            zip(typical_times(timelines), latencies(timelines), strict=True)
        ):
            forward = times[F]
            if I in times:
                input, weight = times[I], times[W]
                if forward:
                    self._halves[chunk] = input / forward, weight / forward
                backward = times.get(B, whole(input, weight))
            elif chunk in self._halves:
                # Or a split that proved slow would look good again as soon as it was given up.
                input, weight = (forward * share for share in self._halves[chunk])
                backward = times[B]
            else:
                input, weight = halves(backward := times[B])
            # Noise must not make splitting look like a saving in itself.
            weight = max(weight, backward - input)
            loads.append(Load(forward, backward, input, weight, self._loads[chunk].held, latency))
        return loads


def _decides_after(step: int) -> bool:
    return step in _EARLY_DECISIONS or step in _LATE_DECISIONS or step % _PERIOD == 0
