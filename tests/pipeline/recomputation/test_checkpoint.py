"""Recomputation changes memory and nothing else, in a `Pipe` and in a `Pipeline`."""

import copy
import gc
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils import checkpoint as torch_checkpoint

from stagewire.pipeline import Pipe, Pipeline, PipelineError, is_checkpointing, is_recomputing
from tests.pipeline.pipes import MODES, Call, assert_pipe_matches, gradients, spread
from tests.pipeline.ranks import assert_matches_unsplit, mlp, on_pipeline, regression


def step_pipe(threads):
    def step(model, x, checkpoint, mode):
        model = copy.deepcopy(model)
        with mode():
            output = Pipe(spread(model, threads), 3, checkpoint)(x).local_value()
        output.float().square().mean().backward()
        return gradients(model), list(model.buffers())

    return step


def step_pipeline(stages):
    def step(model, x, checkpoint, mode):
        def body(pipe):
            with mode():
                pipe.step(x)
            held = [
                buffer for buffer in pipe._layout.model.buffers() if type(buffer) is torch.Tensor
            ]
            return gradients(pipe), held

        options = {"loss_fn": lambda o, _: o.float().square().mean(), "microbatches": 3}
        options["normalizer"] = "samples"  # Spares the layers, which count calls, the first check.
        results = on_pipeline(model, stages, body, checkpoint=checkpoint, **options)
        return [g for r in results for g in r[0]], [b for r in results for b in r[1]]

    return step


@pytest.fixture(
    params=[step_pipe(1), step_pipe(3), step_pipeline(1), step_pipeline(3)],
    ids=["pipe", "pipe on threads", "one stage", "three stages"],
)
def step(request):
    """Trains a copy of a model on three micro-batches. Returns its gradients and buffers."""

    def seeded(model, x, checkpoint, mode=torch.enable_grad, seed=1):
        torch.manual_seed(seed)
        return request.param(model, x, checkpoint, mode), torch.get_rng_state()

    return seeded


def blocks(*makers):
    """Three layers, each a linear one followed by what `makers` build."""
    return nn.Sequential(
        *(
            Call(lambda f, x: f(x), nn.Sequential(nn.Linear(4, 4), *(make() for make in makers)))
            for _ in range(3)
        )
    )


def assert_same_in_every_mode(step, model, **options):
    x = torch.randn(9, 4)
    wanted = step(model, x, "never", **options)
    for mode in MODES:
        torch.testing.assert_close(step(model, x, mode, **options), wanted, rtol=0, atol=0)


def noise(x):
    x = x * torch.rand_like(x) + torch.randn(x.shape) * torch.randint(3, x.shape)
    return x[:, torch.randperm(4)] * torch.bernoulli(torch.full_like(x, 0.9))


def test_random_numbers_are_the_same_and_follow_the_seed(step):
    model = blocks(lambda: nn.Dropout(0.2), nn.RReLU, lambda: Call(noise))
    assert_same_in_every_mode(step, model)
    x = torch.randn(9, 4)
    first, second = (step(model, x, "always", seed=seed)[0][0][0] for seed in (1, 2))
    assert not torch.equal(first, second)


def test_every_layer_and_microbatch_has_its_own_mask(step):
    masks = []

    def record(x):
        masks.append(tuple(F.dropout(torch.ones(64)).tolist()))
        return x

    step(blocks(lambda: Call(record)), torch.ones(9, 4), "always")
    assert (len(masks), len(set(masks))) == (18, 9)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.BatchNorm1d(4),
        lambda: nn.BatchNorm1d(4, momentum=None),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
        lambda: Counting(1),
        lambda: Counting(100_000),
    ],
)
def test_buffers_change_once_and_are_seen_as_they_were(step, make):
    assert_same_in_every_mode(step, blocks(make))


