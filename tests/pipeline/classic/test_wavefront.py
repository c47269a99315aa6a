"""A `Pipe` on several threads: overlap, modes, failures, lifetime and the order of stream calls."""

import gc
import signal
import subprocess
import sys
import threading
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from stagewire.pipeline import Pipe
from stagewire.pipeline.classic import wavefront
from stagewire.pipeline.devices import stream
from tests.pipeline.pipes import Call, spread
from tests.pipeline.ranks import mlp


def test_partitions_work_at_once():
    meeting = threading.Barrier(2, timeout=10)

    def meet_on(microbatch):
        return Call(lambda x: (x == microbatch and meeting.wait(), x)[1])

    x = torch.arange(2.0)
    assert torch.equal(Pipe(spread([meet_on(1), meet_on(0)], 2), 2)(x).local_value(), x)


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu", torch.float16)]
)
def test_modes_reach_the_threads_and_do_not_stay(mode):
    def modes():
        cast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), cast

    pipe = Pipe(
        spread([nn.Dropout(), nn.Dropout(), nn.Identity(), Call(lambda x: [modes()])], 2), 2
    )
    for context in mode, nullcontext:
        with context():
            assert pipe(torch.ones(2)).local_value() == [[modes()]] * 2


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("place", range(4))
def test_an_error_reaches_the_caller_and_the_pipe_goes_on(place, error):
    def fail_on_negative(x):
        if x < 0:
            raise error("planted")
        return x

    layers = [Call(fail_on_negative) if i == place else nn.Identity() for i in range(4)]
    pipe = Pipe(spread(layers, 3), 3)
    with pytest.raises(error, match="planted"):
        pipe(torch.tensor([1.0, -1.0, 1.0]))
    assert pipe(torch.ones(3)).local_value().tolist() == [1, 1, 1]


def test_ctrl_c_does_not_wait_for_a_running_layer():
    release, calls = threading.Event(), []

    def stuck(x):
        calls.append(x.item())
        if not x:
            while not release.wait(0.05):  # A signal can slip in just before the caller sleeps.
                if not interrupted:
                    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return x

    def interrupt(*_):
        if not interrupted:
            interrupted.append(True)
            raise KeyboardInterrupt

    interrupted, previous = [], signal.signal(signal.SIGINT, interrupt)
    pipe = Pipe(spread([nn.Identity(), Call(stuck)], 2), 3)
    try:
        with pytest.raises(KeyboardInterrupt):
            pipe(torch.arange(3.0))
    finally:
        release.set()
        pipe(torch.tensor([7.0]))
        signal.signal(signal.SIGINT, previous)
    assert calls == [0, 7]


def test_threads_are_reused_and_end_with_the_pipe():
    gc.collect()
    before = set(threading.enumerate())
    pipe = Pipe(spread(mlp(), 3), 2)
    outputs = [weakref.ref(pipe(torch.ones(4, 4)).local_value()) for _ in range(3)]
    started = set(threading.enumerate()) - before
    assert len(started) == 2
    assert [output() for output in outputs] == [None] * 3
    del pipe
    assert not any(thread.is_alive() for thread in started)


def test_callers_may_share_a_pipe():
    model, x, results = mlp(4), torch.randn(6, 4), []
    pipe = Pipe(spread(model, 3), 3)

    def call():
        results.extend(pipe(x).local_value() for _ in range(10))

    callers = [threading.Thread(target=call, daemon=True) for _ in range(3)]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join(30)
    torch.testing.assert_close(results, [model(x)] * 30)


def test_a_live_pipe_survives_a_fork_and_lets_the_process_exit():
    script = """
import os, signal, torch
from stagewire.pipeline import Pipe, WithDevice
pipe = Pipe(torch.nn.Sequential(torch.nn.ReLU(), WithDevice(torch.nn.ReLU(), "cpu:1")), 2)
pipe(torch.ones(2))
if os.fork() == 0:
    signal.alarm(20)
    os._exit(int(pipe(torch.ones(2)).local_value().sum()))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (done.returncode, done.stdout) == (0, b"2\n"), done.stderr


def test_a_copy_is_ordered_after_its_producer_and_before_its_consumer(monkeypatch):
    log = []

    class Logged(stream.Stream):
        def __init__(self, name):
            self.name = name

        def mark(self):
            return self.name

        def wait(self, mark):
            log.append(f"{self.name} waits for {mark}")

        def protect(self, tensor):
            log.append(f"{self.name} protects")

    monkeypatch.setattr(wavefront, "current_stream", lambda device: Logged(f"compute {device}"))
    monkeypatch.setattr(stream, "side_stream", lambda device, route: Logged(f"side {device}"))
    layer = Call(lambda x: (log.append("layer"), x)[1])
    Pipe(spread([layer, layer], 2))(torch.ones(1))
    assert log == [
        "layer",
        "side cpu waits for compute cpu",
        "side cpu protects",
        "compute cpu:1 waits for side cpu:1",
        "compute cpu:1 protects",
        "layer",
    ]
