"""`elastic.State`: the pause of a commit, and training that is killed every ten seconds.

The jobs take turns, each suspended while another runs, so that all see the same machine.
"""

import ctypes
import itertools
import math
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch
from torch import nn

from benchmarks import survivor
from benchmarks.harness import compare, duration, mean_seconds, run_ranks, show
from benchmarks.launcher import LAUNCHERS, PATIENCE, environment
from benchmarks.survivor import FIELDS, FIRST_STEP, PID, STEP
from stagewire import elastic

#: A transformer's layers and width, for so much state with Adam's.
SIZES = {"10 MB": (4, 132), "1 GB": (12, 760)}
PERIOD, ROUNDS = 10.0, 4
#: The steps between torch's checkpoints. The best counts.
INTERVALS = 4, 16


def pause(_: int, layers: int, width: int) -> dict[str, float]:
    model = nn.Sequential(*(nn.TransformerEncoderLayer(width, 4, 4 * width) for _ in range(layers)))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(2, 1, width)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)

    size = 3 * sum(parameter.nbytes for parameter in model.parameters())
    source, *copies = (torch.ones(size, dtype=torch.uint8) for _ in range(3))
    targets = itertools.cycle(copies)  # A copy that is safe from a kill cannot reuse the last one.

    def copy() -> None:
        ctypes.memmove(next(targets).data_ptr(), source.data_ptr(), size)

    items = {"model": model, "optimizer": optimizer, "schedule": schedule, "step": 0}
    with tempfile.TemporaryDirectory() as folder, elastic.State(path=folder, **items) as state:
        while not state.status.written:
            state.commit()
        times = compare(
            {"copy": lambda: mean_seconds(copy), "commit": lambda: mean_seconds(state.commit)}
        )
        state.close(keep=False)
    return times


class Job:
    """Suspended, except in `turn`."""

    def __init__(self, folder: Path) -> None:
        self._board = survivor.board(folder)
        self._await_workers_other_than([0, 0])
        time.sleep(1)
        self.signal(signal.SIGSTOP)
        self.steps = self.seconds = 0.0
        self.restarts: list[float] = []

    @property
    def rate(self) -> float:
        return self.steps / self.seconds

    def signal(self, number: int) -> None:
        for pid in self._column(PID):
            os.kill(int(pid), number)

    def turn(self, victim: int | None) -> None:
        """From one kill to the next. A step that is made again counts once."""
        before, pids = min(self._column(STEP)), self._column(PID)
        start = time.monotonic()
        if victim is not None:
            os.kill(int(pids[victim]), signal.SIGKILL)
            with suppress(ProcessLookupError):
                os.kill(int(pids[1 - victim]), signal.SIGCONT)
            self._await_workers_other_than(pids)
            self.restarts.append(max(self._column(FIRST_STEP)) - start)
        else:
            self.signal(signal.SIGCONT)
        time.sleep(max(start + PERIOD - time.monotonic(), 0))
        self.signal(signal.SIGSTOP)
        self.seconds += time.monotonic() - start
        self.steps += min(self._column(STEP)) - before

    def _column(self, field: int) -> list[float]:
        return list(self._board[field::FIELDS])

    def _await_workers_other_than(self, pids: list[float]) -> None:
        deadline = time.monotonic() + PATIENCE
        while set(self._column(PID)) & set(pids):
            if time.monotonic() > deadline:
                raise TimeoutError("the workers did not get through a step")
            time.sleep(0.05)


@contextmanager
def training(launcher: str, interval: int) -> Iterator[Job]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "board").write_bytes(bytes(8 * 2 * FIELDS))
        flags = "--standalone", "--nproc-per-node=2", "--max-restarts=1000"
        script = "-m", survivor.__name__, launcher, folder, str(interval)
        with subprocess.Popen(
            [*LAUNCHERS[launcher], *flags, *script],
            env=environment(),
            cwd=Path(__file__).parents[1],
            stderr=subprocess.DEVNULL,
        ) as agent:
            try:
                job = Job(Path(folder))
                yield job
                job.signal(signal.SIGCONT)
            finally:
                agent.terminate()


def goodput() -> list[list[str]]:
    with ExitStack() as stack:
        calm, ours = (stack.enter_context(training("stagewire", commits)) for commits in (0, 1))
        peers = {n: stack.enter_context(training("torchrun", n)) for n in INTERVALS}
        for turn in range(ROUNDS):
            calm.turn(None)
            for job in ours, *peers.values():
                job.turn(victim=turn % 2)

    def rates(name: str, other: Job, target: float) -> list[str]:
        ratio = ours.rate / other.rate if other.rate > 0 else math.inf  # It only ever restarted.
        cells = f"{other.rate:.1f}", f"{ours.rate:.1f}", *judged(ratio, target)
        return [f"useful steps/s, beside {name}", *cells]

    best = max(peers, key=lambda interval: peers[interval].rate)
    theirs, mine = (statistics.median(job.restarts) for job in (peers[best], ours))
    restart = duration(theirs), duration(mine), *judged(mine / theirs, 0.2, at_most=True)
    return [
        rates("no kills and no commits", calm, 0.95),
        rates(f"torchrun, saving every {best}", peers[best], 1.3),
        ["kill to next step, beside torchrun", *restart],
    ]


def judged(ratio: float, target: float, at_most: bool = False) -> list[str]:
    met = ratio <= target if at_most else ratio >= target
    wanted = f"at {'most' if at_most else 'least'} {target:g}"
    return [f"{ratio:.3f}", wanted if met else f"[red]missed {wanted}"]


def main(arguments: Sequence[str] = ()) -> None:
    """An argument is a pattern that chooses among "commit" and "kills"."""
    wanted, rows = "|".join(arguments), []
    for name, shape in SIZES.items() if re.search(wanted, "commit") else ():
        copy, commit = run_ranks(pause, 1, "shm", *shape)[0].values()
        cells = duration(copy), duration(commit), *judged(commit / copy, 1.5, at_most=True)
        rows.append([f"commit of {name}, beside one memcpy", *cells])
    if re.search(wanted, "kills"):
        rows += goodput()
    show("Surviving", ["", "baseline", "Stagewire", "ratio", "target"], rows)


if __name__ == "__main__":
    main(sys.argv[1:])
