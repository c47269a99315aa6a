"""`stagewire run` beside torchrun: restarting, launching, and what an idle agent costs."""

import os
import secrets
import select
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.harness import duration, show, verdict
from stagewire.elastic.agent.ports import reserve_port

LAUNCHERS = {
    "torchrun": [sys.executable, "-m", "torch.distributed.run"],
    "stagewire": [sys.executable, "-m", "stagewire", "run"],
}
RESTARTS = 200
#: Seconds that a job trains before each timed kill.
TRAINING = 0.5
#: Seconds after which a step counts as never.
PATIENCE = 60.0

DDP = """\
import os
import sys
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
device = sys.argv[1]
model = DistributedDataParallel(torch.nn.Linear(64, 64, device=device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(10**9):
    optimizer.zero_grad()
    model(torch.randn(8, 64, device=device)).sum().backward()
    optimizer.step()
    if step == 0:
        model.module.bias.cpu()  # waits for a GPU
        os.write(1, f"{dist.get_rank()} {os.getpid()} {time.monotonic()}\\n".encode())
    time.sleep(0.01)
"""


def environment() -> dict[str, str]:
    return os.environ | {
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",  # without it, some of torchrun's restarts hang
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "STAGEWIRE_SECRET": secrets.token_hex(),
    }


class Job:
    def __init__(self, output: int, size: int) -> None:
        self._output, self._size, self._unread = output, size, b""
        self.started = time.monotonic()
        self.agents: list[subprocess.Popen[bytes]] = []
        self.workers: list[int] = []

    def first_step(self) -> float:
        """When the last rank of the next generation finished its first step."""
        while self._unread.count(b"\n") < self._size:
            if not select.select([self._output], [], [], PATIENCE)[0]:
                raise TimeoutError("the workers did not get through a step")
            self._unread += os.read(self._output, 4096)
        *lines, self._unread = self._unread.split(b"\n", self._size)
        ranks = sorted(line.split() for line in lines)
        self.workers = [int(pid) for _, pid, _ in ranks]
        return max(float(moment) for _, _, moment in ranks)

    def restart(self, turn: int, training: float) -> float:
        time.sleep(training)
        start = time.monotonic()
        os.kill(self.workers[turn % self._size], signal.SIGKILL)
        return self.first_step() - start


@contextmanager
def training(launcher: str, nodes: int, workers: int, device: str = "cpu") -> Iterator[Job]:
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (script := directory / "train.py").write_text(DDP)
        flags = [f"--nnodes={nodes}", f"--nproc-per-node={workers}", "--max-restarts=1000"]
        if nodes > 1:
            with reserve_port() as port:
                flags += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"]
        flags += ["--rdzv-id=bench" if nodes > 1 else "--standalone", "--local-addr=127.0.0.1"]
        reader, writer = os.pipe()
        stack.callback(os.close, reader)
        stack.callback(os.close, writer)
        job, variables = Job(reader, nodes * workers), environment() | {"TMPDIR": str(directory)}
        for _ in range(nodes):
            command = [*LAUNCHERS[launcher], *flags, script, device]
            agent = subprocess.Popen(
                command, env=variables, stdout=writer, stderr=subprocess.DEVNULL
            )
            job.agents.append(stack.enter_context(agent))
        for agent in job.agents:
            stack.callback(agent.terminate)
        yield job


def restart_seconds(job: Job, count: int) -> float:
    job.first_step()
    return statistics.median(job.restart(turn, TRAINING) for turn in range(count))


def hurried_restarts(job: Job) -> list[float]:
    """The time of each restart that completes, with every kill straight after the first step."""
    times = []
    try:
        for turn in range(RESTARTS):
            times.append(job.restart(turn, 0))
    except TimeoutError:
        pass
    return times


def launch_seconds(launcher: str, *command: str) -> float:
    times = []
    for _ in range(3):
        start = time.monotonic()
        subprocess.run(
            [*LAUNCHERS[launcher], "--standalone", "--local-addr=127.0.0.1", *command],
            env=environment(),
            check=True,
            stderr=subprocess.DEVNULL,
        )
        times.append(time.monotonic() - start)
    return statistics.median(times)


