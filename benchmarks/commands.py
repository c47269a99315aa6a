"""The command line, from start to exit. `launcher` times `stagewire run`."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from benchmarks.handlers import STAGEWIRE, TORCH
from benchmarks.launcher import environment
from benchmarks.racing import Timer, forgiven, one_round, race
from benchmarks.results import FLOOR, Times

TITLE = "Commands"
_OURS = sys.executable, "-m", "stagewire"
_QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
_TRIVIAL = "--standalone", "--local-addr=127.0.0.1", "--no-python", "--use-env"


def _timer(*command: str) -> Timer:
    run = partial(subprocess.run, command, env=environment(), check=True, **_QUIET)
    return partial(one_round, run)


def _race(ours: Timer, theirs: tuple[str, ...] = (), floor: str = "pass") -> Times:
    """The floor is Python, running that code."""
    timers = {STAGEWIRE: ours, FLOOR: _timer(sys.executable, "-c", floor)}
    return race(timers | ({TORCH: _timer(sys.executable, "-m", *theirs)} if theirs else {}))


@contextmanager
def _background(*arguments: str) -> Iterator[subprocess.Popen[bytes]]:
    command = [*_OURS, *arguments]
    with subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.terminate()


def _until_listening() -> float:
    start = time.perf_counter()
    with _background("rendezvous", "--host=127.0.0.1", "--port=0") as service:
        if b"127.0.0.1:" not in (line := service.stderr.readline()):
            raise RuntimeError(line.decode())
        return time.perf_counter() - start


def _status() -> Times:
    with _background("run", *_TRIVIAL[:-1], "sleep", "600"), forgiven(STAGEWIRE, {}):
        while subprocess.call([*_OURS, "status"], **_QUIET):
            time.sleep(0.1)
        return _race(_timer(*_OURS, "status"))
    return {STAGEWIRE: None}


def rows() -> dict[str, Callable[[], Times]]:
    launch = *_TRIVIAL, "true"
    manifests = "kubernetes", "--name=job", "--image=trainer", "--nnodes=2:4", "train.py"
    return {
        "run --help": partial(
            _race, _timer(*_OURS, "run", "--help"), ("torch.distributed.run", "--help")
        ),
        "launch, a trivial command": partial(
            _race, _timer(*_OURS, "launch", *launch), ("torch.distributed.launch", *launch)
        ),
        "rendezvous, until it listens": partial(_race, _until_listening, floor="import grpc"),
        "status, one job": _status,
        "doctor": partial(_race, _timer(*_OURS, "doctor"), floor="import torch"),
        "kubernetes": partial(_race, _timer(*_OURS, *manifests), floor="import yaml"),
    }
