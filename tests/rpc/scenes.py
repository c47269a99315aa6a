"""Runs a test's body on worker w0 of a real group, with gates to steer the others by."""

import functools
import gc
import inspect
import os
import signal
import threading
import time
import weakref
from contextlib import suppress

from stagewire import rpc
from stagewire.errors import PeerError
from tests.jobs import results

PATIENCE = 20


def on_w0(size=2, lost=(), **options):
    """The other workers only serve. Those in `lost` are ranks that the body kills or cuts off."""

    def decorate(body):
        @functools.wraps(body)
        def test(job, **arguments):
            processes = [
                job.start(_play, rank, size, bool(lost), options, test, arguments)
                for rank in range(size)
            ]
            results([process for rank, process in enumerate(processes) if rank not in lost])

        names = ["job", *inspect.signature(body).parameters]
        test.__signature__ = inspect.Signature(
            [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
        )
        return test

    return decorate


def _play(rank, size, lossy, options, test, arguments):
    gc.disable()  # what only the collector would free counts as a leak
    join(f"w{rank}", rank, size, **options)
    if rank == 0:
        test.__wrapped__(**arguments)
    with suppress(PeerError if lossy else ()):
        rpc.shutdown()


def join(name, rank, size=None, **options):
    settings = rpc.TensorPipeRpcBackendOptions(**options)
    rpc.init_rpc(name, rank=rank, world_size=size, rpc_backend_options=settings)


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"still false: {inspect.getsource(condition).strip()}"
        time.sleep(0.002)


def on(worker, function, *args, **kwargs):
    return rpc.rpc_sync(worker, function, args, kwargs)


def echo(value=None):
    return value


def throw(error):
    raise error


def kill(worker, how=signal.SIGKILL):
    pid = on(worker, os.getpid)
    os.kill(pid, how)
    return pid


# Gates. Each process has its own, by name.

_events = {}


def _event(name):
    return _events.setdefault(name, threading.Event())


def open_gate(name="gate"):
    _event(name).set()


def wait_at_gate(value=None, name="gate"):
    open_gate(f"reached {name}")
    assert _event(name).wait(PATIENCE), f"{name} was never opened"
    return value


def await_arrival(name="gate"):
    assert _event(f"reached {name}").wait(PATIENCE), f"nobody came to {name}"


# Lifetimes

_tracked = weakref.WeakSet()
shelf = {}


class Tracked:
    """Counted by `alive` in the process that made it."""

    def __init__(self, value=0):
        self.value = value
        _tracked.add(self)

    def add(self, amount=1):
        self.value += amount
        return self.value


def alive():
    return len(_tracked)


def keep(value, name="kept"):
    shelf[name] = value


def kept(name="kept"):
    return shelf[name]


def forget(name="kept"):
    del shelf[name]


def rrefs():
    return rpc.stats()["rrefs"]


def await_all_freed(*workers):
    nothing = {"owned": 0, "borrowed": 0}
    for worker in workers:
        eventually(lambda worker=worker: on(worker, alive) == 0)
        eventually(lambda worker=worker: on(worker, rrefs) == nothing)


def descriptors():
    gc.collect()
    return len(os.listdir("/proc/self/fd"))


class Unloadable:
    """Pickles, and fails to load."""

    def __reduce__(self):
        return int, ("not a number",)
