"""Starts the processes of a benchmark, times things fairly, and draws the table."""

import multiprocessing
import os
import socket
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager
from typing import Any

from rich.console import Console
from rich.table import Table

from benchmarks import results
from benchmarks.networks import address_of
from benchmarks.results import duration as duration

CHANNELS = {"shm": "same host", "tcp": "TCP"}
ROUNDS = 9
ROUND_SECONDS = 0.12
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["benchmarks.libraries", "benchmarks.training"])


def run_ranks(
    main: Callable[..., Any],
    size: int,
    channel: str,
    *args: object,
    forked: bool = False,
    timeout: float | None = None,
) -> list[Any]:
    """Call `main(rank, *args)` in `size` new processes, and return the results.

    If `forked`, they come from a server that has imported torch already.
    """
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
        context = FORKS if forked else multiprocessing.get_context("spawn")
        others = set(multiprocessing.active_children())
        pool = stack.enter_context(ProcessPoolExecutor(size, context, _set, (environment,)))
        runs = [pool.submit(main, rank, *args) for rank in range(size)]
        try:
            for run in as_completed(runs, timeout):
                run.result()
        except BaseException:  # the other ranks would wait for this one for ever
            for process in set(multiprocessing.active_children()) - others:
                process.kill()
            raise
        return [run.result() for run in runs]


def _set(environment: dict[str, str]) -> None:
    os.environ.update(environment)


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

    options["init_method"] = f"tcp://{address_of(0)}:{theirs if library == 'torch' else ours}"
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


def verdict(ratio: float, target: float | None) -> list[str]:
    """The cells "times faster" and "target"."""
    if target is None:
        return [f"{ratio:.1f}", ""]
    return [f"{ratio:.1f}", f"{target:g}" if ratio >= target else f"[red]missed {target:g}"]


def show(title: str, columns: list[str], rows: list[list[str]]) -> None:
    """Print a table, and keep it for `publish`."""
    draw(title, columns, rows)
    results.store(title, {"columns": columns, "rows": rows})


def draw(title: str, columns: list[str], rows: list[list[str]]) -> None:
    table = Table(title=title)
    for index, column in enumerate(columns):
        table.add_column(column, justify="right" if index else "left")
    for row in rows:
        table.add_row(*row)
    Console(width=150).print(table)
