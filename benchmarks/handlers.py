"""What the callee runs, whichever library brings the call.

Every Ray actor imports this, so it leaves torch alone.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

STAGEWIRE, TORCH, ACTORS, GRAPH, GRPC = "Stagewire", "torch", "Ray actors", "Ray graph", "gRPC"
#: The libraries that run in this process, by name. Each looks like an `rpc` module.
libraries: dict[str, Any] = {}
_counts = itertools.count()


def echo(value: object = None) -> object:
    return value


async def echo_in_loop(value: object = None) -> object:
    return value


def increment() -> int:
    return next(_counts)


def fail() -> None:
    raise ValueError("as asked")


def call_back(library: str) -> object:
    return libraries[library].rpc_sync("w0", echo)


def fetch(rref: Any) -> object:
    return rref.to_here()


def drive(library: str, callees: list[str], passes: int) -> None:
    """Call each of `callees` at once with 4 KiB, and wait for them all; so many times."""
    rpc, array = libraries[library], np.ones(1024, np.float32)
    for _ in range(passes):
        if len(callees) == 1:
            rpc.rpc_sync(callees[0], echo, (array,))
        else:
            rpc.wait_all([rpc.rpc_async(callee, echo, (array,)) for callee in callees])


def repeat(library: str, collective: str, args: tuple[object, ...], times: int) -> None:
    for _ in range(times):
        getattr(libraries[library], collective)(*args)


class Counter:
    count = 0

    def increment(self) -> int:
        self.count += 1
        return self.count


@dataclass
class Record:
    name: str
    score: float
    tags: list[int]


#: What gRPC and Ray serve, as methods that are declared ahead.
SERVED = echo, increment, fail, call_back, drive
