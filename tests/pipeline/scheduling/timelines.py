"""The timelines that a schedule would leave, on stages whose costs are known."""

from stagewire.pipeline.scheduling.schedule import B, F, I, W
from stagewire.pipeline.scheduling.timeline import Span


def timelines_of(schedule, loads, noise=lambda action: 1.0, offsets=None):
    """Each pass takes `noise(action)` times its load, and each clock is ahead by its offset."""
    offsets = offsets or [0.0] * len(schedule)
    timelines = [[] for _ in schedule]
    clocks = [0.0] * len(schedule)
    arrivals = {}
    while any(
        len(spans) < len(program) for spans, program in zip(timelines, schedule, strict=True)
    ):
        for stage, (spans, program) in enumerate(zip(timelines, schedule, strict=True)):
            for action in program[len(spans) :]:
                kind, chunk, microbatch = action
                local = kind is W or chunk == (0 if kind is F else len(loads) - 1)
                arrival = 0.0 if local else arrivals.get((kind is F, chunk, microbatch))
                if arrival is None:
                    break
                load, start = loads[chunk], clocks[stage]
                cost = {F: load.forward, B: load.backward, I: load.input, W: load.weight}[kind]
                waited = max(0.0, arrival - start)
                clocks[stage] = end = start + waited + cost * noise(action)
                spans.append(Span(action, start + offsets[stage], end + offsets[stage], waited))
                if kind is F:
                    arrivals[True, chunk + 1, microbatch] = end + load.latency
                elif kind is not W:
                    arrivals[False, chunk - 1, microbatch] = end + loads[chunk - 1].latency
    return timelines
