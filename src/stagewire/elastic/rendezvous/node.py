"""One node's side of the protocol, without I/O.

The agent's commands and the store's replies go in; `advance` then returns requests for the store
and events for the agent, and sets `due`. Times are seconds on this node's own clock.

A node runs workers only in a seat that bears its current ticket, and only until its `deadline`.
"""

import math
from dataclasses import replace
from typing import Any

from stagewire.elastic.rendezvous import store
from stagewire.elastic.rendezvous.events import (
    Cause,
    Ended,
    Event,
    Failure,
    Formed,
    Lost,
    Member,
    Notice,
    Regroup,
    RendezvousError,
)
from stagewire.elastic.rendezvous.leadership import Leadership
from stagewire.elastic.rendezvous.lease import Lease
from stagewire.elastic.rendezvous.records import BOARD, Board, Entry, Phase, Terms
from stagewire.elastic.rendezvous.settings import Settings
from stagewire.elastic.rendezvous.store import Reply, Request
from stagewire.elastic.rendezvous.timeouts import Timeouts
from stagewire.elastic.rendezvous.view import View
from stagewire.errors import AuthenticationError, SettingError, StagewireError
from stagewire.secret import REMEDY

_RESTARTED = "the rendezvous was restarted"


class Node:
    """Comes into being with its first `join`."""

    def __init__(self, name: str, settings: Settings, member: Member, now: float) -> None:
        self.name = name
        self._settings = settings
        self._interval = interval = settings.keep_alive_interval
        fixed = settings.node_rank is not None
        terms = Terms(settings.min_nodes, settings.max_nodes, settings.max_restarts, fixed)
        # The last interval of patience is for killing the workers, and for clocks' rates to differ.
        self._entry = Entry(member, terms, settings.lease + interval, settings.node_rank)
        self._lease = Lease(name, interval, settings.lease)
        self.view = View(self._entry.patience)
        self._leadership = Leadership(name, terms, settings, self.view)
        self._timeouts = Timeouts(settings, now)
        self._events: list[Event] = []
        #: When `advance` must be called again at the latest.
        self.due = now
        #: `Ended` or `Lost` was sent.
        self._over = False
        self._closing = False
        #: From `Formed` until `join`.
        self._seated = False
        self._stopping = False
        #: The end of the lease at its first gap in this seat. No later heartbeat mends that.
        self._lapsed_at = math.inf
        #: The store is closing, and this node has had no part in the run that it served.
        self._outsider = False
        #: The board when this node came, which may be left from an earlier run.
        self._first_board: Board | None = None
        self._stranger = ""
        #: A watch of all keys is dead if by then it has not shown this node's own write.
        self._echo_by: float | None = None
        self.join(member, now)

    def join(self, member: Member, now: float) -> None:
        self._seated = self._stopping = False
        self._lapsed_at = math.inf
        self._timeouts.begin_waiting(now)
        self._declare(member=member, ticket=self._entry.ticket + 1)

    def report_failure(self, failure: Failure) -> None:
        if self._seated:
            self._declare(report=failure)

    def suspect(self, troubled: bool) -> None:
        if self._seated:
            self._declare(troubled=troubled)

    def finish(self) -> None:
        if self._seated and not self._entry.lapsed:
            self._declare(finished=True)

    def leave(self) -> None:
        self._declare(leaving=True)

    def close(self) -> None:
        self._over = self._closing = True
        self._timeouts.trouble = None

    @property
    def closed(self) -> bool:
        """Nothing is left to do, or the store does not answer and the entry is left to expire."""
        if not self._closing:
            return False
        held = self._lease.request or self._lease.revision != "" or self._leadership.in_office
        return self._timeouts.trouble is not None or not held

    @property
    def deadline(self) -> float:
        """When every process of this node's generation must be killed. It outlasts `Lost`."""
        board = self.view.board
        if not self._seated or (board and board.ended and board.run == self._entry.run):
            return math.inf
        return min(self._lapsed_at, self._lease.until) + self._interval / 10

    def successor(self, now: float) -> "Node | None":
        """If this node came upon the end of an earlier job, one to try again in a new store."""
        if not self._outsider or self._over or self._entry.leaving:
            return None
        node = Node(self.name, self._settings, self._entry.member, now)
        node._timeouts.hopeless_since = self._timeouts.hopeless_since
        return node

    def receive(self, reply: Reply, now: float) -> None:
        self._fence(now)  # Before a late answer can renew a lease that has had a gap.
        match reply:
            case store.Snapshot(self.view.watch, items):
                self.view.load(items, now)
                self._echo_by = None
                if self._timeouts.answered_at is None and not self._first_board:
                    self._first_board = self.view.board
            case store.Change(self.view.watch, key, item):
                self.view.update(key, item, now)
                if self._echo_by is not None:  # A watch that lags is alive, and costly to replace.
                    self._echo_by = None if key == self.name else now + self._interval
            case store.Done() | store.Conflict() | store.Failed():
                self._answered(reply, now)
            case store.Hangup(within):
                self._lease.until = min(self._lease.until, now + within)
                self._lease.hurry()
            case store.Closing():
                if board := self.view.board:
                    self._follow(board, now)
                spare = board and board.seats and board.run == self._entry.run
                if self._entry.seated or spare:
                    text = f"{self._settings.place} is shutting down: whoever hosts it has stopped"
                    self._lose(RendezvousError(text))
                self._outsider = not self._over
            case store.Stranger(who):
                self._stranger = who

    def advance(self, now: float) -> tuple[list[Request], list[Event]]:
        self._fence(now)
        if not self._over:
            self._meet_stranger(now)
            if board := self.view.board:
                self._follow(board, now)
            elif self._seated:
                self._regroup(Cause.DEPARTURE, _RESTARTED, orderly=True)
        dues = [self._keep_time(now) if not self._over else math.inf]
        if self._seated and now < self._lease.until:
            dues.append(self._lease.until)
        requests = [] if now < self._timeouts.paused_until else self._requests(now, dues)
        self.due = min(due for due in [*dues, self._timeouts.paused_until, math.inf] if due > now)
        events, self._events = self._events, []
        return [request for request in requests if request], events

    def _requests(self, now: float, dues: list[float]) -> list[Request | None]:
        lease, leadership, view = self._lease, self._leadership, self.view
        if self._closing:
            last = lease.release() or (None if lease.request else leadership.resign())
            return [last, None if view.watch or self.closed else view.follow(BOARD)]
        if self._over and view.board and view.board.ended:
            return []
        if self._echo_by is not None and view.whole and now >= self._echo_by:
            view.distrust()
        requests: list[Request | None] = [view.follow(leadership.scope)]
        # Whoever is already there must be in the first snapshot, or a stranger would go unseen.
        if view.current or self._timeouts.answered_at is not None:
            requests.append(lease.renew(now, lambda: self._next_entry(now)))
        requests.append(leadership.act(now, now < lease.until))
        if not view.watch:
            requests.append(view.follow(leadership.scope))
        dues += lease.due, leadership.due, self._echo_by or math.inf
        return requests

    def _next_entry(self, now: float) -> Entry:
        if not self._seated and now >= self._lease.until:
            # A group may have been formed with this ticket, and then another without it.
            self._declare(ticket=self._entry.ticket + 1)
        return replace(self._entry, seen=self.view.revision)

    def _answered(self, reply: store.Done | store.Conflict | store.Failed, now: float) -> None:
        if reply.request is self._lease.request:
            self._lease.answered(reply)
            if isinstance(reply, store.Done) and isinstance(reply.request, store.Put):
                self._timeouts.answered(now)
                shown = self.view.items.get(self.name)
                view_lags = self.view.whole and not (shown and shown.revision == reply.revision)
                if self._echo_by is None and view_lags:
                    self._echo_by = now + self._interval
        elif reply.request is self._leadership.request:
            self._leadership.answered(reply, now)
        elif reply.request == self.view.watch:
            self.view.distrust()
        else:
            return
        if isinstance(reply, store.Failed):
            self._timeouts.failed(reply.error, now)
            if reply.final and not self._seated:
                self._lose(reply.error)

    def _fence(self, now: float) -> None:
        entry = self._entry
        if not self._seated or now < self._lease.until:
            return
        self._lapsed_at = min(self._lapsed_at, self._lease.until)
        if not (entry.lapsed or entry.finished):
            self._stopping = True
            self._declare(lapsed=True)
            reason = f"this node lost touch with {self._settings.place}"
            self._emit(Regroup(Cause.DEPARTURE, reason, within=max(self.deadline - now, 0)))

    def _follow(self, board: Board, now: float) -> None:
        entry, tally = self._entry, board.tally
        rank = board.ranks.get(self.name)
        if self._seated and entry.run != board.run:
            self._regroup(Cause.DEPARTURE, _RESTARTED, orderly=True)
        elif entry.run != board.run and (rank is not None or self._has_moved(board)):
            self._entry = entry = replace(entry, run=board.run)
            if rank is None and board.seats:
                self._lease.hurry()  # A spare's entry may be all that is left of the run.

        if reason := board.refused.get(self.name):
            self._lose(SettingError(reason))
        elif board.ended and board.run == entry.run:
            if tally.generation < 0:
                self._lose(AuthenticationError(board.reason))
            failures = board.failures(tally.generation)
            self._emit(
                Ended(board.phase is Phase.SUCCEEDED, board.reason, tally.restarts, failures)
            )
        elif self._seated:
            if board.phase is not Phase.RUNNING or tally != entry.tally:
                failures = board.failures(entry.tally.generation)
                orderly = board.orderly and tally == entry.tally
                self._regroup(board.cause or Cause.DEPARTURE, board.reason, failures, orderly)
        elif rank is not None and board.seats[rank].ticket == entry.ticket:
            if board.phase is Phase.STOPPING:  # It was over before this node heard of it.
                self._declare(ticket=entry.ticket + 1)
            elif board.phase is Phase.RUNNING and now < self._lease.until and not entry.leaving:
                self._take_seat(board, rank)

    def _has_moved(self, board: Board) -> bool:
        first = self._first_board
        return first is None or replace(board, leader=first.leader) != first

    def _take_seat(self, board: Board, rank: int) -> None:
        tally, entry = board.tally, self._entry
        self._seated = True
        self._entry = replace(
            entry, seated=entry.ticket, tally=tally, rank=rank, lapsed=False, finished=False,
            troubled=False, report=None,
        )  # fmt: skip
        restarts, resizes = tally.restarts, tally.resizes
        previous = board.cause, board.reason, board.failures(tally.generation - 1)
        self._emit(Formed(tally.generation, board.members, rank, restarts, resizes, *previous))

    def _meet_stranger(self, now: float) -> None:
        view = self.view
        if view.stranger:
            view.stranger, self._stranger = False, self._stranger or "another node"
            self._lease.hurry()  # It learns in the same way that this node is alive.
        if not self._stranger or now >= self._lease.until or not (view.current and view.revision):
            return
        text = (
            f"{self._stranger} has a different secret for job {self._settings.run_id!r}; {REMEDY}"
        )
        if view.foreign_board:
            self._lose(AuthenticationError(text))
        elif view.board and view.board.leader == self.name and not view.board.seats:
            self._leadership.veto, view.changed = text, True
        else:
            self._emit(Notice(text))
        self._stranger = ""

    def _keep_time(self, now: float) -> float:
        """Gives up when that is due, and returns when to think of it next."""
        timeouts, lease_end = self._timeouts, self._lease.until
        if (slept := now - self.due) > self._interval:
            timeouts.overslept(slept, now)
        lost, due = timeouts.check_store(now, lease_end)
        if lost:
            self._lose(lost.error)
        if self._seated:
            return due
        events, wait_due = timeouts.check_wait(now, lease_end, self.view.board)
        for event in events:
            if isinstance(event, Lost):
                self._lose(event.error)
            else:
                self._emit(event)
        return min(due, wait_due)

    def _declare(self, **changes: Any) -> None:
        self._entry = replace(self._entry, **changes)
        self._lease.hurry()

    def _regroup(
        self, cause: Cause, reason: str, failures: tuple[Failure, ...] = (), orderly: bool = False
    ) -> None:
        if not self._stopping and not self._entry.leaving:
            self._stopping = True
            reason = reason or _RESTARTED  # Only a board that never saw this group has none.
            self._emit(Regroup(cause, reason, failures, orderly=orderly))

    def _lose(self, error: StagewireError) -> None:
        if not self._over and not self._entry.leaving:
            self._emit(Lost(error))
            self.leave()

    def _emit(self, event: Event) -> None:
        if not self._over:
            self._events.append(event)
            self._over = isinstance(event, Ended | Lost)
