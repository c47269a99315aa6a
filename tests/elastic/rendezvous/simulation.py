"""Runs real `Node`s against a real `Table`, on a simulated network and simulated clocks.

Every host's clock has its own origin and rate. Whenever a node starts its workers, all workers that
are alive anywhere must belong to the same group.
"""

import heapq
import itertools
import math
import random
from collections import Counter

from stagewire.elastic.rendezvous import (
    Ended,
    Failure,
    Formed,
    Lost,
    Member,
    Regroup,
    RendezvousError,
    Settings,
    store,
)
from stagewire.elastic.rendezvous.memory import Table
from stagewire.elastic.rendezvous.node import Node
from stagewire.elastic.rendezvous.records import BOARD

CALL_TIMEOUT = 3.0


class World:
    def __init__(self, seed=0, *, delay=0.005, grace=0.1, loss=0.0, **settings):
        self.random = random.Random(seed)
        self.settings = {"backend": "etcd", "read_timeout": 1e6, **settings}
        #: The longest trip one way, the longest that workers take to stop, and the share of calls
        #: that time out.
        self.delay, self.grace, self.loss = delay, grace, loss
        self.now = 0.0
        self.table = Table(itertools.count(1))
        self.hosts = []
        #: How many nodes have live workers, by group.
        self.live = Counter()
        #: The first `Formed` of each group.
        self.groups = {}
        self.messages = 0
        self._queue = []
        self._order = itertools.count()

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._queue, (self.now + seconds, next(self._order), action, arguments))

    def run(self, seconds):
        end = self.now + seconds
        while self._queue and self._queue[0][0] <= end:
            self.now, _, action, arguments = heapq.heappop(self._queue)
            action(*arguments)
        self.now = end

    def add(self, count=1, **settings):
        new = [Host(self, Settings(**self.settings | settings)) for _ in range(count)]
        return new[0] if count == 1 else new

    def wipe(self):
        """The embedded service restarts, and has forgotten everything."""
        self.table = Table(itertools.count(self.random.getrandbits(48)))
        for host in self.hosts:
            host.hang_up()

    @property
    def board(self):
        return self.table.items[BOARD].value

    @property
    def leader(self):
        return next(host for host in self.hosts if host.name == self.board.leader)

    @property
    def history(self):
        return [[member.host for member in group.members] for group in self.groups.values()]


