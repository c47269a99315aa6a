"""Every loss must be exact. Those of a known form must also keep 1F1B's memory."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from stagewire.pipeline import PipelineError
from stagewire.pipeline.loss import Loss
from tests.pipeline.loss.losses import Driver, Fused, assert_exact, gradients, on_replicas, unsplit
from tests.pipeline.ranks import Apply, assert_matches_unsplit, mlp, on_pipeline, regression

CLASSES = 5
WEIGHTS = torch.tensor([0.0, 0.5, 1.0, 2.0, 4.0])


def flat(logits, y, **options):
    return F.cross_entropy(logits.reshape(-1, logits.size(-1)), y.reshape(-1), **options)


def per_token(logits, y):
    return flat(logits, y, reduction="none").view_as(y)


def in_place_arithmetic(logits, y):
    loss = 0
    loss += flat(logits, y)
    loss += 0.1 * logits.square().mean()
    loss /= 4
    return loss


def relabel_in_place(logits, y):
    y.clamp_(min=1)
    y -= 1
    logits /= 2
    return flat(logits, y)


def divide_by_selected(logits, y):
    kept = per_token(logits, y)[y >= 0]
    return kept.sum() * y.numel() / len(kept)


BY_SHARES = {
    "mean": flat,
    "sum": lambda o, y: flat(o, y, reduction="sum"),
    "class weights": lambda o, y: flat(o, y, weight=WEIGHTS),
    "smoothing": lambda o, y: flat(o, y, weight=WEIGHTS, label_smoothing=0.1),
    "other ignore_index": lambda o, y: flat(o, y.clamp(min=0), ignore_index=0),
    "module": lambda o, y: nn.CrossEntropyLoss(WEIGHTS)(o.transpose(1, 2), y),
    "shifted": lambda o, y: flat(o[..., :-1, :].contiguous().float(), y[:, 1:]),
    "nll": lambda o, y: F.nll_loss(o.log_softmax(-1).flatten(0, 1), y.flatten()),
    "soft labels": lambda o, y: F.cross_entropy(
        o[:, 0], F.one_hot(y[:, 0].clamp(min=0), CLASSES).float(), weight=WEIGHTS
    ),
    "batchmean": lambda o, y: F.kl_div(
        o.log_softmax(-1), torch.full_like(o, 0.2), reduction="batchmean"
    ),
    "l1": lambda o, y: nn.L1Loss()(o[..., 0], y.clamp(min=0).float()),
    "hand-written": lambda o, y: ((1 - o.sigmoid()) ** 2).mean(),
    "masked by product": lambda o, y: (per_token(o, y) * (y >= 0)).sum() / (y >= 0).sum(),
    "masked by index": lambda o, y: F.cross_entropy(o[y >= 0], y[y >= 0]),
    "mean of selected": lambda o, y: per_token(o, y)[(y >= 0) & ~(y == 2)].mean(),
    "mean per sample": lambda o, y: per_token(o, y).sum(dim=1).mean(),
    "several terms": lambda o, y: flat(o, y) + 1e-2 * o.logsumexp(-1).pow(2).mean() - o.sum() / 90,
    "in-place arithmetic": in_place_arithmetic,
}
JOINED = {
    "root": lambda o, y: o.square().mean().sqrt(),
    "constant added": lambda o, y: flat(o, y) + 1e-4,
    "contrastive": lambda o, y: F.cross_entropy(o[:, 0] @ o[:, 1].T, torch.arange(len(o))),
    "divided by len": lambda o, y: flat(o, y, reduction="sum") / len(y),
    "divided by item": lambda o, y: flat(o, y, reduction="sum") / (y >= 0).sum().item(),
    "divided by int": lambda o, y: flat(o, y, reduction="sum") / int((y >= 0).sum()),
    "divided by selected": divide_by_selected,
    "weighted l1": lambda o, y: F.l1_loss(o[..., 0], y.float(), weight=(y >= 0).float()),
    "weighted mse": lambda o, y: F.mse_loss(o[..., 0], y.float(), weight=(y >= 0).float()),
    "centred": lambda o, y: flat(o - o.mean(0), y),
    "mixed after a transpose": lambda o, y: flat(o.transpose(0, 1).softmax(1).transpose(0, 1), y),
    "leading rows": lambda o, y: flat(o[:7], y[:7]),
    "selected by output": lambda o, y: o[o > 0].mean(),
    "largest": lambda o, y: per_token(o, y).max(),
    "in-place operands": relabel_in_place,
    "fused": lambda o, y: Fused.apply(o),
    "fixed batch size": lambda o, y: F.cross_entropy(o.view(48, CLASSES), y.view(48)),
}


def language_model():
    return nn.Sequential(nn.Embedding(CLASSES, 4), nn.Linear(4, 4), nn.Linear(4, CLASSES))


def token_batches():
    """A batch with no padding, to hide the normaliser at first, then ever more ragged ones."""
    batches = [tuple(torch.randint(CLASSES, (2, 8, 6))) for _ in range(4)]
    batches[1][1][torch.rand(8, 6) < 0.4] = -100
    batches[2][1][:3] = -100
    batches[3][1][3:] = -100
    return batches


def keyword_batches():
    return [{"input": x, "target": y} for x, y in token_batches()]


@pytest.mark.parametrize(("microbatches", "replicas"), [(3, 1), (2, 3)])
@pytest.mark.parametrize("name", BY_SHARES)
def test_known_losses_are_exact_one_microbatch_at_a_time(name, microbatches, replicas, caplog):
    options = {"loss_fn": BY_SHARES[name], "microbatches": microbatches, "replicas": replicas}
    assert not assert_exact(language_model(), keyword_batches(), **options)
    assert not caplog.records


@pytest.mark.parametrize("replicas", [1, 3])
@pytest.mark.parametrize("name", JOINED)
def test_other_losses_are_exact_on_the_joined_batch_and_say_so_once(name, replicas, caplog):
    options = {"loss_fn": JOINED[name], "microbatches": 4, "replicas": replicas}
    assert assert_exact(language_model(), keyword_batches(), **options)
    assert caplog.text.count("called on the whole batch") == replicas


@pytest.mark.parametrize(("stages", "replicas"), [(3, 1), (4, 2)])
@pytest.mark.parametrize("loss_fn", [flat, JOINED["contrastive"]])
def test_both_ways_work_across_stages_even_if_a_replica_has_no_samples(loss_fn, stages, replicas):
    x, y = token_batches()[1]
    batches = [*token_batches(), (x[:1], y[:1]), (x[:3], y[:3])]
    assert_matches_unsplit(language_model(), batches, loss_fn, stages=stages, replicas=replicas)


def test_a_weight_that_the_loss_reads_is_counted_once_and_scaled():
    def loss_of(model):
        return lambda o, y: flat(o, y) + model[2].weight.square().sum()

    def run(driver, replica):
        driver.loss = Loss(loss_of(driver.model), None, driver.gather)
        return driver.step(x[:2], target=y[:2], scale=lambda seed: seed * 8)

    model, (x, y) = language_model(), token_batches()[1]
    losses, found = on_replicas(3, model, run)
    wanted = loss_of(model)(model(x[:2]), y[:2])
    (8 * wanted).backward()
    torch.testing.assert_close((losses, found), ([wanted] * 3, gradients(model)))


class Untouchable(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        raise AssertionError(f"{func} touched a tensor that the loss does not use")


@pytest.mark.parametrize("loss_fn", [flat, JOINED["contrastive"], JOINED["fused"]])
def test_outputs_that_the_loss_does_not_use_are_left_alone(loss_fn):
    def on_logits(output, target):
        return loss_fn(output["logits"], target)

    cache = torch.zeros(3).as_subclass(Untouchable)
    model = language_model().append(Apply(lambda x: {"cache": cache, "sum": x.sum(), "logits": x}))
    assert_exact(model, keyword_batches(), loss_fn=on_logits)
    x, y = token_batches()[2]
    found = Driver(model, loss_fn=on_logits).evaluate(x, target=y)
    torch.testing.assert_close(found, on_logits(model(x), y))


def test_an_output_with_no_rows_needs_a_normalizer():
    def loss_fn(output, target):
        return flat(output[0], target) + output[1]

    model = language_model().append(Apply(lambda x: (x, x.square().mean())))
    batch = keyword_batches()[0]
    with pytest.raises(PipelineError, match=r"output of shape \[\].*normalizer="):
        Driver(model, loss_fn=loss_fn).step(**batch)
    assert not assert_exact(model, [batch], loss_fn=loss_fn, normalizer="samples")


def test_a_normalizer_spares_a_loss_fn_from_being_joined():
    def labelled(input, target):
        return (target >= 0).sum()

    model, options = language_model(), {"loss_fn": JOINED["divided by item"]}
    assert not assert_exact(model, keyword_batches(), normalizer=labelled, replicas=2, **options)
    batch = keyword_batches()[2]
    found = Driver(model, normalizer=labelled, **options).evaluate(**batch)
    torch.testing.assert_close([found], unsplit(model, [batch], options["loss_fn"])[0])


@pytest.mark.parametrize("own_batches", [False, True])
def test_evaluate_gives_the_output_for_what_was_passed_and_the_loss_over_all(own_batches):
    def run(driver, replica):
        rows = shares[replica]
        return driver.evaluate(x[rows]), driver.evaluate(x[rows], target=y[rows])

    model, (x, y) = language_model(), token_batches()[1]
    shares = [slice(0, 3), slice(3, 8)] if own_batches else [slice(None)] * 2
    found, _ = on_replicas(2, model, run, own_batches=own_batches, loss_fn=flat)
    torch.testing.assert_close(found, [(model(x[rows]), flat(model(x), y)) for rows in shares])


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda x: x @ x.T, "batch on dimension 0"),
        (lambda x: x[:, : len(x)], "pad the output"),
        (lambda x: (x, len(x)), "other than their tensors"),
    ],
)
def test_outputs_that_cannot_be_joined_are_refused(layer, message):
    with pytest.raises(PipelineError, match=message):
        Driver(Apply(layer), microbatches=2).evaluate(torch.randn(5, 4))


def test_a_wholly_masked_batch_is_nan_with_zero_gradients_as_in_torch():
    x, y = token_batches()[0]
    masked = torch.full_like(y, -100)
    assert_matches_unsplit(language_model(), [(x, masked), (x, y), (x, masked)], flat)


def test_a_loss_that_fails_on_a_single_sample_is_joined():
    def loss_fn(output, target):
        return F.binary_cross_entropy_with_logits(output.squeeze(), target)

    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    batches = [(torch.randn(samples, 4), torch.rand(samples)) for samples in (8, 5, 8)]
    assert_matches_unsplit(model, batches, loss_fn, microbatches=4)


def test_structured_outputs_and_targets(caplog):
    def loss_fn(output, target):
        return F.mse_loss(output["value"], target[0]) + F.cross_entropy(output["class"], target[1])

    heads = Apply(lambda x, a, b: {"value": a(x), "class": b(x), "kind": "heads"}, *mlp(2))
    x, y = regression(7)
    batch = x, (y, torch.tensor([0, -100, 2, -100, -100, 1, 3]), torch.tensor(1.0))
    assert_matches_unsplit(nn.Sequential(*mlp(2), heads), [batch], loss_fn, microbatches=3)
    assert not caplog.records


def test_bfloat16_is_not_mistaken_for_a_mismatch(caplog):
    x, y = token_batches()[1]
    model = language_model().bfloat16()
    losses = on_pipeline(model, 2, lambda pipe: pipe.step(x, target=y), loss_fn=flat)
    torch.testing.assert_close(losses[0], flat(model(x), y))
    assert not caplog.records


def test_a_loss_that_changes_within_a_step_is_refused():
    widths = itertools.cycle([4, 4, 2, 2])
    model = nn.Sequential(*mlp(), Apply(lambda x: x[:, : next(widths)]))
    with pytest.raises(PipelineError, match="treated micro-batch 2 differently"):
        on_pipeline(
            model,
            2,
            lambda pipe: pipe.step(torch.ones(8, 4)),
            loss_fn=lambda output, _: output.mean(),
        )


@pytest.mark.parametrize(
    ("loss_fn", "error", "message"),
    [
        (nn.MSELoss(reduction="none"), TypeError, r"one element, not shape \[8, 4\]"),
        (lambda o, y: F.mse_loss(o, y).item(), TypeError, "one element, not float"),
        (lambda o, y: F.mse_loss(o.detach(), y), PipelineError, "trained nothing"),
        (lambda o, y: 1 / 0, ZeroDivisionError, "division"),
        (None, TypeError, "pass loss_fn="),
    ],
)
def test_broken_losses_raise(loss_fn, error, message):
    x, y = regression()
    with pytest.raises(error, match=message):
        on_pipeline(mlp(), 2, lambda pipe: pipe.step(x, target=y), loss_fn=loss_fn)
