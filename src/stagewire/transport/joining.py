"""Forms a group.

Every worker introduces itself to rank 0, which answers with a list of workers to dial. In a fixed
group that is every lower rank, once all have come; then nobody listens any more. In an open group
it is everyone present, and all keep listening for those who come later.
"""

import errno
import logging
import math
import resource
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import astuple
from functools import partial

from stagewire.addresses import is_loopback
from stagewire.errors import JoinError, StagewireError
from stagewire.reimport import refuse_reimport
from stagewire.secret import load_secret
from stagewire.transport.cards import Card as _Card
from stagewire.transport.cards import find_conflict
from stagewire.transport.channels import allowed_channels, arena_bytes, negotiate
from stagewire.transport.fixed_group import FORMED_TAG as _FORMED_TAG
from stagewire.transport.fixed_group import FixedGroup
from stagewire.transport.group import Group, Member
from stagewire.transport.handshake import Connection, Credentials
from stagewire.transport.meeting import meeting_for
from stagewire.transport.plan import Plan
from stagewire.transport.sockets import Listener, dial

_log = logging.getLogger("stagewire")
_REPORT_EVERY = 30.0
# In an open group, for one worker's introduction: a frozen newcomer must not keep others out.
_LONGEST_INTRODUCTION = 10.0
# A crowded listener hangs up on the connections that it has had longest.
_MOST_DIALS = 10


def join(group: Group, plan: Plan, timeout: float, include_self: bool = False) -> None:
    """Link `group` to its peers. On failure the group is closed."""
    try:
        refuse_reimport("join a group")
        with _explained(group.me):
            # A bad setting is reported now, not after the wait for the peers.
            group.gpu_channels = allowed_channels()
            arena_bytes()
            if include_self:
                group.add_self()
            if plan.world_size != 1:
                _Joining(group, plan, timeout).run()
    except BaseException as error:
        group.close(f"it could not join: {error}")
        raise


@contextmanager
def _explained(me: Member) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, StagewireError):
            raise
        advice = ""
        if error.errno == errno.EMFILE:
            limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            advice = f"; raise `ulimit -n` from {limit}: a link takes up to 5 descriptors"
        raise JoinError(f"{me} could not join its group: {error}{advice}") from error


