"""What only torch does on a GPU: its kinds of tensor, gradients, optimizers and remote modules."""

import copy
import gc
import random
import warnings
from contextlib import closing, contextmanager, suppress
from unittest import mock

import pytest
import torch
from torch import nn

from stagewire import rpc
from stagewire.remote_module import RemoteModule, parameter_rrefs
from stagewire.rpc import autograd
from stagewire.rpc.optim import DistributedOptimizer
from stagewire.transport.gpu.libraries import named
from tests.gpu.sessions import Session, rpc_of, streams_of
from tests.gpu.test_calls import echo, on
from tests.jobs import results
from tests.transport.dtypes import UNQUANTIZED
from tests.transport.peers import eventually

GPU, CPU = torch.device("cuda:0"), torch.device("cpu")


@pytest.fixture(scope="module")
def mapped(with_torch):
    with closing(Session(with_torch, rpc_of, "")) as session:
        yield session


@contextmanager
def rpc_without_maps(rank):
    with rpc_of(rank, {}):
        yield


@pytest.fixture(scope="module")
def unmapped(with_torch):
    with closing(Session(with_torch, rpc_without_maps, "")) as session:
        yield session


def close(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


def every_kind_of_tensor_arrives_as_it_was():
    x = torch.randn(2, 3, 4, 5).to(GPU)
    dense = [x, x.permute(0, 2, 3, 1), x[1], x[0, 0, 0, 0], x[:0], x.bfloat16(), x > 0, x.long()]
    for got, sent in zip(on(echo, dense), dense, strict=True):
        torch.testing.assert_close(got, sent, rtol=0, atol=0, check_stride=bool(sent.numel()))
    labelled = x.clone()
    labelled.label = "kept"
    unusual = [x[..., ::2], x[0, 0, :1].expand(3, 5), nn.Parameter(x), labelled, x.cpu()]
    unusual += x.clone().requires_grad_(), torch.complex(x, x).conj()
    for got, sent in zip(back := on(echo, unusual), unusual, strict=True):
        torch.testing.assert_close(got, sent, rtol=0, atol=0)
        assert (type(got), got.requires_grad) == (type(sent), sent.requires_grad)
    assert back[3].label == "kept"


def every_dtype_does_too():
    raw = torch.arange(60 * 16).remainder(2).to(torch.uint8).to(GPU)
    for dtype in UNQUANTIZED:
        with warnings.catch_warnings(action="ignore"):  # that some are experimental
            got = on(echo, raw.view(dtype))
        assert (got.dtype, got.device) == (dtype, GPU)
        assert got.view(torch.uint8).equal(raw)


def views_arrive_with_the_strides_that_they_would_on_the_cpu():
    generator, host = random.Random(0), torch.randn(3, 1, 4, 5)
    recipes = [
        (generator.sample(range(4), 4), [slice(None, None, generator.randint(1, 3)) for _ in host])
        for _ in range(20)
    ]

    def views(x):
        return [x.permute(axes)[*slices] for axes, slices in recipes] + [x.expand(2, 3, 6, 4, 5)]

    for got, expected in zip(on(echo, views(host.to(GPU))), on(echo, views(host)), strict=True):
        torch.testing.assert_close(got, expected, rtol=0, atol=0, check_device=False)
        assert (got.device, got.stride()) == (GPU, expected.stride())


def large_tensors_do_too():
    x = torch.randn(4, 64, 64, 130).to(GPU)
    large = [x, x.permute(0, 2, 3, 1), x.bfloat16(), x.clone().requires_grad_()]
    for got, sent in zip(on(echo, large), large, strict=True):
        torch.testing.assert_close(got, sent, rtol=0, atol=0, check_stride=True)
        assert (got.requires_grad, got._base, got.grad_fn) == (sent.requires_grad, None, None)
    with autograd.context() as context:
        autograd.backward(context, [on(torch.square, large[-1]).sum()])
        close(autograd.get_gradients(context)[large[-1]], 2 * x)


def the_allocator_learns_which_stream_reads_a_sent_tensor():
    sent = [torch.ones(3).to(GPU), torch.ones(4, 4).to(GPU)[:, 1]]
    told, stream = [], torch.cuda.current_stream()
    with mock.patch.object(torch.Tensor, "record_stream", lambda x, to: told.append((id(x), to))):
        on(len, sent)
    assert told == [(id(x), stream) for x in sent]


def memory_that_the_allocator_refuses_travels_too():
    x = torch.ones(3).to(GPU)
    with mock.patch.object(torch.Tensor, "record_stream", side_effect=RuntimeError("not found")):
        close(on(echo, x), x)


def an_interrupt_leaves_no_sent_tensor_unprotected():
    sent, told = [torch.ones(3).to(GPU) for _ in range(3)], []

    def record(x, stream):
        told.append(id(x))
        if len(told) == 1:
            raise KeyboardInterrupt

    with mock.patch.object(torch.Tensor, "record_stream", record):
        with suppress(KeyboardInterrupt):
            on(len, sent)
            pytest.fail("the interrupt was lost")
        assert set(told) == set(map(id, sent))


def a_tensor_from_another_stream_is_not_reused_before_it_is_read():
    side, x = torch.cuda.Stream(), torch.full((1000,), 7.0, device=GPU)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        assert named("torch").current_stream(0) == side
        on(echo, x)
        torch.cuda._sleep(200_000_000)
        future = rpc.rpc_async("w1", torch.sum, (x,))
    del x
    others = [torch.zeros(1000, device=GPU) for _ in range(20)]
    assert future.wait().item() == 7000 + sum(others).sum().item()


def a_sparse_tensor_stays_on_the_gpu():
    sparse = torch.eye(4).to_sparse().to(GPU)
    close(on(echo, sparse).to_dense(), torch.eye(4).to(GPU))


def square_and_pass_on(x, y):
    return x * x + y.to(x.device), y * 3


def gradients_cross_on_the_gpu_and_on_the_cpu():
    x, y = torch.randn(5).to(GPU).requires_grad_(), torch.randn(5, requires_grad=True)

    def loss_by(call):
        # Through the CPU between two calls: a worker must not wait while it still has work.
        first, second = call(square_and_pass_on, x * 2, y)
        third, fourth = call(square_and_pass_on, second.to(GPU), first.cpu())
        return third.sum() + fourth.sum().to(GPU)

    expected = torch.autograd.grad(loss_by(lambda function, *args: function(*args)), (x, y))
    with autograd.context() as context:
        autograd.backward(context, [loss_by(on)])
        gradients = autograd.get_gradients(context)
    close((gradients[x], gradients[y]), expected)


def refuse_gradients(x):
    (y := x * 2).register_hook(lambda gradient: 1 / 0)
    return y


def a_failed_backward_pass_fails_everywhere():
    for device in GPU, CPU:
        with autograd.context() as context:
            loss = on(refuse_gradients, torch.ones(3).to(device).requires_grad_()).sum()
            with pytest.raises(ZeroDivisionError):
                autograd.backward(context, [loss])


def gradients_follow_a_side_stream():
    x = torch.randn(1000).to(GPU).requires_grad_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), autograd.context() as context:
        torch.cuda._sleep(100_000_000)
        loss = rpc.remote("w1", torch.square, (x * 2,)).to_here().sum()
        torch.cuda._sleep(100_000_000)
        autograd.backward(context, [loss])
        close(autograd.get_gradients(context)[x], 8 * x.detach())


