"""Running the real command in tests, with the workers' output as the gates to wait on."""

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import textwrap
from contextlib import ExitStack, suppress

import pytest

from stagewire.elastic.agent.ports import reserve_port
from stagewire.linux import open_pidfd

STAGEWIRE = [sys.executable, "-m", "stagewire"]
COMMAND = [*STAGEWIRE, "run"]

# Ahead of every worker script. `tell` is a single write, so that workers' lines never mix.
PRELUDE = """\
import json, os, select, signal, subprocess, sys
RANK = int(os.environ["RANK"])
GENERATION = int(os.environ.get("STAGEWIRE_GENERATION", -1))
def tell(**facts):
    os.write(1, json.dumps({"rank": RANK, "pid": os.getpid(), **facts}).encode() + b"\\n")
def gate():
    os.read(0, 1)
def forever():
    while True:
        select.select([], [], [])
"""

# Tells its place in the job. It then exits with the digit that it is given, or else with 0.
OBEY = """
    tell(size=int(os.environ["WORLD_SIZE"]), generation=GENERATION,
         restarts=int(os.environ["TORCHELASTIC_RESTART_COUNT"]))
    sys.exit(int(os.read(0, 1).strip(b".") or 0))
"""

# An agent whose host has a useless name, and for which only a service's alias resolves.
NAMELESS = """
import socket, sys
address, resolve = sys.argv.pop(1), socket.getaddrinfo
def getaddrinfo(host, *rest, **options):
    host = address if host == "trainer.service.invalid" else host
    return resolve(host, *rest, **options | {"flags": socket.AI_NUMERICHOST})
socket.getaddrinfo, socket.gethostname = getaddrinfo, lambda: "twin.invalid"
from stagewire.launcher.cli import main
sys.exit(main(["run", *sys.argv[1:]]))
"""


def clean_environment(**extra):
    prefixes = ("PET_", "TORCH", "OMP_NUM_THREADS", "PYTHON_EXEC", "PYTHONUNBUFFERED")
    return {k: v for k, v in os.environ.items() if not k.startswith(prefixes)} | extra


class Watched:
    """A process, held by a descriptor so that its id cannot come to mean another."""

    def __init__(self, pid):
        self.pid = pid
        self.descriptor = open_pidfd(pid)
        assert self.descriptor is not None, f"process {pid} has already gone"

    def ended(self, within=0):
        return bool(select.select([self.descriptor], [], [], within)[0])

    def close(self):
        if not self.ended():
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
        os.close(self.descriptor)


class Launch:
    def __init__(self, command, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.process = subprocess.Popen(
            command,
            bufsize=0,
            # The tests themselves may be running under nohup.
            preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
            **(pipes | {"start_new_session": True} | options),
        )
        self.watched = []

    def hear(self, count=1):
        """The next `count` things that workers tell, by rank."""
        lines = [self.process.stdout.readline() for _ in range(count)]
        assert all(lines), self.process.stderr.read().decode()
        return sorted(map(json.loads, lines), key=lambda facts: facts["rank"])

    def await_message(self, text):
        """Reads the agent's messages up to one that holds `text`."""
        assert any(text.encode() in line for line in self.process.stderr)

    def open_gate(self, workers=1):
        self.process.stdin.write(b"." * workers)

    def fail_a_worker(self, code=1):
        """For the script `OBEY`."""
        self.process.stdin.write(str(code).encode())

    def watch(self, *pids):
        added = [Watched(pid) for pid in pids]
        self.watched += added
        return added

    def send(self, number):
        self.process.send_signal(number)

    def finish(self):
        """Waits for the agent, and keeps what is left of the output in `told` and `errors`."""
        self.process.wait(60)
        assert [process.pid for process in self.watched if not process.ended()] == []
        output, errors = self.process.communicate(timeout=60)
        self.told = sorted(map(json.loads, output.splitlines()), key=lambda facts: facts["rank"])
        self.errors = errors.decode()
        return self.process.returncode

    def close(self):
        with self.process:
            self.process.kill()
        for process in self.watched:
            process.close()


def heard(nodes, *facts, workers=1):
    """The named facts that each of these nodes' workers tells next, in the order of the nodes."""
    return [tuple(told[fact] for fact in facts) for node in nodes for told in node.hear(workers)]


def succeed(nodes, workers=1):
    """Lets the workers exit, and checks that none starts after them."""
    for node in nodes:
        node.open_gate(workers)
    for node in nodes:
        assert (node.finish(), node.told) == (0, []), node.errors


@pytest.fixture
def free_port():
    """`free_port()` is a port that only a server with SO_REUSEADDR can take during the test."""
    with ExitStack() as held:
        yield lambda: held.enter_context(reserve_port())


@pytest.fixture
def launch(tmp_path):
    """`launch(flags, source, *arguments)` runs `source` as the script; `None` leaves it out.

    `imports` go at the very top of the script, where a warm start loads them once for all workers.
    """
    launches = []
    # A data loader makes a Unix socket in here, whose whole path must fit in 107 bytes.
    scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    (tmp_path / "tmp").symlink_to(scratch.name)

    def start(flags, source=None, *arguments, imports="", env=None, launcher=COMMAND, **options):
        command = [*launcher, *flags.split()]
        if source is not None:
            script = tmp_path / f"worker{len(launches)}.py"
            script.write_text(
                (imports and f"import {imports}\n") + PRELUDE + textwrap.dedent(source)
            )
            command.append(str(script))
        environment = clean_environment(TMPDIR=scratch.name, **(env or {}))
        launches.append(Launch([*command, *arguments], env=environment, cwd=tmp_path, **options))
        return launches[-1]

    yield start
    for started in launches:
        started.close()
    scratch.cleanup()
