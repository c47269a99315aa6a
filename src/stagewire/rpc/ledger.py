"""An owner's account of who holds its values. It decides when one is freed, and does no I/O.

Every copy of an RRef on another worker is a *loan*. Whoever sends an RRef first tells the owner
(`grant`), and whoever drops one tells it too (`release`). Each worker's notices arrive in order,
so a lender's grant always comes before its own release, and the value cannot be freed between
them. Notices of different workers arrive in any order, so a release may precede its grant.

A death breaks this: the dead worker's last grants may be lost, and so may RRefs that it had
granted. So its loans stand until an *audit*, in which every survivor lists what it holds from the
dead, after it has read all that they sent.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

RefId = tuple[int, int]  # its creator, and a number that counts from 0 for each creator and owner
LoanId = tuple[int, int]  # its lender, and a number from 1; a creator holds its own loan 0


def first_loan(ref: RefId) -> LoanId:
    return ref[0], 0


@dataclass(slots=True)
class _Entry[S]:
    slot: S
    awaits_creation: bool
    holders: dict[LoanId, int]
    released: set[LoanId] = field(default_factory=set)  # ahead of their grant, or of a report


@dataclass(slots=True)
class _Seen:
    """The numbers that one creator has used. Tells a freed value from one that is yet to come."""

    below: int = 0
    others: set[int] = field(default_factory=set)

    def add(self, number: int) -> bool:
        if number < self.below or number in self.others:
            return False
        self.others.add(number)
        while self.below in self.others:
            self.others.remove(self.below)
            self.below += 1
        return True


@dataclass(frozen=True)
class Audit:
    number: int
    suspects: frozenset[int]
    witnesses: frozenset[int]


class Ledger[S]:
    """A slot stands for a value. Freed slots gather in `freed`, for the caller to dispose of."""

    def __init__(self, new_slot: Callable[[], S]) -> None:
        self.freed: list[S] = []
        self._new_slot = new_slot
        self._entries: dict[RefId, _Entry[S]] = {}
        self._seen: dict[int, _Seen] = {}
        self._dead: set[int] = set()
        self._suspects: set[int] = set()  # dead, and their loans not yet settled
        self._audit: Audit | None = None
        self._audits = 0
        self._reports: dict[int, set[tuple[RefId, LoanId]]] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def slots(self) -> list[S]:
        return [entry.slot for entry in self._entries.values()]

    def find(self, ref: RefId) -> S | None:
        """The slot, which may be asked for before its creator's request has come. None: gone."""
        entry = self._entry(ref)
        return entry.slot if entry else None

    def begin_creation(self, ref: RefId) -> S | None:
        """The creator's request has come, or never will. Returns the slot to fill, if any."""
        entry = self._entry(ref)
        if entry is None or not entry.awaits_creation:
            return None
        entry.awaits_creation = False
        self._free_if_unheld(ref, entry)
        return entry.slot

    def lend(self, ref: RefId, slot: S, loan: LoanId, holder: int) -> None:
        """The owner sends an RRef. Its own copies keep the slot alive without the ledger."""
        if ref not in self._entries:
            self._entries[ref] = _Entry(slot, False, {})
        self.grant(ref, loan, holder)

    def grant(self, ref: RefId, loan: LoanId, holder: int) -> None:
        if (entry := self._entry(ref)) is None:
            return
        if loan in entry.released:
            entry.released.remove(loan)
            return
        entry.holders[loan] = holder
        if holder in self._dead:
            self._suspects.add(holder)

    def release(self, ref: RefId, loan: LoanId) -> None:
        if (entry := self._entry(ref)) is None:
            return
        known = entry.holders.pop(loan, None) is not None
        if loan[0] in self._suspects or not (known or loan[0] in self._dead):
            entry.released.add(loan)
        self._free_if_unheld(ref, entry)

    def lose(self, worker: int) -> list[S]:
        """Nothing more will come from `worker`. Returns the slots that it will now never fill."""
        self._dead.add(worker)
        self._suspects.add(worker)
        self._seen.pop(worker, None)
        orphans = [r for r, e in self._entries.items() if r[0] == worker and e.awaits_creation]
        return [slot for ref in orphans if (slot := self.begin_creation(ref)) is not None]

    def next_audit(self, workers: Callable[[], Iterable[int]]) -> Audit | None:
        """The audit to start now, if one is due. It replaces any that is under way."""
        if not self._suspects or (self._audit and self._audit.suspects == self._suspects):
            return None
        self._audit, self._reports = None, {}
        # With nothing to free, the audit can wait. It cannot be skipped: a value that is yet to
        # come may already have passed through the suspects' hands.
        if not self._entries:
            return None
        self._audits += 1
        witnesses = frozenset(workers()) - self._dead
        self._audit = Audit(self._audits, frozenset(self._suspects), witnesses)
        return self._audit

    def report(self, witness: int, number: int, held: Iterable[tuple[RefId, LoanId]]) -> None:
        """`held`: the witness's loans of this owner's values from the audit's suspects."""
        audit = self._audit
        if audit is None or number != audit.number:
            return
        self._reports[witness] = set(held)
        if self._reports.keys() >= audit.witnesses:
            self._settle(audit.suspects, self._reports)
            self._audit, self._reports = None, {}

    def _settle(
        self, suspects: frozenset[int], reports: dict[int, set[tuple[RefId, LoanId]]]
    ) -> None:
        for witness, held in reports.items():
            for ref, loan in held:
                if (entry := self._entry(ref)) and loan not in entry.released:
                    entry.holders[loan] = witness
        self._suspects -= suspects
        for ref, entry in list(self._entries.items()):
            for loan, holder in list(entry.holders.items()):
                never_arrived = (
                    loan[0] in suspects and holder in reports and (ref, loan) not in reports[holder]
                )
                if holder in suspects or never_arrived:
                    del entry.holders[loan]
            entry.released = {loan for loan in entry.released if loan[0] not in suspects}
            self._free_if_unheld(ref, entry)

    def _entry(self, ref: RefId) -> _Entry[S] | None:
        entry = self._entries.get(ref)
        creator, number = ref
        # Negative numbers name values that the owner made itself, and so cannot be yet to come.
        if entry is None and number >= 0 and creator not in self._dead:
            seen = self._seen.get(creator) or self._seen.setdefault(creator, _Seen())
            if seen.add(number):
                entry = _Entry(self._new_slot(), True, {first_loan(ref): creator})
                self._entries[ref] = entry
        return entry

    def _free_if_unheld(self, ref: RefId, entry: _Entry[S]) -> None:
        if not entry.holders and not entry.awaits_creation:
            self.freed.append(self._entries.pop(ref).slot)
