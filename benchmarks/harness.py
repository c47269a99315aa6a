"""Starts the processes of a benchmark, times things fairly, and draws the table."""

import multiprocessing
import os
import socket
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

from rich.console import Console
from rich.table import Table

CHANNELS = {"shm": "same host", "tcp": "TCP"}
ROUNDS = 9
ROUND_SECONDS = 0.12


def run_ranks(main: Callable[..., Any], size: int, channel: str, *args: object) -> list[Any]:
    """Call `main(rank, *args)` in `size` new processes, and return the results."""
    with ExitStack() as stack:
        # Bound but not listening, the ports are kept from other programs and free for rank 0.
        holders = [stack.enter_context(socket.socket()) for _ in range(2)]
        for holder in holders:
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("127.0.0.1", 0))
        environment = {
            "BENCH_PORTS": " ".join(str(holder.getsockname()[1]) for holder in holders),
            "BENCH_SIZE": str(size),
            "STAGEWIRE_CHANNELS": "tcp,staging" if channel == "tcp" else "",
            "OMP_NUM_THREADS": "1",  # as under either launcher
            "TP_SOCKET_IFNAME": "lo",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        os.environ.update(environment)
        pool = stack.enter_context(ProcessPoolExecutor(size, multiprocessing.get_context("spawn")))
        return [run.result() for run in [pool.submit(main, rank, *args) for rank in range(size)]]


@contextmanager
def running(library: str, rank: int, **options: Any) -> Iterator[Any]:
    """The `rpc` module of "stagewire" or "torch", initialised with workers named w0, w1, ..."""
    ours, theirs = os.environ["BENCH_PORTS"].split()
    if library == "torch":
        warnings.simplefilter("ignore")
        from torch.distributed import rpc

        if os.environ["STAGEWIRE_CHANNELS"]:
            options = {"_transports": ["uv"], "_channels": ["basic"]} | options
    else:
        from stagewire import rpc

    options["init_method"] = f"tcp://127.0.0.1:{theirs if library == 'torch' else ours}"
    rpc.init_rpc(
        f"w{rank}",
        rank=rank,
        world_size=int(os.environ["BENCH_SIZE"]),
        rpc_backend_options=rpc.TensorPipeRpcBackendOptions(**options),
    )
    try:
        yield rpc
    except BaseException:
        rpc.shutdown(graceful=False)
        raise
    rpc.shutdown()


def mean_seconds(operation: Callable[[], object]) -> float:
    """Over one round. The mean, not the median, so that occasional stalls count."""
    operation()
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < ROUND_SECONDS or count < 3:
        operation()
        count += 1
    return elapsed / count


def compare(timers: Mapping[str, Callable[[], float]]) -> dict[str, float]:
    """Each timer's median round. They take turns, so that all see the same machine."""
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in timers}


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def verdict(ratio: float, target: float | None) -> list[str]:
    """The cells "times faster" and "target"."""
    if target is None:
        return [f"{ratio:.1f}", ""]
    return [f"{ratio:.1f}", f"{target:g}" if ratio >= target else f"[red]missed {target:g}"]


def show(title: str, columns: list[str], rows: list[list[str]]) -> None:
    table = Table(title=title)
    for index, column in enumerate(columns):
        table.add_column(column, justify="right" if index else "left")
    for row in rows:
        table.add_row(*row)
    Console(width=110).print(table)
