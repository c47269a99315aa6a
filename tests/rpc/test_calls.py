"""What can be called, on whom, and for how long."""

import functools
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from stagewire import rpc
from stagewire.errors import CallTimeoutError, UnknownWorkerError
from tests.rpc.scenes import (
    Tracked,
    Unloadable,
    await_arrival,
    echo,
    eventually,
    on,
    on_w0,
    open_gate,
    wait_at_gate,
)


def add_on_the_other(rank):
    other = f"w{1 - rank}"
    total = rpc.rpc_sync(other, torch.add, args=(torch.ones(2), rank))
    return total.tolist(), rpc.stats()["peers"][other]["channel"]


def test_both_workers_call_each_other(job, channel):
    assert job.run_rpc(add_on_the_other, 2) == [([1, 1], channel), ([2, 2], channel)]


def my_name():
    return rpc.get_worker_info().name


@on_w0()
def test_a_worker_is_a_name_a_rank_or_an_info():
    info = rpc.get_worker_info("w1")
    assert (info.name, info.id) == ("w1", 1)
    assert info == on("w1", rpc.get_worker_info) == on("w1", echo, info)
    assert len({info, rpc.get_worker_info("w1"), rpc.get_worker_info()}) == 2
    assert [on(to, my_name) for to in ("w1", 1, info, "w0", 0)] == ["w1"] * 3 + ["w0"] * 2


@on_w0()
def test_every_kind_of_callable_runs():
    weights = torch.arange(3.0)

    class Local:
        def __call__(self, x):
            return x + 1

    assert on("w1", lambda x, *, by: x * by, 2, by=3) == 6
    assert on("w1", lambda: weights.sum().item()) == 3
    assert on("w1", Local(), 1) == 2
    assert isinstance(on("w1", Local), Local)
    assert on("w1", functools.partial(pow, 2), 5) == 32
    assert on("w1", Tracked(4).add, 2) == 6
    assert on("w1", max, 1, 2) == 2
    assert on("w1", torch.Tensor.sum, weights) == 3
    assert on("w1", torch.nn.functional.relu, -weights).tolist() == [0, 0, 0]
    assert rpc.rpc_sync("w1", pow, [2, 3]) == 8


count = 0


def increment():
    global count
    count += 1
    return count


@on_w0()
def test_named_functions_use_the_callees_globals():
    assert [on("w1", increment) for _ in range(3)] == [1, 2, 3]
    assert on("w1", lambda function: function(), increment) == 4
    assert count == 0


@pytest.mark.parametrize("to", ["w0", "w1"])
@on_w0()
def test_arguments_are_copied_before_the_call_returns(to):
    tensor, items = torch.zeros(100_000), [1]
    future = rpc.rpc_async(to, wait_at_gate, ((tensor, items),))
    tensor += 1
    items.append(2)
    on(to, open_gate)
    assert not future.wait()[0].any()
    assert future.wait()[1] == [1]
    on(to, torch.Tensor.zero_, tensor)
    assert tensor.all()


@on_w0(size=1)
def test_a_lone_worker_calls_itself_on_another_thread():
    assert on("w0", os.getpid) == os.getpid()
    assert on("w0", threading.get_ident) != threading.get_ident()


@on_w0(size=3)
def test_many_threads_each_get_their_own_replies(channel):
    def work(thread):
        for i in range(100):
            to, value = f"w{i % 3}", (thread, i)
            assert on(to, echo, value) == value
            assert rpc.rpc_async(to, echo, (value,)).wait() == value
            assert rpc.remote(to, echo, (value,)).to_here() == value
        return thread

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(work, range(12))) == list(range(12))


@on_w0(rpc_timeout=0.05)
def test_timeouts(channel):
    assert rpc.get_rpc_timeout() == 0.05
    unlimited = rpc.rpc_async("w1", wait_at_gate, (1,), timeout=0)
    longer = rpc.rpc_async("w1", wait_at_gate, (2,), timeout=30)
    with pytest.raises(CallTimeoutError, match=r"wait_at_gate.*'w1'.*0\.05 s.*longer") as caught:
        rpc.rpc_sync("w1", wait_at_gate)
    assert isinstance(caught.value, RuntimeError)
    assert isinstance(caught.value, TimeoutError)
    unwatched = rpc.rpc_async("w1", wait_at_gate, timeout=0.01)
    eventually(lambda: unwatched.done())
    with pytest.raises(CallTimeoutError, match=r"0\.01 s"):
        unwatched.wait()
    rpc.rpc_sync("w1", open_gate, timeout=0)
    assert (unlimited.wait(), longer.wait()) == (1, 2)
    assert rpc.rpc_sync("w1", echo, (3,), timeout=0) == 3  # and not a late reply to another call


