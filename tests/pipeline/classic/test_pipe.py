"""`Pipe`'s interface. The unsplit model is the oracle."""

import copy
import pickle
import socket
import threading
from collections import namedtuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from stagewire import rpc
from stagewire.errors import ClosedError
from stagewire.pipeline import NoChunk, Pipe, PipelineError, WithDevice
from tests.pipeline.pipes import MODES, Call, assert_pipe_matches, gradients, spread
from tests.pipeline.ranks import mlp


def linear():
    return nn.Linear(4, 4)


BLOCKS = {
    "linear": lambda: [linear()],
    "frozen": lambda: [linear().requires_grad_(False)],
    "in place": lambda: [nn.Sequential(nn.SiLU(inplace=True), linear()), Call(lambda x: x.mul_(2))],
    "passed on": lambda: [linear(), nn.Identity(), nn.SiLU(inplace=True)],
    "nested": lambda: [nn.Sequential(nn.LayerNorm(4), linear(), nn.Tanh(), linear())],
    "strided": lambda: [Call(lambda x: x.repeat(1, 1, 2)[..., ::2]), linear()],
    "expanded": lambda: [Call(lambda x: x.mean(1, True).expand_as(x)), linear()],
    "dict": lambda: [
        Call(lambda f, x: {"y": f(x), "rest": [x, None, x > 0]}, linear()),
        Call(lambda d: d["y"] * d["rest"][0] * d["rest"][2]),
    ],
    "unused": lambda: [Call(lambda f, x: [f(x), x], linear()), Call(lambda pair: pair[1] * 1)],
    "detached": lambda: [Call(lambda x: x.detach().clone()), linear()],
}


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(
    st.lists(st.sampled_from(list(BLOCKS)), min_size=1, max_size=4),
    st.integers(1, 7),
    st.integers(1, 4),
    st.sampled_from(MODES),
    st.integers(1, 3),
)
def test_generated_models(kinds, samples, chunks, checkpoint, threads):
    torch.manual_seed(0)
    model = nn.Sequential(*(layer for kind in kinds for layer in BLOCKS[kind]()), linear()).double()
    x = torch.randn(samples, 3, 4, dtype=torch.float64)
    assert_pipe_matches(model, x, threads, chunks=chunks, checkpoint=checkpoint)


def test_it_trains_with_no_initialisation_sockets_or_threads(monkeypatch):
    monkeypatch.delattr(socket, "socket")
    before = set(threading.enumerate())
    pipe, x = Pipe(mlp(), chunks=2), torch.randn(8, 4)
    optimizer = torch.optim.SGD(pipe.parameters(), lr=0.1)
    losses = []
    for _ in range(5):
        losses.append(pipe(x).local_value().square().mean())
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses == sorted(losses, reverse=True)
    assert set(threading.enumerate()) <= before


def test_the_result_is_an_rref():
    model = nn.Sequential(nn.Linear(4, 1))
    result = Pipe(model)(torch.ones(1, 4))
    assert isinstance(result, rpc.RRef)
    assert result.is_owner()
    assert result.to_here() is result.local_value()
    result.backward()
    assert model[0].bias.grad == 1
    with pytest.raises(ClosedError, match="init_rpc"):
        result.owner()


def test_beside_rpc_the_result_can_be_sent(tmp_path):
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{tmp_path}/job")
    rpc.init_rpc("only", rank=0, world_size=1, rpc_backend_options=options)
    try:
        result = Pipe(mlp(), chunks=2)(torch.ones(6, 4))
        assert result.rpc_sync().numel() == 24
    finally:
        rpc.shutdown()


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("checkpoint", MODES)
def test_any_values_pass_through_three_stages(checkpoint, threads):
    lock, sentinel = threading.Lock(), object()

    def first(f, x, table, nothing, *, mask, options):
        return {"h": f(x) @ table * options["gain"]}, (nothing, (x, True)), mask, lock, sentinel

    def second(f, d, nested, mask, held, marker):
        assert (nested[0], held, marker) == (None, lock, sentinel)
        return f(d["h"]) * mask + nested[1][0], nested[1][1]

    def third(f, h, flag):
        return f(h), flag, len(h)

    model = [Call(function, linear()) for function in (first, second, third)]
    a, b, c = reference = copy.deepcopy(nn.ModuleList(model))
    x, table = torch.randn(8, 4), torch.randn(4, 4, requires_grad=True)
    keywords = {"mask": torch.rand(8, 4) < 0.5, "options": {"gain": 2}}
    wanted = c(*b(*a(x, table, None, **keywords)))[0]
    wanted.sum().backward()
    wanted_table, table.grad = table.grad, None

    pipe = Pipe(spread(model, threads), 3, checkpoint)
    found, flags, sizes = pipe(x, NoChunk(table), None, **keywords).local_value()
    found.sum().backward()
    assert (flags, sizes) == ([True] * 3, [3, 3, 2])
    torch.testing.assert_close(
        [found, table.grad, *gradients(pipe)], [wanted, wanted_table, *gradients(reference)]
    )


