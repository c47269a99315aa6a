"""Received tensors last as long as they are held, and all other memory goes back."""

import gc
import mmap
import threading

import numpy as np
import pytest

from stagewire._native import pool_use
from stagewire.errors import PeerClosedError, PeerDiedError
from tests.transport.peers import (
    KIB,
    MIB,
    PATIENCE,
    address_of,
    descriptors,
    eventually,
    join,
    mappings,
    memory,
    pair_on,
    shared_bytes,
)

SIZES = [10, 5000, 40_000, 3 * MIB]


def send_and_wait(sizes):
    streams = join(1)
    streams.send(0, [np.full(size, 7, np.uint8) for size in sizes])
    streams.recv(0)
    streams.close()


@pytest.mark.parametrize("killed", [True, False], ids=["killed", "closed"])
def test_tensors_outlive_their_sender_and_their_link(job, channel, killed):
    sender = job.start(send_and_wait, SIZES)
    streams = join(0, 2, address_of(job))
    held = streams.recv(1)
    sender.kill() if killed else streams.send(1, None)
    with pytest.raises(PeerDiedError if killed else PeerClosedError):
        streams.recv(1, timeout=PATIENCE)
    sender.exit_code()
    streams.close()
    del streams
    for array in held:
        array += 1
    assert all((array == 8).all() for array in held)


def hold(route, rounds, count, size):
    with pair_on(route) as pair:
        before = len(descriptors()), mappings()
        held = []
        for number in range(rounds):
            held += pair.carry(list(np.full((count, size), number, np.uint8)))
        added = len(descriptors()) - before[0], mappings() - before[1]
        assert pair.carry(np.ones(MIB)).all()
    assert all(array[0] == array[-1] == i // count for i, array in enumerate(held))
    return added


@pytest.mark.parametrize(
    ("route", "rounds", "count", "size"),
    [("shm", 100, 10_000, 4), ("shm", 70, 1000, mmap.PAGESIZE), ("tcp4", 70, 1000, mmap.PAGESIZE)],
)
@pytest.mark.unsanitized
def test_hoarding_exhausts_no_descriptors_or_mappings(job, route, rounds, count, size):
    more_descriptors, more_mappings = job.start(hold, route, rounds, count, size).result()
    assert more_descriptors == 0
    assert more_mappings < 500


def keep_every_other():
    before, held = mappings(), []
    with pair_on("tcp4") as pair:
        for _ in range(16):
            held += pair.carry(list(np.zeros((1000, 32 * KIB), np.uint8)))
    del held[::2]
    return mappings() - before


@pytest.mark.unsanitized
def test_a_hoard_with_gaps_does_not_take_a_mapping_for_each_tensor(job):
    assert job.start(keep_every_other).result() < 5000


def in_use():
    return memory("RssAnon") + shared_bytes()


def reuse_then_idle(route):
    array = np.ones(32 * MIB, np.uint8)
    with pair_on(route) as pair:
        before = in_use()
        for size in range(24 * MIB, 32 * MIB, MIB // 4):
            pair.carry(array[:size])
        busy = in_use() - before
        eventually(lambda: in_use() - before < 8 * MIB)
        assert pool_use() == {"cached_bytes": 0, "shared_tensors": 0}
        assert pair.carry(array).all()
        return busy


@pytest.mark.unsanitized
def test_pools_reuse_blocks_and_give_them_back_when_idle(job):
    # Side by side, since the pools wait for five seconds.
    for process in [job.start(reuse_then_idle, route) for route in ("shm", "tcp4")]:
        assert process.result() < 6 * 32 * MIB


def free_more_than_the_pools_keep():
    with pair_on("shm") as pair:
        array = np.zeros(720 * MIB, np.uint8)
        held = [pair.carry(array) for _ in range(3)]
        del held
        pair.carry(array[:5000])
        return pool_use()["cached_bytes"], shared_bytes()


@pytest.mark.unsanitized
def test_pools_keep_at_most_two_gibibytes(job):
    assert max(job.start(free_more_than_the_pools_keep).result()) <= 2048 * MIB


def peak_of_one_transfer(rank, size):
    streams = join(rank)
    array = np.ones(size if rank else 0, np.uint8)
    before = memory("VmRSS")
    if rank:
        streams.send(0, {"pickled": {1}, "array": array})
        streams.recv(0)
    else:
        assert streams.recv(1)["array"].min() == 1
        streams.send(1, None)
    streams.close()
    return memory("VmHWM") - before


@pytest.mark.unsanitized
def test_a_transfer_costs_each_side_at_most_one_copy(job, channel):
    assert max(job.run(peak_of_one_transfer, 2, 128 * MIB)) < 150 * MIB


def hold_until_killed():
    streams = join(1)
    held = streams.recv(0)
    streams.send(0, len(held))
    streams.recv(0)


def test_what_a_dead_receiver_held_is_freed_while_the_sender_goes_on(job):
    receiver = job.start(hold_until_killed)
    streams = join(0, 2, address_of(job))
    before = shared_bytes(), memory("RssShmem")
    streams.send(1, np.ones(64 * MIB, np.uint8))
    streams.recv(1)
    assert shared_bytes() - before[0] >= 64 * MIB
    receiver.kill()
    eventually(lambda: shared_bytes() - before[0] < MIB and memory("RssShmem") - before[1] < MIB)
    streams.close()


def open_and_close(route):
    def census():
        gc.collect()
        with open("/proc/self/maps") as maps:
            return len(descriptors()), threading.active_count(), maps.read().count("memfd:")

    before, closed = census(), []
    for _ in range(10):
        with pair_on(route) as pair:
            pair.carry(np.ones(100_000))
            pair.sender.send(1, np.ones(100_000))  # never received
        closed.append(pair)
    # A closed group that is still referred to keeps its endpoint's two descriptors.
    eventually(lambda: census() == (before[0] + 2 * 2 * len(closed), *before[1:]))
    closed.clear()
    del pair
    eventually(lambda: census() == before)
    return pool_use()


def test_closing_leaves_nothing_behind(job, route):
    assert job.start(open_and_close, route).result() == {"cached_bytes": 0, "shared_tensors": 0}
