"""When this node's workers start, stop and restart. Inputs go in and effects come out; no I/O.

    waiting ── Formed ──> running ── a failure, Regroup, a signal, success ──> stopping
       ^                                                                          │ Cleared
       └───────── Join, after a failure or Regroup ───────── finished <───────────┘

Whether a failure restarts the job is the rendezvous's decision, which is the same on every node.
The agent is done once no process is left and it has had `Ended`, `Lost` or a stop signal.
Killing the workers when the lease runs out is not decided here: the keeper does that by itself.
"""

import signal
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial

from stagewire.elastic import messages, rendezvous
from stagewire.elastic.agent import summary
from stagewire.elastic.agent.attempt import Attempt
from stagewire.elastic.agent.effects import (
    Blame,
    Effect,
    Finish,
    Join,
    Launch,
    Leave,
    Record,
    Relaunch,
    Say,
    StopAtCommit,
    Suspect,
)
from stagewire.elastic.job import Job
from stagewire.elastic.messages import Exited, Forward, Kill, KillWorker, Stall, Stop
from stagewire.elastic.rendezvous import Cause, Ended, Failure, Formed, Regroup
from stagewire.elastic.system.signals import signal_name
from stagewire.errors import AuthenticationError, SettingError

# Seconds that an error which only says "a peer has gone" waits for that peer's own report.
_ECHO_PATIENCE = 0.5
# Likewise for workers that missed the progress deadline while they waited for another node's.
_STALL_PATIENCE = 3.0

Input = messages.Message | rendezvous.Event


@dataclass(frozen=True)
class Outcome:
    succeeded: bool
    #: This node went before the job was over, and another try may do better.
    departed: bool
    #: Empty after a clean success.
    summary: list[str]
    failures: tuple[Failure, ...]
    #: The last generation that this node was in, and the ranks that it ran there. A spare ran none.
    generation: int
    ranks: list[int]