def wait_all_gives_results_that_are_ready():
    with torch.cuda.stream(torch.cuda.Stream()):
        futures = [rpc.rpc_async("w1", echo, (torch.full((9,), i).to(GPU),)) for i in range(5)]
        assert [got.sum().item() for got in torch.futures.wait_all(futures)] == [0, 9, 18, 27, 36]


class Policy(nn.Linear):
    def act(self, observation):
        with torch.no_grad():
            return self(observation)


def make_policy():
    policy = Policy(256, 256, bias=False).to(GPU)
    policy.weight.data.copy_(2 * torch.eye(256))
    return policy


def memory():
    """torch's own, and what the whole card has in use, which includes the lanes' buffers."""
    gc.collect()
    free, total = torch.cuda.mem_get_info()
    return torch.cuda.memory_allocated(), total - free


def call_a_policy(calls):
    policy, x = rpc.remote("w1", make_policy), torch.ones(256).to(GPU)

    def act(count):
        total = torch.zeros(256).to(GPU)
        for _ in range(count):
            total += policy.rpc_sync().act(x)
        close(total, 2 * count * x)

    act(calls // 100)
    ours, theirs = memory(), on(memory)
    act(calls)
    eventually(lambda: memory()[0] <= ours[0] and on(memory)[0] <= theirs[0])
    assert memory()[1] <= ours[1] + (8 << 20)
    policy = None
    eventually(lambda: on(memory)[0] <= theirs[0] - 4 * 256 * 256)


@pytest.mark.parametrize(
    "scenario",
    [
        every_kind_of_tensor_arrives_as_it_was,
        every_dtype_does_too,
        views_arrive_with_the_strides_that_they_would_on_the_cpu,
        large_tensors_do_too,
        the_allocator_learns_which_stream_reads_a_sent_tensor,
        memory_that_the_allocator_refuses_travels_too,
        an_interrupt_leaves_no_sent_tensor_unprotected,
        gradients_cross_on_the_gpu_and_on_the_cpu,
        a_failed_backward_pass_fails_everywhere,
    ],
)
def test_with_a_map(mapped, scenario):
    mapped.run(scenario)


@pytest.mark.parametrize("with_torch", ["card"], indirect=True)
@pytest.mark.parametrize(
    "scenario",
    [
        a_tensor_from_another_stream_is_not_reused_before_it_is_read,
        a_sparse_tensor_stays_on_the_gpu,
        gradients_follow_a_side_stream,
        wait_all_gives_results_that_are_ready,
    ],
)
def test_what_needs_a_real_card(mapped, scenario):
    mapped.run(scenario)


def test_memory_is_flat_over_many_calls_and_an_rref_frees_its_value(mapped, with_torch):
    mapped.run(call_a_policy, 100 if with_torch.library else 10_000)


class Nested(nn.Linear):
    def forward(self, items, *, named):
        tensors = items[0], items[1]["x"], named
        assert {tensor.device for tensor in tensors} == {self.weight.device}
        return {"out": super().forward(sum(tensors))}


def a_remote_module_needs_no_map(module_on, inputs_on):
    remote, local = RemoteModule(f"w1/{module_on}", Nested, (3, 2)), Nested(3, 2).to(inputs_on)
    remote.load_state_dict(local.state_dict())
    inputs = [torch.randn(4, 3).to(inputs_on).requires_grad_() for _ in range(3)]

    def run(module):
        return module([inputs[0], {"x": inputs[1]}], named=inputs[2])

    expected = run(local)["out"]
    close(run(remote.forward_async).wait()["out"], expected)
    with autograd.context() as context:
        close(output := run(remote)["out"], expected)
        autograd.backward(context, [output.square().sum()])
        gradients = autograd.get_gradients(context)
    close([gradients[x] for x in inputs], torch.autograd.grad(expected.square().sum(), inputs))


@pytest.mark.parametrize(("module_on", "inputs_on"), [(GPU, CPU), (GPU, GPU), (CPU, GPU)], ids=str)
def test_a_remote_modules_results_and_gradients_come_back_to_the_inputs_device(
    unmapped, module_on, inputs_on
):
    unmapped.run(a_remote_module_needs_no_map, module_on, inputs_on)


def training_matches_one_process():
    reference = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).to(GPU)
    model = copy.deepcopy(reference)
    model[2] = RemoteModule("w1/cuda:0", nn.Linear, (8, 1))
    model[2].load_state_dict(reference[2].state_dict())
    ours = DistributedOptimizer(torch.optim.Adam, parameter_rrefs(model), lr=0.01)
    theirs = torch.optim.Adam(reference.parameters(), lr=0.01)
    for _ in range(3):
        x = torch.randn(16, 4).to(GPU)
        with autograd.context() as context:
            autograd.backward(context, [model(x).square().mean()])
            norm = ours.clip_grad_norm_(context, 0.1)
            ours.step(context)
        theirs.zero_grad()
        reference(x).square().mean().backward()
        close(norm, nn.utils.clip_grad_norm_(reference.parameters(), 0.1).cpu())
        theirs.step()
    for name, value in model.state_dict().items():
        close(value.cpu(), reference.state_dict()[name].cpu())


