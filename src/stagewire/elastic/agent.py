"""The agent: runs a job's generations on this node until the job is over, or this node must go.

It is the thin driver between `policy`, which decides, `keeper`, which owns the processes, and the
rendezvous. It sleeps in one `poll` on all of them, and never waits for a console or a file.
"""

import math
import os
import select
import shutil
import signal
import socket
import tempfile
import time
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from stagewire.elastic import effects, environment
from stagewire.elastic.attempt import Attempt
from stagewire.elastic.clock import Deadline, wait_for
from stagewire.elastic.inspection import Inspection, Snapshot, snapshot_of
from stagewire.elastic.job import Job, LaunchError
from stagewire.elastic.journal import Journal
from stagewire.elastic.keeper import start_keeper
from stagewire.elastic.messages import Channel, Forward, Message, Prepare, Replace, Start
from stagewire.elastic.options import new_log_directory
from stagewire.elastic.policy import Outcome, Policy
from stagewire.elastic.ports import reserve_port
from stagewire.elastic.rendezvous import Member, Session
from stagewire.elastic.signals import SignalInbox, job_signals
from stagewire.elastic.state.holder import Holder
from stagewire.elastic.terminal import Terminal

if TYPE_CHECKING:
    from stagewire.elastic.monitoring import Monitor


def run(job: Job) -> Outcome:
    """Runs `job` to its end. Call it from a process with no other threads."""
    extra = {signal.Signals(number) for number in job.stop_signals} - {signal.SIGHUP}
    # Left in reverse: the rendezvous may hear that a node is gone only once it is so, and no other
    # node waits for this one's console.
    with ExitStack() as output, ExitStack() as rendezvous, ExitStack() as stack:
        # SIGCHLD may have been inherited as ignored, which would discard exit statuses.
        caught = {signal.SIGCHLD, signal.SIGTSTP, *job_signals(), *extra}
        inbox = stack.enter_context(SignalInbox(caught))
        try:
            directory = tempfile.mkdtemp(prefix="stagewire-")
            stack.callback(shutil.rmtree, directory, ignore_errors=True)
            job = _with_log_directory(job, directory)
            lease = rendezvous.enter_context(closing(Deadline()))
            keeper = stack.enter_context(start_keeper(directory, lease))
        except OSError as error:
            raise LaunchError(f"cannot set up the job: {error}") from error
        # Threads and descriptors come only now, after the fork.
        shared = environment.job_environment(job, os.environ, directory)
        keeper.send(Prepare(job.program, shared, job.options))
        # If this agent serves the others, their workers need the time that its own would get.
        settings = replace(job.rendezvous, close_timeout=job.rendezvous.close_timeout + job.grace)
        session = rendezvous.enter_context(Session(settings, lease.set))
        return _Agent(job, shared, directory, inbox, keeper, session, stack, output).run()


def _with_log_directory(job: Job, scratch: str) -> Job:
    output = job.options.output
    if not (job.log_dir or output.redirects or output.tee):
        return job
    if job.log_dir == os.devnull:
        directory = scratch
    else:
        directory = new_log_directory(job.log_dir, job.rendezvous.run_id)
    options = replace(job.options, output=replace(output, directory=directory))
    events = job.events or os.path.join(directory, "events.jsonl")
    return replace(job, options=options, events=events)


