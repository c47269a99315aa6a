"""The counting protocol: short scripts, and a seeded simulation with reordering and deaths."""

import itertools
import random
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import pytest

from stagewire.rpc.ledger import Ledger, first_loan

OWNER, A, B, C, D = WORKERS = range(5)
REF = A, 0


def test_a_value_is_freed_with_its_last_loan():
    ledger = Ledger(object)
    slot = ledger.begin_creation(REF)
    ledger.grant(REF, (A, 1), B)
    ledger.release(REF, first_loan(REF))
    assert not ledger.freed
    ledger.release(REF, (A, 1))
    assert ledger.freed == [slot]
    assert ledger.find(REF) is None


def test_a_release_may_precede_its_grant_and_the_creation():
    ledger = Ledger(object)
    ledger.release(REF, (A, 1))
    ledger.grant(REF, (A, 1), B)
    ledger.release(REF, first_loan(REF))
    assert not ledger.freed
    assert [ledger.begin_creation(REF)] == ledger.freed


def test_a_dead_creator_leaves_its_unmade_slots_to_be_failed():
    ledger = Ledger(object)
    slot = ledger.find(REF)
    assert ledger.lose(A) == [slot]
    assert ledger.find((A, 1)) is None


def test_an_audit_recovers_a_lost_grant():
    ledger = Ledger(object)
    slot = ledger.begin_creation(REF)
    ledger.lose(A)
    audit = ledger.next_audit(lambda: [A, B])
    ledger.report(B, audit.number, [(REF, (A, 1))])
    assert not ledger.freed
    ledger.release(REF, (A, 1))
    assert ledger.freed == [slot]


def test_deaths_before_the_owner_knows_of_a_value_are_still_audited():
    # The RRef went A, B, C, D, and the grants of B and C were lost with them.
    ledger = Ledger(object)
    for worker in B, C:
        ledger.lose(worker)
        assert ledger.next_audit(lambda: [A, D]) is None
    ledger.begin_creation(REF)
    ledger.grant(REF, (A, 1), B)
    ledger.release(REF, first_loan(REF))
    assert ledger.next_audit(lambda: [A, D]).suspects == {B, C}


@dataclass
class Message:
    ordered: bool  # notices are handled in order; requests and replies in any
    handle: Any
    handled: bool = False


