"""Large arrays, which stay in the buffer that they arrived in."""

from contextlib import closing

import numpy as np
import pytest

from stagewire.errors import DeviceError
from stagewire.transport.gpu import ipc, lanes
from stagewire.transport.gpu.device import Device
from stagewire.transport.gpu.lane import SMALLEST_LOAN
from stagewire.transport.gpu.libraries import named
from tests.gpu import stand_in as fake
from tests.gpu.kits import Stall, kit
from tests.gpu.sessions import Session, await_teardown, streams_of
from tests.gpu.test_conformance import NOISE, check, meet, recv, send
from tests.gpu.test_faults import die
from tests.jobs import results
from tests.transport.peers import eventually

SIZE = SMALLEST_LOAN


@pytest.fixture(scope="module")
def session(setup):
    with closing(Session(setup, streams_of, "")) as session:
        yield session


def lanes_of(streams):
    (only,) = streams._group.gpus._lanes.values()
    return only


def is_lent(streams, array):
    (inlet,) = lanes_of(streams).inlets.values()
    return kit().address_of(array) in {b.address for b in inlet._segments.values()}


def pass_one(streams, start):
    """Rank 0 goes on only once rank 1 has it."""
    array = None
    if streams.rank == 0:
        send(streams, kit().array(NOISE[start : start + SIZE]))
    else:
        array = recv(streams)
    meet(streams)
    return array


def large_arrays_keep_their_layouts_and_places(streams):
    def views(matrix):
        return [matrix[0], matrix.T, matrix[:, 1:], matrix[:0], matrix]

    host = NOISE[: 2100 * 2400].view(np.int16).reshape(2100, 1200)
    if streams.rank == 0:
        return send(streams, views(kit().array(host)))
    arrays = recv(streams)
    for array, expected in zip(arrays, views(host), strict=True):
        check(array, expected)
    assert [is_lent(streams, array) for array in arrays] == [False, True, True, False, True]
    return None


def a_view_keeps_its_buffer_and_the_others_go_round(streams):
    first = pass_one(streams, 0)
    view = first[5:] if streams.rank else None
    del first
    for start in range(1, 20):
        if (array := pass_one(streams, start)) is not None:
            assert is_lent(streams, array)
            check(array, NOISE[start : start + SIZE])
        del array
    if streams.rank:
        check(view, NOISE[5:SIZE])
    else:
        assert len(lanes_of(streams).choose(0, 0)[0]._pool._by_size[SIZE]) <= 6


def a_buffer_is_not_reused_while_any_stream_reads_it(streams):
    """Nothing tells the allocator about the side stream."""
    side = kit().new_stream()
    with kit().on(side):
        kit().host(kit().copy(kit().array(NOISE[:SIZE])))
    spare = [pass_one(streams, 0) for _ in range(8)]  # so that nothing is allocated in the stall
    del spare
    for _ in range(3):
        pass_one(streams, 0)
    array = pass_one(streams, 1)
    if streams.rank == 0:
        for start in range(2, 7):
            pass_one(streams, start)
        return
    check(array, NOISE[1 : 1 + SIZE])
    default = named(kit().name).current_stream(0)
    with kit().on(side):
        with kit().stalled() as stall:
            late = kit().copy(array)
            del array
            with kit().on(default):
                for start in range(2, 7):
                    check(pass_one(streams, start), NOISE[start : start + SIZE])
            assert stall.holds
        check(late, NOISE[1 : 1 + SIZE])


def arrays_past_the_limit_are_copied_out(streams):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ipc, "LOANS_LIMIT", 3 * SIZE)
        held = [pass_one(streams, start) for start in range(8)]
    for start, array in enumerate(held) if streams.rank else ():
        check(array, NOISE[start : start + SIZE])
    assert not streams.rank or 1 <= sum(is_lent(streams, array) for array in held) <= 3


def an_event_that_is_refused_loses_no_buffer(streams):
    """As when another thread is capturing a graph."""

    def refuse(device):
        raise DeviceError("refused")

    if pass_one(streams, 0) is not None:
        (inlet,) = lanes_of(streams).inlets.values()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Device, "mark_all_streams", refuse)
            with pytest.raises(DeviceError):
                inlet._reclaim()
        eventually(lambda: inlet._reclaim() or not inlet._loans.size)


def an_idle_lane_frees_the_buffers_of_dropped_arrays(streams):
    kept, _ = pass_one(streams, 0), [pass_one(streams, 1) is None for _ in range(3)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lanes, "_LONGEST_IDLE", 0)
        if streams.rank == 0:
            pool = lanes_of(streams).choose(0, 0)[0]._pool
            eventually(lambda: lanes_of(streams)._tick() or pool.size == SIZE)
        else:
            (inlet,) = lanes_of(streams).inlets.values()
            eventually(lambda: lanes_of(streams)._tick() or len(inlet._segments) == 1)
            check(kept, NOISE[:SIZE])
        meet(streams)


@pytest.mark.parametrize(
    "scenario",
    [
        large_arrays_keep_their_layouts_and_places,
        a_view_keeps_its_buffer_and_the_others_go_round,
        a_buffer_is_not_reused_while_any_stream_reads_it,
        arrays_past_the_limit_are_copied_out,
        an_event_that_is_refused_loses_no_buffer,
        an_idle_lane_frees_the_buffers_of_dropped_arrays,
    ],
)
def test_that(session, scenario):
    session.run(scenario)


def count_copies(rank):
    with streams_of(rank) as streams:
        pass_one(streams, 0)
        before = fake.counter("copies")
        pass_one(streams, 1)
        return fake.counter("copies") - before


@pytest.mark.parametrize(("lacking", "copies"), [("", [1, 0]), ("cuCtxRecordEvent", [1, 1])])
def test_there_is_one_copy_in_all_unless_the_driver_is_old(job, stand_in, lacking, copies):
    assert results(stand_in.start_both(job, count_copies, env={"STAND_IN_FAIL": lacking})) == copies


def outlive(rank, killed, counted):
    with streams_of(rank) as streams:
        array = pass_one(streams, 3)
        if rank:
            check(array, NOISE[3 : 3 + SIZE])
        meet(streams)
        if rank == 0:
            return die() if killed else None
        eventually(streams._link(0).failure)
    await_teardown()
    check(array, NOISE[3 : 3 + SIZE])
    if counted:
        before = fake.counter("device_bytes")
        del array
        eventually(lambda: fake.counter("device_bytes") == before - SIZE)
    return None


@pytest.mark.parametrize("killed", [False, True])
def test_an_array_outlives_its_sender_and_its_lane(job, setup, killed):
    setup.start_both(job, outlive, killed, bool(setup.library))[1].result()


def close_ahead_of_the_stream(rank):
    with streams_of(rank) as streams:
        array = kit().array(NOISE[:SIZE])
        streams.gpu_channel(1 - rank)
        meet(streams)
        stall = Stall(0)
        if rank == 0:
            send(streams, array)
            meet(streams)
            return stall.end()
        array = recv(streams)
        meet(streams)
        eventually(streams._link(0).failure)
        stall.end_soon()
    return check(array, NOISE[:SIZE])


def test_a_lane_keeps_its_counters_until_no_stream_waits_on_them(job, stand_in):
    results(stand_in.start_both(job, close_ahead_of_the_stream))