class _Joining:
    def __init__(self, group: Group, plan: Plan, timeout: float) -> None:
        self._group, self._plan, self._timeout = group, plan, timeout
        self._credentials = Credentials(load_secret(), plan.job)
        self._meeting = meeting_for(plan, self._credentials)
        # Sockets refuse an infinite timeout.
        self._deadline = time.monotonic() + min(timeout, 1e6)
        self._next_report = time.monotonic() + _REPORT_EVERY
        self._cards: dict[int, _Card] = {}  # rank 0's, by member id

    def run(self) -> None:
        deadline = self._deadline  # the search for a new rank 0 moves that
        with ExitStack() as listening:
            if self._plan.rank == 0:
                listener = listening.enter_context(closing(self._meeting.host(self._deadline)))
                listening.callback(self._meeting.withdraw)
                self._card = self._card_at(None, 0)
            else:
                with closing(self._retry(self._meeting.find)) as connection:
                    listener = listening.enter_context(closing(self._listen(connection)))
                    self._introduce(connection)
            if self._plan.world_size is None:
                self._stay_open(listener, listening.pop_all())
            else:
                self._complete(listener, self._plan.world_size, listening)
        ranks = set(range(self._plan.ranks or 0))
        while missing := ranks - self._group.by_rank.copy().keys():
            self._still_waiting(f"ranks {sorted(missing)}", deadline)
            self._group.await_successor(min(missing), None, min(deadline, self._next_report))

    def _complete(self, listener: Listener, size: int, listening: ExitStack) -> None:
        link = partial(self._link, dialled=False)
        fixed = FixedGroup(self._group, size, self._deadline, link, self._still_waiting)
        if self._plan.rank == 0:
            fixed.assemble(listener, self._card, listening)
        else:
            fixed.await_higher_ranks(listener)
        listening.close()
        fixed.agree_that_formed()

    def _card_at(self, host: str | None, port: int) -> _Card:
        me = self._group.me
        return _Card(me.name, me.rank, me.id, self._plan.world_size, host, port)

    def _link(self, connection: Connection, member: Member, dialled: bool) -> None:
        group = self._group
        try:
            # Nothing may be served from the link before the group knows whose it is.
            with group.adding:
                choice = negotiate(group.endpoint, connection, str(group.me), str(member), dialled)
                group.add(member, choice)
        except (ConnectionError, TimeoutError) as error:
            raise JoinError(f"{group.me} lost {member} while they were linking: {error}") from None

    def _still_waiting(self, what: str, deadline: float | None = None) -> None:
        message = f"{self._group.me} is waiting for {what}"
        if time.monotonic() >= (deadline or self._deadline):
            raise JoinError(f"timed out after {self._timeout:g} s: {message}")
        if time.monotonic() >= self._next_report:
            self._next_report += _REPORT_EVERY
            _log.warning("%s", message)

    # Dialling

    def _retry(self, attempt: Callable[[float], Connection]) -> Connection:
        pause = 0.002
        while True:
            try:
                return attempt(self._deadline)
            except OSError as error:
                if error.errno == errno.EMFILE:
                    raise
                self._still_waiting(f"rank 0 ({error})")
            time.sleep(pause := min(pause * 1.5, 0.1))

    def _listen(self, to_rank_0: Connection) -> Listener:
        """Listen on the address from which rank 0 was reached: no host name is involved."""
        host: str | None = to_rank_0.socket.getsockname()[0]
        interface = host
        if self._plan.advertise:
            host = self._plan.advertise
            interface = host if is_loopback(host) else None
        elif host and is_loopback(host) and not self._meeting.local:
            host = interface = None
        listener = Listener(interface, 0, self._credentials)
        self._card = self._card_at(host, listener.port)
        return listener

    def _introduce(self, to_rank_0: Connection) -> None:
        host_of_rank_0 = to_rank_0.socket.getpeername()[0]
        to_rank_0.send(astuple(self._card))
        try:
            answer = to_rank_0.receive()
        except TimeoutError:
            self._still_waiting("the other workers to reach rank 0")
            raise
        except ConnectionError:
            raise JoinError(f"{self._group.me} lost rank 0 before the group had formed") from None
        if isinstance(answer, str):
            raise JoinError(answer)
        if not isinstance(answer, list) or not answer:
            raise JoinError("rank 0 answered with a malformed record")
        first, *others = map(_Card.parse, answer)
        if first.rank:
            raise JoinError(f"{first.member} answered in place of rank 0")
        self._link(to_rank_0, first.member, dialled=True)
        for card in others:
            if card.id in self._group.ever_linked:
                continue
            try:
                self._visit(card, card.host or host_of_rank_0)
            except (OSError, JoinError) as error:
                # In an open group, it may have left since rank 0 answered.
                gone = isinstance(error, ConnectionError)
                if self._plan.world_size is None and gone:
                    continue
                if getattr(error, "errno", None) == errno.EMFILE:
                    raise
                raise JoinError(
                    f"{self._group.me} cannot reach {card.member}: {error}. If that is the wrong "
                    "address, set STAGEWIRE_ADVERTISE for that worker"
                ) from None

    def _visit(self, card: _Card, host: str) -> None:
        with closing(self._dial(host, card.port)) as connection:
            connection.send(astuple(self._card))
            self._link(connection, card.member, dialled=True)

    def _dial(self, host: str, port: int) -> Connection:
        for _ in range(_MOST_DIALS - 1):
            with suppress(ConnectionError):
                return dial(host, port, self._credentials, self._deadline)
        return dial(host, port, self._credentials, self._deadline)

    # Accepting, in an open group

    def _stay_open(self, listener: Listener, listening: ExitStack) -> None:
        def admit_until_closed() -> None:
            while not self._group.closed:
                try:
                    self._admit_next(listener)
                except (OSError, StagewireError) as error:
                    if not self._group.closed:
                        _log.warning("%s could not admit a worker: %s", self._group.me, error)
                        time.sleep(0.1)

        def stop() -> None:
            listener.interrupt()
            for thread in threads:
                thread.join(1)
            listening.close()

        jobs = [admit_until_closed, *([self._find_each_new_rank_0] if self._plan.rank else [])]
        threads = [threading.Thread(target=job, name="stagewire-door", daemon=True) for job in jobs]
        self._group.on_close.append(stop)
        for thread in threads:
            thread.start()

    def _admit_next(self, listener: Listener) -> None:
        connection = listener.accept(math.inf, 0)
        assert connection
        with closing(connection):
            connection.deadline = time.monotonic() + _LONGEST_INTRODUCTION
            card = _Card.parse(connection.receive())
            if card.id in self._group.ever_linked:
                connection.send(
                    f"the link between {card.member} and {self._group.me} was lost. To link them "
                    "again, restart either one, or let it call shutdown and init_rpc"
                )
                return
            if self._plan.rank == 0:
                self._await_death_of_predecessor(card)
                present = [peer.member for peer in self._group.peers() if peer.alive]
                self._cards = {m.id: self._cards[m.id] for m in present if m.id in self._cards}
                if conflict := find_conflict(card, None, present):
                    connection.send(conflict)
                    return
                connection.send([astuple(each) for each in (self._card, *self._cards.values())])
                self._cards[card.id] = card
            self._link(connection, card.member, dialled=False)

    def _await_death_of_predecessor(self, card: _Card) -> None:
        give_up = time.monotonic() + _LONGEST_INTRODUCTION / 2
        old = self._group.by_rank.get(card.rank) if self._plan.replaceable else None
        while old and old.alive and time.monotonic() < give_up:
            time.sleep(0.005)

    def _find_each_new_rank_0(self) -> None:
        """A restarted rank 0 knows nobody, so the others introduce themselves again."""
        pause, complaint = 0.01, ""
        while not self._group.closed:
            if (rank_0 := self._group.by_rank.get(0)) and rank_0.alive:
                with suppress(StagewireError):  # an open group sends nothing with this tag
                    rank_0.link.get(_FORMED_TAG, math.inf)
                pause, complaint = 0.01, ""
            try:
                self._group.await_successor(0, rank_0, time.monotonic() + pause)  # a close ends it
                pause = min(pause * 1.5, 0.5)
                self._deadline = time.monotonic() + _LONGEST_INTRODUCTION
                with suppress(OSError), closing(self._meeting.find(self._deadline)) as connection:
                    self._introduce(connection)
            except StagewireError as error:
                if not self._group.closed and str(error) != complaint:
                    complaint = str(error)
                    _log.warning("%s could not rejoin rank 0: %s", self._group.me, error)
