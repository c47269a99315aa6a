"""Batches that are bad, or not cut along dimension 0, and arguments that are more than data."""

import copy
from dataclasses import dataclass, field

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from stagewire.errors import PeerError
from stagewire.pipeline import Microbatch, Pipeline, PipelineError, Refusal
from tests.pipeline.ranks import (
    Apply,
    assert_matches_unsplit,
    mlp,
    on_pipeline,
    outcomes,
    regression,
)


class Net(nn.Module):
    """`code(self, *args, **kwargs)` is its forward."""

    def __init__(self, code, **modules):
        super().__init__()
        self.code, self.blocks = code, nn.ModuleList(mlp(2))
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, *args, **kwargs):
        return self.code(self, *args, **kwargs)

    def chain(self, x):
        for block in self.blocks:
            x = block(x).tanh()
        return x


@pytest.mark.parametrize("options", [{}, {"replicas": 2}, {"replicas": 2, "batches": "replica"}])
def test_bad_arguments_leave_the_pipeline_open(options):
    model, (x, y) = mlp(4), regression()

    def run(pipe):
        for error, message, call in [
            (ValueError, "empty", lambda: pipe.step(x[:0], target=y[:0])),
            (ValueError, "empty", lambda: pipe.step([])),
            (ValueError, "dimension 0", lambda: pipe.evaluate(x, target=y[:3])),
            (TypeError, "ndarray", lambda: pipe.step(x.numpy(), target=y)),
            (TypeError, "one list", lambda: pipe.step([Microbatch(x)], target=y)),
            (ValueError, "norm_type", lambda: pipe.clip_grad_norm_(1.0, 0)),
        ]:
            with pytest.raises(error, match=message):
                call()
        return pipe.step(x, target=y)

    found = on_pipeline(model, 4, run, loss_fn=F.mse_loss, **options)
    assert_close(found, [F.mse_loss(model(x), y)] * 4)


@pytest.mark.parametrize("odd", [0, 1, 2])
def test_a_bad_batch_on_one_rank_ends_all(odd):
    model, (x, y) = mlp(), regression()

    def run(streams):
        pipe = Pipeline(copy.deepcopy(model), loss_fn=F.mse_loss, streams=streams)
        pipe.step(x, target=y[:3] if pipe.rank == odd else y)

    assert all(isinstance(r, ValueError | PipelineError | PeerError) for r in outcomes(3, run))


@pytest.mark.parametrize("replicas", [1, 2])
def test_outputs_that_cannot_be_joined_leave_the_pipeline_open(replicas):
    def run(pipe):
        with pytest.raises(Refusal, match="batch on dimension 0"):
            pipe.evaluate(x)
        return len(pipe.state_dict())

    model, x = nn.Sequential(*mlp(2), Apply(lambda x: x @ x.T)), regression()[0]
    assert on_pipeline(model, 2 * replicas, run, microbatches=2, replicas=replicas)[0] == 4


def recurrent(**options):
    return Net(lambda self, x: self.rnn(self.chain(x)), rnn=nn.LSTM(4, 4, 2, **options))


def first_mse(output, target):
    return F.mse_loss(output[0], target)


@pytest.mark.parametrize("length", [8, 16])
@pytest.mark.parametrize("kind", ["lstm", "transformer"])
def test_a_sequence_first_model_is_refused(kind, length):
    layer = nn.TransformerEncoderLayer(4, 2, 8)
    attending = Net(lambda self, x: (self.layer(self.chain(x)),), layer=layer)
    x = torch.randn(length, 3, 4)

    def run(pipe):
        for _ in range(2):
            with pytest.raises(Refusal, match="batch_first=True"):
                pipe.step(x, target=x)

    on_pipeline(recurrent() if kind == "lstm" else attending, 2, run, loss_fn=first_mse)


@pytest.mark.parametrize(
    "last",
    [
        lambda x: F.dropout(x, 0.5, training=True),
        lambda x: x * 2 if torch.rand(()) > 0.5 else x,
        lambda x: x * 2 if len(x) > 3 else x,
        lambda x: x * 2 if x.max() > 0.8 else x,
        lambda x: x.bfloat16() @ torch.ones(4, 4, dtype=torch.bfloat16),
    ],
)
def test_chance_branches_and_rounding_are_not_refused(last):
    def loss_fn(output, target):
        return F.mse_loss(output.float(), target)

    model, (x, y) = nn.Sequential(*mlp(2), Apply(last)), regression(16)
    assert on_pipeline(model, 2, lambda pipe: pipe.step(x, target=y), loss_fn=loss_fn)[0] > 0