@on_w0()
def test_what_cannot_travel_fails_that_call_alone():
    for call in rpc.rpc_sync, rpc.rpc_async, rpc.remote:
        with pytest.raises(TypeError, match=r"(?s)generator.*Nothing was sent to worker 'w1'"):
            call("w1", echo, ((i for i in ()),))
    assert rpc.stats()["peers"]["w1"]["calls_sent"] == 0
    for call in rpc.rpc_sync, lambda *args: rpc.rpc_async(*args).wait():
        with pytest.raises(TypeError, match=r"(?s)lock.*result could not be sent"):
            call("w1", threading.Lock)
        with pytest.raises(ValueError, match=r"(?s)not a number.*Raised on worker 'w1'"):
            call("w1", echo, (Unloadable(),))
        with pytest.raises(ValueError, match=r"(?s)not a number.*result could not be loaded"):
            call("w1", Unloadable)
    with pytest.raises(TypeError, match="async_execution"):
        on("w1", rpc.rpc_async, "w0", echo)
    assert on("w1", echo, 1) == 1


class ExitsWhenPickled:
    def __reduce__(self):
        raise SystemExit


@on_w0()
def test_a_result_that_exits_while_it_is_pickled_is_still_answered():
    with pytest.raises(RuntimeError, match="could not be sent"):
        on("w1", ExitsWhenPickled)


@on_w0()
def test_a_function_that_the_callee_lacks_is_explained():
    def only_here():
        pass

    only_here.__qualname__ = "only_here"
    globals()["only_here"] = only_here
    with pytest.raises(AttributeError, match="the receiver must define it too"):
        on("w1", only_here)


@on_w0()
def test_bad_arguments_fail_at_the_caller():
    for call in rpc.rpc_sync, rpc.rpc_async, rpc.remote:
        for to in "w7", 7, -1:
            with pytest.raises(UnknownWorkerError, match="the group has w0, w1"):
                call(to, echo)
        with pytest.raises(ValueError, match="a name, a rank or a WorkerInfo"):
            call(1.0, echo)
        with pytest.raises(TypeError, match="callable"):
            call("w1", "echo")
        with pytest.raises(TypeError, match=r"args=\(x,\)"):
            call("w1", echo, torch.ones(1))
        with pytest.raises(TypeError, match="number of seconds"):
            call("w1", echo, timeout=None)
        for timeout in -2, float("nan"):
            with pytest.raises(ValueError, match="0 for no limit"):
                call("w1", echo, timeout=timeout)
    with pytest.raises(RuntimeError, match="no worker 'w7'"):
        rpc.get_worker_info("w7")
    assert rpc.stats()["peers"]["w1"]["calls_sent"] == 0


@on_w0()
def test_stats_count_calls_bytes_and_rrefs(channel):
    on("w1", echo, torch.zeros(1 << 20, dtype=torch.uint8))
    pending = rpc.rpc_async("w1", wait_at_gate)
    on("w1", await_arrival)
    rref = rpc.remote("w1", Tracked)
    rref.to_here()
    ours, theirs = rpc.stats(), on("w1", rpc.stats)
    link = ours["peers"]["w1"]
    assert (link["channel"], link["alive"]) == (channel, True)
    assert link["calls_sent"] == 5
    assert link["calls_pending"] >= 1
    assert theirs["peers"]["w0"]["calls_received"] == 6
    assert 1 << 20 <= link["bytes_sent"] < 2 << 20
    assert 1 << 20 <= link["bytes_received"] < 2 << 20
    assert ours["rrefs"] == {"owned": 0, "borrowed": 1}
    assert theirs["rrefs"] == {"owned": 1, "borrowed": 0}
    assert "cached_bytes" in ours["pool"]
    on("w1", open_gate)
    pending.wait()
