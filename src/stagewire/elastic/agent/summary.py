"""Saying in a few lines why a generation ended, with the cause ahead of its consequences."""

import signal
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby

from stagewire.elastic.agent.attempt import Attempt
from stagewire.elastic.job import Job
from stagewire.elastic.rendezvous import Cause, Ended, Failure, Formed, Regroup
from stagewire.elastic.system.signals import signal_name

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
_MEMORY_KILL = "The kernel killed it, because the machine or the container ran out of memory."
_MOST_OTHER_NODES = 5


def interrupted(number: int, grace: float) -> str:
    hint = " (Ctrl-C again kills them)" if number == signal.SIGINT else ""
    return f"received {signal_name(number)}; the workers have up to {grace:g} s to stop{hint}"


def regrouping(job: Job, regroup: Regroup) -> str:
    grace = job.grace if regroup.within is None else min(job.grace, regroup.within)
    return f"{regroup.reason}; the workers have up to {grace:.3g} s to stop"


def lapsed(job: Job) -> str:
    return f"this node lost touch with {job.rendezvous.place}, and its lease has run out"


def regrouped(job: Job, previous: Attempt | None, group: Formed) -> list[str]:
    """The report on the generation before `group`, and this node's place in the new one."""
    lines = []
    if previous and group.cause is Cause.FAILURE:
        lines = _failed(job, previous, group.failures)
        lines.append(f"restarting all workers (restart {group.restarts} of {job.max_restarts})")
    elif previous:
        lines = _failed(job, previous, _origins(group.failures))
        lines.append(f"regrouped, which counts as no restart: {group.reason}")
    if not job.one_node:
        attempt = Attempt(group)
        lines.append(
            f"generation {group.generation}: node {group.node_rank} of {len(group.members)} "
            f"runs {name_ranks(attempt.ranks)} of {attempt.world_size}"
        )
    return lines


def replaced(job: Job, failure: Failure, count: int) -> list[str]:
    return [
        f"{_name(failure, not job.one_node)} failed: it {failure.summary}",
        *details(failure),
        f"restarting it alone (restart {count} of {job.max_restarts})",
    ]


def concluded(
    job: Job,
    attempt: Attempt | None,
    failures: Sequence[Failure],
    ended: Ended | None,
    error: str,
    interruption: int | None,
) -> list[str]:
    """The last words; none after a clean success."""
    if ended and ended.succeeded:
        failures = ()
    if error:  # It tells how this node failed as a whole.
        failures = [failure for failure in _origins(failures) if failure.rank >= 0]
    lines = _failed(job, attempt, failures)
    if error:
        lines.append(error)
    elif interruption is not None and not lines:
        lines = [f"stopped by {signal_name(interruption)}", *_exits(attempt, ())]
    elif ended and not ended.succeeded and not lines:
        lines.append(f"the job failed: {ended.reason}")
    elif ended and lines and job.max_restarts and job.restart == "job":
        spent = ended.restarts >= job.max_restarts
        lines.append(f"no restarts are left ({job.max_restarts} used)" if spent else ended.reason)
    elif ended and lines and job.max_restarts:
        lines.append("it cannot be restarted: its node has no restart left, or rank 0 has finished")
    if attempt and attempt.survivors:
        pids = ", ".join(map(str, attempt.survivors))
        lines.append(f"SIGKILL did not end these processes, which may be stuck in a driver: {pids}")
    return lines


def describe(failure: Failure) -> str:
    return f"{_name(failure, True)} {failure.summary}"


def details(failure: Failure) -> list[str]:
    """The traceback, or what a death by signal may mean."""
    if failure.extras.get("out_of_memory"):
        return [_MEMORY_KILL]
    status = int(failure.extras.get("status", 0))
    # A shell reports its command's death by a signal as 128 plus the number.
    number = -status if status < 0 else status - 128
    if number not in _EXPLANATIONS:
        return failure.traceback.expandtabs(4).rstrip().splitlines()
    shell = [f"That is a shell's code for {signal_name(number)}."] if status > 0 else []
    return [*shell, _EXPLANATIONS[number]]


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as "ranks 0-5, 7", so that a large job's summary stays short."""
    ordered = sorted(ranks)
    names = []
    for _, pairs in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [str(rank) for _, rank in pairs]
        names += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else run
    return ("rank " if len(ordered) == 1 else "ranks ") + ", ".join(names)


def _origins(failures: Sequence[Failure]) -> list[Failure]:
    """When a node or the rendezvous has gone, errors that say only that are not worth a lead."""
    return [failure for failure in failures if not failure.consequence]


def _failed(job: Job, attempt: Attempt | None, failures: Sequence[Failure]) -> list[str]:
    if not failures:
        return []
    first, *later = failures
    if attempt:
        later = [failure for failure in later if failure.rank not in attempt.ranks]
    lines = [f"{_name(first, not job.one_node)} failed first: it {first.summary}", *details(first)]
    lines += [f"then {describe(failure)}" for failure in later[:_MOST_OTHER_NODES]]
    if len(later) > _MOST_OTHER_NODES:
        lines.append(f"then workers failed on {len(later) - _MOST_OTHER_NODES} more nodes")
    return lines + _exits(attempt, [first.rank])


def _name(failure: Failure, with_host: bool) -> str:
    if failure.rank < 0:
        return f"the node {failure.host}"
    host = f" on {failure.host}" if with_host else ""
    return f"rank {failure.rank} (pid {failure.extras.get('pid', 'unknown')}){host}"


def _exits(attempt: Attempt | None, but: Sequence[int]) -> list[str]:
    ranks = defaultdict(list)
    for exited in attempt.exits.values() if attempt else ():
        if attempt and (rank := attempt.ranks[exited.rank]) not in but:
            ranks[exited.status].append(rank)
    return [f"{name_ranks(group)}: {_outcome(status)}" for status, group in ranks.items()]


def _outcome(status: int) -> str:
    return f"exit code {status}" if status >= 0 else f"ended by {signal_name(-status)}"
