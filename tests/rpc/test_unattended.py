"""Calls that nobody waits for, or that must wait for their value."""

import contextlib
import io
import threading

import pytest
import torch

from stagewire import rpc
from tests.rpc.scenes import (
    Tracked,
    await_all_freed,
    echo,
    eventually,
    on,
    on_w0,
    open_gate,
    throw,
    wait_at_gate,
)


def make_when_told():
    wait_at_gate()
    return Tracked()


@on_w0(num_worker_threads=2)
def test_calls_on_a_value_that_is_being_made_hold_no_threads():
    counter = rpc.remote("w1", make_when_told)
    futures = [counter.rpc_async().add() for _ in range(3000)]
    assert on("w1", threading.active_count) < 10
    on("w1", open_gate)
    assert max(torch.futures.wait_all(futures)) == counter.rpc_sync().add(0) == 3000
    del counter, futures
    await_all_freed("w1")


@on_w0()
def test_only_unread_exceptions_are_logged():
    with contextlib.redirect_stderr(io.StringIO()) as log:
        with pytest.raises(KeyError):
            rpc.rpc_async("w1", throw, (KeyError("heard"),)).wait()
        with pytest.raises(KeyError):
            torch.futures.wait_all([rpc.rpc_async("w1", throw, (KeyError("heard"),))])
        with pytest.raises(KeyError):
            rpc.remote("w0", throw, (KeyError("heard"),)).to_here()
        rpc.rpc_async("w1", throw, (KeyError("by future"),))
        rpc.remote("w0", throw, (KeyError("by RRef"),))
        eventually(lambda: "by future" in log.getvalue() and "by RRef" in log.getvalue())
    assert "heard" not in log.getvalue()
    assert "in throw" in log.getvalue()


def return_a_future():
    future = torch.futures.Future()
    future.set_result(1)
    return future


@on_w0()
def test_a_future_that_is_returned_unmarked():
    with pytest.raises(RuntimeError, match="async_execution"):
        on("w1", return_a_future)
    with pytest.raises(TypeError, match=r"args=\(x,\)"):
        rpc.rpc_sync("w1", echo, args=1)


@on_w0(3)
def test_listing_the_workers():
    assert rpc.is_initialized()
    assert rpc.get_worker_infos() == [rpc.get_worker_info(rank) for rank in range(3)]