def test_the_check_leaves_buffers_as_they_were():
    class Counting(nn.Linear):
        def forward(self, x):
            self.seen = self.seen + len(x)
            return super().forward(x)

    model, (x, y) = nn.Sequential(Counting(4, 4), *mlp(1)), regression(16)
    model[0].register_buffer("seen", torch.tensor(0))

    def run(pipe):
        pipe.step(x, target=y)
        return pipe.state_dict()["0.seen"]

    assert on_pipeline(model, 2, run, loss_fn=F.mse_loss) == [16, 16]


@pytest.mark.parametrize("samples", [16, 7])
def test_outputs_are_joined_along_the_dimension_that_counts_samples(samples):
    model, x = recurrent(batch_first=True), torch.randn(samples, 3, 4)
    assert_close(on_pipeline(model, 2, lambda pipe: pipe.evaluate(x))[0], model(x))


def assert_exact(model, pieces, whole, replicas=1, **options):
    """`whole(model)` is the loss of all `pieces` together."""
    reference = copy.deepcopy(model)
    (wanted := whole(reference)).backward()

    def run(pipe):
        loss, found = pipe.step(pieces), pipe.evaluate(pieces)
        assert_close([loss, found if "loss_fn" in options else found[-1]["loss"]], [wanted] * 2)
        for name, parameter in pipe.named_parameters():
            assert_close(parameter.grad, reference.get_parameter(name).grad)

    on_pipeline(model, 2 * replicas, run, replicas=replicas, **options)


def sequences(lengths=((2, 5), (3, 2), (1, 7))):
    xs = [torch.randn(*shape, 4) for shape in lengths]
    ys = [torch.randint(4, shape) for shape in lengths]
    ys[0][:, :2] = -100
    return xs, ys


def flat(tensors, dims=1):
    return torch.cat([tensor.flatten(0, dims) for tensor in tensors])


def entropy(output, target):
    return F.cross_entropy(output.flatten(0, -2), target.flatten())


def penalised(output, target):
    return entropy(output, target) + 0.1 * output.square().mean()


@pytest.mark.parametrize(("loss_fn", "replicas"), [(entropy, 1), (penalised, 1), (penalised, 4)])
def test_ready_made_microbatches_have_an_exact_loss_fn(loss_fn, replicas, caplog):
    xs, ys = sequences()
    pieces = [Microbatch(x, target=y) for x, y in zip(xs, ys, strict=True)]
    assert_exact(
        mlp(2), pieces, lambda m: loss_fn(m(flat(xs)), flat(ys)), replicas, loss_fn=loss_fn
    )
    assert not caplog.text


@pytest.mark.parametrize(
    "loss_fn",
    [
        F.mse_loss,
        lambda o, t: F.mse_loss(o, t).sqrt(),
        lambda o, t: (o - t).square().sum() / len(t),
        lambda o, t: F.mse_loss(o[:, :2], t[:, :2]),
    ],
)
@pytest.mark.parametrize("replicas", [1, 2])
def test_lists_of_sequences(loss_fn, replicas):
    model = Net(lambda self, xs: self.chain(torch.stack([x.mean(0) for x in xs])))
    xs, y = [torch.randn(n + 2, 4) for n in range(6)], torch.randn(6, 4)
    pieces = [Microbatch(xs[a:b], target=y[a:b]) for a, b in [(0, 3), (3, 4), (4, 6)]]
    assert_exact(model, pieces, lambda m: loss_fn(m(xs), y), replicas, loss_fn=loss_fn)


@pytest.mark.parametrize("replicas", [1, 4])
def test_means_that_the_targets_do_not_tell_are_counted_first(replicas):
    def loss_fn(output, target):
        return F.mse_loss(output[1], target) + output[0].square().mean()

    def whole(model):
        outputs = [model(x) for x in xs]
        return loss_fn((flat(o[0] for o in outputs), flat([o[1] for o in outputs], 0)), y)

    model = nn.Sequential(*mlp(2), Apply(lambda x: (x, x.mean(1))))
    xs, y = sequences()[0], torch.randn(6, 4)
    pieces = [Microbatch(x, target=t) for x, t in zip(xs, y.split([2, 3, 1]), strict=True)]
    assert_exact(model, pieces, whole, replicas, loss_fn=loss_fn)


def test_a_sequence_first_batch_may_be_cut_by_hand():
    x, y = torch.randn(2, 6, 5, 4)
    pieces = [Microbatch(x[:, a:b], target=y[:, a:b]) for a, b in [(0, 3), (3, 5)]]
    assert_exact(recurrent(), pieces, lambda m: first_mse(m(x), y), loss_fn=first_mse)


