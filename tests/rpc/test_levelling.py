"""Memory, threads and objects level off."""

import gc
import resource
import threading
from contextlib import suppress
from pathlib import Path

import torch

from stagewire import rpc
from stagewire.rpc import current
from tests.rpc.scenes import Tracked, await_all_freed, echo, eventually, on, on_w0, throw

MIB = 1 << 20


def census():
    eventually(lambda: not current.runtime().calls.unfinished)
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    return resident, len(gc.get_objects()), threading.active_count()


async def echo_later(value):
    return value


def churn(rounds):
    tensor = torch.ones(MIB // 4)
    for _ in range(rounds):
        on("w1", echo, tensor)
        rpc.rpc_async("w1", echo_later, (tensor,)).then(lambda done: done.wait()).wait()
        rref = rpc.remote("w1", Tracked, (tensor,))
        on("w1", echo, rref).remote().add().to_here()
        on("w1", rpc.RRef.to_here, rpc.RRef(tensor))
        with suppress(KeyError):
            rpc.rpc_async("w1", throw, (KeyError(),)).wait()
        with suppress(KeyError):
            rpc.remote("w1", lambda _: throw(KeyError()), (tensor,)).to_here()


@on_w0(num_worker_threads=128)
def test_thousands_of_large_calls_and_rrefs_leave_nothing(channel):
    def after(rounds):
        churn(rounds)
        await_all_freed("w0", "w1")
        return census(), on("w1", census)

    for early, late in zip(after(100), after(400), strict=True):
        resident, objects, _ = (b - a for a, b in zip(early, late, strict=True))
        assert resident < 64 * MIB  # one tensor kept in each round would be 400
        assert objects < 400
        assert late[2] < 32


def call_everyone(rank, size):
    return sum(torch.futures.wait_all([rpc.rpc_async(to, echo, (to,)) for to in range(size)]))


def test_thirty_two_workers_call_each_other_and_stop(job):
    assert job.run_rpc(call_everyone, 32, 32) == [496] * 32