class World:
    """One owner's ledger, and workers that behave as `References` does."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.ledger = Ledger(object)
        self.live = list(WORKERS)
        self.links = defaultdict(list)
        self.numbers = defaultdict(itertools.count)
        self.loans = itertools.count(1)
        self.held = defaultdict(list)  # by worker: (ref, loan); the owner's copies have no loan
        self.made = {}
        self.seen_lost = defaultdict(set)
        self.chores = []  # a witness's threads: (worker, whether it can go on, what it does next)
        self.events = Counter()

    def send(self, sender, to, handle, ordered):
        if to in self.live:
            self.links[sender, to].append(Message(ordered, handle))

    def tell_owner(self, sender, change, *arguments):
        self.send(sender, OWNER, lambda: self.update(change, *arguments), ordered=True)

    def update(self, change, *arguments):
        result = change(*arguments)
        if audit := self.ledger.next_audit(lambda: WORKERS):
            self.events["audits"] += 1
            for witness in sorted(audit.witnesses):
                self.send(OWNER, witness, lambda w=witness: self.testify(w, audit), ordered=True)
        return result

    def testify(self, witness, audit):
        def drained():
            return audit.suspects <= self.seen_lost[witness] and all(
                message.handled for dead in audit.suspects for message in self.links[dead, witness]
            )

        def look():
            held = [
                (r, loan) for r, loan in self.held[witness] if loan and loan[0] in audit.suspects
            ]
            report = self.ledger.report, witness, audit.number, held
            self.chores.append((witness, lambda: True, lambda: self.tell_owner(witness, *report)))

        self.chores.append((witness, drained, look))

    def create(self, worker):
        if worker == OWNER and self.random.random() < 0.5:
            ref = OWNER, -next(self.loans)
            self.made[ref] = object()
            self.held[OWNER].append((ref, None))
            return
        ref = worker, next(self.numbers[worker])

        def begin():
            if slot := self.update(self.ledger.begin_creation, ref):
                self.made[ref] = slot

        self.send(worker, OWNER, begin, ordered=False)
        self.take_up(worker, ref, first_loan(ref))

    def take_up(self, worker, ref, loan):
        if worker != OWNER:
            self.held[worker].append((ref, loan))
            return
        slot = self.ledger.find(ref)
        assert slot is self.made.get(ref, slot), "freed on its way to the owner"
        if slot:
            self.made[ref] = slot
            self.held[OWNER].append((ref, None))
        self.update(self.ledger.release, ref, loan)

    def lend(self, worker):
        if not self.held[worker]:
            return
        # The newest is the likeliest to have notices still under way.
        ref, _ = self.random.choice(self.held[worker][-2:])
        loan, to = (worker, next(self.loans)), self.random.choice(WORKERS)
        if worker == OWNER:
            self.update(self.ledger.lend, ref, self.made[ref], loan, to)
        else:
            self.tell_owner(worker, self.ledger.grant, ref, loan, to)
        if to in self.seen_lost[worker] or self.random.random() < 0.05:  # the send fails
            self.tell_owner(worker, self.ledger.release, ref, loan)
        else:
            self.send(worker, to, lambda: self.take_up(to, ref, loan), ordered=False)

    def drop(self, worker):
        if held := self.held[worker]:
            ref, loan = held.pop(self.random.randrange(len(held)))
            if loan:
                self.tell_owner(worker, self.ledger.release, ref, loan)

    def die(self, worker):
        if worker == OWNER:
            return
        self.live.remove(worker)
        self.held[worker].clear()
        for other in self.live:
            link = self.links[worker, other]
            arrived = max((i + 1 for i, message in enumerate(link) if message.handled), default=0)
            cut = self.random.randint(arrived, len(link))
            self.events["lost messages"] += len(link) - cut
            del link[cut:]
            self.send(worker, other, lambda o=other: self.notice_death(o, worker), ordered=True)

    def notice_death(self, worker, dead):
        self.seen_lost[worker].add(dead)
        if worker == OWNER:
            self.update(self.ledger.lose, dead)

    def advance(self, stalled=()):
        """Let one thing happen. Returns whether anything could."""
        choices = [chore for chore in self.chores if chore[0] in self.live and chore[1]()]
        for (sender, to), link in self.links.items():
            if to in self.live and (sender, to) not in stalled:
                waiting = [message for message in link if not message.handled]
                choices += [message for message in waiting if not message.ordered]
                choices += [message for message in waiting if message.ordered][:1]
        if not choices:
            return False
        choice = self.random.choice(choices)
        if isinstance(choice, Message):
            choice.handled = True
            choice.handle()
        else:
            self.chores.remove(choice)
            choice[2]()
        self.check()
        return True

    def check(self):
        for worker in self.live:
            for ref, loan in self.held[worker]:
                if loan and ref in self.made:
                    assert self.ledger.find(ref) is self.made[ref], f"freed while {worker} holds it"

    def run(self):
        deadliness, busyness = self.random.choice([0, 1, 2]), self.random.choice([0.3, 0.6])
        actions = self.create, self.lend, self.drop, self.die
        for _ in range(3):
            stalled = {(w, OWNER) for w in WORKERS if self.random.random() < 0.4}
            for _ in range(40):
                if self.random.random() < busyness:
                    [action] = self.random.choices(actions, [2, 14, 7, deadliness])
                    action(self.random.choice(self.live))
                else:
                    self.advance(stalled)
        while self.advance():
            pass
        on_loan = {ref for held in self.held.values() for ref, loan in held if loan}
        assert len(self.ledger) <= len(on_loan), "a value outlives its holders"
        for worker in self.live:
            while self.held[worker]:
                self.drop(worker)
        while self.advance():
            pass
        assert len(self.ledger) == 0
        assert set(self.made.values()) - set(self.ledger.freed) <= {
            slot for ref, slot in self.made.items() if ref[1] < 0
        }
        self.events["several deaths"] += len(self.live) < len(WORKERS) - 1


@pytest.mark.parametrize("first", range(0, 2000, 500))
def test_a_value_lives_exactly_as_long_as_a_live_worker_holds_it(first):
    events = Counter()
    for seed in range(first, first + 500):
        world = World(seed)
        try:
            world.run()
        except AssertionError as failure:
            failure.add_note(f"seed {seed}")
            raise
        events += world.events
    assert min(events[kind] for kind in ("audits", "lost messages", "several deaths")) > 50
