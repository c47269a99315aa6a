"""Across fork, received tensors are private memory, and links stay the parent's."""

import mmap
import os
import signal
import socket
import traceback
import warnings
from contextlib import closing

import numpy as np
import pytest

from stagewire._native import pool_use
from stagewire.errors import ClosedError, PeerDiedError
from tests.transport.peers import (
    MIB,
    PATIENCE,
    address_of,
    eventually,
    in_thread,
    join,
    mappings,
    pair_on,
)

SIZES = [10, 5000, 40_000, MIB]


class Child:
    """Runs `function` in a forked child once it is told to. Needs no descriptor to be told."""

    def __init__(self, function, first=lambda: None):
        self._flags = mmap.mmap(-1, 2)
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self.pid = os.fork()
        if self.pid:
            eventually(lambda: self._flags[0])
            return
        try:
            first()
            self._flags[0] = 1
            eventually(lambda: self._flags[0] == 2)
            function()
            self._flags[1] = 1
        except BaseException:
            traceback.print_exc()
            self._flags[1] = 2
        os._exit(0)

    def succeeds(self):
        self._flags[0] = 2
        return eventually(lambda: self._flags[1]) == 1


def filled(value):
    return [np.full(size, value, np.uint8) for size in SIZES]


def expect(arrays, value):
    assert all((array == value).all() for array in arrays)


def fill(arrays, value):
    for array in arrays:
        array[:] = value


def write_on_both_sides(route):
    with pair_on(route) as pair:
        for_parent, for_child = pair.carry((filled(1), filled(1)))
        child = Child(lambda: (expect(for_parent, 1), fill(for_child, 3), expect(for_child, 3)))
        fill(for_parent, 2)
        later = Child(lambda: expect(for_parent, 2))
        fill(for_parent, 4)
        assert child.succeeds()
        assert later.succeeds()
        expect(for_parent, 4)
        expect(for_child, 1)


def test_writes_are_private_both_ways(job, route):
    job.start(write_on_both_sides, route).result()


def orphan():
    if os.fork():
        os._exit(0)


FIRST_STEPS = {
    "child": lambda: None,
    "grandchild": orphan,
    "no descriptors": lambda: os.closerange(3, 65536),
}


def reuse_while_a_child_lives(route, first_step):
    with pair_on(route) as pair:
        held = pair.carry(filled(1))
        child = Child(lambda: expect(held, 1), FIRST_STEPS[first_step])
        if first_step == "grandchild":
            os.waitpid(child.pid, 0)
        fill(held[:2], 5)
        held.clear()
        for _ in range(3):
            expect(pair.carry(filled(2)), 2)
        assert child.succeeds()
        eventually(lambda: pool_use()["shared_tensors"] == 0)
        # The blocks are shared again, without the pages that were written while they were not.
        expect(pair.carry(filled(3)), 3)


@pytest.mark.parametrize("first_step", FIRST_STEPS)
@pytest.mark.parametrize("route", ["shm", "tcp4"])
def test_a_block_is_reused_only_after_the_child_has_gone(job, route, first_step):
    job.start(reuse_while_a_child_lives, route, first_step).result()


def close_while_a_child_lives(route):
    with pair_on(route) as pair:
        held = pair.carry(filled(1))
        child = Child(lambda: expect(held, 1))
    held.clear()
    del pair
    assert child.succeeds()


def test_a_child_keeps_its_tensors_when_the_parent_closes(job, route):
    job.start(close_while_a_child_lives, route).result()


def misuse_in_a_child(route):
    with pair_on(route) as pair:
        held = pair.carry(filled(1))

        def misuse():
            held.clear()
            with pytest.raises(ClosedError, match="forked child"):
                pair.sender.send(1, None)
            pair.sender.close()
            with pair_on(route) as its_own:
                expect(its_own.carry(filled(2)), 2)

        assert Child(misuse).succeeds()
        expect(pair.carry(filled(3)), 3)
        expect(held, 1)


def test_a_child_cannot_disturb_its_parents_links_but_may_make_its_own(job, route):
    job.start(misuse_in_a_child, route).result()


def fork_with_a_hoard():
    with pair_on("shm") as pair:
        held = []
        for _ in range(35):
            held += pair.carry(list(np.ones((2000, mmap.PAGESIZE), np.uint8)))[::2]
        child = Child(lambda: expect(held[::50], 1))
        assert mappings() < 40_000
        fill(held[::50], 2)
        assert child.succeeds()
        held.clear()
        eventually(lambda: pool_use()["shared_tensors"] == 0)
        assert mappings() < 5000


@pytest.mark.unsanitized
def test_forking_with_a_hoard_stays_within_the_limit_on_mappings(job):
    job.start(fork_with_a_hoard).result()


def fork_amid_traffic(route):
    with pair_on(route) as pair:
        latest, done = [pair.carry(filled(0))], []

        def traffic():
            while not done:
                value = (int(latest[0][0][0]) + 1) % 256
                latest[0] = pair.carry(filled(value))
                expect(latest[0], value)

        thread = in_thread(traffic)
        for _ in range(8):
            assert Child(lambda: expect(latest[0], latest[0][0][0])).succeeds()
        done.append(True)
        thread.result(PATIENCE)


@pytest.mark.parametrize("route", ["shm", "tcp4"])
def test_forking_while_tensors_come_and_go(job, route):
    job.start(fork_amid_traffic, route).result()


def die_before_a_child(port):
    streams = join(1)
    held = streams.recv(0)
    if os.fork():
        os.kill(os.getpid(), signal.SIGKILL)
    with socket.create_connection(("127.0.0.1", port), PATIENCE) as test:
        test.recv(1)
        test.send(bytes([all((array == 1).all() for array in held)]))
    os._exit(0)


def test_a_child_keeps_its_dead_parents_tensors_but_not_its_links(job, channel):
    with socket.create_server(("127.0.0.1", 0)) as server:
        job.start(die_before_a_child, server.getsockname()[1])
        with closing(join(0, 2, address_of(job))) as streams:
            streams.send(1, filled(1))
            with pytest.raises(PeerDiedError):
                streams.recv(1, timeout=PATIENCE)
        with server.accept()[0] as child:
            child.send(b"?")
            assert child.recv(1) == b"\1"
