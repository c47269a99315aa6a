"""The decisions and the summary, as scripts of events with no processes."""

from signal import SIGHUP, SIGINT, SIGKILL, SIGRTMIN, SIGTERM, SIGUSR1

import pytest

from stagewire.elastic.job import Job
from stagewire.elastic.messages import Exited, Forward, Kill, Stop
from stagewire.elastic.policy import Attempt
from stagewire.elastic.summary import recorded_error, summarize

JOB = Job(("true",), workers=3, max_restarts=1, grace=5)


def exited(rank, status):
    return Exited(rank, 100 + rank, status)


def test_success_stops_leftovers_only_after_the_last_worker():
    attempt = Attempt(JOB)
    commands = [attempt.worker_exited(exited(rank, 0)) for rank in range(3)]
    assert commands == [None, None, Stop(SIGTERM, 5)]
    assert (attempt.succeeded, attempt.restarts, summarize(attempt)) == (True, False, [])


def test_only_the_first_failure_counts():
    attempt = Attempt(JOB)
    commands = [attempt.worker_exited(e) for e in (exited(2, 7), exited(1, 1), exited(0, 1))]
    assert commands == [Stop(SIGTERM, 5), None, None]
    assert summarize(attempt) == [
        "rank 2 (pid 102) failed first: it exited with code 7",
        "ranks 0, 1: exit code 1",
        "restarting all workers (restart 1 of 1)",
    ]


def test_neighbouring_ranks_are_listed_as_ranges():
    attempt = Attempt(Job(("true",), workers=8))
    for rank in (5, 7, 3, 0, 1, 2, 4, 6):
        attempt.worker_exited(exited(rank, 1))
    assert summarize(attempt)[1:] == ["ranks 0-4, 6, 7: exit code 1"]


def test_a_signal_during_a_failure_cancels_the_restart_and_is_not_sent_again():
    attempt = Attempt(JOB)
    attempt.worker_exited(exited(0, 1))
    assert attempt.signal_received(SIGINT) is None
    assert not attempt.restarts
    assert attempt.signal_received(SIGINT) == Kill()


def test_only_ctrl_c_cuts_the_grace_period_short():
    attempt = Attempt(JOB)
    commands = [attempt.signal_received(n) for n in (SIGUSR1, SIGHUP, SIGHUP, SIGTERM, SIGINT)]
    assert commands == [Forward(SIGUSR1), Stop(SIGHUP, 5), None, None, Kill()]


def test_our_own_sigkill_is_not_blamed_on_memory():
    attempt = Attempt(JOB)
    attempt.signal_received(SIGTERM)
    attempt.worker_exited(exited(0, -SIGKILL))
    assert summarize(attempt) == ["stopped by SIGTERM", "rank 0: ended by SIGKILL"]


def test_no_restart_beside_a_process_that_would_not_die():
    attempt = Attempt(JOB, survivors=[4242])
    attempt.worker_exited(exited(0, 1))
    assert not attempt.restarts
    assert summarize(attempt)[-1].endswith("stuck in a driver: 4242")


@pytest.mark.parametrize(
    ("status", "text"),
    [(-SIGKILL, "out of memory"), (137, "out of memory"), (-SIGRTMIN - 1, "killed by signal ")],
)
def test_deaths_by_signal_are_explained(status, text):
    attempt = Attempt(JOB)
    attempt.worker_exited(exited(0, status))
    assert text in "\n".join(summarize(attempt))


@pytest.mark.parametrize("content", [b"", b'{"message": {"mess', b"[]", b"{}", b"\xff"])
def test_a_damaged_error_file_is_left_out(tmp_path, content):
    (tmp_path / "error.json").write_bytes(content)
    assert recorded_error(str(tmp_path / "error.json")) is None
