"""`init_rpc` and `shutdown`: from when all workers call it, until the last has returned."""

import functools
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.cases import CROWDS
from benchmarks.handlers import STAGEWIRE, TORCH
from benchmarks.harness import FORKS, run_ranks, running
from benchmarks.racing import PATIENCE, forgiven
from benchmarks.results import Times

TITLE = "Starting and stopping"


def _live(rank: int, library: str, everyone: Any) -> list[tuple[float, float]]:
    everyone.wait()
    start = time.monotonic()
    with running(library.lower(), rank):
        joining = start, time.monotonic()
        everyone.wait()
        start = time.monotonic()
    leaving = start, time.monotonic()
    everyone.wait()  # a process that ends would take the cores from the rest
    return [joining, leaving]


def _one_life(library: str, size: int) -> list[float]:
    with FORKS.Manager() as manager:
        everyone = manager.Barrier(size)
        ranks = run_ranks(_live, size, "shm", library, everyone, forked=True, timeout=PATIENCE)
    phases = zip(*ranks, strict=True)
    return [max(end for _, end in spans) - min(start for start, _ in spans) for spans in phases]


@functools.cache
def _phases(size: int) -> tuple[Times, Times]:
    """The median of three lives for each library."""
    joining, leaving, failed = {}, {}, {}
    for library in STAGEWIRE, TORCH:
        with forgiven(library, failed):
            lives = [_one_life(library, size) for _ in range(3)]
            joining[library], leaving[library] = (
                sorted(each)[1] for each in zip(*lives, strict=True)
            )
    return joining | failed, leaving | failed


def rows() -> dict[str, Callable[[], Times]]:
    return {
        f"{size} workers, {name}": partial(lambda size, index: _phases(size)[index], size, index)
        for size in CROWDS
        for index, name in enumerate(("init_rpc", "shutdown"))
    }