@pytest.mark.parametrize(
    "loss_fn",
    [lambda o, t: (o - t).square().sum() / t.shape[1], lambda o, t: F.mse_loss(o[-1], t[-1])],
)
def test_a_loss_fn_that_needs_to_know_the_batch_dimension_is_refused(loss_fn):
    pieces = [Microbatch(x, target=x) for x in torch.randn(2, 6, 3, 4)]
    with pytest.raises(PipelineError, match="normalizer="):
        on_pipeline(mlp(2), 2, lambda pipe: pipe.step(pieces), loss_fn=loss_fn)


def own(loss_of):
    def code(self, x, labels, extra=None, **numbers):
        h = self.chain(x if extra is None else x + extra)
        return {"loss": loss_of(h, labels, **numbers), "h": h}

    return Net(code)


def summed(h, labels):
    return F.cross_entropy(h.flatten(0, -2), labels.flatten(), reduction="sum")


@pytest.mark.parametrize(
    ("loss_of", "numbers", "replicas"),
    [
        (entropy, {}, 1),
        (entropy, {}, 4),
        (penalised, {}, 2),
        (lambda h, y: 0.5 * summed(h, y) / (y >= 0).sum().clamp(min=1), {}, 1),
        (lambda h, y, items: summed(h, y) / items, {"items": 19}, 1),
        (summed, {}, 1),
    ],
)
def test_ready_made_microbatches_have_an_exact_own_loss(loss_of, numbers, replicas, caplog):
    xs, ys = sequences()
    pieces = [Microbatch(x=x, labels=y, **numbers) for x, y in zip(xs, ys, strict=True)]
    pieces[1].kwargs = {"extra": torch.zeros(4), **pieces[1].kwargs}
    assert_exact(own(loss_of), pieces, lambda m: m(flat(xs), flat(ys), **numbers)["loss"], replicas)
    assert loss_of is not entropy or not caplog.text


@pytest.mark.parametrize(
    "loss_of", [lambda h, y: summed(h, y) / len(y), lambda h, y: entropy(h, y) * len(y)]
)
def test_an_own_loss_that_may_hide_a_size_is_refused(loss_of):
    pieces = [Microbatch(x, y) for x, y in zip(*sequences([(3, 5)] * 2), strict=True)]
    with pytest.raises(PipelineError, match="normalizer="):
        on_pipeline(own(loss_of), 2, lambda pipe: pipe.step(pieces))


def test_ranks_with_different_microbatches_are_refused():
    x, y = regression()
    with pytest.raises(PipelineError, match="different batches"):
        on_pipeline(
            mlp(), 2, lambda p: p.step([Microbatch(x + p.rank, target=y)]), loss_fn=F.mse_loss
        )


@dataclass
class Cache:
    seen: list = field(default_factory=list)


@pytest.mark.parametrize("kind", [Cache, list])
def test_a_cache_that_was_left_behind_is_refused(kind):
    def code(self, x, cache, settings):
        seen = getattr(cache, "seen", cache)
        seen.append(self.chain(x))
        return sum(seen), cache

    model, x, settings = Net(code), regression()[0], Cache()

    def run(pipe):
        _, filled = pipe.evaluate(x, empty := kind(), settings)
        with pytest.raises(ValueError, match="passed before"):
            pipe.evaluate(x, empty, settings)
        return pipe.evaluate(x, filled, settings)[0]

    assert_close(on_pipeline(model, 2, run, microbatches=2)[0], 2 * model.chain(x))


def test_inference_mode_loses_no_write():
    class Adding(nn.Linear):
        def forward(self, x, total):
            total += (h := super().forward(x))
            return h

    def code(self, x):
        total = torch.zeros_like(x)
        for block in self.blocks:
            x = block(x, total)
        return total

    def run(pipe):
        with torch.inference_mode():
            return pipe.evaluate(x.clone())

    model, x = Net(code), regression()[0]
    model.blocks = nn.ModuleList(Adding(4, 4) for _ in range(2))
    assert_close(on_pipeline(model, 2, run)[0], model(x))


def test_a_target_goes_to_a_model_that_takes_one():
    class Taking(Net):
        def forward(self, x, target=None):
            return {"loss": F.mse_loss(self.chain(x), target)}

    x, y = regression()
    assert_matches_unsplit(Taking(None), [{"x": x, "target": y}], None, microbatches=3)
