"""An agent's place in the rendezvous: the driver that gives the protocol a clock and a back end.

One thread owns the `Node`. Commands and replies reach it through one queue, and it never waits on
the network, so it notices on time that a lease has run out, whatever the back end does.
"""

import itertools
import math
import os
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from queue import Empty, SimpleQueue
from typing import Self

from stagewire.elastic.rendezvous import backends, routes
from stagewire.elastic.rendezvous.codec import Codec, bounded, check_size
from stagewire.elastic.rendezvous.events import (
    Ended,
    Event,
    Failure,
    Formed,
    Lost,
    Member,
    RendezvousError,
    Status,
)
from stagewire.elastic.rendezvous.memory import LocalStore, Table
from stagewire.elastic.rendezvous.node import Node
from stagewire.elastic.rendezvous.records import Board
from stagewire.elastic.rendezvous.settings import Settings
from stagewire.elastic.rendezvous.status import describe
from stagewire.elastic.rendezvous.store import (
    Change,
    Conflict,
    Done,
    Failed,
    Item,
    Put,
    Reply,
    Request,
    Snapshot,
    Store,
)
from stagewire.elastic.system import clock
from stagewire.elastic.system.signals import blocked, start_thread
from stagewire.errors import StagewireError
from stagewire.secret import load_secret

#: Seconds that closing waits for a store that does not answer.
_FAREWELL = 2.0


