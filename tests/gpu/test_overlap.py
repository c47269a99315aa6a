"""A stream computes while what it has sent, or is about to read, crosses the bus."""

import sys
from contextlib import closing
from unittest import mock

import numpy as np
import pytest

from stagewire.transport.gpu import lanes, overlap
from stagewire.transport.gpu.device import device_at
from stagewire.transport.gpu.lane import TO_INLET, TO_OUTLET
from stagewire.transport.gpu.libraries import named
from stagewire.transport.gpu.pool import slot_size
from tests.gpu import stand_in as fake
from tests.gpu.kits import Stall, kit
from tests.gpu.sessions import Session, await_teardown, streams_of
from tests.gpu.test_conformance import NOISE, check, meet, recv, rehearse, send
from tests.gpu.test_loans import lanes_of
from tests.jobs import results
from tests.transport.peers import MIB, eventually

SIZE = 5 * MIB


@pytest.fixture(scope="module")
def staged(setup):
    with closing(Session(setup, streams_of, "staging")) as session:
        yield session


def side_of(streams, direction):
    (side,) = lanes_of(streams)._overlaps[direction, 0]._sides
    return side.stream


def buffer_bytes(streams):
    sides = (side for each in lanes_of(streams)._overlaps.values() for side in each._sides)
    return sum(buffer.size for side in sides for buffer in side._buffers)


def warm_up(streams, count):
    """The channel's buffers, too, have had `count` arrays in flight at once."""
    array = rehearse(streams, SIZE, count)
    with kit().stalled():
        for _ in range(count):
            send(streams, array)
    with kit().stalled():
        got = [recv(streams) for _ in range(count)]
    kit().host(got[-1])
    meet(streams)
    return array


def full(value):
    return np.full(SIZE, value, np.uint8)


def the_sender_computes_and_overwrites_during_a_slow_transfer(streams):
    array = warm_up(streams, 2)
    if streams.rank == 1:
        for value in 1, 2:
            check(recv(streams), full(value))
        return
    stall = Stall(side_of(streams, TO_INLET))
    for value in 1, 2:
        kit().fill(array, value)
        send(streams, array)
    kit().fill(array, 9)
    check(array, full(9))
    assert stall.holds
    stall.end()


def an_array_reaches_the_card_while_the_receiver_computes(streams):
    array = warm_up(streams, 2)
    if streams.rank == 0:
        for value in 1, 2:
            kit().fill(array, value)
            send(streams, array)
        return
    side, device = side_of(streams, TO_OUTLET), device_at(0)
    with kit().stalled() as stall:
        got = [recv(streams), recv(streams)]
        with device:
            device.finish(side)
        assert stall.holds
    for value, array in enumerate(got, 1):
        check(array, full(value))


def the_receiver_reads_only_what_has_reached_the_card(streams):
    array = rehearse(streams, SIZE, 1)
    if streams.rank == 0:
        kit().fill(array, 4)
        return send(streams, array)
    stall = Stall(side_of(streams, TO_OUTLET))
    got = recv(streams)
    stall.end_soon()
    return check(got, full(4))


def two_buffers_serve_hosts_that_run_far_ahead(streams):
    array = warm_up(streams, 6)
    before = buffer_bytes(streams)
    if streams.rank == 0:
        stall = Stall(side_of(streams, TO_INLET))
        for value in range(6):
            kit().fill(array, value)
            send(streams, array)
        stall.end_soon()
    else:
        with kit().stalled():
            got = [recv(streams) for _ in range(6)]
        for value, array in enumerate(got):
            check(array, full(value))
    assert buffer_bytes(streams) == before == 4 * slot_size(SIZE)


def a_stalled_caller_takes_no_side_stream_that_another_is_about_to_use(streams):
    if streams.rank == 1:
        return
    each, other = overlap.Overlap(device_at(0)), kit().new_stream()
    array, handle = kit().array(full(0)), named(kit().name).handle_of(other)
    _, pieces, _ = named(kit().name).describe([array])
    with closing(each), each.sending(pieces, 0) as (_, first):
        with device_at(0):
            device_at(0).finish(first)
        with each.sending(pieces, handle) as (_, second):
            assert first != second


