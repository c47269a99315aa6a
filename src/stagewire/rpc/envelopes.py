"""Packs a value together with what the runtime must know about it, and opens it again.

That knowledge travels in the message's note, which is read even if the value fails to load: an
RRef in a message that is never used must still be given back.
"""

from collections.abc import Callable
from typing import Any

from stagewire._native import Packet, Parcel
from stagewire.rpc.failures import annotate
from stagewire.rpc.ledger import RefId
from stagewire.rpc.references import Loan, References
from stagewire.rpc.tracing import Mark, Traces, active
from stagewire.transport.codec import pack, unpack
from stagewire.transport.group import Peer

# The message's loans; for `remote`, the id under which the callee keeps the result; and its mark,
# if it was sent in an autograd context.
Note = tuple[tuple[Loan, ...], RefId | None, tuple[Any, ...] | None]


class Envelopes:
    def __init__(
        self, references: References, traces: Traces, borrow: Callable[[Loan], object]
    ) -> None:
        self._references, self._traces, self._borrow = references, traces, borrow

    def seal(self, value: object, to: Peer, keep_as: RefId | None = None) -> Packet:
        trace, mark = active.get(), None
        graded: list[Any] | None = None if trace is None else []
        try:
            packet = pack(value, graded)
        except Exception as error:
            annotate(error, f"Nothing was sent to {to.member}: all that travels must be picklable.")
            raise
        if trace is not None:
            mark = self._traces.on_send(trace, to, graded or [])
        loans = self._references.lend(packet, to) if packet.handles else ()
        if loans or keep_as or mark:
            packet.set_note((loans, keep_as, mark))
        return packet

    def open(self, parcel: Parcel, note: Note | None) -> Any:
        if note is None:
            return unpack(parcel)
        if note[2] is None:
            return unpack(parcel, self.take_loans(note))
        graded: list[Any] = []
        value = unpack(parcel, self.take_loans(note), graded)
        self._traces.on_receive(Mark(*note[2]), graded)
        return value

    def take_loans(self, note: Note) -> list[object]:
        rrefs = [self._borrow(loan) for loan in note[0]]
        if rrefs:
            lender = note[0][0][1][0]
            self._references.opened(lender)
        return rrefs
