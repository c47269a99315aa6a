"""Handlers that answer later: with a future, or as coroutines."""

import asyncio
import concurrent.futures
import threading

import pytest
import torch

from stagewire import rpc
from stagewire.errors import RemoteError
from stagewire.rpc.functions import async_execution
from tests.rpc.scenes import Tracked, alive, echo, eventually, on, on_w0, throw
from tests.rpc.test_handlers import CLEAN, MODES, modes


@async_execution
def add_on(to, x, y):
    """Adds elsewhere."""
    return rpc.rpc_async(to, torch.add, (x, y)).then(lambda done: done.wait() + 1)


class Adder:
    @staticmethod
    @async_execution
    def static(to, x, y):
        return add_on(to, x, y)

    @classmethod
    @async_execution
    def of_class(cls, to, x, y):
        return cls.static(to, x, y)

    @async_execution
    def bound(self, to, x, y):
        return add_on(to, x, y)

    async def coroutine(self, to, x, y):
        return await add_on(to, x, y)


def test_the_decorator_keeps_the_name_and_the_docstring():
    assert (add_on.__name__, add_on.__doc__) == ("add_on", "Adds elsewhere.")


@on_w0(size=3)
def test_every_kind_of_function_through_every_kind_of_call():
    args = "w2", torch.ones(1), 2
    for function in add_on, Adder.static, Adder.of_class, Adder().bound, Adder().coroutine:
        assert rpc.rpc_sync("w1", function, args) == 4
        assert rpc.rpc_async("w1", function, args).wait() == 4
        assert rpc.remote("w1", function, args).to_here() == 4
    for rref in rpc.remote("w1", Adder), rpc.RRef(Adder()):
        for method in "static", "of_class", "bound", "coroutine":
            assert getattr(rref.rpc_sync(), method)(*args) == 4
            assert getattr(rref.rpc_async(), method)(*args).wait() == 4
            assert getattr(rref.remote(), method)(*args).to_here() == 4


KINDS = {"torch": torch.futures.Future, "ours": rpc.Future, "standard": concurrent.futures.Future}
pending = []


@async_execution
def defer(kind):
    pending.append(KINDS[kind]())
    return pending[-1]


def count_pending():
    return len(pending)


def complete_all():
    for number, future in enumerate(pending):
        future.set_result(number)
    pending.clear()


def fail_all():
    def fail():
        raise KeyError(Tracked().value)

    while pending:
        try:
            fail()
        except KeyError as error:
            pending.pop().set_exception(error)


@pytest.mark.parametrize("kind", KINDS)
@on_w0()
def test_a_futures_value_or_exception_is_the_answer(kind):
    future, rref = rpc.rpc_async("w1", defer, (kind,)), rpc.remote("w1", defer, (kind,))
    eventually(lambda: on("w1", count_pending) == 2)
    assert not future.done()
    on("w1", complete_all)
    assert {future.wait(), rref.to_here()} == {0, 1}

    future, rref = rpc.rpc_async("w1", defer, (kind,)), rpc.remote("w1", defer, (kind,))
    eventually(lambda: on("w1", count_pending) == 2)
    on("w1", fail_all)
    for wait in future.wait, rref.to_here:
        with pytest.raises(KeyError, match=r"in fail\n"):
            wait()


@async_execution
def fail_holding_an_argument(kind):
    future = KINDS[kind]()
    error = KeyError()
    future.held = Tracked()
    future.set_exception(error)
    return future


@pytest.mark.parametrize("kind", KINDS)
@on_w0()
def test_a_failed_future_is_freed(kind):
    with pytest.raises(KeyError):
        on("w1", fail_holding_an_argument, kind)
    eventually(lambda: on("w1", alive) == 0)


def cancel_all():
    return [future.cancel() for future in pending]


@on_w0()
def test_a_cancelled_future_is_an_answer_too():
    future = rpc.rpc_async("w1", defer, ("standard",))
    eventually(lambda: on("w1", count_pending) == 1)
    assert on("w1", cancel_all) == [True]
    with pytest.raises(concurrent.futures.CancelledError):
        future.wait()


@on_w0()
def test_a_function_that_gives_no_future_fails():
    with pytest.raises(TypeError, match="must return a future, not int"):
        on("w1", async_execution(lambda: 1))
    with pytest.raises(KeyError):
        on("w1", async_execution(lambda: throw(KeyError())))


async def defer_as_coroutine(kind):
    return await defer(kind)


@pytest.mark.parametrize(("function", "kind"), [(defer, "torch"), (defer_as_coroutine, "ours")])
@on_w0(num_worker_threads=2)
def test_ten_thousand_pending_calls_hold_no_threads(function, kind):
    futures = [rpc.rpc_async("w1", function, (kind,)) for _ in range(10_000)]
    eventually(lambda: on("w1", count_pending) == 10_000)
    assert on("w1", threading.active_count) < 16
    on("w1", complete_all)
    assert sorted(torch.futures.wait_all(futures)) == list(range(10_000))


async def fail_later(error):
    local = Tracked()
    await asyncio.sleep(0)
    raise error(local.value)


async def survive_a_timeout():
    try:
        async with asyncio.timeout(0.001):
            await asyncio.Event().wait()
    except TimeoutError:
        return "survived"


@on_w0()
def test_a_coroutines_exception_leaves_the_loop_running():
    with pytest.raises(KeyError, match="in fail_later"):
        on("w1", fail_later, KeyError)
    for error in SystemExit, asyncio.CancelledError:
        with pytest.raises(RemoteError, match=error.__name__):
            on("w1", fail_later, error)
    assert on("w1", survive_a_timeout) == "survived"
    assert on("w1", alive) == 0


async def wait_in_mode(mode):
    with MODES[mode]():
        before = modes()
        await defer("ours")
        during = modes()
    return before, during, modes()


async def modes_on_the_loop():
    return modes()


@pytest.mark.parametrize("mode", MODES)
@on_w0()
def test_coroutines_keep_their_own_modes(mode):
    future = rpc.rpc_async("w1", wait_in_mode, (mode,))
    eventually(lambda: on("w1", count_pending) == 1)
    assert on("w1", modes_on_the_loop) == CLEAN
    on("w1", complete_all)
    before, during, after = future.wait()
    assert before == during != CLEAN
    assert after == CLEAN


@on_w0()
def test_there_is_no_loop_until_a_coroutine_is_called():
    def loops():
        return sum(thread.name == "stagewire-async" for thread in threading.enumerate())

    on("w1", echo)
    assert on("w1", loops) == 0
    torch.futures.wait_all([rpc.rpc_async("w1", modes_on_the_loop) for _ in range(20)])
    assert on("w1", loops) == 1
