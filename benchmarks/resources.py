"""What the speed costs in CPU and memory, and how it holds up under load and death."""

import multiprocessing
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from benchmarks.handlers import echo
from benchmarks.harness import CHANNELS, duration, run_ranks, running, show
from stagewire import rpc
from stagewire.errors import PeerDiedError

CROWD = 8
GIB = 1 << 30


def idle_share(rank: int) -> float:
    with running("stagewire", rank):
        rpc.rpc_sync((rank + 1) % CROWD, echo, (torch.ones(1 << 20),))
        rpc.barrier()
        start = time.process_time()
        time.sleep(5)
        share = (time.process_time() - start) / 5
        rpc.barrier()
        return share


def memory(field: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) << 10


def total(tensor: Any) -> float:
    return float(tensor.sum())


def peak_rise(rank: int) -> float:
    """By how many copies of a 1 GiB tensor the peak of resident memory rises."""
    tensor = torch.ones(GIB // 4 if rank == 0 else 1)
    with running("stagewire", rank):
        rpc.rpc_sync(1 - rank, total, (torch.ones(1 << 14),))
        before = memory("VmRSS")
        rpc.barrier()
        if rank == 0:
            rpc.rpc_sync(1, total, (tensor,))
        rpc.barrier()
        return (memory("VmHWM") - before) / GIB


def growth(rank: int) -> float:
    """The rise of resident memory over a million calls and 100,000 RRefs, after a tenth as many."""
    tensor, resident = torch.ones(16), []
    with running("stagewire", rank):
        for rrefs in 10_000, 100_000:
            for _ in range(rrefs if rank == 0 else 0):
                rpc.remote(1, echo, (tensor,)).to_here()
                torch.futures.wait_all([rpc.rpc_async(1, echo) for _ in range(10)])
            rpc.barrier()
            resident.append(memory("VmRSS"))
    return (resident[1] - resident[0]) / (1 << 20)


def small_beside_large(rank: int) -> list[float]:
    """The times of empty calls, while another thread sends 512 MiB tensors on the same link."""
    times = []
    with running("stagewire", rank), ThreadPoolExecutor(1) as thread:
        large = torch.ones(GIB // 8 if rank == 0 else 1)
        sending = thread.submit(lambda: [rpc.rpc_sync(1, len, (large,)) for _ in range(8)])
        while rank == 0 and not sending.done():
            start = time.perf_counter()
            rpc.rpc_sync(1, echo)
            times.append(time.perf_counter() - start)
            time.sleep(0.001)
    return times


def victim(held: int) -> None:
    with running("stagewire", 1):
        _ballast = torch.ones(held, dtype=torch.uint8)
        rpc.barrier()
        time.sleep(600)


def kill_to_error(rank: int, held: int) -> float:
    """From SIGKILL of a worker that holds `held` bytes, to the failure of a call to it."""
    process = multiprocessing.get_context("spawn").Process(target=victim, args=(held,))
    os.environ["BENCH_SIZE"] = "2"
    process.start()
    with suppress(PeerDiedError), running("stagewire", rank):
        rpc.barrier()
        pending = rpc.rpc_async(1, time.sleep, (60,))
        start = time.perf_counter()
        process.kill()
        pending.block()
        seconds = time.perf_counter() - start
    process.join()
    return seconds


def main() -> None:
    for channel, title in CHANNELS.items():
        idle = max(run_ranks(idle_share, CROWD, channel, forked=True))
        sender, receiver = run_ranks(peak_rise, 2, channel, forked=True)
        delays = run_ranks(small_beside_large, 2, channel, forked=True)[0]
        light, heavy = (
            run_ranks(kill_to_error, 1, channel, held, forked=True)[0] for held in (0, GIB)
        )
        grown = max(run_ranks(growth, 2, channel, forked=True))
        rows = [
            [f"an idle worker of {CROWD}, share of a core", f"{idle:.2%}", "under 1%"],
            ["1 GiB sent, sender's peak rise in copies", f"{sender:.3f}", "1"],
            ["1 GiB sent, receiver's peak rise in copies", f"{receiver:.3f}", "1"],
            ["a million calls and 100,000 RRefs, memory growth", f"{grown:.1f} MiB", "flat"],
            ["a small call beside 512 MiB ones, median", duration(statistics.median(delays)), ""],
            ["a small call beside 512 MiB ones, worst", duration(max(delays)), ""],
            ["kill to error, a worker with torch loaded", duration(light), "100 ms"],
            ["kill to error, with 1 GiB of tensors too", duration(heavy), "100 ms"],
        ]
        show(f"Resources, {title}", ["", "measured", "target"], rows)


if __name__ == "__main__":
    main()