class Counting(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.register_buffer("calls", torch.zeros(size))

    def forward(self, x):
        return x * self.calls.add_(1).mean()


def test_autocast_is_repeated(step):
    seen = []
    model = blocks(lambda: Call(lambda x: (seen.append(x.dtype), x)[1]))
    assert_same_in_every_mode(step, model, mode=lambda: torch.autocast("cpu", torch.bfloat16))
    assert seen == [torch.bfloat16] * (9 + 18 + 15 + 9)


@pytest.mark.parametrize(("mode", "count"), [("always", 3), ("except_last", 2), ("never", 0)])
def test_layers_can_tell_which_pass_they_are_in(step, mode, count):
    seen = []
    probe = Call(lambda x: (seen.append((is_checkpointing(), is_recomputing())), x)[1])
    step(nn.Sequential(*mlp(2), probe), torch.ones(9, 4), mode)
    wanted = [(False, False)] * (3 - count) + [(False, True)] * count + [(True, False)] * count
    assert sorted(seen) == wanted


def test_a_cache_passed_between_layers_grows_once(step):
    def attend(f, state):
        state["cache"].append(f(state["cache"][-1]))
        state["out"] = torch.stack(state["cache"]).square().mean(0)
        return state

    middle = [Call(attend, nn.Linear(4, 4)) for _ in range(3)]
    model = nn.Sequential(Call(lambda x: {"cache": [x]}), *middle, Call(lambda s: s["out"]))
    assert_same_in_every_mode(step, model)


@pytest.mark.parametrize("rows", [2, 10_000])
@pytest.mark.parametrize("loss", [F.mse_loss, lambda o, y: F.mse_loss(o, y).sqrt()])
def test_a_recomputed_stage_may_begin_in_place(rows, loss):
    model = nn.Sequential(*(m for f in mlp() for m in (nn.LeakyReLU(inplace=True), f))).double()
    batch = [tensor.double() for tensor in regression(4 * rows)]
    assert_matches_unsplit(
        model, [batch], loss, stages=3, split=[2, 4], microbatches=4, checkpoint=True
    )


def test_a_pipeline_refuses_an_unknown_mode():
    with pytest.raises(ValueError, match="checkpoint must be"):
        on_pipeline(mlp(), 1, Pipeline.close, checkpoint="often")


def test_a_write_through_one_of_two_views():
    views = Call(lambda f, x: [y := f(x), y[:, :2]], nn.Linear(4, 4))
    write = Call(lambda p: p[1].mul_(2).sum(1, True) * p[0].square())
    assert_pipe_matches(nn.Sequential(views, write), torch.randn(4, 4), checkpoint="always")


def test_a_layer_may_differentiate_in_forward():
    def force(f, x):
        return torch.autograd.grad(f(x).tanh().sum(), x, create_graph=True)[0]

    model = nn.Sequential(nn.Linear(4, 4), Call(force, nn.Linear(4, 4)))
    assert_pipe_matches(model, torch.randn(4, 4), chunks=2, checkpoint="always")


def test_second_derivatives():
    pipe = Pipe(blocks(nn.Tanh).double(), 2, "always")
    x = torch.randn(2, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: pipe(x).local_value(), x, fast_mode=True)


def test_lazy_layers_are_initialised_once():
    def train(mode):
        torch.manual_seed(0)
        pipe = Pipe(nn.Sequential(nn.Sequential(nn.LazyLinear(4), nn.Dropout())), 2, mode)
        pipe(torch.ones(4, 3)).local_value().sum().backward()
        return gradients(pipe)

    torch.testing.assert_close(train("always"), train("never"))


def test_rewinding_the_process_generator_on_another_thread_spoils_no_mask():
    meeting = threading.Barrier(2, timeout=10)

    def drop(x):
        if len(x) == 1 and not is_recomputing():
            meeting.wait()
            meeting.wait()
        return F.dropout(x)

    def reseed(x):
        if len(x) == 2 and not is_recomputing():
            meeting.wait()
            torch.manual_seed(5)
            meeting.wait()
        return x

    x = torch.ones(3, 64, requires_grad=True)
    output = Pipe(spread([Call(drop), Call(reseed)], 2), 2, "always")(x).local_value()
    output.sum().backward()
    assert torch.equal(x.grad, output)


def test_a_layers_own_generator_is_replayed():
    layer = Call(lambda x: x * torch.rand(x.shape, generator=layer.generator))
    layer.generator, x = torch.Generator(), torch.ones(4, requires_grad=True)
    output = Pipe(nn.Sequential(layer), 2, "always")(x).local_value()
    state = layer.generator.get_state()
    output.sum().backward()
    assert torch.equal(x.grad, output)
    assert torch.equal(layer.generator.get_state(), state)


def test_eval_between_the_passes_changes_nothing():
    pipe = Pipe(blocks(nn.Dropout), 2, "always")
    found = []
    for training in True, False:
        torch.manual_seed(0)
        output = pipe.train()(torch.ones(4, 4)).local_value()
        found.append(torch.autograd.grad(output.sum(), list(pipe.train(training).parameters())))
        assert pipe[0].training == training
    torch.testing.assert_close(*found)


def test_nothing_is_checkpointed_in_eval_or_without_gradients():
    pipe, x = Pipe(nn.Sequential(Call(lambda x: is_checkpointing())), 1, "always"), torch.ones(1)
    with torch.no_grad():
        assert pipe(x).local_value() == [False]
    assert pipe(x).local_value() == [True]
    assert pipe.eval()(x).local_value() == [False]


@pytest.mark.parametrize(("mode", "held"), [("always", 0), ("except_last", 3), ("never", 9)])
@pytest.mark.parametrize("backward", [True, False])
def test_activations_are_freed_without_the_collector(mode, held, backward):
    storages, peak = [], [0]

    def alive():
        return sum(storage() is not None for storage in storages)

    def note(x):
        storages.append(weakref.ref(x.untyped_storage()))
        peak[0] = max(peak[0], alive())
        return x.square()

    pipe = Pipe(blocks(nn.Tanh, lambda: Call(note)), 3, mode)
    gc.disable()
    try:
        output = pipe(torch.ones(9, 4)).local_value()
        assert alive() == held
        if backward:
            output.sum().backward()
        else:
            del output
        assert (alive(), peak[0]) == (0, max(held, 1))
    finally:
        gc.enable()


def test_a_step_before_backward_is_refused():
    pipe = Pipe(mlp(), checkpoint="always")
    output = pipe(torch.ones(2, 4)).local_value()
    pipe[1].weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        output.sum().backward()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.sigmoid().mul_(2), "inplace"),
        (lambda x: x.sin().sin() if is_recomputing() else x.sin(), "something else"),
        (lambda x: x if is_recomputing() else x.sin(), "something else"),
    ],
)
def test_a_wrong_gradient_is_refused(function, message):
    output = Pipe(nn.Sequential(Call(function)), 1, "always")(torch.ones(2, requires_grad=True))
    with pytest.raises(PipelineError, match=message):
        output.local_value().sum().backward()
    assert not is_recomputing()


def test_torchs_own_checkpoint_works_only_on_one_thread():
    def inner(x):
        return torch_checkpoint.checkpoint(F.dropout, x, use_reentrant=False)

    x = torch.ones(2, 64, requires_grad=True)
    output = Pipe(nn.Sequential(Call(inner)), 2)(x).local_value()
    output.sum().backward()
    assert torch.equal(x.grad, output)
    with pytest.raises(PipelineError, match="several threads"):
        Pipe(spread([nn.Identity(), Call(inner)], 2), 2)(x)
