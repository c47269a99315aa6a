"""How fast 200 nodes meet at the embedded rendezvous, and what staying there costs them.

Every node is a real session with a connection of its own. They are spread over a few processes,
which share this machine's cores with the service.
"""

import multiprocessing
import os
import secrets
import select
import subprocess
import sys
import time
from contextlib import ExitStack
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks.harness import duration, show
from stagewire.elastic.rendezvous import (
    Failure,
    Formed,
    Lost,
    Member,
    Regroup,
    Session,
    Settings,
    backends,
    parse_settings,
)

NODES = 200
#: Nodes in each process.
SHARE = 25
IDLE_SECONDS = 10


def await_event(session: Session, kind: type) -> float:
    while select.select([session], [], [], 60)[0]:
        for event in session.events():
            if isinstance(event, Lost):
                raise event.error
            if isinstance(event, kind):
                return time.monotonic()
    raise TimeoutError(f"no {kind.__name__}")


def nodes(first: int, settings: Settings, parent: Connection) -> None:
    members = [Member(f"node-{first + n}", workers=8, master_port=1024) for n in range(SHARE)]
    backends.load(settings.backend)
    parent.send(None)
    parent.recv()
    with ExitStack() as stack:
        sessions = []
        for member in members:
            sessions.append(stack.enter_context(Session(settings)))
            sessions[-1].join(member)
        parent.send(max(await_event(session, Formed) for session in sessions))
        if first == 0:
            parent.recv()
            sessions[-1].report_failure(Failure(0, "node", "raised", "traceback\n" * 100))
        for session, member in zip(sessions, members, strict=True):
            await_event(session, Regroup)
            session.join(member)
        parent.send(max(await_event(session, Formed) for session in sessions))
        parent.recv()


def cpu_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def peak_megabytes(pid: int) -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024 / 1e6


def main() -> None:
    os.environ["STAGEWIRE_SECRET"] = secrets.token_hex()
    context = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        command = [sys.executable, "-m", "stagewire", "rendezvous", "--host=127.0.0.1", "--port=0"]
        service = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        stack.callback(service.terminate)
        settings = parse_settings(
            endpoint=service.stderr.readline().split()[-1],
            conf="is_host=false",
            min_nodes=NODES,
            max_nodes=NODES,
            max_restarts=1,
        )
        pipes, pids = [], []
        for first in range(0, NODES, SHARE):
            ours, theirs = context.Pipe()
            process = context.Process(target=nodes, args=(first, settings, theirs))
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            theirs.close()
            pipes.append(ours)
            pids.append(process.pid)
            ours.recv()

        def until_all_formed(starters: list[Connection]) -> float:
            start = time.monotonic()
            for pipe in starters:
                pipe.send(None)
            return max(pipe.recv() for pipe in pipes) - start

        meeting = until_all_formed(pipes)
        regrouping = until_all_formed(pipes[:1])
        time.sleep(1)
        before = {pid: cpu_seconds(pid) for pid in [service.pid, *pids]}
        time.sleep(IDLE_SECONDS)
        served, *shares = ((cpu_seconds(pid) - was) / IDLE_SECONDS for pid, was in before.items())
        rows = [
            ["from the first connection until all have the group", duration(meeting), "2 s"],
            ["from one failure until all have the next group", duration(regrouping), ""],
            [
                "a node's share of a core when idle",
                f"{sum(shares) / NODES:.2%}",
                "1%",
            ],
            ["the service's share", f"{served:.2%}", ""],
            ["the service's peak memory", f"{peak_megabytes(service.pid):.0f} MB", ""],
        ]
    show(f"{NODES} nodes at the embedded rendezvous", ["", "measured", "target"], rows)


if __name__ == "__main__":
    main()
