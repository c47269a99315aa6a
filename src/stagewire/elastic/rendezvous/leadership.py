"""Who writes the board, and who deletes the entries of silent nodes.

Any node could, safely, since every write is conditional on what its writer saw. A leader only
saves work: it alone watches all entries, while the others watch the board and look at the leader's
entry once a heartbeat. So the store's load grows with the number of nodes, not with its square.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from stagewire.elastic.rendezvous.decision import decide
from stagewire.elastic.rendezvous.records import BOARD, Board, Entry, Phase, Terms
from stagewire.elastic.rendezvous.settings import Settings
from stagewire.elastic.rendezvous.store import Conflict, Delete, Done, Failed, Get, Put, Request
from stagewire.elastic.rendezvous.view import View

#: Seconds between one rank's bid for a vacant post and the next's.
_STAGGER = 0.05
#: Seconds, for each node that must be told, between boards that differ only in their remark.
_REMARK_PACE = 0.02


class _Look(NamedTuple):
    """A follower's look at the leader's entry."""

    leader: str
    revision: str
    #: When that revision was first seen.
    since: float
    #: The follower's own revision of the board, if the leader had another.
    behind: str | None


class Leadership:
    def __init__(self, name: str, terms: Terms, settings: Settings, view: View) -> None:
        self._name = name
        self._terms = terms
        self._interval = settings.keep_alive_interval
        self._last_call = settings.last_call_timeout
        self._view = view
        self.request: Request | None = None
        #: When `act` may have a new answer though nothing was heard.
        self.due = math.inf
        #: If set, a job that has not started yet fails with this reason.
        self.veto = ""
        self._resigned = False
        self._look: _Look | None = None
        self._next_look: float | None = None
        self._eviction: Delete | None = None
        #: A leader whose entry was found missing.
        self._missing = ""
        self._bid_at: float | None = None
        #: The run whose board this node took over, until it finds someone who belongs to it.
        self._inherited = ""
        self._decide_at = math.inf
        self._remark_at = -math.inf
        #: A write that has succeeded. The next waits until the watch has shown its effect.
        self._awaited: Put | Delete | None = None

    @property
    def in_office(self) -> bool:
        """Whether the board names this node, or may be about to."""
        board = self._view.board
        named = board is not None and board.leader == self._name
        return not self._resigned and (named or isinstance(self.request, Put))

    @property
    def scope(self) -> str:
        """The key to watch. Only its entries show whether a foreign board is still in use."""
        board = self._view.board
        return "" if self._view.foreign_board or (board and board.leader == self._name) else BOARD

    def act(self, now: float, present: bool) -> Request | None:
        """`present`: this node's entry is in the store, so it can be a leader."""
        self.due = math.inf
        if self.request or not self._view.current:
            return None
        self.request = self._lead(now) if self._view.whole else self._follow(now, present)
        return self.request

    def resign(self) -> Request | None:
        """Spares the others the wait until they find this node's entry missing."""
        board = self._view.board
        if self._echo_pending():  # No heartbeat is left to show whether the watch still works.
            self._view.distrust()
        if self.request or not (self._view.current and board and self.in_office):
            return None
        self.request = Put(BOARD, self._view.revision, replace(board, leader=""))
        return self.request

    def answered(self, reply: Done | Conflict | Failed, now: float) -> None:
        self.request = None
        match reply:
            case Done(Get(leader), revision, entry):
                self._saw_leader(leader, revision, entry, now)
            case Done(Put(value=Board(leader=""))):
                self._resigned = True
            case Done(Put() | Delete() as request) if self._view.whole:
                self._awaited = request
            case _ if not isinstance(reply.request, Get):
                self._view.distrust()
                self._next_look = now

    def _follow(self, now: float, present: bool) -> Request | None:
        board = self._view.board
        if eviction := self._eviction:
            self._eviction = None
            return eviction
        if board is None or board.leader in ("", self._missing):
            return self._bid(board or self._blank(), now) if present else None
        self._bid_at = None
        if self._next_look is None:  # Not at once, when the store is busiest with arrivals.
            self._next_look = now + self._interval / 2
        if now < self._next_look:
            self.due = self._next_look
            return None
        self._next_look = now + self._interval
        return Get(board.leader)

    def _bid(self, board: Board, now: float) -> Put | None:
        if self._bid_at is None:
            turn = board.ranks.get(self._name, 0)
            self._bid_at = now + min(turn * _STAGGER, self._interval)
        if now < self._bid_at:
            self.due = self._bid_at
            return None
        self._inherited, self._missing, self._bid_at = board.run, "", None
        return Put(BOARD, self._view.revision, replace(board, leader=self._name))

    def _blank(self) -> Board:
        return Board(f"{self._name}.{self._view.revision}", self._terms, leader=self._name)

    def _saw_leader(self, leader: str, revision: str, entry: object, now: float) -> None:
        if not isinstance(entry, Entry):
            self._missing = leader
            return
        self._missing = ""
        last, mine = self._look, self._view.revision
        if last and (last.leader, last.revision) == (leader, revision):
            if now >= last.since + entry.patience:
                self._eviction = Delete(leader, revision)
            else:
                self._next_look = min(now + self._interval, last.since + entry.patience)
            return
        behind = mine if entry.seen != mine else None
        if last and behind is not None and behind == last.behind:
            self._view.distrust()
        self._look = _Look(leader, revision, now, behind)

    def _echo_pending(self) -> bool:
        if write := self._awaited:
            item = self._view.items.get(write.key)
            if self._view.current and (item.revision if item else "") == write.revision:
                return True
            self._awaited = None
        return False

    def _lead(self, now: float) -> Request | None:
        view = self._view
        if self._echo_pending():
            return None
        if (silent := view.overdue(now)) is not None:
            return Delete(silent, view.items[silent].revision)
        self.due = view.next_deadline
        if self._name not in view.nodes or (view.foreign_board and view.foreign_entries):
            return None
        put = None
        if view.changed or now >= self._decide_at:
            view.changed = False
            put = self._decide(now)
        self.due = min(self.due, self._decide_at)
        return put

    def _decide(self, now: float) -> Put | None:
        old = board = self._view.board
        if board is None or self._outlived(board):
            board = self._blank()
        if self.veto and board.tally.generation < 0 and not board.ended:
            board = replace(board, phase=Phase.FAILED, reason=self.veto)
        board, due = decide(board, self._view.nodes, now, self._last_call)
        # A heartbeat alone can settle a dispute over terms or ranks.
        self._decide_at = min(due, now + self._interval)
        if board == old:
            return None
        if old and replace(board, remark=old.remark) == old and now < self._remark_at:
            self._decide_at = min(self._decide_at, self._remark_at)
            return None
        self._remark_at = now + _REMARK_PACE * max(len(self._view.nodes), board.terms.min_nodes)
        return Put(BOARD, self._view.revision, board)

    def _outlived(self, board: Board) -> bool:
        """Whether nothing is left of the run that made the board."""
        nodes = self._view.nodes
        if not any(node.entry.terms == board.terms for node in nodes.values()):
            return True
        if not (board.ended or (board.seats and board.run == self._inherited)):
            return False
        if any(name in board.ranks or n.entry.run == board.run for name, n in nodes.items()):
            self._inherited = ""
            return False
        return True