class Policy:
    def __init__(self, job: Job) -> None:
        self.job = job
        #: The latest generation that this node was in.
        self.attempt: Attempt | None = None
        self.outcome: Outcome | None = None
        #: The failures after which single workers were restarted.
        self.replaced: list[Failure] = []
        #: The local ranks that have a `State`, and so answer SIGTERM only at their next commit.
        self.deferring: frozenset[int] = frozenset()
        self._interruption: int | None = None
        self._ended: Ended | None = None
        self._error = ""
        self._refused = False
        self._now = 0.0
        self._timers: list[tuple[float, Callable[[], None]]] = []
        self._effects: list[Effect] = []

    @property
    def phase(self) -> str:
        if self.outcome:
            return "done"
        if not self.attempt or self.attempt.rejoined:
            return "waiting"
        if self.attempt.cleared:
            return "finished"
        return "stopping" if self.attempt.stopping else "running"

    @property
    def deadline(self) -> float | None:
        """When `tick` next has something to do."""
        return min((when for when, _ in self._timers), default=None)

    def start(self) -> list[Effect]:
        return [Join()]

    def tick(self, now: float) -> list[Effect]:
        due = [action for when, action in self._timers if when <= now]
        self._timers = [timer for timer in self._timers if timer[0] > now]
        for action in due:
            action()
        return self._settle()

    def signalled(self, number: int) -> list[Effect]:
        if number not in self.job.stop_signals:
            self._effects.append(Forward(number))
        elif self._interruption is None:
            self._interruption = number
            self._effects.append(Leave())
            if self._stop(number, orderly=True):
                self._say(summary.interrupted(number, self.job.grace))
        elif number == signal.SIGINT:
            # Only a person is impatient: schedulers and closing terminals repeat their signals.
            self._kill()
        self._record("signal", name=signal_name(number))
        return self._settle()

    def receive(self, item: Input, now: float) -> list[Effect]:
        """Takes a report from the keeper, or an event from the rendezvous."""
        self._now = now
        match item:
            case _ if self.outcome:
                pass
            case Formed():
                self._formed(item)
            case Ended():
                self._ended = item
                self._stop()
            case rendezvous.Lost(error):
                self._refused = isinstance(error, SettingError | AuthenticationError)
                self._give_up(str(error))
            case rendezvous.Waiting(reason):
                self._say(reason)
                self._record("waiting", reason=reason)
            case rendezvous.Notice(text) | messages.Notice(text):
                self._say(text)
            case messages.Signalled(number):
                # After the agent's own, it is a copy of that, and no second Ctrl-C.
                return [] if self._interruption else self.signalled(number)
            case _ if self.attempt:
                self._advance(self.attempt, item)
        return self._settle()

    def _formed(self, group: Formed) -> None:
        lines = summary.regrouped(self.job, self.attempt, group)
        attempt = self.attempt = Attempt(group)
        self._timers.clear()
        if lines:
            self._effects.append(Say(lines, amid_workers=False))
        self._effects.append(Launch(attempt))
        facts = asdict(group) | {"world_size": attempt.world_size}
        self._record("formed", **facts | {"members": [member.host for member in group.members]})

    def _advance(self, attempt: Attempt, item: Input) -> None:
        match item:
            case Regroup():
                self._regroup(attempt, item)
            case messages.Started(rank, pid, warm):
                attempt.started[rank] = item
                self._record("worker_started", rank=attempt.ranks[rank], pid=pid, warm=warm)
            case messages.StartFailed(reason):
                host = attempt.group.members[attempt.group.node_rank].host
                self._effects += Blame(Failure(-1, host, f"could not start: {reason}")), Leave()
                self._error = self._error or reason
                self._kill()
            case messages.Raised(rank):
                attempt.raised(item)
                # Its exit handlers may be saving something. But a thread may keep it for ever.
                self._after(self.job.grace, partial(self._lingered, attempt, item))
            case messages.Stuck(stalls):
                self._stuck(attempt, stalls)
            case Exited():
                self._exited(attempt, item)
            case messages.Overdue():
                attempt.killing = True
                self._say(f"killing what is still running after {self.job.grace:g} s")
            case messages.Fenced():
                self._fenced(attempt)
            case messages.Cleared(survivors):
                attempt.cleared, attempt.survivors = True, survivors
                self._timers.clear()
        if attempt.reported or attempt.regroup:
            self._blame(attempt)
        elif not attempt.stopping and not self.job.one_node:
            self._suspect(attempt)

    def _regroup(self, attempt: Attempt, regroup: Regroup) -> None:
        attempt.regroup = regroup
        shortens = regroup.within is not None and not (attempt.cleared or attempt.killing)
        if self._stop(orderly=regroup.orderly) or shortens:
            self._say(summary.regrouping(self.job, regroup))
        self._record("regroup", cause=regroup.cause, reason=regroup.reason)

    def _fenced(self, attempt: Attempt) -> None:
        reason = summary.lapsed(self.job)
        if not attempt.stopping:
            attempt.regroup = Regroup(Cause.DEPARTURE, reason, within=0)
        attempt.stopping = attempt.killing = True
        self._say(f"{reason}; killing what is still running")
        self._record("fenced")

    def _exited(self, attempt: Attempt, exited: Exited) -> None:
        attempt.exited(exited)
        if attempt.stopping:
            pass
        elif exited.status == 0:
            if not attempt.running and attempt.culprit:
                self._fail(attempt)
            elif not attempt.running:
                self._effects.append(Finish())
                self._stop()  # Their children may still be there.
        elif self._may_replace(attempt):
            self.replaced.append(failure := attempt.forget(exited.rank))
            self._effects.append(Relaunch(attempt, exited.rank, len(self.replaced)))
            self._say(*summary.replaced(self.job, failure, len(self.replaced)))
            self._record("worker_replaced", **asdict(failure))
        elif attempt.suspects[exited.rank].consequence and (
            attempt.running or not self.job.one_node
        ):
            self._after(_ECHO_PATIENCE, partial(self._fail, attempt))
        else:
            self._fail(attempt)
        self._record("worker_exited", **vars(exited) | {"rank": attempt.ranks[exited.rank]})

    def _may_replace(self, attempt: Attempt) -> bool:
        # Rank 0 admits the others, so once it has finished, a replacement would wait in vain.
        door_closed = 0 in attempt.ranks and 0 in attempt.exits and attempt.exits[0].status == 0
        spent = len(self.replaced) >= self.job.max_restarts
        return self.job.restart == "worker" and not spent and not door_closed

    def _lingered(self, attempt: Attempt, raised: messages.Raised) -> None:
        suspect = attempt.suspects.get(raised.rank)
        if attempt.stopping or not suspect or suspect.extras["pid"] != str(raised.pid):
            return
        if self._may_replace(attempt):
            self._effects.append(KillWorker(raised.rank))
        else:
            self._fail(attempt)

    def _stuck(self, attempt: Attempt, stalls: list[Stall]) -> None:
        stuck = [stall for stall in stalls if stall.state in ("stuck", "suspended")]
        singly = self.job.restart == "worker"
        for stall in stuck if singly else stalls[:1]:
            attempt.stalled(stall)
            # It would only sit out the grace period. One that was asked to stop may be saving.
            if stall in stuck and not attempt.stopping:
                self._effects.append(KillWorker(stall.rank))
        if not singly and (stuck or self.job.one_node):
            self._fail(attempt)
        elif not singly:
            self._after(_STALL_PATIENCE, partial(self._fail, attempt))
        self._record("stuck", workers=[vars(s) | {"rank": attempt.ranks[s.rank]} for s in stalls])

    def _fail(self, attempt: Attempt) -> None:
        if attempt.stopping or not (culprit := attempt.culprit):
            return
        self._effects.append(Blame(culprit))
        attempt.reported = culprit
        self._stop()
        if attempt.running:
            self._say(f"rank {culprit.rank} {culprit.summary}; stopping the other workers")
        self._record("failure", **asdict(culprit))

    def _blame(self, attempt: Attempt) -> None:
        """Passes on a better explanation than the other nodes have from this one."""
        culprit = attempt.culprit
        if culprit and culprit != attempt.reported and not culprit.consequence:
            attempt.reported = culprit
            self._effects.insert(0, Blame(culprit))
            self._record("failure", **asdict(culprit))

    def _suspect(self, attempt: Attempt) -> None:
        """Keeps the lead for a worker that has raised, however long it takes to exit."""
        troubled = attempt.culprit is not None and not attempt.culprit.consequence
        if troubled != attempt.suspected:
            attempt.suspected = troubled
            self._effects.append(Suspect(troubled))

    def _give_up(self, error: str) -> None:
        self._error = self._error or error
        if self._stop(orderly=True):
            self._say(f"{error}; stopping the workers")

    def _stop(self, number: int = signal.SIGTERM, orderly: bool = False) -> bool:
        """Asks the workers to stop. False if they have been asked before, or there are none.

        `orderly` says that the whole group still runs, so that its next commit will come.
        """
        if not self.attempt or self.attempt.stopping:
            return False
        self.attempt.stopping = True
        deferring = sorted(self.deferring) if number == signal.SIGTERM else []
        if orderly and deferring:
            self._effects += Stop(number, self.job.grace, deferring), StopAtCommit()
        else:
            self.attempt.killed.update(deferring)
            self._effects += Stop(number, self.job.grace), *map(KillWorker, deferring)
        return True

    def _kill(self) -> None:
        if self.attempt and not self.attempt.cleared:
            self.attempt.stopping = self.attempt.killing = True
            self._effects.append(Kill())

    def _settle(self) -> list[Effect]:
        attempt = self.attempt
        if not self.outcome and (not attempt or attempt.cleared):
            if self._ended or self._error or self._interruption:
                self._conclude()
            elif attempt and not attempt.rejoined and (attempt.reported or attempt.regroup):
                if attempt.survivors:  # They still hold devices, so nothing starts beside them.
                    self._conclude()
                else:
                    attempt.rejoined = True
                    self._effects.append(Join())
        effects, self._effects = self._effects, []
        return effects

    def _conclude(self) -> None:
        known = self.attempt.failures if self.attempt else ()
        failures = self._ended.failures if self._ended else known
        succeeded = bool(self._ended and self._ended.succeeded and not self._interruption)
        lines = summary.concluded(
            self.job, self.attempt, failures, self._ended, self._error, self._interruption
        )
        generation = self.attempt.group.generation if self.attempt else -1
        ranks = list(self.attempt.ranks) if self.attempt and not self.attempt.rejoined else []
        departed = not self._ended and not self._refused
        self.outcome = Outcome(succeeded, departed, lines, failures, generation, ranks)
        if lines:
            self._effects.append(Say(lines, amid_workers=False))
        self._record("ended", **asdict(self.outcome))

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        self._timers.append((self._now + seconds, action))

    def _say(self, *lines: str) -> None:
        self._effects.append(Say(list(lines)))

    def _record(self, event: str, /, **facts: object) -> None:
        self._effects.append(Record(event, facts))
