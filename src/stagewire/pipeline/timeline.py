"""What one stage did in one step and when, and what that says about costs."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from stagewire.pipeline.schedule import Action, F, Pass, W


class Span(NamedTuple):
    """Times are in seconds, on the stage's own `time.perf_counter`."""

    action: Action
    start: float
    end: float
    waited: float
    """How much of the time between was spent waiting for another stage."""

    @property
    def busy(self) -> float:
        return max(0.0, self.end - self.start - self.waited)


Timeline = list[Span]


def count_microbatches(timelines: Sequence[Timeline]) -> int:
    return max((span.action.microbatch + 1 for spans in timelines for span in spans), default=0)


def typical_times(timelines: Sequence[Timeline]) -> list[dict[Pass, float]]:
    """For each chunk, the median time of each kind of pass that it ran, without the waiting."""
    times: dict[int, dict[Pass, list[float]]] = defaultdict(lambda: defaultdict(list))
    for spans in timelines:
        for span in spans:
            times[span.action.chunk][span.action.kind].append(span.busy)
    return [
        {kind: median(samples) for kind, samples in times[chunk].items()} for chunk in sorted(times)
    ]


def latencies(timelines: Sequence[Timeline]) -> list[float]:
    """For each chunk, how long a message to or from the next is under way.

    Stages' clocks differ, but by the same amount both ways, so it cancels in a round trip.
    """
    forward: dict[int, list[Span]] = defaultdict(list)
    backward: dict[int, list[Span]] = defaultdict(list)
    for spans in timelines:
        for span in spans:
            if span.action.kind is not W:
                (forward if span.action.kind is F else backward)[span.action.chunk].append(span)

    def between(chunk: int) -> float:
        ways = (forward[chunk], forward[chunk + 1]), (backward[chunk + 1], backward[chunk])
        round_trip = sum(
            min(to.start + to.waited - by.end for by, to in zip(senders, receivers, strict=True))
            for senders, receivers in ways
        )
        # A message that nobody waited for may have lain there for any length of time.
        longest_wait = min(max(span.waited for span in receivers) for _, receivers in ways)
        return max(0.0, min(round_trip / 2, longest_wait))

    return [*map(between, range(len(forward) - 1)), 0.0]
