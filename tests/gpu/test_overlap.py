"""A stream computes while what it has sent, or is about to read, crosses the bus."""

from contextlib import closing

import numpy as np
import pytest

from stagewire.transport.gpu import lanes, overlap
from stagewire.transport.gpu.device import device_at
from stagewire.transport.gpu.lane import TO_INLET, TO_OUTLET
from tests.gpu.kits import Stall, kit
from tests.gpu.sessions import Session, streams_of
from tests.gpu.test_conformance import check, meet, recv, rehearse, send
from tests.gpu.test_loans import lanes_of
from tests.transport.peers import MIB, eventually

SIZE = 5 * MIB


@pytest.fixture(scope="module")
def staged(setup):
    with closing(Session(setup, streams_of, "staging")) as session:
        yield session


def side_of(streams, direction):
    (side,) = lanes_of(streams)._overlaps[direction, 0]._sides.values()
    return side


def full(value):
    return np.full(SIZE, value, np.uint8)


def the_sender_computes_and_overwrites_during_a_slow_transfer(streams):
    array = rehearse(streams, SIZE, 3)
    if streams.rank == 1:
        for value in 1, 2, 3:
            check(recv(streams), full(value))
        return
    stall = Stall(side_of(streams, TO_INLET))
    for value in 1, 2, 3:
        kit().fill(array, value)
        send(streams, array)
    kit().fill(array, 9)
    check(array, full(9))
    assert stall.holds
    stall.end()


def an_array_reaches_the_card_while_the_receiver_computes(streams):
    array = rehearse(streams, SIZE, 2)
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


def an_array_too_large_for_the_buffers_goes_directly(streams):
    array = rehearse(streams, SIZE, 1)
    kit().fill(array, 5)
    stalls = [Stall(side_of(streams, direction)) for direction in (TO_INLET, TO_OUTLET)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(overlap, "_LIMIT", SIZE)
        send(streams, array)
        check(recv(streams), full(5))
    for stall in stalls:
        assert stall.holds
        stall.end()


def passing_streams_leave_no_side_streams_or_buffers(streams):
    for _ in range(4):
        with kit().on(kit().new_stream()):
            rehearse(streams, SIZE, 1)
    overlaps = lanes_of(streams)._overlaps.values()
    assert [len(each._sides) for each in overlaps] == [1, 1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lanes, "_LONGEST_IDLE", 0)
        eventually(lambda: lanes_of(streams)._tick() or not any(o.pool.size for o in overlaps))
        meet(streams)


@pytest.mark.parametrize(
    "scenario",
    [
        the_sender_computes_and_overwrites_during_a_slow_transfer,
        an_array_reaches_the_card_while_the_receiver_computes,
        the_receiver_reads_only_what_has_reached_the_card,
        an_array_too_large_for_the_buffers_goes_directly,
        passing_streams_leave_no_side_streams_or_buffers,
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
