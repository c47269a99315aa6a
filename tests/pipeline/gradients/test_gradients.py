"""Whatever the model, the split and the batch, the unsplit model is the oracle."""

import copy
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from stagewire.pipeline import Pipeline, PipelineError
from tests.pipeline.ranks import (
    Apply,
    assert_matches_unsplit,
    mlp,
    on_pipeline,
    on_ranks,
    regression,
)


@dataclass
class Carried:
    hidden: torch.Tensor
    extras: dict


def carry(x, linear):
    y = linear(x)
    return Carried(y, {"skip": x, "again": (y, None), "mask": x > 0, "scale": 0.5})


def uncarry(value):
    extras = value.extras
    assert extras["again"][0] is value.hidden
    return value.hidden * extras["scale"] + extras["skip"] * extras["mask"]


def linear():
    return nn.Linear(4, 4)


BLOCKS = {
    "linear": lambda shared: [linear()],
    "frozen": lambda shared: [linear().requires_grad_(False)],
    "in place": lambda shared: [linear(), nn.ReLU(inplace=True)],
    "no parameters": lambda shared: [nn.Tanh(), nn.Identity()],
    "shared": lambda shared: [shared],
    "nested": lambda shared: [nn.Sequential(nn.LayerNorm(4), linear())],
    "object": lambda shared: [Apply(carry, linear()), Apply(uncarry)],
    "unused": lambda shared: [Apply(lambda x, f: (f(x), x), linear()), Apply(lambda p: p[1])],
    "detached": lambda shared: [Apply(torch.detach), linear()],
}
LOSSES = [
    lambda o, y: F.cross_entropy(o.flatten(0, 1), y.flatten()),
    lambda o, y: F.cross_entropy(o.transpose(1, 2), y, reduction="sum"),
    lambda o, y: F.cross_entropy(o.transpose(1, 2), y, torch.arange(1.0, 5.0, dtype=o.dtype)),
    lambda o, y: o.square().mean(),
    lambda o, y: o.logsumexp((0, 1, 2)),
]


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.data())
def test_generated_models_splits_and_batches(data):
    torch.manual_seed(0)
    shared = linear()
    kinds = data.draw(st.lists(st.sampled_from(list(BLOCKS)), min_size=1, max_size=5))
    model = nn.Sequential(*(layer for kind in kinds for layer in BLOCKS[kind](shared)), shared)
    cuts = sorted(data.draw(st.sets(st.integers(1, len(model) - 1), max_size=5)))
    batches = []
    for shape in data.draw(
        st.lists(st.tuples(st.integers(1, 9), st.integers(1, 4)), min_size=1, max_size=3)
    ):
        target = torch.randint(4, shape).masked_fill(torch.rand(shape) < 0.4, -100)
        batches.append((torch.randn(*shape, 4, dtype=torch.float64), target))
    chunks = len(cuts) + 1
    shapes = [(name, chunks) for name in ("auto", "gpipe", "1f1b", "zb-h1")]
    if chunks % 2 == 0:
        shapes += [(name, chunks // 2) for name in ("auto", "interleaved", "zb-v")] * 2
    schedule, stages = data.draw(st.sampled_from(shapes))
    assert_matches_unsplit(
        model.double(),
        batches,
        data.draw(st.sampled_from(LOSSES)),
        stages=stages,
        schedule=schedule,
        checkpoint=data.draw(st.booleans()),
        split=data.draw(st.sampled_from([cuts, None])),
        microbatches=data.draw(st.integers(1, 6)),
    )


@pytest.mark.parametrize("rows", [2, 10_000])
def test_every_stage_may_begin_in_place(rows):
    model = nn.Sequential(nn.ReLU(inplace=True), linear(), nn.ReLU(inplace=True), linear())
    assert_matches_unsplit(model, [regression(2 * rows)], F.mse_loss, split=[2], microbatches=2)


def test_a_large_unused_activation_leaves_no_gradient():
    model = nn.Sequential(*BLOCKS["unused"](None), linear())
    assert_matches_unsplit(model, [regression(20_000)], F.mse_loss, split=[1], microbatches=2)


def test_each_microbatch_may_have_its_own_length():
    trim = Apply(lambda x: x[:, : int(x.any(-1).sum(1).max())])
    model = nn.Sequential(
        trim, *(nn.Linear(4, 4, bias=False) for _ in range(3)), Apply(lambda x: x.sum(1))
    )
    x = torch.randn(6, 6, 4) * torch.ones(6, 6).tril()[..., None]
    assert_matches_unsplit(model, [(x, torch.randn(6, 4))], F.mse_loss, stages=4, microbatches=6)


def test_structured_input():
    first = Apply(lambda d, f: f(d["x"]) * d["gain"] if d["on"] else d["x"], linear())
    x, y = regression()
    batch = {"x": x, "gain": torch.tensor(2.0), "on": True}, y
    assert_matches_unsplit(nn.Sequential(first, linear()), [batch], F.mse_loss, microbatches=3)


def test_writing_to_one_of_two_views_is_refused():
    model = nn.Sequential(
        linear(), Apply(lambda x: (x, x[:, :2])), Apply(lambda p: p[0] + p[1].mul_(2).sum(1, True))
    )
    x, y = regression()
    with pytest.raises(PipelineError, match="shared memory with another"):
        on_pipeline(model, 2, lambda pipe: pipe.step(x, target=y), loss_fn=F.mse_loss, split=[2])


def tied_model(sparse=False):
    model = nn.Sequential(nn.Embedding(6, 4, sparse=sparse), linear(), nn.Linear(4, 6))
    model[2].weight = model[0].weight
    return model


def test_tied_weights_with_a_sparse_gradient():
    batches = [tuple(torch.randint(6, (2, 8))) for _ in range(2)]
    assert_matches_unsplit(tied_model(sparse=True), batches, F.cross_entropy, stages=3)


def test_ranks_with_different_seeds_train_the_first_ranks_tied_model():
    models = [tied_model().double() for _ in range(3)]
    reference = copy.deepcopy(models[0])
    batches = [torch.randint(6, (2, 7)) for _ in range(10)]

    optimizer = torch.optim.Adam(reference.parameters(), lr=0.01)
    for x, y in batches:
        F.cross_entropy(reference(x), y).backward()
        nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()

    def train(streams):
        pipe = Pipeline(models[streams.rank], loss_fn=F.cross_entropy, streams=streams)
        optimizer = torch.optim.Adam(pipe.parameters(), lr=0.01)
        for x, y in batches:
            pipe.step(x, target=y)
            pipe.clip_grad_norm_(0.5)
            optimizer.step()
            optimizer.zero_grad()
        return dict(pipe.named_parameters())

    first, middle, last = on_ranks(3, train)
    assert torch.equal(first["0.weight"], last["0.weight"])
    torch.testing.assert_close(first | middle | last, dict(reference.named_parameters()))


def test_using_another_stages_parameter_behind_its_back_is_refused():
    x, y = regression()
    models = [mlp(), mlp()]

    def train(streams):
        model = models[streams.rank]

        def decayed(output, target):
            return F.mse_loss(output, target) + 1e-8 * model[0].weight.square().sum()

        Pipeline(model, loss_fn=decayed, streams=streams).step(x, target=y)

    with pytest.raises(PipelineError, match=r"0\.weight belongs to stage 0"):
        on_ranks(2, train)


def test_running_statistics_shared_between_stages_are_refused():
    norm = nn.BatchNorm1d(4)
    x, y = regression()
    with pytest.raises(PipelineError, match=r"buffer 0\.\w+ changed"):
        on_pipeline(
            nn.Sequential(norm, linear(), norm),
            2,
            lambda pipe: pipe.step(x, target=y),
            loss_fn=F.mse_loss,
            microbatches=1,
        )


@pytest.mark.parametrize("norm_type", [1, 2, float("inf")])
def test_clipping_uses_the_whole_models_norm(norm_type):
    model = nn.Sequential(*tied_model(), nn.Tanh())
    x, y = torch.randint(6, (2, 8))

    def clip(pipe):
        pipe.step(x, target=y)
        norm = pipe.clip_grad_norm_(0.01, norm_type)
        return norm, {name: parameter.grad for name, parameter in pipe.named_parameters()}

    results = on_pipeline(model, 4, clip, loss_fn=F.cross_entropy)
    F.cross_entropy(model(x), y).backward()
    wanted = nn.utils.clip_grad_norm_(model.parameters(), 0.01, norm_type)
    for norm, gradients in results:
        torch.testing.assert_close(norm, wanted)
        for name, gradient in gradients.items():
            torch.testing.assert_close(gradient, model.get_parameter(name).grad)


def test_bfloat16_norms_are_summed_in_float32():
    def norm(pipe):
        for parameter in pipe.parameters():
            parameter.grad = torch.ones_like(parameter)
        return pipe.clip_grad_norm_(1.0, norm_type=1)

    assert [n.item() for n in on_pipeline(mlp(3, 33).bfloat16(), 2, norm)] == [3 * 33 * 34] * 2


def test_an_infinite_norm_raises_on_every_rank_if_asked():
    def clip(pipe):
        if pipe.rank == 1:
            next(pipe.parameters()).grad = torch.full((4, 4), torch.inf)
        with pytest.raises(PipelineError, match="norm is inf"):
            pipe.clip_grad_norm_(1.0, error_if_nonfinite=True)
        return pipe.clip_grad_norm_(1.0).item()

    assert on_pipeline(mlp(), 2, clip) == [torch.inf] * 2
