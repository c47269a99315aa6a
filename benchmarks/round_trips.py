"""Every RPC operation, beside torch's RPC, Ray and plain gRPC, on each network.

`python -m benchmarks.round_trips PATTERN` runs the rows whose "title: name" the pattern finds.
"""

import os
import re
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks import cases, commands, floors, lifetimes, networks, results, training
from benchmarks.cases import Case
from benchmarks.handlers import ACTORS, GRAPH, GRPC, STAGEWIRE, libraries
from benchmarks.harness import draw, run_ranks
from benchmarks.libraries import started
from benchmarks.racing import TURN, forgiven, one_round, race
from benchmarks.results import FLOOR, PEERS, Times

GROUPS, DELAYED = "Groups on one host", "Across a delay"
#: A job is given up after so many seconds, and so many more for each row.
LONGEST_JOB, LONGEST_ROW = 150, 5
# Its network, its number of workers, and whether those call each other.
Job = tuple[str, int, bool]
Row = tuple[str, str]  # its table's title, and its name
NOT_RUN = {STAGEWIRE: None}


def rows() -> Iterator[tuple[Job, str, Case]]:
    kinds = {"Calls": cases.calls, "Payloads": cases.payloads, "Training": training.cases}
    for network, where in ("shm", "on one host"), ("tcp", "over TCP"):
        for kind, listed in kinds.items():
            for case in listed():
                yield (network, case.workers, False), f"{kind} {where}", case
    for case in cases.groups():
        yield ("shm", case.workers, True), GROUPS, case
    for listed in *kinds.values(), cases.groups:
        for case in listed():
            if case.trips:
                yield ("delayed", 2, False), DELAYED, case


def peers_of(case: Case, network: str) -> set[str]:
    """Ray stays out of the delayed hosts, which have more than loopback."""
    return set(case.peers) - ({ACTORS, GRAPH} if network == "delayed" else set())


def measure(case: Case, network: str, banned: set[str]) -> Times:
    peers, timers = peers_of(case, network) - banned, {}
    times: Times = dict.fromkeys(peers_of(case, network) & banned)
    for name in STAGEWIRE, *sorted(peers - {GRAPH}):
        prepare = case.stand_in if case.stand_in and name in (ACTORS, GRPC) else case.prepare
        with forgiven(name, times):
            timers[name] = partial(one_round, prepare(libraries[name]))
    size = case.size(case.value()) if case.size else None
    if network == "delayed":
        timers[FLOOR] = lambda: case.trips * floors.plain_socket(size or 0)
    elif size is not None:
        timers[FLOOR] = partial(floors.same_host if network == "shm" else floors.plain_socket, size)
    if case.work:
        timers["work"] = partial(one_round, partial(case.work, case.value()))
    times |= race(timers)
    if (work := times.pop("work", None)) and times[FLOOR]:
        times[FLOOR] = max(times[FLOOR], work)
    if GRAPH in peers:  # last and alone, since its actors would spin through the others' turns
        callees = [f"w{rank}" for rank in range(1, case.workers)]
        with ExitStack() as stack:
            with forgiven(GRAPH, times):
                operation = stack.enter_context(libraries[ACTORS].graph(callees, case.value()))
            if GRAPH not in times:
                times |= race({GRAPH: partial(one_round, operation)})
            with forgiven(GRAPH, {}):
                stack.close()
    return {name: seconds and seconds / case.count for name, seconds in times.items()}


def worker(
    rank: int, job: Job, chosen: list[Row], hosts: list[str] | None, banned: set[str], turn: str
) -> None:
    network, size, reentrant = job
    os.environ[TURN] = turn
    if hosts:
        networks.enter(hosts, rank)
    own = [(title, case) for _, title, case in rows() if (title, case.name) in chosen]
    peers = {peer for _, case in own for peer in peers_of(case, network)} - banned
    with started(rank, peers, size, network == "tcp", reentrant):
        while own and rank == 0:
            title, case = own.pop(0)  # and its value with it
            results.store_race(title, case.name, measure(case, network, banned))


def run(job: Job, chosen: list[Row]) -> None:
    """If a peer takes the workers down, the remaining rows run again without it."""
    (network, size, _), banned = job, set()
    channel, limit = "shm" if network == "shm" else "tcp", LONGEST_JOB + LONGEST_ROW * len(chosen)
    with ExitStack() as stack:
        turn = stack.enter_context(tempfile.NamedTemporaryFile()).name
        hosts = stack.enter_context(networks.delayed_hosts()) if network == "delayed" else None
        while left := [row for row in chosen if results.races(row[0])[row[1]] == NOT_RUN]:
            try:
                arguments = job, left, hosts, banned, turn
                run_ranks(worker, size, channel, *arguments, forked=True, timeout=limit)
                return
            except Exception as error:
                culprit = Path(turn).read_text()
                print(f"the job ended in the turn of {culprit}: {error!r}", file=sys.stderr)
                if culprit not in set(PEERS) - banned:
                    return
                # A graph can crash Ray's node, which shows only in the actors' next turn.
                banned.add(GRAPH if culprit == ACTORS and GRAPH not in banned else culprit)


def main(pattern: str = "") -> None:
    networks.isolate()
    # torch warns that the hosts have no names, and gRPC of each process that Ray starts.
    os.environ.update(OMP_NUM_THREADS="1", TORCH_CPP_LOG_LEVEL="ERROR", GRPC_VERBOSITY="ERROR")
    # Ray forks to start its daemons, and gRPC's fork handlers can abort such a child.
    os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
    jobs: dict[Job, list[Row]] = defaultdict(list)
    tables: dict[str, list[str]] = defaultdict(list)

    def wanted(title: str, name: str) -> bool:
        tables[title].append(name)
        return bool(re.search(pattern, f"{title}: {name}", re.IGNORECASE))

    for job, title, case in rows():
        if wanted(title, case.name):
            jobs[job].append((title, case.name))
    alone = [
        (module.TITLE, name, measure_alone)
        for module in (lifetimes, commands)
        for name, measure_alone in module.rows().items()
        if wanted(module.TITLE, name)
    ]
    chosen = [row for job in jobs.values() for row in job] + [row[:2] for row in alone]
    if not chosen:
        sys.exit(f"no row matches {pattern!r}")
    titles = [title for title in tables if title in dict(chosen)]
    for title in titles:
        # A row counts as failed until it has run, so that no old figure passes for a new one.
        kept = results.races(title) | {name: NOT_RUN for at, name in chosen if at == title}
        results.store(
            title, {"races": {name: kept[name] for name in tables[title] if name in kept}}
        )

    for job, own in jobs.items():
        start = time.monotonic()
        run(job, own)
        took = time.monotonic() - start
        print(f"{job[0]}, {job[1]} workers: {len(own)} rows in {took:.0f} s", file=sys.stderr)
    for title, name, measure_alone in alone:
        results.store_race(title, name, measure_alone())
    for title in titles:
        fresh = {
            name: times for name, times in results.races(title).items() if (title, name) in chosen
        }
        draw(title, *results.cells({"races": fresh}))


if __name__ == "__main__":
    main(*sys.argv[1:2])