class Host:
    """An agent, with its workers and its link to the store."""

    def __init__(self, world, settings):
        self.world = world
        self.name = f"n{len(world.hosts)}"
        world.hosts.append(self)
        self._origin = world.random.uniform(-1e6, 1e6)
        self._rate = world.random.uniform(0.99, 1.01)
        self._member = Member(self.name, 1, 0)
        self.node = Node(self.name, settings, self._member, self.clock)
        self.events = []
        self.alive = self.connected = True
        #: The group of the workers that are running here.
        self.group = None
        self.leaving = False
        self._seat = None
        self._wake_at = math.inf
        self._watch_works = True
        self._hangups = 0
        self._deadline = math.inf
        self._frozen_until = 0.0
        #: Calls and the watch use different connections, and only the watch keeps an order.
        self._watch_clear_at = 0.0
        self._wake(0)

    @property
    def clock(self):
        return self._origin + self.world.now * self._rate

    def last(self, kind):
        return next((event for event in reversed(self.events) if isinstance(event, kind)), None)

    def fail(self, **details):
        if self.group:
            self.node.report_failure(Failure(0, self.name, "raised", **details))
            self._stop(self.world.grace)

    def finish(self):
        if self.group:
            self._end_workers()
            self.node.finish()
            self._wake(0)

    def leave(self):
        self.leaving = True
        self.node.leave()
        self._stop(self.world.grace)

    def kill(self):
        self.alive = False
        self._end_workers()

    def cut(self, seconds=math.inf):
        self.connected = False
        self.silence_watch()
        self.world.after(seconds, setattr, self, "connected", True)

    def freeze(self, seconds):
        """The agent does nothing for so long, while its workers and their keeper go on."""
        self._frozen_until = max(self._frozen_until, self.world.now + seconds)

    def _postponed(self, action, *arguments):
        if frozen := self.world.now < self._frozen_until:
            self.world.after(self._frozen_until - self.world.now + 1e-9, action, *arguments)
        return frozen

    def _fence(self, deadline):
        if deadline == self._deadline and self.group:
            self._end_workers()
            self._stopped(self._seat)

    def hang_up(self):
        """The connection to the embedded service closes, with all that was under way on it."""
        table = self.world.table
        if entry := table.items.get(self.name):
            self.world.after(1.0, table.expire, self.name, entry.revision)
        self._hangups += 1
        table.forget(self.reply)
        self._receive(store.Hangup(0.4))
        if watch := self.node.view.watch:
            self._receive(store.Failed(watch, RendezvousError("closed")))

    def _carry(self, seconds, action, message, request):
        def arrive(hangups):
            if hangups == self._hangups:
                action(message)
            else:
                self._receive(store.Failed(request, RendezvousError("closed")))

        self.world.after(seconds, arrive, self._hangups)

    @property
    def frozen(self):
        return self.world.now <= self._frozen_until

    def silence_watch(self):
        self._watch_works = False

    def _stop(self, limit):
        self.world.after(self.world.random.uniform(0, limit), self._stopped, self._seat)
        self._wake(0)

    def _stopped(self, seat):
        if seat is not self._seat or self._postponed(self._stopped, seat):
            return
        self._end_workers()
        if self.leaving:
            self.node.close()
        elif seat:
            self.node.join(self._member, self.clock)
        self._seat = None
        self._wake(0)

    def _end_workers(self):
        if self.group:
            self.world.live -= Counter([self.group])
            self.group = None

    def _wake(self, seconds):
        if self.world.now + seconds < self._wake_at:
            self._wake_at = self.world.now + seconds
            self.world.after(seconds, self._advance, self._wake_at)

    def _advance(self, planned):
        if planned != self._wake_at or not self.alive:
            return
        if self._postponed(self._advance, planned):
            return
        self._wake_at = math.inf
        requests, events = self.node.advance(self.clock)
        if self._deadline != (deadline := self.node.deadline):
            self._deadline = deadline
            self.world.after(max(deadline - self.clock, 0) / self._rate, self._fence, deadline)
        for request in requests:
            self._send(request)
        for event in events:
            self.events.append(event)
            self._obey(event)
        if self.node.closed:
            self.kill()
        self._wake((self.node.due - self.clock) / self._rate + 1e-6)

    def _obey(self, event):
        world = self.world
        match event:
            case Formed():
                assert not self._seat
                self._seat, self.group = event, (self.node.view.board.run, event.generation)
                world.live[self.group] += 1
                assert len(world.live) == 1, f"two live groups at {world.now}: {world.live}"
                first = world.groups.setdefault(self.group, event)
                assert first.members is event.members or first.members == event.members
                assert event.members[event.node_rank].host == self.name
            case Regroup():
                self._stop(world.grace)
            case Ended() | Lost():
                assert isinstance(event, Lost) or not self.group
                self.leaving = True
                self._stop(world.grace)

    def _trip(self):
        return self.world.random.uniform(0, self.world.delay)

    def _send(self, request):
        world = self.world
        world.messages += 1
        if self.connected and world.random.random() >= world.loss:
            self._carry(self._trip(), self._serve, request, request)
            return
        world.after(CALL_TIMEOUT, self._receive, store.Failed(request, RendezvousError("timeout")))
        if not isinstance(request, store.Watch) and world.random.random() < 0.5:
            # It lands after all, perhaps long after its sender has given up.
            late = world.random.choice([0, world.random.uniform(0, 40)])
            world.after(late, lambda: world.table.serve(request, lambda reply: None))

    def _serve(self, request):
        if isinstance(request, store.Watch):
            if request != self.node.view.watch:
                return
            self._watch_works = True
        self.world.table.serve(request, self.reply)

    def reply(self, reply):
        world, trip = self.world, self._trip()
        if not self.alive or (isinstance(reply, store.Change) and not self._watch_works):
            return
        world.messages += 1
        if isinstance(reply, store.Snapshot | store.Change):
            self._watch_clear_at = max(self._watch_clear_at + 1e-9, world.now + trip)
            trip = self._watch_clear_at - world.now
        self._carry(trip, self._receive, reply, reply.request)

    def _receive(self, reply):
        if self.alive and not self._postponed(self._receive, reply):
            self.node.receive(reply, self.clock)
            # A busy driver takes in several replies before it decides.
            self._wake(len(self.node.view.nodes) * 2e-5)
