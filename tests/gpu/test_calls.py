"""GPU arrays in calls, futures and RRefs, on every channel. Worker w0 runs each scenario."""

import gc
import threading
from contextlib import closing

import numpy as np
import pytest

from stagewire import rpc
from stagewire.errors import CallTimeoutError
from stagewire.rpc import current
from stagewire.transport.gpu.libraries import named
from tests.gpu.kits import Stall, kit
from tests.gpu.sessions import Session, rpc_of
from tests.transport.peers import MIB, PATIENCE, eventually

SIZE = 100_000
_stalls = []
_gate = threading.Event()


@pytest.fixture(scope="module")
def session(setup, gpu_channel):
    with closing(Session(setup, rpc_of, gpu_channel)) as session:
        yield session


def on(function, *args, **options):
    return rpc.rpc_sync("w1", function, args, **options)


def full(value, size=SIZE):
    return kit().array(np.full(size, value, np.float32))


def values_in(array):
    assert kit().device_of(array) == 0
    return set(np.unique(kit().host(array)).tolist())


def echo(value):
    return value


def slots_in_use():
    lanes = current.runtime().group.gpus._lanes.values()
    outlets = [outlet for peer in lanes for outlet, _ in peer.chosen.values()]
    pools = [getattr(outlet, "_pinned", outlet) for outlet in outlets]
    pools = [getattr(pool, "pool", None) or pool._pool for pool in pools]
    return sum(not slot.free() for pool in pools for s in pool._segments for slot in s.slots)


def nothing_is_left():
    eventually(lambda: not slots_in_use() and not on(slots_in_use))
    eventually(lambda: not on(rpc.stats)["rrefs"]["owned"])


def names_its_channel(channel):
    assert values_in(on(echo, full(1))) == {1}
    for stats, peer in (rpc.stats(), "w1"), (on(rpc.stats), "w0"):
        (lane,) = stats["peers"][peer]["gpu_channels"]
        assert lane == lane | {"from": "cuda:0", "to": "cuda:0", "channel": channel}


def test_the_chosen_channel_can_be_queried(session, gpu_channel):
    session.run(names_its_channel, gpu_channel)


def arrays_and_rrefs_share_a_message():
    value = [full(1), rpc.RRef("here"), {"deep": (full(2, 0), full(3))}, np.ones(2), rpc.RRef(4)]
    for got in on(echo, value), on(echo, (range(2), value))[1]:
        assert [values_in(array) for array in (got[0], *got[2]["deep"])] == [{1}, set(), {3}]
        assert (got[1].to_here(), type(got[3]), got[4].to_here()) == ("here", np.ndarray, 4)


def many_calls_are_in_flight_at_once():
    futures = [rpc.rpc_async("w1", echo, (full(i, 1000),)) for i in range(60)]
    assert [values_in(future.wait()) for future in futures] == [{i} for i in range(60)]


def an_rref_keeps_its_value_on_the_gpu_until_it_is_dropped():
    before = on(allocated)
    rref = rpc.remote("w1", echo, (full(5),))
    assert values_in(rref.to_here()) == {5}
    assert on(allocated) >= before + 3 * SIZE
    del rref
    eventually(lambda: on(allocated) <= before)


def arrays_are_freed_without_the_cycle_collector():
    def trips():
        for _ in range(5):
            on(echo, full(1))
            rpc.rpc_async("w1", echo, (full(1),)).wait()

    on(gc.disable), gc.disable()
    before = allocated(), on(allocated)
    trips()
    eventually(lambda: allocated() <= before[0] and on(allocated) <= before[1])
    on(gc.enable), gc.enable()


def allocated():
    return kit().allocated()


def late(value):
    """A value that is written only after a stall, on a stream of its own, which is current."""
    array = full(0)
    kit().fill(array, -1)
    library = named(kit().name)
    _stalls.append(Stall(library.handle_of(library.current_stream(0))))
    kit().fill(array, value)
    return array


def end_stalls(soon=False):
    while _stalls:
        _stalls.pop().end_soon() if soon else _stalls.pop().end()


def a_request_follows_the_callers_stream():
    on(values_in, full(0))
    with kit().on(kit().new_stream()):
        array = late(6)
        end_stalls(soon=True)
        assert on(values_in, array) == {6}


def own_late_rref(value):
    with kit().on(kit().new_stream()):
        rref = rpc.RRef(late(value))
    end_stalls(soon=True)
    return rref


@rpc.functions.async_execution
def answer_from_another_stream(value):
    future = rpc.Future()
    with kit().on(kit().new_stream()):
        future.set_result(late(value))
    end_stalls(soon=True)
    return future


def rrefs_and_futures_follow_the_stream_that_made_their_value():
    assert values_in(on(own_late_rref, 7).to_here()) == {7}
    assert values_in(on(answer_from_another_stream, 8)) == {8}
    assert values_in(own_late_rref(9).local_value()) == {9}


def a_result_is_ordered_before_the_stream_that_waits_for_it():
    with kit().on(kit().new_stream()):
        late(0)
        future = rpc.rpc_async("w1", full, (10,))
    doubled = future.then(lambda done: kit().copy(done.value()))
    end_stalls(soon=True)
    with kit().on(kit().new_stream()):
        assert values_in(future.wait()) == values_in(doubled.wait()) == {10}


def a_result_is_made_on_the_stream_that_asked_for_it():
    """torch's `wait_all` takes the value without asking the future."""
    with kit().stalled() as stall, kit().on(kit().new_stream()):
        future = rpc.rpc_async("w1", full, (11,))
        assert future.block(PATIENCE)
        assert values_in(future._value) == {11}
        assert stall.holds


def a_stalled_reply_times_out_and_leaves_nothing():
    with pytest.raises(CallTimeoutError):
        on(late, 1, timeout=0.2)
    on(end_stalls)
    assert values_in(on(full, 2)) == {2}
    nothing_is_left()


def held_back():
    _gate.wait(PATIENCE)
    return full(1, MIB), rpc.RRef(1)


def open_gate():
    _gate.set()


def a_reply_that_nobody_reads_leaves_nothing():
    with pytest.raises(CallTimeoutError):
        on(held_back, timeout=0.05)
    answered = on(rpc.stats)["peers"]["w0"]["calls_answered"]
    on(open_gate)
    eventually(lambda: on(rpc.stats)["peers"]["w0"]["calls_answered"] > answered + 2)
    nothing_is_left()


def a_request_that_is_never_sent_leaves_nothing():
    runtime = current.runtime()
    packet = runtime.envelopes.seal((full(1, MIB), rpc.RRef(1)), runtime.group.by_name["w1"])
    assert packet.bytes_beside == 4 * MIB
    del packet
    nothing_is_left()
    eventually(lambda: not rpc.stats()["rrefs"]["owned"])


@pytest.mark.parametrize(
    "scenario",
    [
        arrays_and_rrefs_share_a_message,
        many_calls_are_in_flight_at_once,
        an_rref_keeps_its_value_on_the_gpu_until_it_is_dropped,
        arrays_are_freed_without_the_cycle_collector,
        a_request_follows_the_callers_stream,
        rrefs_and_futures_follow_the_stream_that_made_their_value,
        a_result_is_ordered_before_the_stream_that_waits_for_it,
        a_result_is_made_on_the_stream_that_asked_for_it,
        a_stalled_reply_times_out_and_leaves_nothing,
        a_reply_that_nobody_reads_leaves_nothing,
        a_request_that_is_never_sent_leaves_nothing,
    ],
)
def test_that(session, scenario):
    session.run(scenario)
