"""Shows a `Report`: as a table for a terminal, a trace for Perfetto, and a picture for a page."""

import io
import json
from math import floor, log10
from typing import TYPE_CHECKING, Any
from xml.etree import ElementTree

from stagewire.pipeline.scheduling.schedule import B, F, I, W
from stagewire.text import printable

if TYPE_CHECKING:
    from rich.console import RenderableType

    from stagewire.pipeline.reporting.report import Report, StageReport

_LABELS = {F: "forward", B: "backward", I: "input gradient", W: "weight gradient"}
# A stage's chunks take turns with the two shades. Colour-blind readers can tell the hues apart.
_FILLS = {
    F: ("#9ecbf5", "#2272c3"),
    B: ("#fbc489", "#c4600a"),
    I: ("#f3b3d3", "#b63f7f"),
    W: ("#9ddcc4", "#13805d"),
}
_INK, _FAINT, _RULE, _IDLE = "#1f2933", "#66727f", "#dde2e8", "#f1f3f6"
_WIDTH, _MARGIN, _LEFT, _TOP, _BAR = 1000, 24, 210, 76, 40
_LONGEST_LABEL = 28


def table(report: "Report") -> "RenderableType":
    from rich import box
    from rich.console import Group
    from rich.table import Table
    from rich.text import Text

    rows = Table("stage", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    rows.add_column("layers", overflow="fold")
    for heading in "compute", "waiting", "micro-batches held", "peak memory":
        rows.add_column(heading, justify="right")
    for stage in report.stages:
        rows.add_row(
            _title(report, stage).removeprefix("stage "),
            Text("\n".join(map(_run_of, stage.chunks.values()))),
            _time(stage.compute),
            _time(stage.waiting),
            f"{stage.held:.3g}",
            f"{stage.memory / 2**20:,.0f} MiB",
        )
    parts: list[RenderableType] = [Text(_summary(report), style="bold"), rows]
    if report.better_split is not None:
        parts.append(Text(f"split={list(report.better_split)} should save {report.saving:.0%}."))
    return Group(*parts)


def text(report: "Report") -> str:
    from rich.console import Console

    page = io.StringIO()
    Console(file=page, width=100, color_system=None, force_jupyter=False).print(table(report))
    return "\n".join(line.rstrip() for line in page.getvalue().splitlines())


def trace(report: "Report") -> str:
    """Chrome's trace event format, in which each rank is a process and times are microseconds."""
    events: list[dict[str, Any]] = []
    for stage in report.stages:
        # Perfetto takes process 0 for the kernel's idle task.
        track = {"pid": stage.rank + 1, "tid": stage.rank + 1}
        title = {"name": _title(report, stage)}
        events.append({"ph": "M", "name": "process_name", "args": title, **track})
        for span in stage.timeline:
            kind, chunk, microbatch = span.action
            events.append(
                {
                    "ph": "X",
                    "name": f"{kind.value}{microbatch}",
                    "cat": _LABELS[kind],
                    "ts": (span.end - span.busy) * 1e6,
                    "dur": span.busy * 1e6,
                    "args": {
                        "chunk": chunk,
                        "layers": _run_of(stage.chunks[chunk]),
                        "microbatch": microbatch,
                        "waited": _time(span.waited),
                    },
                    **track,
                }
            )
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})


