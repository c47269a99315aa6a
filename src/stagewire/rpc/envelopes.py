"""Packs a value together with what the runtime must know about it, and opens it again.

That knowledge travels in the message's note, which is read even if the value fails to load: an
RRef in a message that is never used must still be given back.
"""

from collections.abc import Callable
from typing import Any

from stagewire._native import Packet, Parcel
from stagewire.rpc.ledger import RefId
from stagewire.rpc.references import Loan, References
from stagewire.transport.codec import pack, unpack
from stagewire.transport.group import Peer

# The message's loans, and for `remote` the id under which the callee keeps the result.
Note = tuple[tuple[Loan, ...], RefId | None]


class Envelopes:
    def __init__(self, references: References, borrow: Callable[[Loan], object]) -> None:
        self._references = references
        self._borrow = borrow

    def seal(self, value: object, to: Peer, keep_as: RefId | None = None) -> Packet:
        packet = pack(value)
        loans = self._references.lend(packet, to) if packet.handles else ()
        if loans or keep_as:
            packet.set_note((loans, keep_as))
        return packet

    def open(self, parcel: Parcel, note: Note | None) -> Any:
        return unpack(parcel, self.take_loans(note) if note else ())

    def take_loans(self, note: Note) -> list[object]:
        rrefs = [self._borrow(loan) for loan in note[0]]
        if rrefs:
            lender = note[0][0][1][0]
            self._references.opened(lender)
        return rrefs
