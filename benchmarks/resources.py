"""What the speed costs: an idle worker's CPU, crowded cores, and the memory for a large tensor."""

import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import CHANNELS, run_ranks, running, show, verdict
from benchmarks.round_trips import echo

CROWD = 8
GIB = 1 << 30


def idle_share(rank: int) -> float:
    with running("stagewire", rank) as rpc:
        rpc.rpc_sync((rank + 1) % CROWD, echo, (torch.ones(1 << 20),))
        rpc.barrier()
        start = time.process_time()
        time.sleep(5)
        share = (time.process_time() - start) / 5
        rpc.barrier()
        return share


def crowded_rates(rank: int) -> dict[str, float]:
    """Calls per second while every worker calls all the others in turn, with a 4 KiB tensor."""
    tensor, calls, seconds = torch.ones(1024), {"torch": 0, "ours": 0}, {"torch": 0.0, "ours": 0.0}
    with running("torch", rank) as theirs, running("stagewire", rank) as ours:
        for name, rpc in [("torch", theirs), ("ours", ours)] * 4:
            for other in range(CROWD):  # torch connects on first use
                rpc.rpc_sync(f"w{other}", echo)
            ours.barrier()
            start = time.perf_counter()
            while time.perf_counter() < start + 0.7:
                other = (rank + 1 + calls[name] % (CROWD - 1)) % CROWD
                rpc.rpc_sync(f"w{other}", echo, (tensor,))
                calls[name] += 1
            seconds[name] += time.perf_counter() - start
            ours.barrier()
    return {name: calls[name] / seconds[name] for name in calls}


def memory(field: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) << 10


def total(tensor: Any) -> float:
    return float(tensor.sum())


def peak_rise(rank: int) -> float:
    """By how many copies of a 1 GiB tensor the peak of resident memory rises."""
    tensor = torch.ones(GIB // 4 if rank == 0 else 1)
    with running("stagewire", rank) as rpc:
        rpc.rpc_sync(1 - rank, total, (torch.ones(1 << 14),))
        before = memory("VmRSS")
        rpc.barrier()
        if rank == 0:
            rpc.rpc_sync(1, total, (tensor,))
        rpc.barrier()
        return (memory("VmHWM") - before) / GIB


def main() -> None:
    rows = []
    for channel, title in CHANNELS.items():
        idle = max(run_ranks(idle_share, CROWD, channel))
        rates = run_ranks(crowded_rates, CROWD, channel)
        ours, theirs = (sum(rate[name] for rate in rates) for name in ("ours", "torch"))
        sender, receiver = run_ranks(peak_rise, 2, channel)
        rows += [
            [f"{title}: an idle worker of {CROWD}, share of a core", f"{idle:.2%}", "under 1%"],
            [
                f"{title}: {CROWD} busy workers, {ours:,.0f} calls/s to torch's {theirs:,.0f}",
                *verdict(ours / theirs, 2),
            ],
            [f"{title}: 1 GiB sent, sender's peak rise in copies", f"{sender:.3f}", "1"],
            [f"{title}: 1 GiB sent, receiver's peak rise in copies", f"{receiver:.3f}", "1"],
        ]
    show("resources", ["", "measured", "target"], rows)


if __name__ == "__main__":
    main()
