"""Which channel is chosen, which device an array lands on, and who never starts CUDA."""

import os
import sys
import threading

import numpy as np
import pytest

from stagewire import cuda, rpc
from stagewire.errors import CallTimeoutError, DeviceError, SettingError
from stagewire.transport.gpu import lanes
from stagewire.transport.gpu.pool import GRAIN
from tests.gpu import stand_in as fake
from tests.gpu.kits import kit
from tests.gpu.sessions import CHANNELS, await_teardown, rpc_of, streams_of
from tests.gpu.test_calls import echo, full, on, values_in
from tests.jobs import results
from tests.transport.peers import MIB, PATIENCE, eventually


def choose_and_carry(rank):
    with streams_of(rank) as streams:
        if rank == 1:
            return {value for array in streams.recv(0) for value in values_in(array)}
        streams.send(1, [full(1), full(2, 10), full(3, 10), full(4, 10)])
        return streams.gpu_channel(1)


@pytest.mark.parametrize(
    ("failing", "channel", "reason"),
    [
        ("", "ipc", ""),
        ("cuModuleLoadData", "ipc", ""),
        ("cuLaunchKernel", "ipc", ""),
        ("cuIpcOpenMemHandle_v2", "nccl", "cuIpcOpenMemHandle gave CUDA_ERROR_NOT_SUPPORTED"),
        ("cuStreamWaitValue32_v2", "nccl", "no ipc: at rank 1, cuStreamWaitValue32 gave"),
        ("cuStreamWriteValue32_v2", "nccl", "no ipc: cuStreamWriteValue32 gave CUDA_ERROR_NOT_SUP"),
        ("zeros", "nccl", "no ipc: at rank 1, a trial transfer arrived with wrong bytes"),
        ("cuMemHostRegister_v2,ncclCommInit", "staging", "no nccl: at rank 1, NCCL failed"),
    ],
)
def test_a_channel_that_fails_its_trial_is_declined(job, stand_in, failing, channel, reason):
    ranks = stand_in.start_both(job, choose_and_carry, env={"STAND_IN_FAIL": failing})
    (chosen, why), values = results(ranks)
    assert (chosen, values) == (channel, {1, 2, 3, 4})
    assert reason in why


def find_no_channel(rank):
    sys.modules["nccl.core"] = None
    with streams_of(rank) as streams:
        if rank == 1:
            return streams.recv(0)
        with pytest.raises(DeviceError) as raised:
            streams.send(1, full(1))
        streams.send(1, "the link is healthy")
        return str(raised.value)


def test_where_no_channel_is_left_the_error_gives_every_reason(job, stand_in):
    ranks = [
        stand_in.start(job, find_no_channel, rank, channels=channels)
        for rank, channels in enumerate(["ipc,nccl", "nccl"])
    ]
    error, _ = results(ranks)
    assert "no ipc: at rank 1, STAGEWIRE_CHANNELS excludes it; no nccl: nccl4py is missing" in error


def overflow(rank):
    with streams_of(rank) as streams:
        if rank == 0:
            for value in range(3):
                streams.send(1, full(value, MIB))
            streams.send(1, None, 1)
            return streams.recv(1)
        streams.recv(0, 1)
        os.environ.pop("STAND_IN_MEMORY")
        values = [values_in(streams.recv(0)) for _ in range(3)]
        streams.send(0, fake.counter("pinned_bytes"))
        return values


@pytest.mark.parametrize("channel", ["ipc", "nccl"])
def test_what_the_receiver_has_no_buffer_for_is_staged(job, stand_in, channel):
    limits = {}, {"STAND_IN_MEMORY": str(6 * MIB)}
    ranks = [stand_in.start(job, overflow, r, channels=channel, env=limits[r]) for r in range(2)]
    pinned, values = results(ranks)
    assert values == [{0}, {1}, {2}]
    assert pinned > MIB


def counters():
    names = "allocations", "frees", "copies", "launches", "mappings", "device_bytes", "events"
    return {name: fake.counter(name) for name in names}


def call_steadily(rank):
    with rpc_of(rank):
        if rank == 0:
            small = [full(i, 100) for i in range(150)]
            kit().host(on(echo, small)[0])
            before = counters()
            for _ in range(3):
                kit().host(on(echo, small)[0])
            after = counters()
            assert after == before | {"launches": before["launches"] + 6}
            eventually(lambda: not on(give_up_idle_buffers) + give_up_idle_buffers())
    return fake.counter("mappings")


def give_up_idle_buffers():
    lanes._LONGEST_IDLE = 0
    for peer in rpc.current.runtime().group.gpus._lanes.values():
        peer._tick()
    return fake.counter("mappings")


def test_buffers_are_mapped_once_and_small_arrays_share_a_copy(job, stand_in):
    assert results(stand_in.start_both(job, call_steadily)) == [0, 0]


def close_and_count(rank):
    with streams_of(rank) as streams:
        streams.send(1 - rank, full(1))
        assert values_in(streams.recv(1 - rank)) == {1}
    await_teardown()
    # What remains is the arrays' own, and the means of the trials.
    held = fake.counter("device_bytes") + fake.counter("pinned_bytes")
    return held // GRAIN, fake.counter("mappings"), fake.counter("events")


