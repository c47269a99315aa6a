"""Stopping, however the group has fared."""

import asyncio
import contextlib
import gc
import io
import os
import threading

import pytest

from stagewire import rpc
from stagewire.errors import (
    CallTimeoutError,
    ClosedError,
    JoinError,
    PeerClosedError,
    PeerDiedError,
)
from tests.jobs import results
from tests.rpc.scenes import (
    Tracked,
    alive,
    await_arrival,
    descriptors,
    echo,
    eventually,
    join,
    keep,
    kept,
    kill,
    on,
    on_w0,
    open_gate,
    wait_at_gate,
)


def use_before_and_after():
    def refuses_everything():
        for use in (
            lambda: rpc.rpc_sync("w0", echo),
            lambda: rpc.rpc_async("w0", echo),
            lambda: rpc.remote("w0", echo),
            lambda: rpc.RRef(1),
            rpc.get_worker_info,
            rpc.barrier,
            rpc.stats,
            rpc.shutdown,
        ):
            with pytest.raises(ClosedError, match="init_rpc"):
                use()

    refuses_everything()
    join("w0", 0, 1)
    with pytest.raises(RuntimeError, match="already running"):
        join("w0", 0, 1)
    assert on("w0", echo, 1) == 1
    rpc.shutdown()
    refuses_everything()


def test_nothing_works_outside_init_and_shutdown(job):
    job.start(use_before_and_after).result()


def fail_to_join(rank):
    with pytest.raises(JoinError, match="timed out"):
        join("alone", rank, 2, init_timeout=0.05)
    rpc.shutdown()
    join("alone", 0, 1)
    rpc.shutdown()
    eventually(lambda: threading.active_count() == 1)


@pytest.mark.parametrize("rank", [0, 1])
def test_shutdown_after_a_failed_init_returns(job, rank):
    job.start(fail_to_join, rank).result()


def outlive(rank):
    join(f"w{rank}", rank, 3)
    if rank == 1:
        wait_at_gate()
    if rank == 0:
        on("w1", await_arrival)
        kill("w1")
        for i in range(1000):
            assert on("w2", echo, i) == i
    with pytest.raises(PeerDiedError, match="without all workers: worker 'w1'"):
        rpc.shutdown()


def test_the_survivors_serve_each_other_and_then_name_the_dead(job, channel):
    first, _, last = (job.start(outlive, rank) for rank in range(3))
    results([first, last])


async def wait_for_ever():
    open_gate("reached coroutine")
    await asyncio.Event().wait()


def stop_abruptly(rank):
    join(f"w{rank}", rank, 2)
    if rank == 1:
        waiting = rpc.rpc_async("w0", wait_for_ever)
        with pytest.raises(PeerClosedError, match="without waiting for the others"):
            waiting.wait()
        open_gate()
        with pytest.raises(PeerClosedError, match="'w0'"):
            rpc.shutdown()
        return
    future, rref = rpc.rpc_async("w1", wait_at_gate), rpc.remote("w1", wait_at_gate)
    chained = future.then(lambda done: done.wait())
    await_arrival("coroutine")
    rpc.shutdown(graceful=False)
    for wait in future.wait, chained.wait, rref.to_here:
        with pytest.raises(ClosedError):
            wait()
    eventually(lambda: threading.active_count() == 1)


def test_an_abrupt_shutdown_fails_what_is_pending_on_both_sides(job, channel):
    job.run(stop_abruptly, 2)


@rpc.functions.async_execution
def never_answer():
    return rpc.Future()


def hold_an_unmade_value(rank):
    join(f"w{rank}", rank, 2)
    if rank == 1:
        rref = rpc.remote("w0", never_answer)
        rpc.rpc_async("w0", lambda r: (keep(r), open_gate()), (rref,))
        with pytest.raises(PeerClosedError):
            rref.to_here()
    else:
        wait_at_gate()
    rpc.shutdown(graceful=False)
    if rank == 0:
        with pytest.raises(ClosedError, match="before this value was made"):
            kept().local_value()


def test_an_owner_does_not_wait_for_a_value_that_shutdown_has_ruled_out(job):
    job.run(hold_an_unmade_value, 2)


