"""Ctrl-C ends each of our waits, and leaves the worker usable."""

import os
import random
import signal
import sys
import threading
from contextlib import contextmanager, suppress

import pytest

from stagewire import rpc
from stagewire.errors import ClosedError, PeerClosedError
from tests.rpc.scenes import (
    Tracked,
    await_all_freed,
    echo,
    eventually,
    join,
    on,
    on_w0,
    open_gate,
    wait_at_gate,
)


@contextmanager
def interrupted():
    """Ctrl-C comes once the main thread has stood at one place in Stagewire for a while."""
    main, places = threading.main_thread().ident, []

    def waiting():
        frame = sys._current_frames()[main]
        while frame.f_globals["__name__"].partition(".")[0] in sys.stdlib_module_names:
            frame = frame.f_back
        places.append((frame.f_code, frame.f_lasti))
        ours = frame.f_globals["__name__"].startswith("stagewire.")
        return ours and places[-5:].count(places[-1]) == 5

    signal.signal(signal.SIGINT, signal.default_int_handler)
    finger = threading.Thread(
        target=lambda: (eventually(waiting), os.kill(os.getpid(), signal.SIGINT))
    )
    finger.start()
    with pytest.raises(KeyboardInterrupt):
        yield
    finger.join()


@on_w0()
def test_an_interrupted_wait_can_be_repeated(channel):
    future, chained = rpc.rpc_async("w1", wait_at_gate, (1,)), rpc.rpc_async("w1", wait_at_gate)
    far, near = rpc.remote("w1", wait_at_gate, ([1],)), rpc.remote("w0", wait_at_gate, (1,))
    waits = [
        lambda: on("w1", wait_at_gate, 1),
        future.wait,
        chained.then(lambda _: 1).wait,
        lambda: far.to_here()[0],
        lambda: far.rpc_sync().count(1),
        near.local_value,
    ]
    for wait in [*waits, rpc.barrier]:
        with interrupted():
            wait()
    on("w1", open_gate)
    open_gate()
    assert [wait() for wait in waits] == [1] * len(waits)


def interrupt_shutdown(rank):
    join(f"w{rank}", rank, 2)
    if rank == 0:
        with interrupted():
            rpc.shutdown()
        with pytest.raises(ClosedError):
            on("w1", echo)
    else:
        eventually(lambda: not rpc.stats()["peers"]["w0"]["alive"])
        with pytest.raises(PeerClosedError):
            rpc.shutdown()


def test_an_interrupted_shutdown_still_stops(job):
    job.run(interrupt_shutdown, 2)


def interrupt_init(rank):
    with interrupted():
        join("alone", rank, 2)
    join("alone", 0, 1)
    assert on("alone", echo, 1) == 1
    rpc.shutdown()


@pytest.mark.parametrize("rank", [0, 1])
def test_an_interrupted_init_can_be_repeated(job, rank):
    job.start(interrupt_init, rank).result()


class AlarmError(BaseException):
    pass


def ring(*_):
    raise AlarmError


@on_w0()
def test_a_signal_at_any_moment_of_a_wait_strands_no_future():
    signal.signal(signal.SIGALRM, ring)
    moments, futures = random.Random(0), []
    for _ in range(3000):
        futures.append(rpc.rpc_async("w1", echo))
        with suppress(AlarmError):
            signal.setitimer(signal.ITIMER_REAL, moments.uniform(1e-6, 4e-5))
            try:
                futures[-1].wait()
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
    eventually(lambda: all(future.done() for future in futures))
    assert rpc.remote("w1", Tracked).rpc_sync().add() == 1
    await_all_freed("w1")
