import json
import threading
import time
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from stagewire.pipeline import report as report_module
from stagewire.pipeline.costs import Cost
from stagewire.pipeline.group import Group
from stagewire.pipeline.report import make_report
from stagewire.pipeline.schedule import in_a_v, named
from stagewire.pipeline.simulator import Load
from tests.pipeline.ranks import on_ranks
from tests.pipeline.timelines import timelines_of

EVEN = [Load(0.01, 0.02, 0.01, 0.01)] * 2
NAMES = [f"blocks.{index}" for index in range(8)]


def reports(timelines, placement=(0, 1), schedule="1f1b", cuts=(4,), names=NAMES, replicas=1):
    def body(streams):
        threading.current_thread().rank = streams.rank
        layers = [(name, Cost(1000)) for name in names]
        group = Group(streams, replicas)
        return make_report(group, timelines[streams.rank], placement, schedule, layers, cuts, 4, 1)

    return on_ranks(len(timelines), body)


def step(loads=EVEN, **options):
    return timelines_of(named("1f1b", (0, 1), 4), loads, **options)


def test_every_rank_gets_the_same_figures():
    report, other = reports(step())
    assert report == other
    assert (report.schedule, report.split, report.better_split) == ("1f1b", ("blocks.4",), None)
    assert (report.duration, report.bubble) == pytest.approx((0.15, 0.2), rel=0.1)
    for stage, held in zip(report.stages, (2, 1), strict=True):
        assert (stage.compute, stage.held) == (pytest.approx(0.12), held)
        assert stage.compute + stage.waiting == pytest.approx(report.duration)
        assert stage.memory > 50 * 2**20
    assert "blocks.4 to 7" in str(report)
    assert "120 ms" in str(report)


def test_clocks_of_different_hosts_are_aligned(monkeypatch):
    offsets = [0, -86400]

    def clock():
        return time.perf_counter() + offsets[threading.current_thread().rank]

    monkeypatch.setattr(report_module, "time", SimpleNamespace(perf_counter=clock))
    report, _ = reports(step([Load(100, 200)] * 2, offsets=offsets))
    assert report.duration == pytest.approx(1500, abs=1)
    assert report.stages[1].timeline[0].end == pytest.approx(200, abs=1)


def test_a_slow_stage_is_told_to_give_up_layers():
    report, _ = reports(step([Load(0.03, 0.06), Load(0.01, 0.02)]))
    assert report.better_split == ("blocks.3",)
    assert 0.1 < report.saving < 0.3
    assert "split=['blocks.3'] should save" in str(report)


def test_the_trace_has_every_pass_of_every_replica(tmp_path):
    report, *_ = reports([*step(), [], []], replicas=2)
    report.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["args"]["name"] for event in events if event["ph"] == "M"] == [
        f"stage {stage}, replica {replica}" for replica in (0, 1) for stage in (0, 1)
    ]
    passes = [event for event in events if event["ph"] == "X" and event["pid"] == 2]
    assert " ".join(event["name"] for event in passes) == "F0 B0 F1 B1 F2 B2 F3 B3"
    assert [event["dur"] for event in passes] == pytest.approx([10_000, 20_000] * 4)


def test_layer_names_stay_text(tmp_path):
    schedule = named("zb-v", in_a_v(2), 4)
    names = ["<script>&", "[bold]b[/]", "\x1b[2J\x00", "größe"]
    report, _ = reports(timelines_of(schedule, EVEN * 2), in_a_v(2), "zb-v", (1, 2, 3), names)
    report.save_picture(tmp_path / "step.SVG")
    svg = ElementTree.parse(tmp_path / "step.SVG")
    shown = ["<script>&", "[bold]b[/]", r"\x1b[2J\x00", "größe"]
    assert set(shown) <= {text.text for text in svg.findall("{*}text")}
    assert all(name in str(report) for name in shown)
    assert len(svg.findall("{*}rect/{*}title")) == sum(map(len, schedule))
    with pytest.raises(ValueError, match=r"must end in \.svg"):
        report.save_picture(tmp_path / "step.png")
