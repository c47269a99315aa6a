"""What every GPU channel must do. Both ranks run each scenario; rank 0 mostly sends."""

import random
from contextlib import closing

import numpy as np
import pytest

from stagewire.errors import CallTimeoutError
from tests.gpu.kits import kit
from tests.gpu.sessions import Session, streams_of
from tests.transport.peers import KIB, MIB, PATIENCE, in_thread

NOISE = np.random.default_rng(0).integers(0, 256, 7 * MIB, dtype=np.uint8)


@pytest.fixture(scope="module")
def session(setup, gpu_channel, apart):
    with closing(Session(setup, streams_of, gpu_channel, apart)) as session:
        yield session


def send(streams, value, tag=0):
    streams.send(1 - streams.rank, value, tag)


def recv(streams, tag=0):
    return streams.recv(1 - streams.rank, tag, PATIENCE)


def meet(streams):
    send(streams, None, 99)
    recv(streams, 99)


def check(array, expected):
    assert kit().device_of(array) == 0
    got = kit().host(array)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    assert np.array_equal(got, expected)


def names_its_channel(streams, channel):
    name, reason = streams.gpu_channel(1 - streams.rank)
    assert name == channel, reason
    assert ("no ipc: STAGEWIRE_CHANNELS excludes it" in reason) == (channel != "ipc")


def test_the_chosen_channel_can_be_queried(session, gpu_channel):
    session.run(names_its_channel, gpu_channel)


def values_arrive_in_order_whatever_their_sizes(streams):
    # Around the largest ticket, the largest gathered copy, a chunk, and a slot of an odd size.
    edges = [edge + step for edge in (64 * KIB, 256 * KIB, 2 * MIB, 6 * MIB) for step in (-1, 0, 1)]
    sizes = [0, 1, 600, *edges]
    random.Random(0).shuffle(sizes)
    for number, size in enumerate(sizes):
        if streams.rank == 0:
            send(streams, (number, kit().array(NOISE[number : number + size])))
        else:
            got, array = recv(streams)
            assert got == number
            check(array, NOISE[number : number + size])


def one_message_holds_many_arrays_of_any_kind(streams):
    hosts = [NOISE[i : 3 * i] for i in range(170)]
    hosts += NOISE[: 3 * MIB], NOISE[:800].view(np.int64), np.array(1.5, np.float16)
    hosts += NOISE[:9] > 99, np.ones((2, 0, 3), np.float32), np.ones((2, 3), np.complex64)
    if streams.rank == 0:
        arrays = [kit().array(host) for host in hosts]
        value = {"all": arrays, "again": arrays[5], "cpu": NOISE[:9]}
        send(streams, value)
        send(streams, (range(3), value))  # which has to be pickled
        return
    for value in recv(streams), recv(streams)[1]:
        for array, host in zip(value["all"], hosts, strict=True):
            check(array, host)
        assert value["again"] is value["all"][5]
        assert np.array_equal(value["cpu"], NOISE[:9])


def views_send_what_they_show(streams):
    def views(matrix):
        return [matrix.T, matrix[3:], matrix[:, 1::3], matrix[5], matrix.T[1:]]

    host = NOISE[: 41 * 33].reshape(41, 33)
    if streams.rank == 0:
        return send(streams, views(kit().array(host)))
    for array, expected in zip(recv(streams), views(host), strict=True):
        check(array, expected)
    return None


def both_sides_send_before_they_receive(streams):
    ours, theirs = (NOISE[rank : rank + 3 * MIB] for rank in (streams.rank, 1 - streams.rank))
    array = kit().array(ours)
    for _ in range(4):
        send(streams, array)
    for _ in range(4):
        check(recv(streams), theirs)


def threads_share_a_lane_in_both_directions(streams):
    def exchange(tag):
        with kit().on(kit().new_stream()):
            for size in [10, 70_000, 300_000] * 2:
                send(streams, kit().array(NOISE[tag : tag + size]), tag)
                check(recv(streams, tag), NOISE[tag : tag + size])

    for thread in [in_thread(exchange, tag) for tag in range(3)]:
        thread.result(PATIENCE)


