"""The operations that `round_trips` times. Each is written once, against an `rpc` module."""

import asyncio
import functools
import pickle
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed.rpc

from benchmarks import handlers
from benchmarks.handlers import ACTORS, GRAPH, GRPC, TORCH, Counter, Record, echo
from stagewire import rpc as stagewire

KIB, MIB = 1 << 10, 1 << 20
CROWDS = 2, 8, 32
Operation = Callable[[], object]
Prepare = Callable[[Any], Operation]


@dataclass
class Case:
    name: str
    prepare: Prepare
    peers: tuple[str, ...] = TORCH, ACTORS, GRPC
    #: What Ray and gRPC do in place of an operation that they have no form of.
    stand_in: Prepare | None = None
    #: How many of the things that the row counts are in one operation.
    count: int = 1
    workers: int = 2
    #: Makes the value that is echoed, for Ray's graph and for the floor.
    value: Callable[[], Any] | None = None
    #: The bytes that must travel, and other work on the value that no library can avoid.
    size: Callable[[Any], int] | None = None
    work: Callable[[Any], object] | None = None
    #: If it also runs across the delay: how many round trips it needs, one after another.
    trips: float = 0


def call(func: Callable[..., Any], *args: object) -> Prepare:
    return lambda rpc: partial(rpc.rpc_sync, "w1", func, args)


def echoed(name: str, make: Callable[[], Any], size: Any, work: Any = None, **more: Any) -> Case:
    value = functools.cache(make)
    more = {"peers": (TORCH, ACTORS, GRAPH, GRPC), "value": value} | more
    return Case(name, lambda rpc: call(echo, value())(rpc), size=size, work=work, **more)


def array(name: str, make: Callable[[], Any], work: Any = None, **more: Any) -> Case:
    return echoed(name, make, lambda value: value.nbytes, work, **more)


def pickled(name: str, make: Callable[[], Any]) -> Case:
    def there_and_back(value: object) -> None:
        pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(value, 5)), 5))

    return echoed(name, make, lambda value: len(pickle.dumps(value, 5)), there_and_back)


