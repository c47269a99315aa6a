"""Times one row: the libraries take short turns, and a peer that fails or hangs just drops out."""

import faulthandler
import os
import signal
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from benchmarks.results import Times

ROUNDS, ROUND_SECONDS = 7, 0.025
#: A library sits out the rest of a row once it has used so many seconds on it: in its first round,
#: which also pays for connections and imports, or in all the later ones.
LONG_ROUND, ALLOWANCE = 2.0, 0.4
PATIENCE = 30
#: Names the file that says whose turn it is, so that the cause of a crash is known.
TURN = "BENCH_TURN"
Timer = Callable[[], float]


def one_round(operation: Callable[[], object]) -> float:
    """The mean, so that stalls count. The first call only warms up."""
    operation()
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < ROUND_SECONDS or not count:
        operation()
        count += 1
    return elapsed / count


@contextmanager
def turn_of(name: str, seconds: float) -> Iterator[None]:
    """In a job's worker, end the process if the block takes longer. Native code ignores signals."""
    if path := os.environ.get(TURN):
        Path(path).write_text(name)
        faulthandler.dump_traceback_later(seconds, exit=True, file=sys.__stderr__)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


@contextmanager
def forgiven(name: str, times: Times) -> Iterator[None]:
    """If the block raises or hangs, `name` has failed."""

    def give_up(*_: object) -> None:
        raise TimeoutError(f"no end after {PATIENCE} s")

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(PATIENCE)
    try:
        with turn_of(name, PATIENCE + 10):
            yield
    except Exception as error:
        times[name] = None
        print(f"{name} failed: {error!r:.500}", file=sys.stderr)
    finally:
        signal.alarm(0)


def race(timers: Mapping[str, Timer]) -> Times:
    """Each timer's median round."""
    rounds: dict[str, list[float]] = {name: [] for name in timers}
    spent: dict[str, list[float]] = {name: [] for name in timers}
    failed: Times = {}
    for _ in range(ROUNDS):
        for name, timer in timers.items():
            if (
                name in failed
                or sum(spent[name][:1]) > LONG_ROUND
                or sum(spent[name][1:]) > ALLOWANCE
            ):
                continue
            start = time.perf_counter()
            with forgiven(name, failed):
                rounds[name].append(timer())
            spent[name].append(time.perf_counter() - start)
    return {name: statistics.median_low(rounds[name]) for name in timers if rounds[name]} | failed
