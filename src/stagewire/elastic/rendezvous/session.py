"""An agent's place in the rendezvous: the driver that gives the protocol a clock and a back end."""

from typing import Self

from stagewire.elastic.rendezvous.events import Event, Failure, Member, Status
from stagewire.elastic.rendezvous.settings import Settings


class Session:
    """One node's part in one job. Use it from one thread; only `close` blocks.

    It starts threads, so open it after the last fork. They block all signals. Heartbeats go on
    whatever the caller does. Opening raises a `StagewireError` for what is wrong on this machine,
    such as a missing extra; all later trouble arrives as `Lost`.
    """

    def __init__(self, settings: Settings) -> None:
        raise NotImplementedError

    def fileno(self) -> int:
        """Readable while `events` has something."""
        raise NotImplementedError

    def events(self) -> list[Event]:
        """What has happened since the last call, in order."""
        raise NotImplementedError

    def join(self, member: Member) -> None:
        """Asks for a place in the next group, and promises that no worker is left on this node.

        Call it at the start, and once after each `Formed`, when the workers are gone after a
        `Regroup` or a failure of this node's own. `Formed`, `Ended` or `Lost` answers it; whether
        a failure restarts the job is decided for all nodes, not by the caller.
        """

    def report_failure(self, failure: Failure) -> None:
        """Stops the generation on every node. Call it at once, before stopping the other workers.

        Until `join`, a further call replaces the report. A worker that failed on its own after a
        `Regroup` is worth reporting too: it may be the origin, and it is never counted twice.
        """

    def finish(self) -> None:
        """All workers here have succeeded. `Ended` follows when all have, or else `Regroup`."""

    def leave(self) -> None:
        """Announces that this node is going. Call it before stopping the workers.

        The others stop too, count no failure, and regroup after `close`.
        """

    def status(self) -> Status | None:
        """The job as this node last saw it, with no I/O, and with `waiting` left empty."""

    def close(self) -> None:
        """Gives up this node's place. Call it when no worker is left.

        If this agent hosts the service, it waits up to `close_timeout` for the others to stop.
        """

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def read_status(settings: Settings, timeout: float = 10.0) -> list[Status]:
    """The job `settings.run_id`, or every job at the back end if that is empty. Joins nothing.

    Raises `RendezvousError` if the back end does not answer, or `AuthenticationError`.
    """
    raise NotImplementedError
