"""Drives the ledger: sends and receives its notices, as an owner and as a holder."""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from stagewire._native import Handle, Packet
from stagewire.errors import ClosedError, PeerDiedError, StagewireError, ValueGoneError
from stagewire.locks import signal_safe
from stagewire.rpc.futures import Slot
from stagewire.rpc.ledger import Ledger, LoanId, RefId, first_loan
from stagewire.rpc.notices import ABANDON, AUDIT, GRANT, RELEASE, REPORT, notify
from stagewire.transport.group import Group, Member, Peer

# How an RRef travels: its value's id, this loan's id, and its owner's name, rank and id.
Loan = tuple[RefId, LoanId, str, int, int]

# A witness waits this long to see a suspect's death for itself; only one link may have been cut.
_DEATH_PATIENCE = 5.0
# And this long for the suspects' last messages to be opened.
_DRAIN_PATIENCE = 60.0


class _Unsent(list[tuple[Peer | None, RefId, LoanId]]):
    """A packet's loans. If the packet is dropped before it is sent, they are taken back."""

    def __del__(self) -> None:
        for owner, ref, loan in self:
            notify(owner, RELEASE, ref, loan)


class References:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._id = group.me.id
        self._loans = itertools.count(1)
        self._own_numbers = itertools.count(-1, -1)
        self._numbers: dict[int, itertools.count[int]] = {}  # by owner
        # Changed from __del__, so only by single dictionary operations, and under no lock.
        self._held: dict[tuple[int, RefId, LoanId], None] = {}

        self._lock = signal_safe(threading.Lock())
        self._ledger: Ledger[Slot] = Ledger(Slot)
        # By peer, messages with RRefs: those opened, and, once it is lost, all that it sent.
        self._opened: Counter[int] = Counter()
        self._sent_by_lost: dict[int, int] = {}

    def counts(self) -> dict[str, int]:
        return {"owned": len(self._ledger), "borrowed": len(self._held)}

    def clear(self) -> None:
        self._held.clear()
        with self._lock:
            slots, self._ledger = self._ledger.slots(), Ledger(Slot)
        for slot in slots:
            if not slot.done():
                slot.complete(None, ClosedError("RPC was shut down before this value was made"))

    # As a holder

    def new_own_id(self) -> RefId:
        return self._id, next(self._own_numbers)

    def new_id(self, owner: Peer) -> RefId:
        """For `remote`. The caller holds its first loan, or calls `abandon`."""
        key = owner.member.id
        if not (numbers := self._numbers.get(key)):
            if key in self._sent_by_lost:  # The call will fail, and a counter would stay for ever.
                return self.new_own_id()
            numbers = self._numbers.setdefault(key, itertools.count())
        return self._id, next(numbers)

    def abandon(self, owner: Peer, ref: RefId) -> None:
        notify(owner, ABANDON, ref)

    def hold(self, owner: Member, ref: RefId, loan: LoanId) -> Slot | None:
        """Take up a loan. At the owner it ends at once, and the slot is returned in its place."""
        if owner.id != self._id:
            self._held[owner.id, ref, loan] = None
            return None
        slot = self.slot(ref)
        self._update(self._ledger.release, ref, loan)
        return slot

    def drop(self, owner: Member, peer: Peer | None, ref: RefId, loan: LoanId) -> None:
        self._held.pop((owner.id, ref, loan), None)
        notify(peer, RELEASE, ref, loan)

    def lend(self, packet: Packet, holder: Peer) -> tuple[Loan, ...]:
        """Grant a loan of each RRef in `packet`."""
        if not (rrefs := [handle for handle in packet.handles if isinstance(handle, Handle)]):
            return ()
        packet.hold_until_sent(unsent := _Unsent())
        loans = []
        rref: Any
        for rref in rrefs:
            ref, owner, slot = rref._lend(self)
            loan, peer = (self._id, next(self._loans)), self.peer_of(owner)
            unsent.append((peer, ref, loan))
            if slot is None:
                notify(peer, GRANT, ref, loan, holder.member.id)
            else:
                self._update(self._ledger.lend, ref, slot, loan, holder.member.id)
            loans.append((ref, loan, owner.name, owner.rank, owner.id))
        return tuple(loans)

    def opened(self, sender: int) -> None:
        """All loans in one message have been taken up."""
        with self._lock:
            self._opened[sender] += 1

    def peer_of(self, member: Member) -> Peer | None:
        """None if it has gone, even if a successor has its name."""
        group = self._group
        return group.by_id.get(member.id) or group.look_again(group.by_id, member.id)

    # As an owner

    def slot(self, ref: RefId) -> Slot:
        with self._lock:
            slot = self._ledger.find(ref)
        if slot is None:
            slot = Slot()
            slot.set_exception(
                ValueGoneError(
                    f"{self._group.me} no longer has this RRef's value: a worker that "
                    "made or passed on the RRef was lost"
                )
            )
        return slot

    def begin_creation(self, ref: RefId) -> Slot:
        return self._update(self._ledger.begin_creation, ref) or Slot()

    def on_notice(self, sender: Peer, notice: tuple[Any, ...]) -> None:
        kind, *fields = notice
        if kind == RELEASE:
            self._update(self._ledger.release, *fields)
        elif kind == GRANT:
            self._update(self._ledger.grant, *fields)
        elif kind == ABANDON:
            self.begin_creation(*fields)
            self._update(self._ledger.release, fields[0], first_loan(*fields))
        elif kind == REPORT:
            self._update(self._ledger.report, sender.member.id, *fields)
        else:
            try:
                threading.Thread(
                    target=self._testify,
                    args=(sender, *fields),
                    name="stagewire-audit",
                    daemon=True,
                ).start()
            except RuntimeError as error:
                # A worker that is ending has nothing to add: its own loss is audited next.
                if "interpreter shutdown" not in str(error):
                    raise

    def on_lost(self, peer: Peer) -> None:
        lost = peer.member
        self._sent_by_lost[lost.id] = peer.link.counts()["lending_received"]
        self._numbers.pop(lost.id, None)
        for slot in self._update(self._ledger.lose, lost.id):
            slot.complete(None, PeerDiedError(f"{lost} was lost before it had made this value"))

    def _update[T](self, change: Callable[..., T], *arguments: object) -> T:
        ledger = self._ledger
        with self._lock:
            result = change(*arguments)
            # Values' destructors may do anything, so they run after the lock is released.
            freed, ledger.freed = ledger.freed, []
            audit = ledger.next_audit(self._group.by_id.copy)
        del freed
        if audit:
            for witness in audit.witnesses:
                notify(self._group.by_id.get(witness), AUDIT, audit.number, tuple(audit.suspects))
        return result

    def _testify(self, owner: Peer, number: int, suspects: tuple[int, ...]) -> None:
        start = time.monotonic()

        def undecided(suspect: int) -> bool:
            waited = time.monotonic() - start
            if suspect in self._sent_by_lost:
                unopened = self._opened[suspect] < self._sent_by_lost[suspect]
                return unopened and waited < _DRAIN_PATIENCE
            return suspect in self._group.by_id and waited < _DEATH_PATIENCE

        with suppress(StagewireError):
            while owner.alive and any(map(undecided, suspects)):
                time.sleep(0.005)
        held = [
            (ref, loan)
            for owner_id, ref, loan in self._held.copy()
            if owner_id == owner.member.id and loan[0] in suspects
        ]
        notify(owner, REPORT, number, held)
