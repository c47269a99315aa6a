"""The threads that handlers run on, and the state that they find there."""

import threading

import pytest
import torch

from stagewire import rpc
from tests.rpc.scenes import PATIENCE, echo, eventually, on, on_w0, open_gate, wait_at_gate

WAITS = {
    "rpc_sync": rpc.rpc_sync,
    "wait": lambda *call: rpc.rpc_async(*call).wait(),
    "then": lambda *call: rpc.rpc_async(*call).then(lambda done: done.wait()).wait(),
    "wait_all": lambda *call: torch.futures.wait_all([rpc.rpc_async(*call)])[0],
    "to_here": lambda *call: rpc.remote(*call).to_here(),
}


def bounce(wait, depth):
    other = 1 - rpc.get_worker_info().id
    return depth and 1 + WAITS[wait](other, bounce, (wait, depth - 1))


@pytest.mark.parametrize("wait", WAITS)
@on_w0(num_worker_threads=2)
def test_nested_calls_never_exhaust_a_small_pool(wait):
    futures = [rpc.rpc_async("w1", bounce, (wait, 2)) for _ in range(64)]
    assert bounce(wait, 50) == 50
    assert torch.futures.wait_all(futures) == [2] * 64


@on_w0(num_worker_threads=1)
def test_callbacks_may_block_on_calls():
    futures = [rpc.rpc_async("w1", echo).then(lambda _: bounce("then", 3)) for _ in range(64)]
    assert torch.futures.wait_all(futures) == [3] * 64


running, peaks = [], []
trio = threading.Barrier(3)


def meet_two_others():
    running.append(None)
    peaks.append(len(running))
    trio.wait(PATIENCE)
    running.pop()


@on_w0(num_worker_threads=3)
def test_as_many_handlers_run_at_once_as_were_asked_for():
    torch.futures.wait_all([rpc.rpc_async("w0", meet_two_others) for _ in range(30)])
    assert max(peaks) == 3


@on_w0(num_worker_threads=2)
def test_further_requests_queue():
    blocked = [rpc.rpc_async("w0", wait_at_gate) for _ in range(2)]
    eventually(lambda: rpc.stats()["peers"]["w0"]["calls_pending"] == 2)
    with pytest.raises(TimeoutError):
        rpc.rpc_sync("w0", echo, timeout=0.1)
    open_gate()
    assert torch.futures.wait_all(blocked) == [None, None]


def modes():
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.get_autocast_dtype("cpu"),
        (torch.ones(1, requires_grad=True) * 2).requires_grad,
    )


CLEAN = True, False, False, torch.bfloat16, True
MODES = {
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu", torch.float16),
}
suspended = []


def leave_switched_on(mode):
    def stream():
        with MODES[mode]():
            yield modes()

    suspended.append(stream())
    return next(suspended[-1])


@pytest.mark.parametrize("mode", MODES)
@on_w0(num_worker_threads=1)
def test_a_handler_starts_clean_whatever_the_last_left(mode):
    for _ in range(20):
        assert on("w1", leave_switched_on, mode) != CLEAN
        assert on("w1", modes) == CLEAN


def thread_and_modes():
    return threading.current_thread().name, modes()


@pytest.mark.parametrize("mode", MODES)
@on_w0()
def test_a_handler_never_runs_on_the_waiting_thread(mode):
    with MODES[mode]():
        for _ in range(50):
            assert on("w1", on, "w0", thread_and_modes) == ("stagewire-worker", CLEAN)


def call_back_without_grad():
    with torch.no_grad():
        return on("w0", on, "w1", modes), torch.is_grad_enabled()


@on_w0(num_worker_threads=1)
def test_a_waiting_handler_neither_lends_nor_loses_its_modes():
    assert on("w1", call_back_without_grad) == (CLEAN, False)
