"""The file in which runs leave their figures, and the tables that it stands for.

It maps each table's title to its `columns` and `rows` of text, or to its `races`: for each row, the
seconds of each library and of the floor. A library that failed has null.
"""

import json
import os
from pathlib import Path
from typing import Any

from benchmarks.handlers import ACTORS, GRAPH, GRPC, STAGEWIRE, TORCH

FLOOR = "floor"
PEERS = TORCH, ACTORS, GRAPH, GRPC
FOLDER = Path(__file__).parents[1] / "docs" / "performance"
#: The aim: so many times the best peer's speed, or at most so many times the floor.
LEAD, SLACK = 2, 1.25
Times = dict[str, float | None]


def path() -> Path:
    return Path(os.environ.get("BENCH_RESULTS", FOLDER / "results.json"))


def load() -> dict[str, Any]:
    return json.loads(path().read_text()) if path().exists() else {}


def store(title: str, table: dict[str, Any]) -> None:
    tables = load() | {title: table}
    path().parent.mkdir(parents=True, exist_ok=True)
    path().write_text(json.dumps(tables, indent=1, ensure_ascii=False) + "\n")


def races(title: str) -> dict[str, Times]:
    return load().get(title, {}).get("races", {})


def store_race(title: str, row: str, times: Times) -> None:
    rounded = {name: seconds and float(f"{seconds:.4g}") for name, seconds in times.items()}
    store(title, {"races": races(title) | {row: rounded}})


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if seconds < 1e-3:
        return f"{seconds * 1e6:.{2 if seconds < 1e-6 else 1}f} µs"
    return f"{seconds * 1e3:.2f} ms" if seconds < 1 else f"{seconds:.2f} s"


def judge(times: Times) -> list[str]:
    """The cells "best peer", "times faster" and "aim"."""
    if not (ours := times.get(STAGEWIRE)):
        return ["", "", "[red]failed"]
    best = min(filter(times.get, PEERS), key=times.get, default=None)
    lead, floor = best and times[best] / ours, times.get(FLOOR)
    if lead and lead >= LEAD:
        aim = "met"
    elif floor and ours <= SLACK * floor:
        aim = "at the floor"
    else:
        aim = "[red]missed" if best or floor else ""
    # Rounded down, so that a miss never reads 2.0.
    return [best or "", f"{lead // 0.1 / 10:.1f}" if lead else "", aim]


def cells(table: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    """The columns and the rows of either kind of table."""
    if "races" not in table:
        return table["columns"], table["rows"]
    timed = {name for times in table["races"].values() for name in times}
    names = [name for name in (STAGEWIRE, *PEERS, FLOOR) if name in timed]

    def cell(times: Times, name: str) -> str:
        return duration(times.get(name)) or "failed" * (name in times)

    rows = [
        [row, *(cell(times, name) for name in names), *judge(times)]
        for row, times in table["races"].items()
    ]
    return ["", *names, "best peer", "times faster", "aim"], rows
