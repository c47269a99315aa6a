"""What one stage did in one step, and when."""

from typing import NamedTuple

from stagewire.pipeline.schedule import Action


class Span(NamedTuple):
    """Times are in seconds, on the stage's own `time.perf_counter`."""

    action: Action
    start: float
    end: float
    waited: float
    """How much of the time between was spent waiting for another stage."""


Timeline = list[Span]
