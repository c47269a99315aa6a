"""When a node retries a store that fails, says what it is waiting for, and gives up. No I/O."""

import math

from stagewire.elastic.rendezvous.events import Lost, RendezvousError, Waiting
from stagewire.elastic.rendezvous.records import Board, Phase
from stagewire.elastic.rendezvous.settings import Settings
from stagewire.errors import StagewireError

#: Seconds of waiting that pass without a word.
_QUIET = 2.0
_PAUSES = 0.02, 0.5


class Timeouts:
    def __init__(self, settings: Settings, now: float) -> None:
        self._settings = settings
        #: When a write of this node's entry last succeeded, and what has gone wrong since.
        self.answered_at: float | None = None
        self.trouble: StagewireError | None = None
        #: The store is sent nothing before this.
        self.paused_until = -math.inf
        self._pause = 0.0
        #: `join_timeout` counts from here.
        self.hopeless_since = now
        self._waiting_since = now
        self._remark = ""

    def begin_waiting(self, now: float) -> None:
        self._waiting_since = self.hopeless_since = now
        self._remark = ""

    def answered(self, now: float) -> None:
        self.answered_at, self.trouble, self._pause = now, None, 0.0

    def failed(self, error: StagewireError, now: float) -> None:
        self.trouble = error
        if now >= self.paused_until:
            self._pause = min(max(2 * self._pause, _PAUSES[0]), _PAUSES[1])
            self.paused_until = now + min(self._pause, self._settings.keep_alive_interval / 2)

    def overslept(self, seconds: float, now: float) -> None:
        """That time is not held against the store."""
        self.hopeless_since = min(self.hopeless_since + seconds, now)
        if self.answered_at is not None:
            self.answered_at = min(self.answered_at + seconds, now)

    def check_store(self, now: float, lease_end: float) -> tuple[Lost | None, float]:
        """Whether the store has been silent for too long, and when to ask again."""
        if self.answered_at is None:
            return None, math.inf
        # Never before the lease has run out, which is what makes the workers stop in time.
        due = max(self.answered_at + self._settings.read_timeout, lease_end)
        if now < due:
            return None, due
        silence = f"has not answered for {now - self.answered_at:.1f} s"
        return Lost(RendezvousError(f"{self._settings.place} {silence}{self._why()}")), due

    def check_wait(
        self, now: float, lease_end: float, board: Board | None
    ) -> tuple[list[Lost | Waiting], float]:
        """For a node with no seat: what to tell the agent, and when to ask again."""
        settings, advice = self._settings, ""
        if now >= lease_end:
            remark = f"{settings.place} does not answer{self._why()}"
        elif board and not board.ended:
            remark = board.remark
            advice = f"; do the others use {settings.place}, and the id {settings.run_id!r}?"
            if board.phase is not Phase.GATHERING:
                self.hopeless_since = now
        else:
            remark = f"nodes of an earlier job with the id {settings.run_id!r} are still there"
        events: list[Lost | Waiting] = []
        if now >= (due := self.hopeless_since + settings.join_timeout):
            reason = f"no group after {settings.join_timeout:g} s: {remark}{advice}"
            events.append(Lost(RendezvousError(reason)))
        if now < self._waiting_since + _QUIET:
            due = min(due, self._waiting_since + _QUIET)
        elif remark and remark != self._remark:
            self._remark = remark
            events.append(Waiting(remark))
        return events, due

    def _why(self) -> str:
        return f": {self.trouble}" if self.trouble else ""