@pytest.mark.parametrize(
    ("samples", "chunks", "sizes"), [(6, 4, [2, 2, 2]), (1, 4, [1]), (0, 2, [0]), (5, 1, [5])]
)
def test_batches_are_cut_as_by_chunk(samples, chunks, sizes):
    assert Pipe(nn.Sequential(Call(len)), chunks)(torch.ones(samples)).local_value() == sizes


def test_a_named_tuple_keeps_its_type():
    Pair = namedtuple("Pair", "x name")
    output = Pipe(nn.Sequential(Call(lambda x: Pair(x, "n"))), 2)(torch.ones(2)).local_value()
    assert (output.x.tolist(), output.name) == ([1, 1], ["n", "n"])


def test_gradients_add_up_over_steps():
    model, batches = mlp(), torch.randn(4, 6, 4)
    reference, pipe = copy.deepcopy(model), Pipe(model, 3)
    for x in batches:
        pipe(x).local_value().sum().backward()
    reference(batches).sum().backward()
    torch.testing.assert_close(gradients(pipe), gradients(reference))


def test_it_is_a_sequence_of_its_layers():
    a, b, c = linear(), nn.ReLU(), linear()
    pipe = Pipe(nn.Sequential(nn.Sequential(a, b), WithDevice(c, "cpu")))
    assert (len(pipe), list(pipe), pipe[0], pipe[-1]) == (3, [a, b, c], a, c)
    assert pipe.devices == [torch.device("cpu")] * 2
    assert list(pipe.state_dict())[::2] == ["partitions.0.0.weight", "partitions.1.0.weight"]
    with pytest.raises(IndexError):
        pipe[3]


def test_neighbours_on_an_accelerator_form_one_partition():
    layers = linear().to("meta"), WithDevice(nn.ReLU(), "meta"), WithDevice(linear(), "meta")
    pipe = Pipe(nn.Sequential(linear(), *layers), 2)
    assert [len(partition) for partition in pipe.partitions] == [1, 3]
    assert pipe(torch.ones(4, 4)).local_value().is_meta


def test_an_empty_model_returns_its_input():
    x = torch.ones(4)
    assert Pipe(nn.Sequential(), 2)(x).local_value() is x


def test_hooks_on_a_partition_see_each_microbatch():
    pipe, seen = Pipe(mlp(), 2), []
    pipe.partitions[1].register_forward_hook(lambda module, args, output: seen.append(len(output)))
    pipe(torch.ones(5, 4))
    assert seen == [3, 2]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda p: pickle.loads(pickle.dumps(p))])
def test_a_used_pipe_can_be_copied(duplicate):
    pipe, x = Pipe(spread(mlp(), 2), 2), torch.randn(4, 4)
    wanted = pipe(x).local_value()
    twin = duplicate(pipe)
    twin(x).local_value().sum().backward()
    assert torch.equal(twin(x).local_value(), wanted)
    assert gradients(pipe) == [None] * 6


def test_it_changes_dtype_but_not_device():
    pipe = Pipe(mlp())
    assert pipe.to(torch.float64)[0].weight.dtype == torch.float64
    for move in pipe.cpu, pipe.cuda, lambda: pipe.to("cpu"), lambda: pipe.to(device=0):
        with pytest.raises(TypeError, match="cannot change devices"):
            move()


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: Pipe(linear()), TypeError, "must be an nn.Sequential"),
        (lambda: Pipe(mlp(), chunks=0), ValueError, "at least 1"),
        (lambda: Pipe(mlp(), checkpoint="some"), ValueError, "'except_last'"),
        (lambda: Pipe(spread([linear()] * 2, 2)), ValueError, "share a weight"),
        (
            lambda: Pipe(nn.Sequential(nn.Sequential(linear(), linear().to("meta")))),
            ValueError,
            "one device",
        ),
        (lambda: NoChunk(3), TypeError, "takes a tensor"),
        (lambda: Pipe(mlp())(3, NoChunk(torch.ones(4))), TypeError, "no argument is a tensor"),
        (lambda: Pipe(mlp())(torch.ones(4, device="meta")), ValueError, "first partition"),
        (lambda: Pipe(mlp(), 4)(torch.ones(4), torch.ones(2)), RuntimeError, "different numbers"),
        (lambda: Pipe(nn.Sequential(Call(torch.sum)), 2)(torch.ones(4)), RuntimeError, "0-d"),
    ],
)
def test_mistakes_are_refused(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_writing_to_a_tensor_that_microbatches_share_is_refused():
    pipe = Pipe(nn.Sequential(Call(lambda x, shared: x * shared.add_(1))), 2)
    with pytest.raises(PipelineError, match="all micro-batches share"):
        pipe(torch.ones(2), NoChunk(torch.ones(1)))