def first_step_seconds(launcher: str) -> float:
    with training(launcher, 1, 8) as job:
        return job.first_step() - job.started


def stat(pid: int) -> list[str]:
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def cost(job: Job) -> tuple[float, float]:
    """The MB and share of a core of the costliest agent, with its keeper if it has one."""
    parents = {int(stat(worker)[1]) for worker in job.workers}
    groups = [
        {agent.pid} | {pid for pid in parents if int(stat(pid)[1]) == agent.pid}
        for agent in job.agents
    ]

    def seconds(pids: set[int]) -> float:
        return sum(int(n) for pid in pids for n in stat(pid)[11:13]) / os.sysconf("SC_CLK_TCK")

    def megabytes(pids: set[int]) -> float:
        """All that the first has resident, and what the others do not share with it."""
        total = 0
        for index, pid in enumerate(sorted(pids, key=lambda pid: pid in parents)):
            fields = ("Private_Clean:", "Private_Dirty:") if index else ("Rss:",)
            lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
            total += sum(int(line.split()[1]) for line in lines if line.startswith(fields))
        return total * 1024 / 1e6

    time.sleep(TRAINING)
    before = [seconds(group) for group in groups]
    time.sleep(5)
    busy = max(seconds(group) - start for group, start in zip(groups, before, strict=True))
    return max(map(megabytes, groups)), busy / 5


def row(name: str, times: dict[str, float], target: float | None) -> list[str]:
    theirs, ours = times["torchrun"], times["stagewire"]
    return [name, duration(theirs), duration(ours), *verdict(theirs / ours, target)]


def limit(value: float, most: float, unit: str) -> str:
    return f"under {most:g}{unit}" if value < most else f"[red]missed {most:g}{unit}"


def main() -> None:
    speeds, costs = [], []
    for nodes, name, target in ((1, "one agent", 15), (2, "two agents", 10)):
        times, spent = {}, {}
        for launcher in LAUNCHERS:
            with training(launcher, nodes, 2 // nodes) as job:
                times[launcher] = restart_seconds(job, 4 if launcher == "torchrun" else 12)
                spent[launcher] = cost(job)
                if (launcher, nodes) == ("stagewire", 1):
                    hurried = hurried_restarts(job)
        speeds.append(row(f"SIGKILL to the next step, {name}", times, target))
        (their_size, their_share), (size, share) = spent.values()
        costs += [
            [f"memory, {name}", f"{their_size:.0f} MB", f"{size:.0f} MB", limit(size, 60, " MB")],
            [f"idle CPU, {name}", f"{their_share:.1%}", f"{share:.1%}", limit(100 * share, 1, "%")],
        ]
    times = {launcher: launch_seconds(launcher, "--no-python", "true") for launcher in LAUNCHERS}
    speeds.append(row("a trivial command", times, 5))
    with tempfile.NamedTemporaryFile(suffix=".py") as empty:
        times = {launcher: launch_seconds(launcher, empty.name) for launcher in LAUNCHERS}
    speeds.append(row("an empty script", times, 5))
    times = {launcher: first_step_seconds(launcher) for launcher in LAUNCHERS}
    speeds.append(row("first step with eight workers", times, 2))
    show("Launcher", ["", "torchrun", "Stagewire", "times faster", "target"], speeds)
    show("An agent while its workers train", ["", "torchrun", "Stagewire", "target"], costs)
    show(
        "Restarts with no pause between them",
        ["completed", "median", "slowest", "target"],
        [
            [
                f"{len(hurried)} of {RESTARTS}",
                duration(statistics.median(hurried) if hurried else None),
                duration(max(hurried, default=None)),
                "all" if len(hurried) == RESTARTS else "[red]missed",
            ]
        ],
    )


if __name__ == "__main__":
    main()
