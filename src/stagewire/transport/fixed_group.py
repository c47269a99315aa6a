"""Accepts the workers of a group whose size is fixed, and agrees with them that it has formed.

No worker goes on until rank 0 has heard that all have their links. So a link that fails before then
always means that the group cannot form.
"""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import astuple

from stagewire._native import Link
from stagewire.errors import CallTimeoutError, JoinError, PeerError
from stagewire.secret import REMEDY
from stagewire.transport.cards import Card, find_conflict
from stagewire.transport.codec import pack
from stagewire.transport.group import Group, Member
from stagewire.transport.handshake import Connection
from stagewire.transport.sockets import Listener

FORMED_TAG = 2**64 - 1
_LONGEST_SEND = 10.0


class FixedGroup:
    """`link` makes a link of an accepted connection. `still_waiting` raises at the deadline."""

    def __init__(
        self,
        group: Group,
        size: int,
        deadline: float,
        link: Callable[[Connection, Member], None],
        still_waiting: Callable[[str], None],
    ) -> None:
        self._group, self._rank, self._size = group, group.me.rank, size
        self._deadline, self._link, self._still_waiting = deadline, link, still_waiting

    def assemble(self, listener: Listener, own: Card, listening: ExitStack) -> None:
        """Rank 0's part. It closes `listening` as soon as all have come."""
        size = self._size
        arrived: dict[int, tuple[Card, Connection]] = {}
        with ExitStack() as connections:
            to_tell = []
            try:
                while missing := set(range(1, size)) - set(arrived):
                    connection = connections.enter_context(closing(self._accept(listener, missing)))
                    to_tell.append(connection)
                    card = Card.parse(connection.receive())
                    present = [self._group.me, *(card.member for card, _ in arrived.values())]
                    if conflict := find_conflict(card, size, present):
                        raise JoinError(conflict)
                    arrived[card.rank] = card, connection
            except JoinError as error:
                for connection in to_tell:
                    with suppress(OSError):
                        connection.send(str(error))
                raise
            listening.close()
            cards = [astuple(own), *(astuple(arrived[rank][0]) for rank in range(1, size))]
            for rank in range(1, size):
                card, connection = arrived[rank]
                connection.send(cards[:rank])
                self._link(connection, card.member)

    def await_higher_ranks(self, listener: Listener) -> None:
        while missing := set(range(self._rank + 1, self._size)) - set(self._group.by_rank):
            with closing(self._accept(listener, missing)) as connection:
                self._link(connection, Card.parse(connection.receive()).member)

    def agree_that_formed(self) -> None:
        if self._rank:
            to_rank_0 = self._group.by_rank[0].link
            self._say_formed(to_rank_0)
            self._hear_formed(to_rank_0, "the other workers to link")
            return
        others = [peer for peer in self._group.peers() if peer.member.rank]
        for peer in others:
            self._hear_formed(peer.link, f"{peer.member} to link to the other workers")
        for peer in others:
            self._say_formed(peer.link)

    def _accept(self, listener: Listener, missing: set[int]) -> Connection:
        while not (
            connection := listener.accept(
                min(self._deadline, time.monotonic() + 0.2), self._deadline
            )
        ):
            self._check_links()
            refused = f"; it refused {listener.refused} of another job or secret: {REMEDY}"
            self._still_waiting(f"ranks {sorted(missing)}{refused if listener.refused else ''}")
        return connection

    def _check_links(self) -> None:
        for peer in self._group.peers():
            if failure := peer.link.failure():
                raise JoinError(f"the group could not form: {failure}")

    def _say_formed(self, link: Link) -> None:
        with suppress(PeerError):  # whoever uses the link next is told
            link.put(FORMED_TAG, pack(None), _LONGEST_SEND)

    def _hear_formed(self, link: Link, what: str) -> None:
        while True:
            try:
                link.get(FORMED_TAG, 0.2)
                return
            except PeerError as failure:
                raise JoinError(f"the group could not form: {failure}") from None
            except CallTimeoutError:
                # The others may see a worker leave that rank 0 has already let go on.
                if self._rank == 0:
                    self._check_links()
                self._still_waiting(what)
