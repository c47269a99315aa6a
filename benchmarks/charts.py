"""Draws a table of times as an SVG that reads on a light page and on a dark one."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from benchmarks.handlers import ACTORS, GRAPH, GRPC, STAGEWIRE, TORCH
from benchmarks.results import FLOOR, Times

# There is no background, so every colour is a middle tone. Shapes also tell the libraries apart.
_INK = "#78818c"
_MARKS = {
    STAGEWIRE: {"marker": "o", "color": "#1f80f0", "s": 58, "zorder": 4},
    TORCH: {"marker": "s", "color": "#e8603c", "s": 28, "zorder": 3},
    ACTORS: {"marker": "^", "color": "#20a070", "s": 36, "zorder": 3},
    GRAPH: {"marker": "v", "color": "#b8900a", "s": 36, "zorder": 3},
    GRPC: {"marker": "D", "color": "#b468d8", "s": 24, "zorder": 3},
    FLOOR: {"marker": "|", "color": _INK, "s": 150, "zorder": 5},
}
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "stagewire",  # the same figures give the same file
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "text.color": _INK,
    "axes.labelcolor": _INK,
    "xtick.color": _INK,
    "ytick.color": _INK,
}


def _tick(seconds: float, _: object) -> str:
    scale, unit = (1, "s") if seconds > 0.9 else (1e3, "ms") if seconds > 9e-4 else (1e6, "µs")
    return f"{seconds * scale:g} {unit}"


def draw(races: dict[str, Times], path: Path) -> None:
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(9, 1.2 + 0.25 * len(races)), layout="constrained")
        axes = figure.subplots()
        for name, mark in _MARKS.items():
            points = [(t[name], row) for row, t in enumerate(races.values()) if t.get(name)]
            if points:
                axes.scatter(*zip(*points, strict=True), label=name, **mark)
        axes.set(xscale="log", ylim=(len(races) - 0.4, -0.6), xlabel="time; further left is faster")
        axes.set_yticks(range(len(races)), races)
        axes.xaxis.set(major_formatter=FuncFormatter(_tick), minor_locator=NullLocator())
        axes.tick_params(length=0)
        axes.grid(color=_INK, alpha=0.25, linewidth=0.6)
        axes.spines[:].set_visible(False)
        figure.legend(loc="outside upper right", ncols=len(_MARKS), frameon=False, handletextpad=0)
        figure.savefig(path, transparent=True, metadata={"Date": None, "Creator": None})