class Session:
    """One node's part in one job. Use it from one thread; only `close` blocks.

    It starts threads, so open it after the last fork. They block all signals. Heartbeats go on
    whatever the caller does. Opening raises a `StagewireError` for what is wrong on this machine,
    such as a missing extra; all later trouble arrives as `Lost`.

    `set_deadline` is told, from another thread and ahead of `Formed`, the time of `clock.now` at
    which this node's workers must be killed. Each heartbeat moves it. It must not block.
    """

    def __init__(
        self, settings: Settings, set_deadline: Callable[[float], None] = lambda when: None
    ) -> None:
        self._settings, self._set_deadline = settings, set_deadline
        self._inbox: SimpleQueue[Reply | Callable[[], object]] = SimpleQueue()
        self._events: deque[Event] = deque()
        self._board: Board | None = None
        self._closed = False
        # Only the driver's thread touches these three.
        self._node: Node | None = None
        self._unsealed: dict[Request, Request] = {}
        self._close_by = math.inf

        self._secret = b"" if settings.backend == "local" else load_secret()
        self._codec = Codec(self._secret, settings.run_id)
        self._store = self._connect()
        self._bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._thread = start_thread(self._drive, "rendezvous")

    def fileno(self) -> int:
        """Readable while `events` has something."""
        return self._bell

    def events(self) -> list[Event]:
        """What has happened since the last call, in order."""
        try:
            count = os.eventfd_read(self._bell)
        except BlockingIOError:
            return []
        return [self._events.popleft() for _ in range(count)]

    def join(self, member: Member) -> None:
        """Asks for a place in the next group, and promises that no worker is left on this node.

        Call it at the start, and once after each `Formed`, when the workers are gone after a
        `Regroup` or a failure of this node's own. `Formed`, `Ended` or `Lost` answers it; whether
        a failure restarts the job is decided for all nodes, not by the caller.
        """
        self._inbox.put(lambda: self._join(member))

    def report_failure(self, failure: Failure) -> None:
        """Stops the generation on every node. Call it at once, before stopping the other workers.

        Until `join`, a further call replaces the report. A worker that failed on its own after a
        `Regroup` is worth reporting too: it may be the origin, and it is never counted twice.
        """
        self._command(lambda node: node.report_failure(bounded(failure)))

    def suspect(self, troubled: bool) -> None:
        """Says whether a worker here has raised. It stops nothing, but reports rank by it."""
        self._command(lambda node: node.suspect(troubled))

    def finish(self) -> None:
        """All workers here have succeeded. `Ended` follows when all have, or else `Regroup`.

        Workers that exit with 0 because they were asked to stop have not succeeded.
        """
        self._command(Node.finish)

    def leave(self) -> None:
        """Announces that this node is going. Call it before stopping the workers.

        The others stop too, count no failure, and regroup after `close`.
        """
        self._command(Node.leave)

    def status(self) -> Status | None:
        """The job as this node last saw it, with no I/O, and with `waiting` left empty."""
        board = self._board
        return describe(self._settings.run_id, board, {}) if board else None

    def close(self) -> None:
        """Gives up this node's place. Call it when no worker is left.

        If this agent hosts the service, it waits up to `close_timeout` for the others to stop.
        """
        if not self._closed:
            self._closed = True
            self._inbox.put(self._close)
            self._thread.join()
            os.close(self._bell)
            self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _connect(self) -> Store:
        settings = self._settings
        if settings.backend == "local":
            return LocalStore(Table(itertools.count()), self._inbox.put)
        with blocked():
            return backends.load(settings.backend).connect(settings, self._secret, self._inbox.put)

    def _start_over(self, node: Node) -> None:
        """Lets go of a store that is closing. The next may be hosted elsewhere, or here."""
        self._store.close()
        self._node, self._unsealed = node, {}
        for item in self._backlog():
            if callable(item):
                item()
        self._store = self._connect()

    def _backlog(self) -> list[Reply | Callable[[], object]]:
        return [self._inbox.get() for _ in range(self._inbox.qsize())]

    def _command(self, action: Callable[[Node], None]) -> None:
        self._inbox.put(lambda: action(self._node) if self._node else None)

    def _join(self, member: Member) -> None:
        check_size(replace(member, address=member.address or "x" * 39))
        if self._node:
            self._node.join(member, clock.now())
        else:
            self._node = Node(os.urandom(8).hex(), self._settings, member, clock.now())

    def _close(self) -> None:
        self._close_by = clock.now() + (_FAREWELL if self._node else 0)
        if self._node:
            self._node.close()

    def _drive(self) -> None:
        try:
            while clock.now() < self._close_by and not (self._node and self._node.closed):
                self._take_in()
                if self._node and (successor := self._node.successor(clock.now())):
                    self._start_over(successor)
                if self._node:
                    requests, events = self._node.advance(clock.now())
                    self._set_deadline(self._node.deadline)
                    self._board = self._node.view.board
                    for request in requests:
                        self._store.send(self._seal(request))
                    for event in events:
                        if isinstance(event, Ended):
                            self._store.retire()
                        self._tell(self._localize(event))
        except StagewireError as error:
            self._tell(Lost(error))
        except Exception as error:  # The deadline moves no more, so the workers die in time.
            self._tell(Lost(RendezvousError(f"the rendezvous broke down: {error!r}")))
            raise

    def _take_in(self) -> None:
        """Waits for the first thing to do, and takes what else has come, to decide once on all."""
        due = min(self._node.due if self._node else math.inf, self._close_by)
        try:
            first = self._inbox.get(timeout=clock.wait_for(due, clock.now()))
        except Empty:
            return
        for item in [first, *self._backlog()]:
            if callable(item):
                item()
            elif self._node:
                self._node.receive(self._open(item), clock.now())

    def _tell(self, event: Event) -> None:
        self._events.append(event)
        os.eventfd_write(self._bell, 1)

    def _seal(self, request: Request) -> Request:
        if not isinstance(request, Put):
            return request
        record = request.value
        if not isinstance(record, Board) and not record.member.address:
            record = replace(record, member=replace(record.member, address=self._store.route[0]))
        sealed = request._replace(value=self._codec.seal(request.key, record))
        self._unsealed[sealed] = request
        return sealed

    def _open(self, reply: Reply) -> Reply:
        def opened(key: str, item: Item) -> Item:
            return Item(self._codec.open(key, item.value), item.revision)

        match reply:
            case Snapshot(request, items):
                return Snapshot(request, {key: opened(key, item) for key, item in items.items()})
            case Change(request, key, Item() as item):
                return Change(request, key, opened(key, item))
            case Done(Put() as put) | Conflict(Put() as put) | Failed(Put() as put):
                return reply._replace(request=self._unsealed.pop(put))
            case Done(request, revision, value) if revision:
                return Done(request, revision, self._codec.open(request.key, value))
        return reply

    def _localize(self, event: Event) -> Event:
        if not isinstance(event, Formed):
            return event
        return replace(event, members=routes.reachable(event.members, self._store.route[1]))
