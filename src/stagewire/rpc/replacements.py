"""Ending a group in which the launcher replaces each worker that dies, rank 0 included.

In every round, each worker waits until it has no call in flight and tells rank 0 how many it has
made. Rank 0 answers whether all said the same as in the round before, which means that they are
quiet (see `await_quiet`). A replacement is a different worker, so it starts the count afresh.

    round     n      n+1               n+2
    worker    made   made   (marks)    made
    rank 0    no     quiet             (marks, and closes)

Nobody leaves before rank 0 closes, and by then each has left a mark on its own node. So a
replacement either finds the whole group still there, or finds the mark and does not wait for it.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from stagewire.errors import CallTimeoutError, JoinError, PeerError
from stagewire.rpc.collectives import SHUTDOWN_TAG, has_finished
from stagewire.transport.codec import pack, unpack
from stagewire.transport.group import Group, Peer
from stagewire.transport.plan import Plan


def refuse_if_finished(plan: Plan) -> None:
    with suppress(FileNotFoundError):
        if plan.mark and Path(plan.mark).read_text() != str(os.getpid()):
            raise JoinError(
                f"rank {plan.rank} was restarted, but it had ended in or after the last step of "
                "rpc.shutdown, so there is no group to rejoin"
            )
    _mark(plan, False)  # This process is starting another group.


def _mark(plan: Plan, is_finishing: bool) -> None:
    if plan.mark and is_finishing:
        with suppress(FileNotFoundError):  # The variables were copied to another machine.
            Path(plan.mark).write_text(str(os.getpid()))
    elif plan.mark:
        Path(plan.mark).unlink(missing_ok=True)


class Ending:
    """`patience` is the seconds to wait for the successor of a worker that was lost so."""

    def __init__(
        self, group: Group, plan: Plan, patience: Callable[[PeerError], float], deadline: float
    ) -> None:
        self._group, self._plan, self._patience, self._deadline = group, plan, patience, deadline

    def run(self, settle: Callable[[], int]) -> list[PeerError]:
        """Returns once all are quiet, with the failures of those that never came back."""
        return self._follow(settle) if self._plan.rank else self._lead(settle)

    def _lead(self, settle: Callable[[], int]) -> list[PeerError]:
        missing: dict[int, PeerError] = {}
        before: object = None
        was_quiet = False
        while True:
            made: dict[Peer | None, int] = {}
            for rank in range(1, self._plan.ranks or 0):
                try:
                    if rank not in missing:
                        peer, count = self._hear(rank)
                        made[peer] = count
                except PeerError as error:
                    missing[rank] = error
            made[None] = settle()
            if (is_quiet := made == before) and was_quiet:
                _mark(self._plan, True)
                return list(missing.values())
            before, was_quiet = made, is_quiet
            for peer in filter(None, made):
                self._tell(peer, is_quiet)

    def _follow(self, settle: Callable[[], int]) -> list[PeerError]:
        try:
            while True:
                _, is_quiet = self._hear(0, settle)
                _mark(self._plan, bool(is_quiet))
        except PeerError as error:
            return [] if has_finished(error) else [error]

    def _tell(self, peer: Peer, value: int) -> None:
        with suppress(PeerError):  # the next `_hear` meets it
            peer.link.put(SHUTDOWN_TAG, pack(value), self._deadline - time.monotonic())

    def _hear(self, rank: int, report: Callable[[], int] | None = None) -> tuple[Peer, int]:
        """The next word from whichever worker has this rank, which is first told `report()`."""
        peer = self._group.by_rank.get(rank)
        lost: PeerError = PeerError(f"rank {rank} was lost")
        while True:
            if peer:
                if report:
                    self._tell(peer, report())
                try:
                    left = self._deadline - time.monotonic()
                    return peer, unpack(peer.link.get(SHUTDOWN_TAG, left))
                except CallTimeoutError:
                    raise self._timed_out(f"{peer.member} to finish and call shutdown") from None
                except PeerError as error:
                    if has_finished(lost := error):
                        raise
            _mark(self._plan, False)
            give_up = min(self._deadline, time.monotonic() + self._patience(lost))
            if not (peer := self._group.await_successor(rank, peer, give_up)):
                if give_up == self._deadline:
                    raise self._timed_out(f"rank {rank} to be restarted")
                raise type(lost)(f"{lost}, and was not restarted")

    def _timed_out(self, what: str) -> CallTimeoutError:
        return CallTimeoutError(f"shutdown timed out, waiting for {what}")
