"""One generation on this node: what became of each worker, and which of them is to blame.

When one worker dies, its peers fail too, often sooner than it has finished exiting. So the blame
goes to the first worker that showed trouble of its own, not to the first that exited.
"""

import signal
from dataclasses import dataclass, field

from stagewire.elastic.messages import Exited, Raised, Stall, Started
from stagewire.elastic.rendezvous import Cause, Failure, Formed, Regroup
from stagewire.elastic.system.signals import signal_name

_LONGEST_HEADLINE = 200
_STALLS = {
    "suspended": "is suspended, and made no progress",
    "waiting": "waited for other workers, and made no progress",
}


def describe_status(status: int) -> str:
    return f"exited with code {status}" if status >= 0 else f"was killed by {signal_name(-status)}"


@dataclass
class Attempt:
    """Its tables are by local rank, and in the order that things happened."""

    group: Formed
    started: dict[int, Started] = field(default_factory=dict)
    exits: dict[int, Exited] = field(default_factory=dict)
    #: The first sign of trouble from each worker that has shown one.
    suspects: dict[int, Failure] = field(default_factory=dict)
    #: What the other nodes have been told.
    reported: Failure | None = None
    #: They know that a worker here is in trouble, though it has yet to fail.
    suspected: bool = False
    #: What the other nodes have told this one.
    regroup: Regroup | None = None
    # A generation is stopped once, perhaps killed, cleared of processes, and then perhaps followed.
    stopping: bool = False
    killing: bool = False
    cleared: bool = False
    rejoined: bool = False
    #: The workers that were killed at once, because they would have put SIGTERM off.
    killed: set[int] = field(default_factory=set)
    #: The processes that SIGKILL could not end.
    survivors: list[int] = field(default_factory=list)

    @property
    def ranks(self) -> range:
        """The global ranks of this node's workers."""
        *before, own = self.group.members[: self.group.node_rank + 1]
        first = sum(member.workers for member in before)
        return range(first, first + own.workers)

    @property
    def world_size(self) -> int:
        return sum(member.workers for member in self.group.members)

    @property
    def running(self) -> int:
        return len(self.ranks) - len(self.exits)

    @property
    def culprit(self) -> Failure | None:
        return min(self.suspects.values(), key=lambda failure: failure.consequence, default=None)

    @property
    def failures(self) -> tuple[Failure, ...]:
        """The job's failures as far as this node knows them, with the likeliest origin first."""
        known = [*(self.regroup.failures if self.regroup else ()), *filter(None, [self.reported])]
        once = {failure.rank: failure for failure in known}
        return tuple(sorted(once.values(), key=lambda failure: failure.consequence))

    def raised(self, raised: Raised) -> None:
        headline = raised.error.strip().partition("\n")[0]
        if len(headline) > _LONGEST_HEADLINE:
            headline = headline[:_LONGEST_HEADLINE] + "..."
        self._suspect(raised.rank, raised.pid, f"raised {headline}", raised.traceback, raised.echo)

    def stalled(self, stall: Stall) -> None:
        summary = f"{_STALLS.get(stall.state, 'made no progress')} for {stall.silence:.3g} s"
        self._suspect(stall.rank, stall.pid, summary, stall.stacks, stall.state == "waiting")

    def exited(self, exited: Exited) -> None:
        self.exits[exited.rank] = exited
        if exited.status == 0:
            if not self.stopping:  # Its script has dealt with the error.
                self.suspects.pop(exited.rank, None)
        elif not self.stopping or self._died_unprompted(exited):
            facts = {"status": str(exited.status)}
            if exited.out_of_memory:
                facts["out_of_memory"] = "true"
            self._suspect(exited.rank, exited.pid, describe_status(exited.status), "", False, facts)

    def forget(self, rank: int) -> Failure:
        """Makes way for a failed worker's replacement, and returns how it failed."""
        del self.exits[rank]
        return self.suspects.pop(rank)

    def _died_unprompted(self, exited: Exited) -> bool:
        # An exit code tells nothing here, since a handler of SIGTERM may choose any.
        killed = self.killing or exited.rank in self.killed
        ours = {signal.SIGTERM, signal.SIGKILL} if killed else {signal.SIGTERM}
        return exited.status < 0 and -exited.status not in ours

    def _suspect(
        self,
        rank: int,
        pid: int,
        summary: str,
        traceback: str,
        consequence: bool,
        facts: dict[str, str] | None = None,
    ) -> None:
        # Trouble during a stop may be the origin of a failure, but is no reason to call one.
        failing = self.reported or (self.regroup and self.regroup.cause is Cause.FAILURE)
        if failing or not self.stopping:
            host = self.group.members[self.group.node_rank].host
            extras = {"pid": str(pid), **(facts or {})}
            failure = Failure(self.ranks[rank], host, summary, traceback, consequence, extras)
            self.suspects.setdefault(rank, failure)
