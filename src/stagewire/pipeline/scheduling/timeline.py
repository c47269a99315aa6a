"""What one stage did in one step and when, and what that says about costs."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from stagewire.pipeline.scheduling.schedule import Action, F, Pass, W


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
        there, waited_there = _trip(forward[chunk], forward[chunk + 1])
        back, waited_back = _trip(backward[chunk + 1], backward[chunk])
        # A message that nobody waited for may have lain there for any length of time.
        return max(0.0, min((there + back) / 2, waited_there, waited_back))

    return [*map(between, range(len(forward) - 1)), 0.0]


def _trip(senders: Sequence[Span], receivers: Sequence[Span]) -> tuple[float, float]:
    """The typical time from send to receipt, and the wait, of the messages most waited for."""
    pairs = sorted(zip(senders, receivers, strict=True), key=lambda pair: pair[1].waited)
    pairs = pairs[len(pairs) // 2 :]
    return (
        median(to.start + to.waited - by.end for by, to in pairs),
        median(to.waited for _, to in pairs),
    )
