"""Stand-ins for agents: real sessions, with no workers behind them."""

import os
import pickle
import secrets
import select
import subprocess
import sys
import time
from collections import deque
from dataclasses import replace

from stagewire.elastic.rendezvous import (
    Formed,
    Member,
    Regroup,
    Session,
    Waiting,
    parse_settings,
    read_status,
)

PATIENCE = 60


class Agent:
    def __init__(self, settings, host, **member):
        self.session = Session(settings)
        self.member = Member(host, workers=2, master_port=0, **member)
        self._events = deque()
        self.join()

    def join(self):
        self.member = replace(self.member, master_port=self.member.master_port + 1)
        self.session.join(self.member)

    def next(self, skip=Waiting):
        while True:
            while not self._events:
                assert select.select([self.session], [], [], PATIENCE)[0], "no event came"
                self._events.extend(self.session.events())
            if not isinstance(event := self._events.popleft(), skip):
                return event

    def expect(self, kind):
        event = self.next(skip=() if kind is Waiting else Waiting)
        assert isinstance(event, kind), event
        return event

    def undisturbed(self):
        events = [*self._events, *self.session.events()]
        return all(isinstance(event, Waiting) for event in events)


def formed(*agents):
    """The event of the first, once all have the same group."""
    events = [agent.expect(Formed) for agent in agents]
    assert {(event.generation, repr(event.members)) for event in events} == {
        (events[0].generation, repr(events[0].members))
    }
    assert [e.members[e.node_rank].host for e in events] == [a.member.host for a in agents]
    return events[0]


def regroup(*agents):
    """Each stops when it is told to, and joins again."""
    events = [agent.expect(Regroup) for agent in agents]
    for agent in agents:
        agent.join()
    return events[0]


def hosts(event):
    return [member.host for member in event.members]


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


_DOOMED = """
import pickle, sys
from stagewire.elastic.rendezvous import Member, Session
settings, host = pickle.load(sys.stdin.buffer)
Session(settings).join(Member(host, 2, 1))
sys.stdin.read()
"""


class Place:
    """A back end and a run id."""

    def __init__(self, stack, backend, endpoint="", conf=""):
        self._stack = stack
        self._flags = {"backend": backend, "endpoint": endpoint}
        self.conf = conf
        self.run_id = f"A job/{secrets.token_hex(4)}"

    def settings(self, nodes=(1, 1), conf="", **flags):
        flags = {"run_id": self.run_id, "min_nodes": nodes[0], "max_nodes": nodes[1]} | flags
        return parse_settings(**self._flags | flags, conf=f"{self.conf},{conf}")

    def agent(self, host, nodes, conf="", *, secret=None, member=None, **flags):
        usual = os.environ["STAGEWIRE_SECRET"]
        os.environ["STAGEWIRE_SECRET"] = secret or usual
        try:
            agent = Agent(self.settings(nodes, conf, **flags), host, **member or {})
        finally:
            os.environ["STAGEWIRE_SECRET"] = usual
        self._stack.callback(agent.session.close)
        return agent

    def agents(self, names, nodes, conf="", **flags):
        """They arrive in order, so the first is the leader and has rank 0."""
        agents = []
        for name in names:
            agents.append(self.agent(name, nodes, conf, **flags))
            until(agents[-1].session.status)
            self.await_arrival(name)
        return agents

    def process(self, host, nodes, conf="", **flags):
        """A node in a process of its own, to be killed."""
        process = subprocess.Popen([sys.executable, "-c", _DOOMED], stdin=subprocess.PIPE)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        pickle.dump((self.settings(nodes, conf, **flags), host), process.stdin)
        process.stdin.flush()
        return process

    def status(self):
        return next(iter(read_status(self.settings((2, 2)))), None)

    def await_arrival(self, host):
        def present():
            status = self.status()
            return status and host in [m.host for m in status.members + status.waiting]

        until(present)