@pytest.mark.parametrize("channel", CHANNELS)
def test_closing_ends_the_threads_and_frees_the_buffers(job, stand_in, channel):
    assert results(stand_in.start_both(job, close_and_count, channels=channel)) == [(0, 0, 0)] * 2


def where(array):
    return kit().device_of(array), array


def cross_devices(rank):
    sys.modules["torch"] = None
    with rpc_of(rank, {0: 1, "cuda:1": 0}):
        if rank == 0:
            for device in range(2):
                there, back = on(where, kit().array(np.arange(5), device))
                assert (there, kit().device_of(back)) == (1 - device, device)
                assert kit().host(back).tolist() == [0, 1, 2, 3, 4]
            with pytest.raises(SettingError, match=r"set_device_map\('w1', {'cuda:2': "):
                on(echo, [full(1), kit().array(np.ones(1), 2)])


def test_maps_cross_devices_whatever_each_side_sees_and_without_torch(job, stand_in):
    seen = [{"CUDA_VISIBLE_DEVICES": devices} for devices in ("0,1,2", "3,2")]
    results([stand_in.start(job, cross_devices, rank, env=seen[rank]) for rank in range(2)])


def call_oneself(rank, device):
    options = rpc.TensorPipeRpcBackendOptions(device_maps={"solo": {0: device}})
    rpc.init_rpc("solo", rank=0, world_size=1, rpc_backend_options=options)
    for array in rpc.rpc_sync("solo", echo, ([full(3, 10) for _ in range(4)],)):
        assert values_in(array) == {3}
    lane = rpc.stats()["peers"]["solo"]["gpu_channels"][0]
    rpc.shutdown()
    return lane["channel"]


def test_a_worker_can_call_itself(job, setup):
    assert setup.start(job, call_oneself, 0, 1 if setup.library else 0).result() == "ipc"


def has_started_cuda():
    torch = sys.modules["torch"]
    return bool(cuda.load.cache_info().misses) or torch.cuda.is_initialized()


def describe(arrays):
    return [(kit().device_of(array), kit().host(array).sum()) for array in arrays]


def send_to_a_cpu_worker(rank):
    with rpc_of(rank, {0: "cpu"}):
        if rank == 0:
            arrays = [full(1), full(2, 0), full(3, MIB)]
            assert on(describe, arrays) == [(-1, 100_000), (-1, 0), (-1, 3 * MIB)]
    return has_started_cuda()


def test_a_worker_that_is_sent_to_on_its_cpu_never_starts_cuda(job, setup):
    assert results(setup.start_both(job, send_to_a_cpu_worker)) == [True, False]


def stay_on_the_cpu(rank):
    with rpc_of(rank, {}):
        rpc.rpc_async(f"w{1 - rank}", echo, ([np.ones(3), rpc.RRef(1)],)).wait()
    with streams_of(rank, "cpu") as streams:
        streams.send(1 - rank, np.ones(3))
        streams.recv(1 - rank)
    return has_started_cuda()


def test_cpu_traffic_never_loads_the_driver(job, stand_in):
    assert results(stand_in.start_both(job, stay_on_the_cpu)) == [False, False]


def call_without_a_map(rank):
    with rpc_of(rank, {}):
        if rank == 0:
            with pytest.raises(SettingError, match=r"call set_device_map\('w1', {'cuda:0': "):
                rpc.rpc_async("w1", echo, ({"x": [full(1)]},))
            with pytest.raises(SettingError, match=r"on worker 'w0'.*set_device_map\('w1', {ITS_"):
                on(full, 1)
            assert on(echo, 1) == 1


def test_an_unmapped_device_gives_an_error_that_says_what_to_configure(job, setup):
    results(setup.start_both(job, call_without_a_map))


def fail_to_start(rank, options):
    settings = rpc.TensorPipeRpcBackendOptions(**options[rank])
    with pytest.raises(ValueError) as raised:  # noqa: PT011
        rpc.init_rpc(f"w{rank}", rank=rank, world_size=2, rpc_backend_options=settings)
    return str(raised.value)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (
            ({"device_maps": {"w1": {0: 4}}}, {}),
            "'w1' (rank 1) has 4 visible GPUs, but worker 'w0'",
        ),
        (({"device_maps": {"w1": {0: 1}}}, {"devices": [0]}), "leaves cuda:1 out of its option"),
        (({}, {"device_maps": {"w2": {0: 0}}}), "map to 'w2', but there is no such worker"),
    ],
)
def test_a_bad_map_stops_every_worker_at_the_start(job, stand_in, options, expected):
    assert all(expected in why for why in results(stand_in.start_both(job, fail_to_start, options)))


_gate = threading.Event()


def hold(*arrays):
    _gate.wait(PATIENCE)


def flood(rank):
    with rpc_of(rank, num_worker_threads=1):
        if rank == 1:
            rpc.barrier()
            return _gate.set()
        peer, calls = rpc.current.runtime().group.by_name["w1"], rpc.current.runtime().calls
        with pytest.raises(CallTimeoutError, match="start on earlier calls"):  # noqa: PT012
            for _ in range(4):
                packet = rpc.current.runtime().envelopes.seal((hold, (), None), peer)
                packet.bytes_beside = 256 * MIB
                peer.link.start(id := calls.next_id(), packet, 0.3, False)
                peer.link.forget(id)
        return rpc.barrier()


def test_gpu_arrays_count_against_the_window_of_requests(job, stand_in):
    results(stand_in.start_both(job, flood))