def run_out_of_time(rank, own_call):
    join(f"w{rank}", rank, 2)
    if rank == 1:
        eventually(lambda: not rpc.stats()["peers"]["w0"]["alive"])
        rpc.shutdown(graceful=False)
        return
    if own_call:
        rpc.rpc_async("w1", never_answer)
    with pytest.raises(CallTimeoutError, match="own calls" if own_call else "'w1'"):
        rpc.shutdown(timeout=0.05)
    with pytest.raises(ClosedError):
        on("w1", echo)


@pytest.mark.parametrize("own_call", [False, True])
def test_a_shutdown_that_times_out_says_why_and_still_stops(job, own_call):
    job.run(run_out_of_time, 2, own_call)


hops = []


def hop(how, left):
    hops.append(left)
    to = (rpc.get_worker_info().id + 1) % 3
    if not left:
        return
    if how == "callbacks":
        rpc.rpc_async(to, echo).then(lambda _: hop(how, left - 1))
    else:
        getattr(rpc, how)(to, hop, (how, left - 1))


def leave_work_in_flight(rank, how):
    join(f"w{rank}", rank, 3)
    if rank == 1:
        hop(how, 300)
    rpc.shutdown()
    return hops


@pytest.mark.parametrize("how", ["callbacks", "rpc_async", "remote"])
def test_shutdown_waits_for_work_that_starts_more_work(job, how):
    done = job.run(leave_work_in_flight, 3, how)
    assert sorted(left for hops in done for left in hops) == list(range(301))


@on_w0()
def test_a_handler_cannot_shut_down_gracefully():
    with pytest.raises(RuntimeError, match="would wait for itself"):
        on("w1", rpc.shutdown)
    assert on("w1", echo, 1) == 1


def start_again(rank):
    gc.freeze()  # so that each collection is quick
    counts, old = [], None
    for _ in range(8):
        join(f"w{rank}", rank, 2)
        if old:
            with pytest.raises(ClosedError):
                old.to_here()
            with pytest.raises(ClosedError, match="has been shut down"):
                on(1 - rank, echo, old)
        old = rpc.remote(1 - rank, Tracked)
        assert old.rpc_sync().add() == 1
        assert on(1 - rank, os.getpid) != os.getpid()
        rpc.shutdown()
        eventually(lambda: threading.active_count() == 1)
        assert alive() == 0
        counts.append(descriptors())
    return counts


def test_a_group_can_be_started_again_and_leaves_nothing_behind(job, channel):
    for counts in job.run(start_again, 2):
        assert counts[-1] <= counts[1]


def finish_when_told(name):
    wait_at_gate()
    # Were the shutdown not waiting, w0 would be gone by the end of this.
    for _ in range(200):
        on("w0", echo)
    keep(on("w0", echo, "finished"), name)


def outlast_the_timeout(rank):
    join(f"w{rank}", rank, 2)
    if rank == 0:
        held = rpc.remote("w1", finish_when_told, ("held",), timeout=0.01)
        rpc.remote("w1", finish_when_told, ("dropped",), timeout=0.01)
        with pytest.raises(CallTimeoutError):
            rpc.rpc_async("w1", wait_at_gate, timeout=0.05).wait()
        on("w1", open_gate)
    rpc.shutdown()
    return (kept("held"), kept("dropped")) if rank else held.is_owner()


def test_shutdown_waits_for_a_remote_call_whose_timeout_nobody_saw(job):
    assert job.run(outlast_the_timeout, 2) == [False, ("finished", "finished")]


def abandon_a_handler(rank):
    join(f"w{rank}", rank, 2)
    if rank == 0:
        with pytest.raises(CallTimeoutError):
            rpc.rpc_sync("w1", wait_at_gate, timeout=0.01)
        on("w1", await_arrival)
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        rpc.shutdown()
    open_gate()
    return stderr.getvalue()


def test_shutdown_says_when_it_leaves_a_handler_running(job):
    quiet, warned = job.run(abandon_a_handler, 2)
    assert not quiet
    assert "1 of its handlers still running" in warned
