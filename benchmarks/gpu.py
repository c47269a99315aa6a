"""Round trips of GPU tensors between two processes on one card, beside torch's RPC.

Each trip ends with its result synchronised. The floor is two bare copies through mapped buffers.
"""

import os
import pickle
import sys
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from benchmarks.harness import compare, duration, mean_seconds, run_ranks, running, show, verdict
from stagewire.transport import Streams
from stagewire.transport.gpu.driver import count_devices

KIB, MIB = 1 << 10, 1 << 20
# The payload's bytes, its number of tensors, and the target on one host and over TCP.
PAYLOADS = {
    "4 KiB": (4 * KIB, 1, 3, 2.5),
    "4 MiB": (4 * MIB, 1, 3, 2),
    "64 MiB": (64 * MIB, 1, 4, 2),
    "150 small tensors": (4 * KIB, 150, 15, 10),
}


def echo(value: Any) -> Any:
    return value


def _trip(rpc: Any, payload: Any) -> None:
    rpc.rpc_sync("w1", echo, args=(payload,))
    torch.cuda.current_stream().synchronize()


def _payload(size: int, count: int) -> Any:
    tensors = [torch.rand(size // 4).cuda() for _ in range(count)]
    return tensors if count > 1 else tensors[0]


def _calls(rank: int, channel: str) -> tuple[dict[str, dict[str, float]], str]:
    maps = {f"w{1 - rank}": {0: 0}}
    over_tcp = {"_channels": ["basic", "cuda_basic"]} if channel == "tcp" else {}
    times, chosen = {}, ""
    with (
        running("stagewire", rank, device_maps=maps) as ours,
        running("torch", rank, device_maps=maps, **over_tcp) as theirs,
    ):
        for name, (size, count, *_) in PAYLOADS.items() if rank == 0 else ():
            payload, timers = _payload(size, count), {}
            for library, rpc in ("stagewire", ours), ("torch", theirs):
                torch.testing.assert_close(rpc.rpc_sync("w1", echo, args=(payload,)), payload)
                timers[library] = partial(mean_seconds, partial(_trip, rpc, payload))
            times[name] = compare(timers)
            chosen = ours.stats()["peers"]["w1"]["gpu_channels"][0]["channel"]
        ours.barrier()  # torch's shutdown must not begin during the measurements
    return times, chosen


def _bare(rank: int) -> dict[str, float]:
    """Each side copies into the other's buffer, waits for that, and says so through the link."""
    address = f"tcp://127.0.0.1:{os.environ['BENCH_PORTS'].split()[0]}"
    streams = Streams.join("bare", rank=rank, world_size=2, init_method=address)
    own, source = (torch.empty(64 * MIB, dtype=torch.uint8, device="cuda") for _ in range(2))
    streams.send(1 - rank, bytes(ForkingPickler.dumps(own)))
    theirs = pickle.loads(streams.recv(1 - rank))

    def copy(size: int) -> None:
        theirs[:size].copy_(source[:size])
        torch.cuda.current_stream().synchronize()
        streams.send(1 - rank, size)

    def trip(size: int) -> None:
        copy(size)
        streams.recv(1)

    times = {}
    if rank == 0:
        sizes = {name: size for name, (size, count, *_) in PAYLOADS.items() if count == 1}
        times = compare({n: partial(mean_seconds, partial(trip, s)) for n, s in sizes.items()})
        streams.send(1, 0)
    while rank and (size := streams.recv(0)):
        copy(size)
    theirs = None
    streams.send(1 - rank, None)
    streams.recv(1 - rank)
    streams.close()
    return times


def main() -> None:
    if not count_devices() or not torch.cuda.is_available():
        sys.exit("these benchmarks need a GPU, and a torch that was built with CUDA")
    card = torch.cuda.get_device_name()
    for channel, title in ("shm", "same host"), ("tcp", "over TCP"):
        times, chosen = run_ranks(_calls, 2, channel, channel)[0]
        rows = []
        for name, (_, _, *targets) in PAYLOADS.items():
            ours, theirs = times[name]["stagewire"], times[name]["torch"]
            cells = verdict(theirs / ours, targets[channel == "tcp"])
            rows.append([name, duration(ours), duration(theirs), *cells])
        columns = ["payload", "Stagewire", "torch", "times faster", "target"]
        show(f"GPU round trips, {title}, through {chosen}, on one {card}", columns, rows)
    floors = run_ranks(_bare, 2, "shm")[0]
    rows = [[name, duration(seconds)] for name, seconds in floors.items()]
    show("Bare copies, there and back", ["payload", "time"], rows)


if __name__ == "__main__":
    main()