def held_arrays_are_never_reused(streams):
    held = []
    for i in range(40):
        if streams.rank == 0:
            send(streams, kit().array(NOISE[i : i + 5000]))
        else:
            held.append(recv(streams))
    for i, array in enumerate(held):
        check(array, NOISE[i : i + 5000])


def a_receive_that_times_out_loses_nothing(streams):
    with pytest.raises(CallTimeoutError):
        streams.recv(1 - streams.rank, timeout=0.01)
    meet(streams)
    send(streams, kit().array(NOISE[:9]))
    check(recv(streams), NOISE[:9])


@pytest.mark.parametrize(
    "scenario",
    [
        values_arrive_in_order_whatever_their_sizes,
        one_message_holds_many_arrays_of_any_kind,
        views_send_what_they_show,
        both_sides_send_before_they_receive,
        threads_share_a_lane_in_both_directions,
        held_arrays_are_never_reused,
        a_receive_that_times_out_loses_nothing,
    ],
)
def test_that(session, scenario):
    session.run(scenario)


# Races. Each scenario first runs unstalled, so that its kernels are loaded and its buffers exist.


def rehearse(streams, size, count):
    """Leaves room for `count` arrays in flight, and as many free blocks on the current stream."""
    arrays = [kit().array(np.zeros(size, np.uint8)) for _ in range(count)]
    for value in 1, 0:  # CuPy needs no kernel for a zero
        kit().fill(arrays[0], value)
    for array in arrays:
        send(streams, array)
    meet(streams)
    for array in [recv(streams) for _ in arrays]:
        kit().host(array)
    meet(streams)
    return arrays[0]


def a_send_follows_the_senders_stream_and_captures_its_array(streams, size, channel):
    with kit().on(kit().new_stream()):
        array = rehearse(streams, size, 2)
        if streams.rank == 0:
            with kit().stalled() as stall:
                kit().fill(array, 7)
                send(streams, array)
                kit().fill(array, 9)
                if channel == "ipc":
                    recv(streams, 1)  # the receiver's host has not waited either
                assert stall.holds
                stall.end_soon()
                recv(streams)
        else:
            got = recv(streams)
            if channel == "ipc":
                send(streams, None, 1)
            check(got, np.full(size, 7, np.uint8))
            send(streams, None)


def a_buffer_is_not_reused_while_the_receivers_stream_reads_it(streams, size, channel):
    with kit().on(kit().new_stream()):
        array = rehearse(streams, size, 4)
        if streams.rank == 0:
            for value in range(4):
                kit().fill(array, value)
                send(streams, array)
                recv(streams)
            return
        with kit().stalled() as stall:
            got = []
            for _ in range(4):
                got.append(recv(streams))
                send(streams, None)
            assert stall.holds
        for value, array in enumerate(got):
            check(array, np.full(size, value, np.uint8))


def a_stalled_stream_holds_up_no_other(streams, size, channel):
    slow, fast = kit().new_stream(), kit().new_stream()
    with kit().on(slow):
        late = rehearse(streams, size, 2)
    with kit().on(fast):
        early = rehearse(streams, size, 2)
    if streams.rank == 0:
        with kit().on(slow), kit().stalled() as stall:
            send(streams, late, 1)
            with kit().on(fast):
                send(streams, early, 2)
                recv(streams)
            assert stall.holds
    else:
        with kit().on(fast):
            check(recv(streams, 2), np.zeros(size, np.uint8))
            send(streams, None)
            check(recv(streams, 1), np.zeros(size, np.uint8))
    meet(streams)


@pytest.mark.parametrize("size", [100, 3 * MIB])
@pytest.mark.parametrize(
    "scenario",
    [
        a_send_follows_the_senders_stream_and_captures_its_array,
        a_buffer_is_not_reused_while_the_receivers_stream_reads_it,
        a_stalled_stream_holds_up_no_other,
    ],
)
def test_under_a_stall(session, gpu_channel, scenario, size):
    session.run(scenario, size, gpu_channel)
