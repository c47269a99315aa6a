"""What every channel must do with messages, whatever they hold."""

import random
import threading

import numpy as np
import pytest

from stagewire.errors import CallTimeoutError, ClosedError, PeerClosedError
from tests.transport.peers import KIB, MIB, PATIENCE, counts, in_thread, pair_on

NOISE = np.random.default_rng(0).integers(0, 256, 9 * MIB, dtype=np.uint8)
# Where the transport changes its method: copied pieces, carriers, direct reads, staging and pools,
# the GIL, the ring, the reader's turn, fragments, the backlog, huge pages, helper threads.
THRESHOLDS = [512, *(n * KIB for n in (4, 16, 32, 64, 128, 256, 512)), MIB, 2 * MIB, 8 * MIB]


def test_values_arrive_in_order_whatever_their_sizes(pair):
    sizes = random.Random(0).choices([0, 1, 600, 5000, 70_000, 700_000], k=300)
    for number, size in enumerate(sizes):
        pair.sender.send(1, (number, NOISE[number : number + size]))
    for number, size in enumerate(sizes):
        got, array = pair.receiver.recv(0, timeout=PATIENCE)
        assert got == number
        assert np.array_equal(array, NOISE[number : number + size])


def test_tags_are_separate_streams(pair):
    for value, tag in ("a", 1), ("b", 2**63), ("c", 1):
        pair.sender.send(1, value, tag)
    assert [pair.receiver.recv(0, tag) for tag in (2**63, 1, 1)] == ["b", "a", "c"]


def test_threads_share_a_link_in_both_directions(pair):
    sizes = [0, 3000, 40_000, 1_200_000] * 8

    def send(streams, tag):
        for size in sizes:
            streams.send(1 - streams.rank, NOISE[tag : tag + size], tag)

    def receive(streams, tag):
        for size in sizes:
            got = streams.recv(1 - streams.rank, tag, PATIENCE)
            assert np.array_equal(got, NOISE[tag : tag + size])

    ends = pair.sender, pair.receiver
    threads = [in_thread(f, end, tag) for f in (receive, send) for end in ends for tag in range(4)]
    for thread in threads:
        thread.result(PATIENCE)


@pytest.mark.parametrize("size", [8, 8 * KIB, 3 * MIB])
def test_a_value_is_captured_when_send_returns(pair, size):
    array = NOISE[:size].copy()
    pair.sender.send(1, array)
    array[:] = 0
    got = pair.receiver.recv(0)
    assert np.array_equal(got, NOISE[:size])
    got[:] = 1
    assert not array.any()


@pytest.mark.parametrize("threshold", THRESHOLDS)
def test_sizes_around_a_threshold(pair, threshold):
    # Headers come first, so a message crosses a threshold some way before its array does.
    below = range(-640, -1, 7) if threshold == 512 * KIB else range(-104, -1, 8)
    for offset in *(below if threshold < MIB else ()), -1, 0, 1:
        array = NOISE[3 : 3 + threshold + offset]
        first, last = pair.carry([array, NOISE[:5]])
        assert np.array_equal(first, array)
        assert np.array_equal(last, NOISE[:5])
    for size in threshold - 1, threshold, threshold + 1:
        assert pair.carry(NOISE[:size].tobytes()) == NOISE[:size].tobytes()


@pytest.mark.parametrize(("count", "size"), [(20_000, 0), (5000, 500), (2000, 513), (300, 4097)])
def test_many_arrays_in_one_message(pair, count, size):
    arrays = [NOISE[i : i + size] for i in range(count)]
    assert np.array_equal(pair.carry(arrays), arrays)


def test_held_arrays_are_never_reused(pair):
    held = []
    for i in range(200):
        got = pair.carry(NOISE[i : i + 40_000])
        if i % 3 == 0:
            held.append((i, got))
    assert all(np.array_equal(got, NOISE[i : i + 40_000]) for i, got in held)


def test_a_receive_that_times_out_loses_nothing(pair):
    with pytest.raises(CallTimeoutError, match="rank 0"):
        pair.receiver.recv(0, timeout=0.01)
    assert pair.carry("late") == "late"


def test_a_value_that_cannot_be_sent_leaves_the_link_healthy(pair):
    before = counts(pair.sender, 1)["bytes_sent"]
    for value in (i for i in ()), threading.Lock():
        with pytest.raises(TypeError, match="cannot pickle"):
            pair.sender.send(1, [NOISE, value])
    assert counts(pair.sender, 1)["bytes_sent"] == before
    assert pair.carry(1) == 1


def test_both_sides_send_more_than_any_buffer_before_they_receive(pair):
    def exchange(streams):
        streams.send(1 - streams.rank, np.full(48 * MIB, streams.rank + 1, np.uint8))
        got = streams.recv(1 - streams.rank, timeout=PATIENCE)
        return got.min(), got.max()

    threads = [in_thread(exchange, end) for end in (pair.sender, pair.receiver)]
    assert [thread.result(PATIENCE) for thread in threads] == [(2, 2), (1, 1)]


def test_what_was_sent_before_leaving_arrives_and_then_the_reason(route):
    with pair_on(route) as pair:
        waiting = in_thread(pair.receiver.recv, 0, 7)
        for i in range(50):
            pair.sender.send(1, NOISE[i : i + 60_000])
        pair.sender.close("the work is done")
        with pytest.raises(PeerClosedError, match="rank 0 has left: the work is done"):
            waiting.result(PATIENCE)
        got = [pair.receiver.recv(0) for _ in range(50)]
        with pytest.raises(PeerClosedError):
            pair.receiver.send(0, None)
        with pytest.raises(ClosedError):
            pair.sender.send(1, None)
    assert all(np.array_equal(array, NOISE[i : i + 60_000]) for i, array in enumerate(got))


def test_closing_ends_the_waits_of_other_threads(route):
    with pair_on(route) as pair:
        waits = [in_thread(pair.receiver.recv, 0, tag) for tag in range(1, 4)]
        pair.carry(None)
        pair.receiver.close()
        assert all(isinstance(wait.exception(PATIENCE), ClosedError) for wait in waits)


def test_heartbeats_keep_an_idle_link_alive(route):
    with pair_on(route, peer_timeout=0.2) as pair:
        with pytest.raises(CallTimeoutError):
            pair.receiver.recv(0, timeout=0.5)
        assert pair.carry("still here") == "still here"