def payloads() -> Iterator[Case]:
    sizes = {"100 B": 100, "4 KiB": 4 * KIB, "37 KiB": 37 * KIB, "300 KiB": 300 * KIB}
    sizes |= {"1.1 MiB": 1100 * KIB, "4 MiB": 4 * MIB, "19 MiB": 19 * MIB, "64 MiB": 64 * MIB}
    for name, size in (sizes | {"640 MiB": 640 * MIB}).items():
        trips = int(name in ("4 KiB", "300 KiB", "4 MiB", "19 MiB"))
        yield array(f"tensor, {name}", partial(torch.ones, size // 4), trips=trips)
    for name, size in ("4 KiB", 4 * KIB), ("777 KiB", 777 * KIB + 1), ("7 MiB", 7 * MIB + 3):
        yield array(f"NumPy, {name}", partial(np.ones, size, np.uint8))
    yield array("bf16, 3 x 333 x 1,001", partial(torch.ones, 3, 333, 1001, dtype=torch.bfloat16))
    yield array("transposed, 1,001 x 513", lambda: torch.ones(513, 1001).T)
    dense = torch.Tensor.contiguous
    yield array("columns, 1,001 x 513", lambda: torch.ones(1001, 1539)[:, 513:1026], dense)
    yield array("every other float, 1 MiB", lambda: torch.ones(MIB // 2)[::2], dense)
    image = partial(np.ones, (720, 1280, 3), np.uint8)
    yield array("NumPy, an image's channel", lambda: image()[..., 1], np.ascontiguousarray)

    def state(count: int, kind: type = dict) -> dict[str, torch.Tensor]:
        return kind((f"layers.{index}.weight", torch.ones(256)) for index in range(count))

    def batch() -> dict[str, object]:
        return {"ids": torch.ones(8, 77, dtype=torch.long), "meta": ["a", "b"], "scale": 0.5}

    def deep() -> object:
        return functools.reduce(lambda inner, n: {"n": n, "in": [inner]}, range(50), torch.ones(9))

    yield echoed("150 tensors of 1 KiB", partial(state, 150), lambda _: 150 * KIB, trips=1)
    yield echoed("1,500 in an OrderedDict", partial(state, 1500, OrderedDict), None)
    yield echoed("small mixed dict", batch, None)
    yield echoed("a tensor 100 levels deep", deep, None)
    yield pickled("one dataclass", lambda: Record("a", 0.5, [1, 2]))
    yield pickled("1,000 dataclasses", lambda: [Record(f"{n}", n / 7, [n]) for n in range(1000)])
    yield pickled("100,000 floats", lambda: [n / 7 for n in range(100_000)])
    yield pickled("dict of 10,000 strings", lambda: {f"k{n}": f"v{n}" for n in range(10_000)})
    yield pickled("accented text, 2 KB", lambda: "déjà vu " * 200)
    yield pickled("text, 1.3 MB", lambda: "some words, " * 108_000)
    yield pickled("bytes, 5 MB", lambda: b"12345" * 1_000_000)


def in_flight(count: int) -> Prepare:
    return lambda rpc: lambda: rpc.wait_all([rpc.rpc_async("w1", echo) for _ in range(count)])


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    return asyncio.new_event_loop()


def awaited(batches: int, count: int) -> Prepare:
    async def run(rpc: Any) -> None:
        for _ in range(batches):
            calls = [rpc.awaitable("w1", echo) for _ in range(count)]
            await (asyncio.gather(*calls) if count > 1 else calls[0])

    return lambda rpc: lambda: _loop().run_until_complete(run(rpc))


def threads(rpc: Any) -> Operation:
    pool = ThreadPoolExecutor(8)
    return lambda: list(pool.map(lambda _: [rpc.rpc_sync("w1", echo) for _ in range(25)], range(8)))


def failing(rpc: Any) -> Operation:
    def operation() -> None:
        with suppress(*rpc.raises):
            rpc.rpc_sync("w1", handlers.fail)

    return operation


@stagewire.functions.async_execution
@torch.distributed.rpc.functions.async_execution
def answer_later(library: str) -> Any:
    return handlers.libraries[library].rpc_async("w0", echo)


def on_counter(use: Callable[[Any], object]) -> Prepare:
    return lambda rpc: partial(use, rpc.remote("w1", Counter))


def calls() -> Iterator[Case]:
    def each(use: Callable[[Any], object]) -> Prepare:
        return lambda rpc: partial(use, rpc)

    increment, only_torch = call(handlers.increment), (TORCH,)
    everyone = TORCH, ACTORS, GRAPH, GRPC
    yield Case("rpc_sync", call(echo), everyone, value=lambda: None, size=lambda _: 0, trips=1)
    yield Case(
        "rpc_async, wait", each(lambda rpc: rpc.rpc_async("w1", echo).wait()), stand_in=in_flight(1)
    )
    yield Case("1,000 rpc_async, each", in_flight(1000), count=1000, trips=1)
    yield Case("10,000 rpc_async, each", in_flight(10_000), count=10_000)
    chained = each(lambda rpc: rpc.rpc_async("w1", echo).then(lambda done: done.value()).wait())
    yield Case("rpc_async, then, wait", chained, only_torch)
    yield Case("await, one by one", awaited(20, 1), count=20)
    yield Case("await 100 together, each", awaited(1, 100), count=100, trips=1)
    yield Case("8 calling threads, each call", threads, count=200)
    yield Case("async def handler", call(handlers.echo_in_loop), (ACTORS,))
    yield Case("async_execution handler", lambda rpc: call(answer_later, rpc.name)(rpc), only_torch)
    yield Case("nested call", lambda rpc: call(handlers.call_back, rpc.name)(rpc), trips=2)
    yield Case("handler raises", failing)
    yield Case("call to itself", lambda rpc: partial(rpc.rpc_sync, "w0", echo), (TORCH, GRPC))
    yield Case("a lambda as the function", call(lambda: None), ())
    made = each(lambda rpc: rpc.remote("w1", echo).to_here())
    yield Case("remote, to_here", made, (TORCH, ACTORS), call(echo), trips=1)
    yield Case("to_here again", on_counter(lambda counter: counter.to_here()), only_torch)
    lend = each(lambda rpc: rpc.rpc_sync("w1", handlers.fetch, (rpc.RRef(1),)))
    yield Case("pass an RRef, callee fetches", lend, only_torch, trips=2)
    for name, use in {
        "rpc_sync": lambda counter: counter.rpc_sync().increment(),
        "rpc_async": lambda counter: counter.rpc_async().increment().wait(),
        "remote": lambda counter: counter.remote().increment().to_here(),
    }.items():
        yield Case(
            f"proxy, {name}", on_counter(use), stand_in=increment, trips=int(name == "remote")
        )
    yield Case("RRef, local_value", each(lambda rpc: rpc.RRef(1).local_value()), only_torch)
    yield Case("owner", on_counter(lambda counter: counter.owner()), only_torch)
    yield Case("get_worker_info", lambda rpc: partial(rpc.get_worker_info, "w1"), only_torch)
    yield Case("stats", lambda rpc: rpc.stats, ())


def crowd(size: int) -> Iterator[Case]:
    names = [f"w{rank}" for rank in range(size)]
    others = names[1:]

    def on(workers: list[str], func: Any, arguments: Callable[[str], tuple[Any, ...]]) -> Prepare:
        return lambda rpc: (
            lambda: rpc.wait_all(
                [rpc.rpc_async(name, func, (rpc.name, *arguments(name))) for name in workers]
            )
        )

    def fan_out(value: Callable[[], object]) -> Prepare:
        return lambda rpc: (
            lambda: rpc.wait_all([rpc.rpc_async(name, echo, (value(),)) for name in others])
        )

    def case(name: str, prepare: Prepare, **more: Any) -> Case:
        return Case(f"{size} workers, {name}", prepare, workers=size, **more)

    for name, nbytes in ("4 KiB", 4 * KIB), ("1 MiB", MIB):
        value = functools.cache(partial(np.ones, nbytes, np.uint8))
        # A graph of 31 spinning actors times out, and can fill a host's memory.
        peers = (TORCH, ACTORS, GRAPH, GRPC) if size < 32 else (TORCH, ACTORS, GRPC)
        yield case(f"fan-out of {name}", fan_out(value), peers=peers, value=value)
    passes = 250 // len(others)
    fan_in = on(others, handlers.drive, lambda _: (["w0"], passes))
    yield case("fan-in", fan_in, count=passes)
    turns = max(250 // (size * len(others)), 1)
    mesh = on(names, handlers.drive, lambda me: ([name for name in names if name != me], turns))
    # With torch's links between all of 32 workers too, a host can run out of memory.
    peers = (TORCH, ACTORS, GRPC) if size < 32 else (ACTORS, GRPC)
    yield case("all to all", mesh, peers=peers, count=turns)
    times = max(100 // size, 5)
    for name, args in ("barrier", (names,)), ("all_gather", (np.ones(KIB, np.float32),)):
        prepare = on(names, handlers.repeat, lambda _, name=name, args=args: (name, args, times))
        yield case(name, prepare, peers=(TORCH,), count=times, trips=times / 2 * (size == 2))


def groups() -> Iterator[Case]:
    for size in CROWDS:
        yield from crowd(size)
