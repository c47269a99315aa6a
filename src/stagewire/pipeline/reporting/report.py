"""Where the time of a step went on every rank, and whether another split would be faster."""

import os
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from stagewire.pipeline.group import Group
from stagewire.pipeline.reporting.drawing import picture, table, text, trace
from stagewire.pipeline.scheduling.costs import Cost, merge, whole
from stagewire.pipeline.scheduling.placement import best_cuts, predict
from stagewire.pipeline.scheduling.schedule import B, F, I, Placement, W
from stagewire.pipeline.scheduling.timeline import Span, Timeline, count_microbatches, typical_times

if TYPE_CHECKING:
    from rich.console import RenderableType

# A smaller gain could be the noise of the one step that was measured.
_WORTH_SUGGESTING = 0.05
_PINGS = 8


@dataclass(frozen=True)
class StageReport:
    """One rank's part in a step. Times are in seconds."""

    rank: int
    replica: int
    stage: int
    chunks: dict[int, tuple[str, ...]]
    """The layers of each of its chunks, by the names that `split` takes."""
    compute: float
    waiting: float
    """The rest of the step, including the time before its first pass and after its last."""
    memory: int
    """The most bytes that the process has ever held: on its GPU if it uses one, or else in RAM."""
    held: float
    """The most micro-batches of its layers' activations that it kept at once."""
    timeline: Timeline = field(repr=False)
    """On a clock that all ranks share, which starts with the step."""


@dataclass(frozen=True)
class Report:
    """The last step, the same on every rank. Print it, or read its fields."""

    schedule: str
    microbatches: int
    duration: float
    """Seconds from the start of the first pass to the end of the last."""
    bubble: float
    """The fraction of the ranks' time that was spent waiting."""
    stages: tuple[StageReport, ...]
    """One for each rank."""
    split: tuple[str, ...]
    better_split: tuple[str, ...] | None
    """A value for `split=` that should be clearly faster, if there is one."""
    saving: float
    """The fraction of a step that `better_split` is expected to save."""

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write every rank's passes as JSON that Perfetto opens."""
        Path(path).write_text(trace(self), encoding="utf-8")

    def save_picture(self, path: str | os.PathLike[str]) -> None:
        """Draw the step's timeline as SVG."""
        if Path(path).suffix.lower() != ".svg":
            raise ValueError(f"the picture is an SVG, so its name must end in .svg, unlike {path}")
        Path(path).write_text(picture(self), encoding="utf-8")

    def __rich__(self) -> "RenderableType":
        return table(self)

    def __str__(self) -> str:
        return text(self)


def make_report(
    group: Group,
    timeline: Timeline,
    placement: Placement,
    schedule_name: str,
    layers: Sequence[tuple[str, Cost]],
    cuts: Sequence[int],
    microbatches: int,
    memory: float,
) -> Report:
    """Joint, after a step. `layers` are the runs that cannot be cut, and `cuts` index them."""
    ahead = _clock_ahead_of_rank_0(group)
    shared = [span._replace(start=span.start - ahead, end=span.end - ahead) for span in timeline]
    # With uneven batches, replicas may have run different orders. The report names the first's.
    gathered = group.gather((shared, _peak_memory(), schedule_name))
    schedule_name = gathered[0][2]
    begin = min(spans[0].start for spans, _, _ in gathered if spans)
    timelines = [
        [Span(action, start - begin, end - begin, waited) for action, start, end, waited in spans]
        for spans, _, _ in gathered
    ]
    duration = max(spans[-1].end for spans in timelines if spans)

    names = [name for name, _ in layers]
    chunks = [tuple(names[start:end]) for start, end in pairwise([0, *cuts, len(names)])]
    stages = []
    for rank, spans in enumerate(timelines):
        replica, stage = divmod(rank, group.stages)
        own = {chunk: chunks[chunk] for chunk, owner in enumerate(placement) if owner == stage}
        compute = sum(span.busy for span in spans)
        held = _most_held(spans) / len(own)
        peak = gathered[rank][1]
        stages.append(
            StageReport(rank, replica, stage, own, compute, duration - compute, peak, held, spans)
        )

    better, saving = None, 0.0
    if count := count_microbatches(timelines[: group.stages]):
        costs = _spread([cost for _, cost in layers], cuts, timelines[: group.stages])
        schedule = schedule_name.partition(" ")[0]
        now = predict(merge(costs, cuts), placement, schedule, count, memory)
        then, other_cuts = best_cuts(costs, placement, schedule, count, memory)
        if then < now * (1 - _WORTH_SUGGESTING):
            better, saving = tuple(names[cut] for cut in other_cuts), 1 - then / now
    return Report(
        schedule=schedule_name,
        microbatches=count or microbatches,
        duration=duration,
        bubble=sum(stage.waiting for stage in stages) / (duration * len(stages)),
        stages=tuple(stages),
        split=tuple(names[cut] for cut in cuts),
        better_split=better,
        saving=saving,
    )


def _clock_ahead_of_rank_0(group: Group) -> float:
    """Rank 0 reads its clock during each round trip. The shortest leaves the least doubt when."""
    if group.rank == 0:
        for peer in range(1, group.size):
            for _ in range(_PINGS):
                group.broadcast(None, peer, (0, peer))
                group.broadcast(time.perf_counter(), 0, (0, peer))
        return 0.0
    trips = []
    for _ in range(_PINGS):
        sent = time.perf_counter()
        group.broadcast(None, group.rank, (0, group.rank))
        theirs: float = group.broadcast(None, 0, (0, group.rank))
        received = time.perf_counter()
        trips.append((received - sent, (sent + received) / 2 - theirs))
    return min(trips)[1]


def _peak_memory() -> int:
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return torch.cuda.max_memory_allocated()
    # Unlike getrusage's figure, this one does not begin at the peak of the parent process.
    (kibibytes,) = re.findall(rb"^VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes(), re.M)
    return int(kibibytes) * 1024


def _most_held(timeline: Timeline) -> int:
    change = {F: 1, I: 0, B: -1, W: -1}
    return max(accumulate(change[span.action.kind] for span in timeline), default=0)


def _spread(
    costs: Sequence[Cost], cuts: Sequence[int], timelines: Sequence[Timeline]
) -> list[Cost]:
    """Share each chunk's measured time among its layers, in proportion to what was expected."""
    measured = []
    bounds = pairwise([0, *cuts, len(costs)])
    for (start, end), times in zip(bounds, typical_times(timelines), strict=True):
        backward = times[B] if B in times else whole(times[F], times[I], times[W])
        expected = [sum(cost.seconds) for cost in costs[start:end]]
        total = sum(expected)
        for cost, seconds in zip(costs[start:end], expected, strict=True):
            share = seconds / total if total else 1 / len(expected)
            measured.append(replace(cost, forward=times[F] * share, backward=backward * share))
    return measured
