"""Round trips between two workers, beside `torch.distributed.rpc` in the same two processes."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from benchmarks import floors
from benchmarks.harness import (
    CHANNELS,
    compare,
    duration,
    mean_seconds,
    run_ranks,
    running,
    show,
    verdict,
)

KIB, MIB = 1 << 10, 1 << 20
Operation = Callable[[], object]


def echo(value: object = None) -> object:
    return value


class Counter:
    count = 0

    def increment(self) -> int:
        self.count += 1
        return self.count


def send(value: object) -> Callable[[Any], Operation]:
    return lambda rpc: lambda: rpc.rpc_sync("w1", echo, (value,))


def many_in_flight(rpc: Any) -> Operation:
    return lambda: torch.futures.wait_all([rpc.rpc_async("w1", echo) for _ in range(1000)])


def method_call(rpc: Any) -> Operation:
    counter = rpc.remote("w1", Counter)
    return lambda: counter.rpc_sync().increment()


@dataclass
class Case:
    name: str
    prepare: Callable[[Any], Operation] | None = None  # None: echo a tensor of `size` bytes
    size: int | None = None
    targets: tuple[float, float] | None = None  # times faster than torch: same host, TCP
    calls: int = 1


def cases() -> list[Case]:
    state = {f"layers.{index}.weight": torch.randn(256) for index in range(150)}
    batch = {"ids": torch.ones(8, 77, dtype=torch.long), "meta": ["a", "b"], "scale": 0.5}
    return [
        Case("no payload", lambda rpc: lambda: rpc.rpc_sync("w1", echo), 0, (8, 5)),
        Case("100 B tensor", size=100),
        Case("4 KiB", size=4 * KIB, targets=(8, 10)),
        Case("37 KiB", size=37 * KIB),
        Case("300 KiB", size=300 * KIB, targets=(6, 6)),
        Case("1.1 MiB", size=1100 * KIB),
        Case("4 MiB", size=4 * MIB, targets=(4, 1.5)),
        Case("7 MiB", size=7 * MIB),
        Case("19 MiB", size=19 * MIB),
        Case("64 MiB", size=64 * MIB, targets=(7, 2)),
        Case("state dict, 150 x 1 KiB", send(state), targets=(4, 8)),
        Case("small mixed dict", send(batch)),
        Case("1,000 rpc_async, per call", many_in_flight, targets=(8, 5), calls=1000),
        Case("rpc_async().wait()", lambda rpc: lambda: rpc.rpc_async("w1", echo).wait()),
        Case(
            "remote().to_here()", lambda rpc: lambda: rpc.remote("w1", echo).to_here(), None, (5, 4)
        ),
        Case("rref.rpc_sync().method()", method_call, targets=(8, 5)),
    ]


def measure(case: Case, ours: Any, theirs: Any, channel: str) -> list[str]:
    operations = {}
    prepare = case.prepare
    if prepare is None:
        assert case.size
        tensor = torch.randn(case.size // 4)
        prepare = send(tensor)
        operations["numpy"] = send(tensor.numpy())(ours)
    operations |= {"ours": prepare(ours), "torch": prepare(theirs)}
    timers = {name: partial(mean_seconds, operation) for name, operation in operations.items()}
    if case.size is not None:
        floor = floors.plain_socket if channel == "tcp" else floors.same_host
        timers["floor"] = partial(floor, case.size)
    times = {name: seconds / case.calls for name, seconds in compare(timers).items()}
    target = case.targets[channel == "tcp"] if case.targets else None
    cells = [duration(times.get(name)) for name in ("torch", "ours", "numpy", "floor")]
    return [case.name, *cells, *verdict(times["torch"] / times["ours"], target)]


def worker(rank: int, channel: str, words: list[str]) -> list[list[str]]:
    with running("torch", rank) as theirs, running("stagewire", rank) as ours:
        chosen = [case for case in cases() if any(word in case.name for word in words or [""])]
        return [measure(case, ours, theirs, channel) for case in chosen if rank == 0]


def main(words: list[str]) -> None:
    for channel, title in CHANNELS.items():
        floor = "plain socket" if channel == "tcp" else "floor"
        columns = [
            "round trip",
            "torch",
            "Stagewire",
            "with NumPy",
            floor,
            "times faster",
            "target",
        ]
        show(title, columns, run_ranks(worker, 2, channel, channel, words)[0])


if __name__ == "__main__":
    main(sys.argv[1:])