class _Agent:
    def __init__(
        self,
        job: Job,
        shared: dict[str, str],
        directory: str,
        inbox: SignalInbox,
        keeper: Channel,
        session: Session,
        stack: ExitStack,
        output: ExitStack,
    ) -> None:
        self._job, self._shared, self._directory = job, shared, directory
        self._inbox, self._keeper, self._session = inbox, keeper, session
        self._policy = Policy(job)
        self._terminal = output.enter_context(closing(Terminal()))
        if (logs := job.options.output.directory) not in (None, directory):
            self._terminal.say(f"logs are in {logs}")
        self._host = socket.gethostname()
        self._identity = {"run_id": job.rendezvous.run_id, "host": self._host, "agent": os.getpid()}
        self._port = stack.enter_context(ExitStack())
        journal = Journal(job.events, job.events_to_console, self._terminal, self._identity)
        self._journal = output.enter_context(closing(journal))
        self._inspection = stack.enter_context(closing(Inspection(self._full_snapshot)))
        self._holder = stack.enter_context(closing(Holder()))
        self._monitor: Monitor | None = None
        if job.metrics:
            from stagewire.elastic import monitoring

            monitor = monitoring.Monitor(*job.metrics, self._snapshot())
            self._monitor = stack.enter_context(closing(monitor))

    def run(self) -> Outcome:
        policy = self._policy
        sources = select.poll()
        for source in self._inbox, self._keeper, self._session, self._inspection, self._holder:
            sources.register(source, select.POLLIN)
        self._journal.write("started", {"metrics_port": self._monitor and self._monitor.port})
        self._apply(policy.start())
        while not policy.outcome:
            if self._monitor:
                self._monitor.idle(self._snapshot())
            ready = dict(sources.poll(self._wait_ms()))
            if self._monitor:
                self._monitor.busy()
            self._holder.serve()
            policy.deferring = self._holder.deferring
            # Signals first: when a scheduler signals every process, the deaths are no failures.
            for number in self._inbox.take():
                if number == signal.SIGTSTP:
                    self._suspend()
                elif number != signal.SIGCHLD:
                    self._apply(policy.signalled(number))
            for item in *self._reports(), *self._session.events():
                self._apply(policy.receive(item, time.monotonic()))
            self._apply(policy.tick(time.monotonic()))
            if self._inspection.fileno() in ready:
                self._inspection.answer()
        return policy.outcome

    def _wait_ms(self) -> float:
        return 1000 * wait_for(self._policy.deadline or math.inf, time.monotonic())

    def _reports(self) -> list[Message]:
        try:
            return self._keeper.receive()
        except EOFError:
            raise LaunchError(
                "the keeper, the workers' parent process, died and took them with it"
            ) from None

    def _apply(self, wanted: Iterable[effects.Effect]) -> None:
        for effect in wanted:
            match effect:
                case effects.Join():
                    self._join()
                case effects.Blame(failure):
                    self._session.report_failure(failure)
                case effects.Suspect(troubled):
                    self._session.suspect(troubled)
                case effects.Finish():
                    self._session.finish()
                case effects.Leave():
                    self._session.leave()
                case effects.Launch(attempt):
                    self._launch(attempt)
                case effects.Relaunch(attempt, rank, count):
                    fresh = self._error_file(attempt, rank, count)
                    fresh["TORCHELASTIC_RESTART_COUNT"] = str(count)
                    self._keeper.send(Replace(rank, fresh))
                case effects.StopAtCommit():
                    self._holder.ask_to_stop()
                case effects.Say(lines, amid_workers=True):
                    self._terminal.interject(*lines)
                case effects.Say(lines):
                    self._terminal.report(*lines)
                case effects.Record(event, facts):
                    latest = self._policy.attempt
                    generation = latest.group.generation if latest else -1
                    self._journal.write(event, {"generation": generation, **facts})
                case command:
                    self._keeper.send(command)

    def _join(self) -> None:
        job = self._job
        self._port.close()
        port = self._port.enter_context(reserve_port(job.master_port))
        self._session.join(Member(self._host, job.workers, port, job.role, job.address))

    def _launch(self, attempt: Attempt) -> None:
        job, group = self._job, attempt.group
        shared = self._shared | environment.generation_environment(job, attempt)
        # These go with each rank's own, since a change in the shared ones would cost a warm start.
        network = {}
        if len(group.members) > 1:
            from stagewire.elastic.interfaces import network_environment

            network = network_environment(group, self._shared)
        own = [
            environment.own_environment(job, attempt, rank, self._shared)
            | self._error_file(attempt, rank)
            | self._holder.environment(group.generation, rank)
            | network
            for rank in range(job.workers)
        ]
        self._keeper.send(Start(job.program, shared, own, job.options, group.generation))

    def _error_file(self, attempt: Attempt, rank: int, restart: int = 0) -> dict[str, str]:
        name = f"error-{attempt.group.generation}-{rank}-{restart}.json"
        return {"TORCHELASTIC_ERROR_FILE": os.path.join(self._directory, name)}

    def _suspend(self) -> None:
        """Ctrl-Z. The workers get SIGSTOP, since SIGTSTP has no effect outside a shell's jobs.

        Heartbeats stop too. If the lease runs out, the keeper kills the workers where they stand.
        """
        self._keeper.send(Forward(signal.SIGSTOP))
        handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTSTP)  # Returns on `fg` or `bg`.
        signal.signal(signal.SIGTSTP, handler)
        self._keeper.send(Forward(signal.SIGCONT))

    def _snapshot(self) -> Snapshot:
        return self._identity | snapshot_of(self._policy)

    def _full_snapshot(self) -> Snapshot:
        status = self._session.status()
        job = asdict(status) if status else None
        return self._snapshot() | {"rendezvous": self._job.rendezvous.place, "job": job}
