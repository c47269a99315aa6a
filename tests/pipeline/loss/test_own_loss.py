"""A model that computes its own loss trains as on the whole batch, or is refused."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from stagewire.pipeline import PipelineError
from tests.pipeline.loss.losses import Driver, Fused, assert_exact, gradients, on_replicas, unsplit
from tests.pipeline.ranks import assert_matches_unsplit, on_pipeline

CLASSES = 5
WEIGHTS = torch.tensor([0.0, 0.5, 1.0, 2.0, 4.0])


class Model(nn.Module):
    """`loss(logits, labels, model, **extra)` is its loss."""

    def __init__(self, loss, wrap=lambda loss, logits: {"loss": loss, "logits": logits}):
        super().__init__()
        self.body = nn.Sequential(nn.Embedding(CLASSES, 4), nn.Linear(4, CLASSES))
        self.log_variance = nn.Parameter(torch.tensor(0.3))
        self.zeros = nn.Parameter(torch.zeros(3))
        self.loss, self.wrap = loss, wrap

    def forward(self, x, y=None, **extra):
        logits = self.body(x)
        return self.wrap(None if y is None else self.loss(logits, y, self, **extra), logits)


def batches():
    """One with no padding, to hide the normaliser from the probe, then ever more ragged ones."""
    found = [dict(zip("xy", torch.randint(CLASSES, (2, n, 6)), strict=True)) for n in (8, 8, 7, 8)]
    found[1]["y"][torch.rand(8, 6) < 0.4] = -100
    found[2]["y"][:3] = -100
    found[3]["y"][3:] = -100
    return found


def ce(logits, y, model=None, **options):
    return F.cross_entropy(logits.reshape(-1, CLASSES), y.reshape(-1), **options)


def per_token(logits, y):
    return ce(logits, y, reduction="none").view_as(y)


def total(logits, y):
    return ce(logits, y, reduction="sum")


def in_place_arithmetic(logits, y, _):
    loss = torch.tensor(0.0)
    loss += ce(logits, y)
    loss += 0.1 * logits.square().mean()
    loss /= 4
    return loss


def shifted_in_place(logits, y, _):
    labels = y.new_full(y.shape, -100)
    labels[:, :-1] = y[:, 1:]
    labels.masked_fill_(labels == 2, -100)
    return ce(logits, labels)


def written_through_a_view(logits, y, _):
    y[:, 0].fill_(-100)
    return ce(logits, y)


def trimmed(logits, y, _):
    length = 1 + int(y.shape[1] - 1 + 0 * y.max())
    return ce(logits[:, :length], y[:, :length])


def contrastive(logits, y=None, _=None):
    return F.cross_entropy(logits[:, 0] @ logits[:, 1].T, torch.arange(len(logits)))


def balance(logits):
    return logits.softmax(-1).mean((0, 1)).square().sum()


AT_ONCE = {
    "mean": ce,
    "sum": lambda o, y, _: total(o, y),
    "smoothed class weights": lambda o, y, _: ce(o, y, weight=WEIGHTS, label_smoothing=0.1),
    "module": lambda o, y, _: nn.CrossEntropyLoss(WEIGHTS)(o.transpose(1, 2), y),
    "padded": lambda o, y, _: ce(o.float(), F.pad(y, (0, 1), value=-100)[..., 1:].contiguous()),
    "size built in": lambda o, y, _: F.cross_entropy(o.flatten(0, 1), y.view(len(y) * 6)),
    "split": lambda o, y, _: sum(map(ce, o.chunk(2, 1), y.chunk(2, 1))) / 2,
    "shifted in place": shifted_in_place,
    "selected": lambda o, y, _: F.cross_entropy(o[y >= 0], y[y >= 0]),
    "mean of selected": lambda o, y, _: o[y >= 0].mean(),
    "selected pairs": lambda o, y, _: F.mse_loss(o[y >= 0][:, 0], y[y >= 0].float()),
    "masked": lambda o, y, _: (per_token(o, y) * (y >= 0)).sum() / (y >= 0).sum(),
    "clamped": lambda o, y, _: total(o, y) / (y >= 0).sum().clamp(min=1).to(o.dtype),
    "epsilon": lambda o, y, _: total(o, y) / ((y >= 0).float().sum() + 0.5),
    "divided by len": lambda o, y, _: total(o, y) / len(y),
    "divided before the sum": lambda o, y, _: (per_token(o, y) / len(y)).sum(),
    "mean of means": lambda o, y, _: o.square().mean(0).mean(),
    "batchmean": lambda o, y, _: F.kl_div(
        o.log_softmax(-1), torch.full_like(o, 0.2), reduction="batchmean"
    ),
    "l1": lambda o, y, _: nn.L1Loss()(o[..., 0], y.clamp(min=0).float()),
    "several terms": lambda o, y, _: ce(o, y) + 1e-2 * o.logsumexp(-1).mean() - o.sum() / 90 + 1,
    "stacked": lambda o, y, _: torch.stack([ce(o, y), ce(o[:, 1:], y[:, 1:])]).mean().view(1),
    "in-place arithmetic": in_place_arithmetic,
    "weight decay": lambda o, y, m: ce(o, y) + m.body[1].weight.square().sum() + m.zeros.sum(),
}
JOINED = {
    "root": lambda o, y, _: o.square().mean().sqrt(),
    "dice": lambda o, y, _: 1 - (o[..., 0].sigmoid() * (y > 2)).sum() / o.sigmoid().sum(),
    "learned weight": lambda o, y, m: ce(o, y) * (-m.log_variance).exp() + m.log_variance,
    "divided by item": lambda o, y, _: total(o, y) / (y >= 0).sum().item(),
    "divided by at least one": lambda o, y, _: total(o, y) / max(int((y >= 0).sum()), 1),
    "times a reciprocal": lambda o, y, _: total(o, y) * (50 / len(y)),
    "selected, then changed": lambda o, y, _: per_token(o, y)[y >= 0].sqrt().mean(),
    "labels from the output": lambda o, y, _: ce(o, y.masked_fill(o.argmax(-1) == 1, -100)),
    "written through a view": written_through_a_view,
    "trimmed": trimmed,
}
REFUSED = {
    "contrastive": contrastive,
    "largest": lambda o, y, _: per_token(o, y).max(),
    "centred": lambda o, y, _: ce(o - o.mean(0), y),
    "count inside the sum": lambda o, y, _: (per_token(o, y) / (y >= 0).sum()).sum(),
    "item inside the sum": lambda o, y, _: (per_token(o, y) / (y >= 0).sum().item()).sum(),
    "rescaled mask": lambda o, y, _: (per_token(o, y) / (y >= 0).float().mean()).mean(),
    "weighted l1": lambda o, y, _: F.l1_loss(o[..., 0], y.float(), weight=(y >= 0).float()),
    "fused": lambda o, y, _: Fused.apply(o),
    "fused beside another": lambda o, y, _: Fused.apply(o) + ce(o, y),
    "branch": lambda o, y, _: ce(o, y) if (y >= 0).any() else o.mean(),
    "skipped though it counts": lambda o, y, _: o.mean() if (y >= 0).any() else o.sum() * 0,
    "coefficient from the batch": lambda o, y, _: ce(o, y) * (1 if (y >= 0).all() else 2),
}


@pytest.mark.parametrize(("microbatches", "replicas"), [(3, 1), (3, 2)])
@pytest.mark.parametrize("name", AT_ONCE)
def test_sums_and_means_are_exact_with_no_waiting(name, microbatches, replicas, caplog):
    model = Model(AT_ONCE[name])
    assert not assert_exact(model, batches(), microbatches=microbatches, replicas=replicas)
    assert not caplog.records


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("name", JOINED)
def test_other_formulas_are_exact_after_the_last_forward_pass(name, replicas, caplog):
    assert assert_exact(Model(JOINED[name]), batches(), replicas=replicas)
    assert caplog.text.count("will wait for the last") == len(caplog.records) == replicas


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_exact_is_refused_with_the_remedies(name):
    driver = Driver(Model(REFUSED[name]))
    with pytest.raises(PipelineError, match=r"loss_fn=.*normalizer="):
        [driver.step(**batch) for batch in batches()]


@pytest.mark.parametrize("name", ["mean", "masked", "clamped", "divided by at least one"])
def test_a_wholly_masked_batch_gives_what_torch_gives_even_as_the_first(name):
    ragged = batches()[2]
    masked = {**ragged, "y": torch.full_like(ragged["y"], -100)}
    model = Model({**AT_ONCE, **JOINED}[name])
    assert_exact(model, [masked, ragged])


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("order", [1, -1])
def test_a_model_may_skip_its_loss_where_there_are_no_targets(order, replicas):
    def loss(logits, y, _):
        if not (y >= 0).any():
            return logits.sum() * 0
        return 2 * ce(logits, y)

    assert_exact(Model(loss), batches()[::order], replicas=replicas)
    masked = {"x": batches()[0]["x"], "y": torch.full((8, 6), -100)}
    driver = Driver(Model(loss))
    driver.step(**batches()[0])
    assert driver.step(**masked) == driver.evaluate(**masked)["loss"] == 0


def test_a_hidden_count_is_refused_even_if_masks_make_the_probe_add_up():
    model = Model(lambda o, y, _: (per_token(o, y) / max((y >= 0).sum().item(), 1)).sum())
    with pytest.raises(PipelineError, match="no term of it"):
        Driver(model).step(**batches()[2])


def test_one_microbatch_needs_no_understanding():
    assert_exact(Model(contrastive), batches(), microbatches=1)


@pytest.mark.parametrize("name", ["mean", "root"])
def test_a_replica_may_have_no_samples(name):
    few = [{key: value[:n] for key, value in batches()[1].items()} for n in (2, 7, 1)]
    assert_exact(Model({**AT_ONCE, **JOINED}[name]), few, replicas=3)


def test_replicas_that_load_their_own_batches_share_one_normaliser():
    model, batch = Model(ce), batches()[1]
    shares = [
        {key: v[rows] for key, v in batch.items()} for rows in map(slice, (0, 0, 5), (0, 5, 8))
    ]

    def run(driver, replica):
        return driver.step(**shares[replica]), driver.evaluate(**shares[replica])

    results, found = on_replicas(3, model, run, own_batches=True)
    (loss,), wanted = unsplit(model, [batch], lambda output, _: output["loss"])
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close([step for step, _ in results], [loss] * 3)
    assert results[0][1] is None
    torch.testing.assert_close(results[2][1], {"loss": loss, "logits": model.body(shares[2]["x"])})


@pytest.mark.parametrize(
    "wrap",
    [
        lambda loss, logits: loss,
        lambda loss, logits: (logits, loss),
        lambda loss, logits: [loss, logits, None],
        lambda loss, logits: SimpleNamespace(loss=loss, logits=logits),
    ],
)
def test_the_loss_is_found_wherever_models_put_it(wrap):
    model = Model(ce, wrap)
    assert_exact(model, batches(), loss_of=lambda o, _: next(t for t in parts(o) if t.ndim == 0))
    batch = batches()[2]
    found, wanted = Driver(model).evaluate(**batch), model(**batch)
    assert type(found) is type(wanted)
    torch.testing.assert_close(parts(found), parts(wanted))


def parts(output):
    if isinstance(output, SimpleNamespace):
        return list(vars(output).values())
    return [output] if isinstance(output, torch.Tensor) else list(output)


@pytest.mark.parametrize("wrap", [lambda _, logits: logits, lambda loss, _: (loss, loss + 1)])
def test_a_model_with_no_loss_or_an_ambiguous_one_is_refused(wrap):
    with pytest.raises(TypeError, match="pass loss_fn="):
        Driver(Model(ce, wrap)).step(**batches()[0])


def test_a_target_needs_a_loss_fn():
    with pytest.raises(TypeError, match="target=: pass loss_fn="):
        Driver(Model(ce)).step(**batches()[0], target=torch.zeros(8))


def test_a_frozen_model_is_refused():
    with pytest.raises(PipelineError, match="trained nothing"):
        Driver(Model(ce).requires_grad_(False)).step(**batches()[0])


@pytest.mark.parametrize("convert", [int, torch.tensor])
def test_a_count_given_by_the_caller_may_change_with_each_step_and_is_probed_once(convert):
    def loss(logits, y, model, items):
        probes.append(not model.training)
        return total(logits, y) / items

    probes = []
    given = [{**batch, "items": convert(int((batch["y"] >= 0).sum()))} for batch in batches()]
    assert not assert_exact(Model(loss), given)
    assert sum(probes) == 4


def test_a_coefficient_that_starts_at_zero_stays_a_coefficient():
    model = Model(lambda o, y, _, beta: ce(o, y) + beta * o.square().mean())
    assert_exact(model, [{**batch, "beta": 0.1 * i} for i, batch in enumerate(batches())])


def test_single_samples_that_squeeze_to_scalars_are_still_samples():
    model = Model(lambda o, y, _: (o[:, 0, :1].squeeze() - y[:, :1].squeeze()).square().mean())
    assert not assert_exact(model, batches()[:1], microbatches=5)


@pytest.mark.parametrize("only_in_training", [False, True])
def test_a_term_that_mixes_samples_is_averaged_and_logged_once(only_in_training, caplog):
    def loss(logits, y, model):
        skip = only_in_training and not model.training
        return (ce(logits, y) + (0 if skip else 3 * balance(logits))) / 2

    def wanted(output, _):
        logits = output["logits"]
        auxiliary = sum(balance(piece) * len(piece) / 7 for piece in logits.split([3, 2, 2]))
        return (ce(logits, batch["y"]) + 3 * auxiliary) / 2

    batch = batches()[2]
    assert not assert_exact(Model(loss), [batch, batch], loss_of=wanted)
    assert caplog.text.count("mixes samples") == len(caplog.records) == 1
    assert "test_own_loss:" in caplog.text


def test_a_mean_taken_only_in_training_is_weighted_by_its_count(caplog):
    def loss(logits, y, model):
        main = ce(logits, y)
        return main + 0.4 * ce(logits[:, 2:], y[:, :-2]) if model.training else main

    assert not assert_exact(Model(loss), batches())
    assert caplog.text.count("could not be checked") == 1


def test_labels_masked_at_random_are_counted_as_they_were_drawn(caplog):
    def loss(logits, y, model):
        labels = y.masked_fill(torch.rand(y.shape) < 0.5, -100)
        if model.training:
            drawn.append(labels)
        return ce(logits, labels)

    drawn, batch, model = [], batches()[0], Model(loss)
    reference, driver = copy.deepcopy(model), Driver(model)
    found = driver.step(**batch)
    wanted = ce(reference.body(batch["x"]), torch.cat(drawn))
    wanted.backward()
    torch.testing.assert_close((found, gradients(model)), (wanted, gradients(reference)))
    assert driver.joined
    assert "draws random numbers" in caplog.text


@pytest.mark.parametrize("name", ["mean", "root"])
def test_seeds_are_scaled_and_the_loss_is_not(name):
    model, batch = Model({**AT_ONCE, **JOINED}[name]), batches()[1]
    (loss,), wanted = unsplit(model, [batch], lambda output, _: output["loss"])
    torch.testing.assert_close(Driver(model).step(**batch, scale=lambda seed: seed * 8), loss)
    torch.testing.assert_close(gradients(model), {name: 8 * g for name, g in wanted.items()})


@pytest.mark.parametrize("replicas", [1, 3])
@pytest.mark.parametrize(
    ("loss", "normalizer"),
    [
        (REFUSED["count inside the sum"], lambda x, y: (y >= 0).sum()),
        (REFUSED["fused"], "samples"),
        (AT_ONCE["sum"], "Sum"),
    ],
)
def test_a_declared_normalizer_is_taken_at_its_word(loss, normalizer, replicas):
    model, batch = Model(loss), batches()[2]
    assert not assert_exact(model, batches(), normalizer=normalizer, replicas=replicas)
    driver = Driver(model, normalizer=normalizer)
    torch.testing.assert_close(driver.evaluate(**batch), model(**batch))
    torch.testing.assert_close(driver.evaluate(batch["x"]), model(batch["x"]))


@pytest.mark.parametrize(
    ("normalizer", "error", "message"),
    [
        ("mean", ValueError, '"sum", "samples" or a function'),
        (3, TypeError, '"sum", "samples" or a function'),
        (lambda x, y: y >= 0, TypeError, "one number"),
        (lambda x, y: -1, ValueError, "at least 0"),
    ],
)
def test_a_bad_normalizer_is_refused(normalizer, error, message):
    with pytest.raises(error, match=message):
        Driver(Model(ce), normalizer=normalizer).step(**batches()[0])


def test_evaluate_works_in_inference_mode_and_on_every_replica():
    model, batch = Model(in_place_arithmetic), batches()[2]

    def run(driver, replica):
        with torch.inference_mode():
            return driver.evaluate(**{key: value.clone() for key, value in batch.items()})

    torch.testing.assert_close(on_replicas(2, model, run)[0], [model(**batch)] * 2)


class Block(nn.Linear):
    def forward(self, x):
        x = super().forward(x).tanh()
        return x, balance(x)


class Stacked(nn.Module):
    """Its blocks hand out balancing losses, which it adds up in place as it goes."""

    def __init__(self, loss, start=lambda: 0):
        super().__init__()
        self.embedding = nn.Embedding(CLASSES, 4)
        self.blocks = nn.ModuleList([Block(4, 4) for _ in range(3)])
        self.head = nn.Linear(4, CLASSES)
        self.loss, self.start = loss, start

    def forward(self, x, y):
        hidden, auxiliary = self.embedding(x), self.start()
        for block in self.blocks:
            hidden, term = block(hidden)
            auxiliary += term
        return {"loss": self.loss(self.head(hidden), y, auxiliary)}


@pytest.mark.parametrize("options", [{"checkpoint": "always"}, {"stages": 4, "replicas": 2}])
@pytest.mark.parametrize("name", ["smoothed class weights", "clamped", "divided by item"])
def test_the_same_holds_across_stages(name, options):
    model = Stacked(lambda o, y, _: {**AT_ONCE, **JOINED}[name](o, y, None))
    one = {key: value[:1] for key, value in batches()[0].items()}
    assert_matches_unsplit(model, [*batches(), one], None, microbatches=3, **options)


@pytest.mark.parametrize("start", [lambda: 0, lambda: torch.zeros(())])
def test_terms_from_the_blocks_of_earlier_stages_are_not_dropped(start):
    def loss(logits, y, auxiliary):
        auxiliary += ce(logits, y)
        return auxiliary

    def train(pipe):
        return [pipe.step(**batch) for _ in range(2)], gradients(pipe)

    model, batch = Stacked(loss, start), batches()[2]
    results = on_pipeline(model, 3, train, microbatches=3, split=["blocks.1", "blocks.2"])
    driver = Driver(model)
    losses = [driver.step(**batch) for _ in range(2)]
    found = {name: gradient for _, some in results for name, gradient in some.items()}
    torch.testing.assert_close((results[0][0], found), (losses, gradients(model)))