def passing_streams_leave_no_side_streams_or_buffers(streams):
    for _ in range(4):
        with kit().on(kit().new_stream()):
            rehearse(streams, SIZE, 1)
    overlaps = lanes_of(streams)._overlaps.values()
    assert [len(each._sides) for each in overlaps] == [1, 1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lanes, "_LONGEST_IDLE", 0)
        eventually(lambda: lanes_of(streams)._tick() or not buffer_bytes(streams))
        meet(streams)


def an_interrupted_receive_gives_up_its_chunks(streams):
    array = rehearse(streams, SIZE, 1)
    if streams.rank == 0:
        return send(streams, array)
    (inlet,) = lanes_of(streams).inlets.values()
    with (
        mock.patch.object(overlap._Side, "begin", side_effect=KeyboardInterrupt),
        mock.patch.object(inlet, "_drain", wraps=inlet._drain) as drain,
        pytest.raises(KeyboardInterrupt),
    ):
        recv(streams)
    return drain.assert_called_once_with(mock.ANY, 3)


@pytest.mark.parametrize(
    "scenario",
    [
        the_sender_computes_and_overwrites_during_a_slow_transfer,
        an_array_reaches_the_card_while_the_receiver_computes,
        the_receiver_reads_only_what_has_reached_the_card,
        two_buffers_serve_hosts_that_run_far_ahead,
        a_stalled_caller_takes_no_side_stream_that_another_is_about_to_use,
        passing_streams_leave_no_side_streams_or_buffers,
        an_interrupted_receive_gives_up_its_chunks,
    ],
)
def test_through_the_host(staged, scenario):
    staged.run(scenario)


def nothing_is_copied_aside(streams):
    rehearse(streams, SIZE, 1)
    assert not lanes_of(streams)._overlaps


def test_ipc_takes_a_side_stream_only_between_two_cards(setup, apart):
    overlapping = the_sender_computes_and_overwrites_during_a_slow_transfer
    with closing(Session(setup, streams_of, "ipc", apart)) as session:
        session.run(overlapping if apart else nothing_is_copied_aside)


def receive_two(rank):
    with streams_of(rank) as streams:
        if rank == 0:
            for value in range(2):
                send(streams, kit().array(full(value)))
            return recv(streams)
        got = [recv(streams), recv(streams)]
        for value, array in enumerate(got):
            check(array, full(value))
        send(streams, None)
        return buffer_bytes(streams)


def test_a_card_that_is_nearly_full_keeps_its_memory_for_the_arrays(job, stand_in):
    limits = {}, {"STAND_IN_MEMORY": str(3 * SIZE)}
    ranks = [stand_in.start(job, receive_two, r, channels="staging", env=limits[r]) for r in (0, 1)]
    assert results(ranks)[1] == 0


def test_a_driver_that_refuses_loses_no_array(job, stand_in):
    failing = {"STAND_IN_FAIL": "cuMemGetInfo_v2"}
    assert results(stand_in.start_both(job, receive_two, channels="staging", env=failing))[1] == 0


def grow_and_close(rank):
    with streams_of(rank) as streams:
        for size in MIB, MIB, SIZE, MIB, SIZE:
            send(streams, kit().array(NOISE[:size]))
            check(recv(streams), NOISE[:size])
        assert buffer_bytes(streams) == 2 * (slot_size(SIZE) + MIB)
    await_teardown()
    of_cupy = sum(size * len(blocks) for (_, _, size), blocks in sys.modules["cupy"]._free.items())
    return (fake.counter("device_bytes") - of_cupy) // MIB, fake.counter("events")


def test_buffers_grow_with_the_arrays_and_go_with_the_streams(job, stand_in):
    assert results(stand_in.start_both(job, grow_and_close, channels="staging")) == [(0, 0)] * 2
