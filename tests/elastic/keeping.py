"""Driving a real keeper through its channel, with the test in the agent's place."""

import json
import os
import select
import socket
import subprocess
import sys
import textwrap
from collections import deque

import pytest

from stagewire.elastic.messages import Channel, Cleared, Exited, Kill, Start
from stagewire.elastic.options import Program, WorkerOptions

# The keeper must be forked from a process with no threads, which pytest's is not. This one
# passes bytes between the two.
RELAY = """
import select, socket, sys, tempfile
from stagewire.elastic.system.clock import Deadline
from stagewire.elastic.keeper.keeper import start_keeper
exec(sys.argv[2])
test = socket.socket(fileno=int(sys.argv[1]))
test.set_inheritable(False)
with tempfile.TemporaryDirectory() as files, start_keeper(files, Deadline()) as channel:
    keeper = channel._connection
    while data := (source := select.select([test, keeper], [], [])[0][0]).recv(1 << 16):
        (keeper if source is test else test).sendall(data)
"""

# A library, so that a script which imports it is worth a template.
KIT = """
import json, os, select
IMPORTER = os.getpid()
def rank():
    return int(os.environ["RANK"])
def tell(**facts):
    os.write(1, json.dumps({"rank": rank(), "pid": os.getpid(), **facts}).encode() + b"\\n")
def gate():
    os.read(0, 1)
def forever():
    while True:
        select.select([], [], [])
"""


class Keeping:
    def __init__(self, directory):
        self.directory = directory
        self.libraries = directory / "site-packages"
        self.library("kit", KIT)
        (directory / "tmp").mkdir()
        kept = {k: v for k, v in os.environ.items() if not k.startswith(("TORCH", "PYTHONPATH"))}
        self.environment = kept | {"PYTHONPATH": str(self.libraries)}
        self.process = None
        #: Every report so far.
        self.reports = []
        self._unread = deque()
        self._attempt = 0

    def write(self, name, source):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
        return str(path)

    def library(self, name, source):
        self.write(f"site-packages/{name}.py", source)

    def script(self, source, **settings):
        return Program(self.write("job/train.py", source), **settings)

    def open(self, setup="", **streams):
        near, far = socket.socketpair()
        with far:
            self.process = subprocess.Popen(
                [sys.executable, "-c", RELAY, str(far.fileno()), textwrap.dedent(setup)],
                pass_fds=[far.fileno()],
                bufsize=0,
                cwd=self.directory,
                env=os.environ | {"TMPDIR": str(self.directory / "tmp")},
                **(dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | streams),
            )
        self.channel = Channel(near)

    def send(self, message):
        if not self.process:
            self.open()
        self.channel.send(message)

    def start(self, program, workers=1, env=None, first_rank=0, **options):
        shared = self.environment | {"STAGEWIRE_GENERATION": str(self._attempt), **(env or {})}
        own = [{"RANK": str(first_rank + r), "LOCAL_RANK": str(r)} for r in range(workers)]
        self.send(Start(program, shared, own, WorkerOptions(**options), self._attempt))
        self._attempt += 1

    def next(self, *kinds):
        """Skips to the next report of one of these kinds."""
        while True:
            while not self._unread:
                assert select.select([self.channel], [], [], 90)[0], self.reports
                self._unread.extend(self.channel.receive())
            self.reports.append(self._unread.popleft())
            if isinstance(self.reports[-1], kinds):
                return self.reports[-1]

    def seen(self, kind):
        return [report for report in self.reports if isinstance(report, kind)]

    def clear(self):
        self.send(Kill())
        return self.next(Cleared)

    def run(self, program, workers=1, **options):
        """Runs one generation to its end, and returns the exit statuses by rank."""
        self.start(program, workers, **options)
        exits = [self.next(Exited) for _ in range(workers)]
        self.clear()
        return [exited.status for exited in sorted(exits, key=lambda exited: exited.rank)]

    def ask(self, program, workers=1, **options):
        """Runs one generation, and returns the one thing that each worker told."""
        assert self.run(program, workers, **options) == [0] * workers, self.finish()[1]
        return self.hear(workers)

    def hear(self, count=1):
        lines = [self.process.stdout.readline() for _ in range(count)]
        return sorted(map(json.loads, lines), key=lambda facts: facts["rank"])

    def open_gate(self, workers=1):
        self.process.stdin.write(b"." * workers)

    def finish(self):
        """Ends the job, and returns what is left of its output and its errors."""
        self.channel.close()
        return [(data or b"").decode() for data in self.process.communicate(timeout=60)]


@pytest.fixture
def keeping(tmp_path):
    keeping = Keeping(tmp_path)
    yield keeping
    if keeping.process:
        with keeping.process:
            keeping.channel.close()
        assert list((tmp_path / "tmp").iterdir()) == []
