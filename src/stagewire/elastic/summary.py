"""Saying in a few lines why a generation ended, with the cause ahead of its consequences."""

import json
import signal
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby

from stagewire.elastic.policy import Attempt
from stagewire.elastic.signals import signal_name

_CRASH = "Native code crashed. Set PYTHONFAULTHANDLER=1 to see the Python stack."
_EXPLANATIONS: dict[int, str] = {
    signal.SIGKILL: (
        "Stagewire did not send it. The system may have run out of memory: "
        "see `dmesg`, or the container's memory limit."
    ),
    signal.SIGBUS: "Shared memory may be full (see `df /dev/shm`), or a mapped file was truncated.",
    signal.SIGSEGV: _CRASH,
    signal.SIGABRT: _CRASH,
    signal.SIGILL: _CRASH,
    signal.SIGFPE: _CRASH,
}
_LONGEST_ERROR = 500


def describe_status(status: int) -> str:
    return f"exited with code {status}" if status >= 0 else f"was killed by {signal_name(-status)}"


def recorded_error(path: str) -> str | None:
    """The error that torch's `@record` wrote to a worker's `TORCHELASTIC_ERROR_FILE`, if any."""
    try:
        with open(path, "rb") as file:
            message = json.load(file)["message"]
        text = str(message["message"] if isinstance(message, dict) else message)
    except (OSError, ValueError, LookupError, TypeError):  # The worker may have died writing it.
        return None
    text = " ".join(text.split())
    return text if len(text) <= _LONGEST_ERROR else text[:_LONGEST_ERROR] + "..."


def summarize(attempt: Attempt, error: str | None = None) -> list[str]:
    """The report on a finished generation; empty after a clean success."""
    lines = []
    if failure := attempt.failure:
        lines.append(
            f"rank {failure.rank} (pid {failure.pid}) failed first: "
            f"it {describe_status(failure.status)}"
        )
        if error:
            lines.append(error)
        # A shell reports its command's death by a signal as 128 plus the number.
        number = -failure.status if failure.status < 0 else failure.status - 128
        if number in _EXPLANATIONS:
            if failure.status > 0:
                lines.append(f"That is a shell's code for {signal_name(number)}.")
            lines.append(_EXPLANATIONS[number])
    elif attempt.interruption is not None:
        lines.append(f"stopped by {signal_name(attempt.interruption)}")
    if lines:
        lines += _other_exits(attempt)
    if attempt.survivors:
        pids = ", ".join(map(str, attempt.survivors))
        lines.append(f"SIGKILL did not end these processes, which may be stuck in a driver: {pids}")
    limit = attempt.job.max_restarts
    if attempt.restarts:
        lines.append(f"restarting all workers (restart {attempt.generation + 1} of {limit})")
    elif failure and 0 < limit == attempt.generation:
        lines.append(f"no restarts are left ({limit} used)")
    return lines


def _other_exits(attempt: Attempt) -> list[str]:
    ranks = defaultdict(list)
    for exited in attempt.exits:
        if exited != attempt.failure:
            ranks[exited.status].append(exited.rank)
    return [f"{_name_ranks(group)}: {_outcome(status)}" for status, group in ranks.items()]


def _outcome(status: int) -> str:
    return f"exit code {status}" if status >= 0 else f"ended by {signal_name(-status)}"


def _name_ranks(ranks: Iterable[int]) -> str:
    """Such as "ranks 0-5, 7", so that a large job's summary stays short."""
    ordered = sorted(ranks)
    names = []
    for _, pairs in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [str(rank) for _, rank in pairs]
        names += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else run
    return ("rank " if len(ordered) == 1 else "ranks ") + ", ".join(names)
