"""The agent: runs a job's generations on this node until one succeeds or none may follow.

It is the thin driver around `policy`, which decides, and `keeper`, which owns the processes. It
sleeps in one `poll` on its signals and the keeper's reports.
"""

import os
import select
import shutil
import signal
import tempfile
from contextlib import ExitStack
from functools import partial

from stagewire.elastic.environment import own_environment, shared_environment
from stagewire.elastic.job import Job, LaunchError
from stagewire.elastic.keeper import start_keeper
from stagewire.elastic.messages import (
    Channel,
    Cleared,
    Exited,
    Forward,
    Message,
    Overdue,
    Signalled,
    Start,
    StartFailed,
)
from stagewire.elastic.policy import Attempt
from stagewire.elastic.ports import reserve_port
from stagewire.elastic.signals import SignalInbox, job_signals, signal_name
from stagewire.elastic.summary import describe_status, recorded_error, summarize
from stagewire.elastic.terminal import Terminal, say


def run(job: Job) -> Attempt:
    """Runs `job` and returns its last attempt. Call it from a process with no other threads."""
    with ExitStack() as stack:
        # SIGCHLD may have been inherited as ignored, which would discard exit statuses.
        inbox = stack.enter_context(SignalInbox([signal.SIGCHLD, signal.SIGTSTP, *job_signals()]))
        try:
            directory = tempfile.mkdtemp(prefix="stagewire-")
            remove_directory = partial(shutil.rmtree, directory, ignore_errors=True)
            stack.callback(remove_directory)
            keeper = stack.enter_context(start_keeper(clean_up=remove_directory))
        except OSError as error:
            raise LaunchError(f"cannot set up the job: {error}") from error
        agent = _Agent(inbox, keeper, directory)
        attempt = Attempt(job)
        agent.run(attempt)
        while attempt.restarts:
            attempt = Attempt(job, attempt.generation + 1)
            agent.run(attempt)
        return attempt


class _Agent:
    def __init__(self, inbox: SignalInbox, keeper: Channel, directory: str) -> None:
        self._inbox = inbox
        self._keeper = keeper
        self._directory = directory
        self._terminal = Terminal()
        self._events = select.poll()
        self._events.register(inbox, select.POLLIN)
        self._events.register(keeper, select.POLLIN)

    def run(self, attempt: Attempt) -> None:
        with reserve_port(attempt.job.master_port) as port:
            self._start(attempt, port)
            self._watch(attempt)
        error = None
        if attempt.failure:
            error = recorded_error(self._error_file(attempt, attempt.failure.rank))
        if summary := summarize(attempt, error):
            self._terminal.restore()
            say(*summary)

    def _error_file(self, attempt: Attempt, rank: int) -> str:
        return os.path.join(self._directory, f"error-{attempt.generation}-{rank}.json")

    def _start(self, attempt: Attempt, port: int) -> None:
        job = attempt.job
        shared = shared_environment(
            job, os.environ, generation=attempt.generation, master_port=port
        )
        own = [own_environment(r, self._error_file(attempt, r)) for r in range(job.workers)]
        self._keeper.send(Start(list(job.command), shared, own))

    def _watch(self, attempt: Attempt) -> None:
        while True:
            self._events.poll()
            # Signals first: when a scheduler signals every process, the deaths are no failures.
            for number in self._inbox.take():
                self._on_signal(attempt, number)
            for report in self._reports():
                match report:
                    case Exited():
                        self._on_exit(attempt, report)
                    case Signalled(number) if attempt.interruption is None:
                        # Otherwise it is a copy of the agent's own, and no second Ctrl-C.
                        self._on_signal(attempt, number)
                    case Overdue():
                        self._terminal.interject(
                            f"killing what is still running after {attempt.job.grace:g} s"
                        )
                    case StartFailed(reason):
                        raise LaunchError(reason)
                    case Cleared(survivors):
                        attempt.survivors = survivors
                        return

    def _reports(self) -> list[Message]:
        try:
            return self._keeper.receive()
        except EOFError:
            raise LaunchError(
                "the keeper, the workers' parent process, died and took them with it"
            ) from None

    # Both handlers send before they speak, because writing to a full pipe blocks.

    def _on_exit(self, attempt: Attempt, exited: Exited) -> None:
        if command := attempt.worker_exited(exited):
            self._keeper.send(command)
        if exited is attempt.failure and attempt.running:
            self._terminal.interject(
                f"rank {exited.rank} {describe_status(exited.status)}; stopping the other workers"
            )

    def _on_signal(self, attempt: Attempt, number: int) -> None:
        if number == signal.SIGCHLD:
            return
        if number == signal.SIGTSTP:
            self._suspend()
            return
        before = attempt.interruption
        if command := attempt.signal_received(number):
            self._keeper.send(command)
        if attempt.interruption != before:
            hint = " (Ctrl-C again kills them)" if number == signal.SIGINT else ""
            self._terminal.interject(
                f"received {signal_name(number)}; "
                f"the workers have up to {attempt.job.grace:g} s to stop{hint}"
            )

    def _suspend(self) -> None:
        """Ctrl-Z. The workers get SIGSTOP, since SIGTSTP has no effect outside a shell's jobs."""
        self._keeper.send(Forward(signal.SIGSTOP))
        handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTSTP)  # Returns on `fg` or `bg`.
        signal.signal(signal.SIGTSTP, handler)
        self._keeper.send(Forward(signal.SIGCONT))