def test_training_matches_one_process(unmapped):
    unmapped.run(training_matches_one_process)


def pass_activations(rank, devices):
    with streams_of(rank, devices[rank]) as streams:
        if rank == 0:
            return streams.send(
                1, (torch.ones(3).bfloat16().to(GPU).requires_grad_(), torch.ones(2))
            )
        moved, kept = streams.recv(0)
        return moved.device, moved.requires_grad, moved.sum().item(), kept.device


@pytest.mark.parametrize("device", [GPU, CPU], ids=str)
def test_a_stream_brings_gpu_tensors_to_the_receivers_device(job, with_torch, device):
    got = results(with_torch.start_both(job, pass_activations, (GPU, device)))[1]
    assert got == (device, True, 3, CPU)


def devices_of(value):
    return [value[0].device, value[1]["empty"].device], value


def cross_between_gpu_and_cpu(rank, ours, theirs):
    with rpc_of(rank, {ours: theirs}):
        if rank == 0:
            x = torch.randn(3).to(ours).requires_grad_()
            with autograd.context() as context:
                value = [x * 2, {"empty": torch.empty(0, 2).to(ours)}]
                there, back = on(devices_of, value)
                assert there == [theirs, theirs]
                close(back, value)
                autograd.backward(context, [back[0].sum()])
                close(autograd.get_gradients(context)[x], torch.full((3,), 2.0).to(ours))


@pytest.mark.parametrize(("ours", "theirs"), [(GPU, CPU), (CPU, GPU)], ids=str)
def test_a_map_may_lead_from_the_gpu_to_the_cpu_and_back(job, with_torch, ours, theirs):
    results(with_torch.start_both(job, cross_between_gpu_and_cpu, ours, theirs))


def echo_over_ipc(rank):
    # PYTORCH_ALLOC_CONF may have been read when the fork server imported torch.
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    with rpc_of(rank):
        if rank == 0:
            x = torch.randn(5 << 20).to(GPU)
            assert torch.equal(on(echo, x), x)
            (lane,) = rpc.stats()["peers"]["w1"]["gpu_channels"]
            assert lane["channel"] == "ipc", lane
            assert any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())


def test_expandable_segments_and_a_card_that_is_named_differently(job, card):
    name = card.start(job, name_of_the_card, 0).result()
    envs = {}, {"CUDA_VISIBLE_DEVICES": name}
    results([card.start(job, echo_over_ipc, rank, env=envs[rank]) for rank in range(2)])


def name_of_the_card(rank):
    return "GPU-" + str(torch.cuda.get_device_properties(0).uuid).removeprefix("GPU-")
