"""Futures, alone and among torch's."""

import asyncio
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from stagewire import rpc
from stagewire.errors import CallTimeoutError, RemoteError
from tests.rpc.scenes import (
    PATIENCE,
    Tracked,
    alive,
    echo,
    eventually,
    on,
    on_w0,
    open_gate,
    throw,
    wait_at_gate,
)


def test_a_future_completes_once():
    future = rpc.Future()
    assert not future.done()
    with pytest.raises(RuntimeError, match="not complete"):
        future.value()
    with pytest.raises(TypeError, match="takes an exception"):
        future.set_exception("text")
    future.set_result(1)
    for complete in future.set_result, future.set_exception:
        with pytest.raises(RuntimeError, match="already complete"):
            complete(ValueError())
    assert (future.done(), future.wait(), future.value(), future.exception()) == (True, 1, 1, None)


def test_a_future_made_by_hand_is_one_of_torchs():
    future = rpc.Future[int]()
    future.set_result(1)
    assert torch.futures.wait_all([future]) == [1]


def test_a_set_exception_keeps_its_traceback_as_text():
    future = rpc.Future()
    try:
        throw(KeyError("key"))
    except KeyError as error:
        future.set_exception(error)
    with pytest.raises(KeyError, match="in throw"):
        future.wait()


def test_callbacks_run_in_order_whatever_the_others_raise(caplog):
    future, ran = rpc.Future(), []
    future.add_done_callback(lambda _: ran.append(1))
    future.add_done_callback(lambda _: throw(ValueError("logged")))
    future.add_done_callback(lambda _: sys.exit())
    future.then(lambda _: ran.append(2)).then(lambda _: ran.append(3))
    future.set_result(4)
    future.add_done_callback(lambda done: ran.append(done.value()))
    assert ran == [1, 2, 3, 4]
    assert [str(record.exc_info[1]) for record in caplog.records] == ["logged"]


def test_then_keeps_an_exceptions_type():
    future = rpc.Future()
    failed = future.then(lambda _: throw(KeyError("key"))).then(lambda done: done.wait())
    exited = future.then(lambda _: sys.exit())
    future.set_result(None)
    with pytest.raises(KeyError, match="in throw"):
        failed.wait()
    with pytest.raises(RemoteError, match="SystemExit"):
        exited.wait()
    assert failed.then(lambda done: type(done.exception())).wait() is KeyError


def test_ctrl_c_in_a_callback_reaches_the_main_thread_and_strands_nothing():
    future = rpc.Future()
    interrupted = future.then(lambda _: throw(KeyboardInterrupt()))
    later = future.then(lambda _: 1)
    with pytest.raises(KeyboardInterrupt):
        future.set_result(None)
    assert interrupted.exception() is not None
    assert later.value() == 1


def test_a_callback_that_names_its_exception_leaks_nothing():
    def fail(_):
        local, error = Tracked(), KeyError()
        gone.append(weakref.ref(local))
        raise error

    future, gone = rpc.Future(), []
    future.then(fail)
    future.set_result(None)
    assert gone[0]() is None


def test_a_chain_may_be_longer_than_the_stack():
    first = last = rpc.Future()
    for _ in range(5000):
        last = last.then(lambda done: done.value() + 1)
    first.set_result(0)
    assert last.value() == 5000


def test_a_callback_may_wait_for_the_futures_waiter():
    future, woke = rpc.Future(), threading.Event()
    ours = future.then(lambda _: woke.wait(PATIENCE))
    torchs = torch.futures.collect_all([future]).then(lambda _: woke.wait(PATIENCE))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: (future.wait(), woke.set()))
        eventually(lambda: future._gates)
        future.set_result(None)
    assert torch.futures.wait_all([ours, torchs]) == [True, True]


@on_w0()
def test_torchs_combinators_accept_calls():
    futures = [rpc.rpc_async("w1", echo, (i,)) for i in range(100)]
    assert all(isinstance(each, torch.futures.Future) for each in futures)
    assert all(isinstance(each, rpc.Future) for each in futures)
    chained = [future.then(lambda done: done.wait() * 2) for future in futures]
    total = torch.futures.collect_all(chained).then(lambda all: sum(f.wait() for f in all.wait()))
    assert torch.futures.wait_all(futures) == list(range(100))
    assert total.wait() == 9900


@on_w0()
def test_torchs_combinators_raise_a_calls_own_error():
    good = rpc.rpc_async("w1", echo)
    with pytest.raises(KeyError):
        torch.futures.wait_all([good, rpc.rpc_async("w1", throw, (KeyError(),))])
    late = rpc.rpc_async("w1", wait_at_gate, timeout=0.01)
    with pytest.raises(CallTimeoutError):
        torch.futures.collect_all([good, late]).wait()
    on("w1", open_gate)


@on_w0()
def test_a_future_completes_with_nobody_waiting_or_holding_it(channel):
    rpc.rpc_async("w1", echo).add_done_callback(lambda _: open_gate())
    wait_at_gate()
    future = rpc.rpc_async("w1", echo, (1,))
    eventually(lambda: future.done())
    assert future.value() == 1


@on_w0()
def test_many_threads_wait_for_one_call():
    with ThreadPoolExecutor(4) as pool:
        for i in range(100):
            future = rpc.rpc_async("w1", echo, ([i],))
            values = list(pool.map(rpc.Future.wait, [future] * 4))
            assert values[0] == [i]
            assert all(value is values[0] for value in values)


@on_w0()
def test_callbacks_stay_off_the_waiting_thread():
    future = rpc.rpc_async("w1", wait_at_gate)
    seen = future.then(lambda _: (threading.current_thread().name, torch.is_grad_enabled()))
    rpc.rpc_async("w1", open_gate)
    with torch.no_grad():
        future.wait()
    assert seen.wait() == ("stagewire-worker", True)


@on_w0()
def test_futures_can_be_awaited():
    async def main():
        gated = rpc.rpc_async("w1", wait_at_gate, (1,))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(gated, 0.01)
        with pytest.raises(KeyError):
            await rpc.rpc_async("w1", throw, (KeyError(),))
        return await asyncio.gather(gated, rpc.rpc_async("w1", open_gate))

    assert asyncio.run(main()) == [1, None]


@on_w0()
def test_failed_futures_keep_no_frames_alive():
    def wait_with_a_local(wait, future):
        local = Tracked()
        try:
            wait(future)
        except (KeyError, CallTimeoutError):
            return weakref.ref(local)

    def fail_with_a_local(_):
        raise KeyError(Tracked().value)

    futures = [
        rpc.rpc_async("w1", throw, (KeyError(),)),
        rpc.rpc_async("w1", wait_at_gate, timeout=0.01),
        rpc.rpc_async("w1", echo).then(fail_with_a_local),
    ]
    for wait in rpc.Future.wait, lambda future: torch.futures.wait_all([future]):
        assert [wait_with_a_local(wait, future)() for future in futures] == [None] * 3
    assert alive() == 0
    on("w1", open_gate)


@on_w0()
def test_a_dropped_future_frees_its_result():
    for wait in rpc.Future.wait, lambda future: torch.futures.wait_all([future])[0]:
        result = weakref.ref(wait(rpc.rpc_async("w1", torch.ones, (3,))))
        eventually(lambda result=result: result() is None)