def picture(report: "Report") -> str:
    """A row for each rank, and in it a box for each pass that shows the micro-batch's number."""
    row = max(_BAR + 18, 30 + 15 * max(len(stage.chunks) for stage in report.stages))
    bottom = _TOP + row * len(report.stages)
    height, span_width = bottom + 62, _WIDTH - _MARGIN - _LEFT
    scale = span_width / report.duration
    svg = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg", role="img")
    _set(svg, width=_WIDTH, height=height, viewBox=f"0 0 {_WIDTH} {height}", font_size=12)
    _set(svg, font_family="Helvetica, Arial, sans-serif")
    _add(svg, "title", _summary(report))
    _add(svg, "rect", x=0.5, y=0.5, width=_WIDTH - 1, height=height - 1, rx=10)
    _set(svg[-1], fill="#ffffff", stroke=_RULE)
    _add(svg, "text", _summary(report), x=_MARGIN, y=40, font_size=16, font_weight="bold")
    _set(svg[-1], fill=_INK)

    tick = _round_step(report.duration / 10)
    for count in range(int(report.duration / tick) + 1):
        x = _LEFT + count * tick * scale
        _add(svg, "line", x1=x, x2=x, y1=_TOP - 10, y2=bottom - 6, stroke=_RULE)
        label = _time(count * tick) if count else "0"
        _add(svg, "text", label, x=x, y=bottom + 10, text_anchor="middle", fill=_FAINT)

    for index, stage in enumerate(report.stages):
        _draw_stage(svg, report, stage, _TOP + index * row, scale)

    x = _LEFT
    kinds = {span.action.kind for stage in report.stages for span in stage.timeline}
    shades = 1 + (len(report.stages[0].chunks) > 1)
    keys = [(_LABELS[kind], _FILLS[kind][:shades]) for kind in _LABELS if kind in kinds]
    for label, fills in *keys, ("waiting", (_IDLE,)):
        for fill in fills:
            _add(svg, "rect", x=x, y=bottom + 29, width=13, height=13, rx=3, fill=fill)
            x += 15
        _add(svg, "text", label, x=x + 4, y=bottom + 40, fill=_INK)
        x += 30 + 6 * len(label)
    ElementTree.indent(svg, space="")
    return ElementTree.tostring(svg, encoding="unicode") + "\n"


def _draw_stage(
    svg: ElementTree.Element, report: "Report", stage: "StageReport", y: int, scale: float
) -> None:
    _add(svg, "text", _title(report, stage), x=_MARGIN, y=y + 10, font_weight="bold", fill=_INK)
    for line, layers in enumerate(stage.chunks.values()):
        label = _run_of(layers)
        if len(label) > _LONGEST_LABEL:
            label = f"…{label[1 - _LONGEST_LABEL :]}"
        _add(svg, "text", label, x=_MARGIN, y=y + 25 + 15 * line, fill=_FAINT)
    _add(svg, "rect", x=_LEFT, y=y, width=report.duration * scale, height=_BAR, rx=4, fill=_IDLE)
    shades = {chunk: index % 2 for index, chunk in enumerate(stage.chunks)}
    for span in stage.timeline:
        kind, chunk, microbatch = span.action
        x, width = _LEFT + (span.end - span.busy) * scale, span.busy * scale
        box = _add(svg, "rect", x=x, y=y, width=max(width - 1, width / 2), height=_BAR, rx=3)
        _set(box, fill=_FILLS[kind][shades[chunk]])
        tip = f"{_LABELS[kind]} {microbatch} of {_run_of(stage.chunks[chunk])}: {_time(span.busy)}"
        _add(box, "title", tip)
        if width > 3 + 7 * len(str(microbatch)):
            number = _add(svg, "text", str(microbatch), x=x + width / 2 - 0.5, y=y + _BAR / 2 + 4)
            _set(number, text_anchor="middle", fill="#ffffff" if shades[chunk] else _INK)


def _add(
    parent: ElementTree.Element, tag: str, content: str | None = None, **attributes: str | float
) -> ElementTree.Element:
    element = ElementTree.SubElement(parent, tag)
    element.text = content
    _set(element, **attributes)
    return element


def _set(element: ElementTree.Element, **attributes: str | float) -> None:
    for name, value in attributes.items():
        element.set(name.replace("_", "-"), value if isinstance(value, str) else f"{value:.6g}")


def _round_step(least: float) -> float:
    power = 10.0 ** floor(log10(least))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)


def _summary(report: "Report") -> str:
    return (
        f"Schedule {report.schedule}, {report.microbatches} "
        f"micro-batch{'' if report.microbatches == 1 else 'es'}: "
        f"{_time(report.duration)} a step, {report.bubble:.1%} bubble"
    )


def _title(report: "Report", stage: "StageReport") -> str:
    return f"stage {stage.stage}" + (f", replica {stage.replica}" * bool(report.stages[-1].replica))


def _run_of(layers: tuple[str, ...]) -> str:
    """The first and last names, the last without the path that they share."""
    label, last = layers[0], layers[-1]
    if len(layers) > 1:
        parent, dot, _ = label.rpartition(".")
        label += f" to {last.removeprefix(parent + dot)}"
    return printable(label)  # Terminals obey control characters, and XML cannot hold them.


def _time(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.4g} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-6 else "0 ms"
