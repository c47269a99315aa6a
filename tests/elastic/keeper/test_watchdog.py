"""The progress deadline. The watchdog's clock is the test's, so no case waits for a real one."""

import os
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from stagewire.elastic import heartbeat
from stagewire.elastic.inside import PULSE_VARIABLE
from stagewire.elastic.keeper import watchdog
from stagewire.elastic.keeper.watchdog import Pulse, Watchdog
from stagewire.elastic.messages import Notice, Stuck
from stagewire.elastic.options import Program
from tests.elastic.keeping import keeping as keeping

DEADLINE = 100

# Obeys one line at a time: a time at which to report, or a place in which to block.
WORKER = """
import sys, time
from stagewire.elastic import heartbeat, inside
inside.pulse.open_pulse()
BLOCK = "print(flush=True); sys.stdin.readline()"
print(flush=True)
for line in sys.stdin:
    if line[0].isdigit():
        time.monotonic = lambda: float(line)
        heartbeat.progress()
        print(flush=True)
    else:
        exec(compile(BLOCK, line.strip(), "exec"))
"""
COLLECTIVE = "/lib/torch/distributed/distributed_c10d.py"


class Bench:
    def __init__(self, directory):
        self.now, self._slept, self._directory = 1000.0, 0.0, directory
        self.processes = []

    def monotonic(self):
        return self.now + self._slept

    def sleep(self, seconds):
        time.sleep(seconds)
        self._slept += seconds / 30  # A loaded machine gets a minute to dump its stacks.

    def start(self, count):
        self.dog = Watchdog(DEADLINE)
        for rank in range(count):
            pulse = self.dog.pulses[rank] = Pulse(str(self._directory / str(rank)), rank)
            process = subprocess.Popen(
                [sys.executable, "-c", WORKER],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                env=os.environ | {PULSE_VARIABLE: pulse.path},
            )
            pulse.pid = process.pid
            self.processes.append(process)
        for process in self.processes:
            process.stdout.readline()

    def tell(self, rank, *lines):
        for line in lines:
            self.processes[rank].stdin.write(f"{line}\n".encode())
            self.processes[rank].stdout.readline()

    def suspend(self, rank):
        self.processes[rank].send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.processes[rank].pid, os.WSTOPPED | os.WNOWAIT)

    def run_until(self, end):
        """Wakes the watchdog whenever it asks, and returns its reports."""
        reports = []
        while self.dog.wake_at is not None and self.dog.wake_at <= end:
            self.now, self._slept = self.dog.wake_at, 0.0
            reports += filter(None, [self.dog.check()])
        self.now = end
        return reports


@pytest.fixture
def bench(tmp_path, monkeypatch):
    bench = Bench(tmp_path)
    monkeypatch.setattr(
        watchdog, "time", SimpleNamespace(monotonic=bench.monotonic, sleep=bench.sleep)
    )
    yield bench
    for process, pulse in zip(bench.processes, bench.dog.pulses.values(), strict=True):
        with process:
            process.kill()
        pulse.close()


def states(report):
    return [(stall.rank, stall.state) for stall in report.workers]


def test_the_culprit_comes_first_even_if_it_reported_last(bench):
    bench.start(3)
    bench.tell(0, 1010, COLLECTIVE)
    bench.tell(1, 1011, COLLECTIVE)
    bench.tell(2, 1020, "/job/loader.py")
    assert bench.run_until(1119) == []
    (report,) = bench.run_until(1121)
    assert states(report) == [(2, "stuck"), (0, "waiting"), (1, "waiting")]
    assert report.workers[0].silence == pytest.approx(DEADLINE)
    assert ["loader.py" in stall.stacks for stall in report.workers] == [True, False, False]
    assert all(COLLECTIVE in stall.stacks for stall in report.workers[1:])


def test_a_slow_but_reporting_worker_is_spared_and_so_are_those_that_wait_for_it(bench):
    bench.start(2)
    bench.tell(0, 1000, COLLECTIVE)
    for moment in range(1000, 1400, 90):
        bench.tell(1, moment)
        assert bench.run_until(moment + 90) == []


def test_a_stuck_worker_is_named_once_while_others_report(bench):
    bench.start(2)
    bench.tell(0, 1090)
    bench.tell(1, 1000)
    (report,) = bench.run_until(1101)
    assert states(report) == [(1, "stuck"), (0, "reporting")]
    bench.tell(0, 1180)
    assert bench.run_until(1270) == []


def test_a_worker_that_blocks_before_its_first_report_is_found_through_the_others(bench):
    bench.start(2)
    bench.tell(0, 1000, COLLECTIVE)
    assert [states(report) for report in bench.run_until(1101)] == [[(1, "stuck"), (0, "waiting")]]


def test_a_worker_that_never_reports_is_not_blamed_for_one_that_is_stuck(bench):
    bench.start(2)
    bench.tell(1, 1050)
    (report,) = bench.run_until(1151)
    assert states(report) == [(1, "stuck"), (0, "reporting")]
    bench.tell(1, 1160)
    assert len(bench.run_until(1261)) == 1


def test_a_long_start_is_no_failure_but_a_suspension_is(bench):
    bench.start(1)
    assert [type(report) for report in bench.run_until(2000)] == [Notice]
    bench.suspend(0)
    (report,) = bench.run_until(2201)
    assert states(report) == [(0, "suspended")]
    assert "most recent call first" in report.workers[0].stacks


def test_time_that_the_whole_job_was_suspended_does_not_count(bench):
    bench.start(1)
    bench.tell(0, 1000)
    bench.dog.pause()
    assert bench.run_until(5000) == []
    bench.dog.resume()
    assert bench.run_until(5099) == []
    bench.now = 9000  # Frozen from outside, keeper and all.
    assert bench.dog.check() is None
    assert bench.run_until(9099) == []
    assert len(bench.run_until(9101)) == 1


@pytest.mark.parametrize("how", ["warm", "cold", "wrapped"])
def test_the_keeper_reports_a_worker_that_is_stuck_holding_the_interpreter(keeping, how):
    source = """
        import ctypes, kit
        from stagewire.elastic.heartbeat import progress
        def load_batch(pause=ctypes.PyDLL(None).pause):
            progress()
            while True:
                pause()
        load_batch()
    """
    program = keeping.script(source, warm=how == "warm")
    if how == "wrapped":
        program = Program(
            "sh", ["-c", '"$0" "$1"; exit', sys.executable, program.target], "executable"
        )
    keeping.start(program, progress_deadline=0.2)
    (stall,) = keeping.next(Stuck).workers
    assert (stall.state, "in load_batch" in stall.stacks) == ("stuck", True)


def test_a_slow_exit_is_no_stall(keeping):
    source = """
        import time
        from stagewire.elastic.heartbeat import progress
        class Heavy:
            def __del__(self, sleep=time.sleep):
                sleep(1)
        heavy = Heavy()
        progress()
    """
    assert keeping.run(keeping.script(source), progress_deadline=0.5) == [0]
    assert keeping.seen(Stuck) == []


def test_progress_does_nothing_without_a_launcher():
    assert heartbeat.progress() is None
