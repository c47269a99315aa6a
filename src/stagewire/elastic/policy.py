"""When to stop, kill and restart the workers. Events go in and commands come out; there is no I/O.

A generation is stopped at most once, by whichever comes first: a failure, a signal, or the last
worker's success (its children may still be there).
"""

import signal
from dataclasses import dataclass, field

from stagewire.elastic.job import Job
from stagewire.elastic.messages import Exited, Forward, Kill, Message, Stop
from stagewire.elastic.signals import STOP_SIGNALS


@dataclass
class Attempt:
    """The course of one generation."""

    job: Job
    generation: int = 0
    #: In the order that they happened.
    exits: list[Exited] = field(default_factory=list)
    #: The failure that stopped the generation. Failures after a stop are its consequences.
    failure: Exited | None = None
    #: The first stop signal that the agent received.
    interruption: int | None = None
    stopping: bool = False
    #: The processes that SIGKILL could not end.
    survivors: list[int] = field(default_factory=list)

    @property
    def running(self) -> int:
        return self.job.workers - len(self.exits)

    @property
    def succeeded(self) -> bool:
        return not self.running and self.failure is None and self.interruption is None

    @property
    def restarts(self) -> bool:
        """Whether another generation follows. Never beside survivors, which still hold devices."""
        return (
            self.failure is not None
            and self.interruption is None
            and not self.survivors
            and self.generation < self.job.max_restarts
        )

    def worker_exited(self, exited: Exited) -> Message | None:
        self.exits.append(exited)
        if exited.status != 0 and not self.stopping:
            self.failure = exited
        return self._stop(signal.SIGTERM) if self.failure or not self.running else None

    def signal_received(self, number: int) -> Message | None:
        if number not in STOP_SIGNALS:
            return Forward(number)
        if self.interruption is None:
            self.interruption = number
            return self._stop(number)
        # Only a person is impatient: schedulers and closing terminals repeat their signals.
        return Kill() if number == signal.SIGINT else None

    def _stop(self, number: int) -> Stop | None:
        if self.stopping:
            return None
        self.stopping = True
        return Stop(number, self.job.grace)
