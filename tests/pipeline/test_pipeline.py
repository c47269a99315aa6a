"""Evaluation, memory, and ranks that disagree or fail."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from stagewire.errors import ClosedError, PeerError
from stagewire.pipeline import Pipeline, PipelineError
from tests.pipeline.ranks import Apply, mlp, on_pipeline, on_ranks, outcomes, regression


def test_with_no_launcher_the_whole_model_is_one_stage(monkeypatch):
    for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        monkeypatch.delenv(name, raising=False)
    model, (x, y) = mlp(), regression()
    pipe = Pipeline(model, loss_fn=F.mse_loss)
    assert (pipe.rank, pipe.stages, pipe.split) == (0, 1, ())
    torch.testing.assert_close(pipe.step(x, target=y), F.mse_loss(model(x), y))
    pipe.close()
    with pytest.raises(ClosedError, match="called close"):
        pipe.step(x, target=y)


def test_evaluate_gives_every_rank_the_output_or_the_loss():
    model = nn.Sequential(*mlp(2), nn.Dropout(), Apply(lambda x: {"y": x, "kind": "logits"}))
    x, y = regression(7)

    def loss_fn(output, target):
        return F.l1_loss(output["y"], target)

    def evaluate(pipe):
        results = pipe.eval().evaluate(x), pipe.evaluate(x, target=y), pipe.train().evaluate(x)
        assert all(parameter.grad is None for parameter in pipe.parameters())
        return results

    results = on_pipeline(model, 3, evaluate, loss_fn=loss_fn, microbatches=3)
    wanted = model.eval()(x)
    for output, loss, dropped in results:
        assert output["kind"] == "logits"
        assert not output["y"].requires_grad
        torch.testing.assert_close(output["y"], wanted["y"])
        torch.testing.assert_close(loss, loss_fn(wanted, y))
        assert (dropped["y"] == 0).any()


def test_stages_hold_only_as_many_activations_as_1f1b_allows():
    alive = [weakref.WeakSet() for _ in range(3)]
    peaks = [0] * 3

    def count(stage):
        def layer(x, linear):
            hidden = linear(x)
            alive[stage].add(hidden.untyped_storage())
            peaks[stage] = max(peaks[stage], len(alive[stage]))
            return hidden.sin()

        return Apply(layer, nn.Linear(4, 4))

    x, y = regression(12)
    model = nn.Sequential(*map(count, range(3)))
    options = {"loss_fn": F.mse_loss, "microbatches": 12, "schedule": "1f1b"}
    on_pipeline(model, 3, lambda pipe: pipe.step(x, target=y), **options)
    assert peaks == [3, 2, 1]
    assert not any(alive)


def test_other_stages_weights_are_freed_and_refuse_to_be_used():
    def survivors(streams):
        model = mlp(2)
        storages = [weakref.ref(layer.weight.untyped_storage()) for layer in model]
        pipe = Pipeline(model, streams=streams)
        foreign = model[1 - pipe.rank].weight
        assert (foreign.shape, foreign.device.type, foreign.grad) == ((4, 4), "cpu", None)
        assert f"belongs to stage {1 - pipe.rank}" in repr(foreign)
        with pytest.raises(PipelineError, match=r"pipe\.state_dict\(\)"):
            model.state_dict()
        with pytest.raises(ValueError, match="part of another pipeline"):
            Pipeline(model)
        return [storage() is not None for storage in storages], list(dict(pipe.named_parameters()))

    assert on_ranks(2, survivors) == [
        ([True, False], ["0.weight", "0.bias"]),
        ([False, True], ["1.weight", "1.bias"]),
    ]


def test_torchs_clipping_is_refused_where_it_would_see_one_stage():
    def clip(streams):
        pipe = Pipeline(model := mlp(2), streams=streams)
        for owner in model, pipe:
            with pytest.raises(PipelineError, match=r"call pipe\.clip_grad_norm_"):
                nn.utils.clip_grad_norm_(owner.parameters(), 1.0)
        torch.optim.SGD(model.parameters()).step()
        return pipe.clip_grad_norm_(1.0).item()

    assert on_ranks(2, clip) == [0, 0]


def test_batch_norm_is_pointed_out(caplog):
    on_pipeline(nn.Sequential(*mlp(2), nn.BatchNorm1d(4)), 2, lambda pipe: None)
    assert caplog.text.count("layer 2 is a batch norm") == 1


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"microbatches": 0}, ValueError),
        ({"microbatches": 2.0}, TypeError),
        ({"loss_fn": "mse"}, TypeError),
        ({"replicas": 2}, ValueError),
        ({"batches": "local"}, ValueError),
        ({"schedule": "dualpipe"}, ValueError),
        ({"memory": 0}, ValueError),
    ],
)
def test_bad_arguments_are_refused_by_name(options, error):
    with pytest.raises(error, match=next(iter(options))):
        on_pipeline(mlp(), 1, lambda pipe: None, **options)


def assert_all_fail(results, message):
    """One rank finds the fault, and every other is told about it."""
    assert any(isinstance(result, PipelineError) for result in results), results
    for result in results:
        assert isinstance(result, PipelineError | PeerError), results
        assert message in str(result)


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"microbatches": 2}, "microbatches=2"),
        ({"split": [1]}, "split=['1']"),
        ({"model": mlp(4, width=5)}, "0.weight: torch.float32 [5, 5]"),
    ],
)
def test_ranks_that_build_different_pipelines_are_refused(odd, message):
    def build(streams):
        Pipeline(**{"model": mlp(4), "streams": streams, **(odd if streams.rank else {})})

    assert_all_fail(outcomes(2, build), message)


@pytest.mark.parametrize("odd_rank", [0, 1, 2])
@pytest.mark.parametrize(
    ("odd_call", "message"),
    [
        (lambda pipe, x, y: pipe.step(x.flip(0), target=y), "different batches"),
        (lambda pipe, x, y: pipe.step(x, target=-y), "different batches"),
        (lambda pipe, x, y: pipe.step(x[:1], target=y[:1]), "different batches"),
        (lambda pipe, x, y: pipe.evaluate(x), "same calls in the same order"),
        (lambda pipe, x, y: pipe.clip_grad_norm_(1.0), "same calls in the same order"),
    ],
)
def test_ranks_that_make_different_calls_are_refused(odd_rank, odd_call, message):
    model, (x, y) = mlp(), regression()

    def run(streams):
        pipe = Pipeline(copy.deepcopy(model), loss_fn=F.mse_loss, streams=streams)
        return odd_call(pipe, x, y) if pipe.rank == odd_rank else pipe.step(x, target=y)

    assert_all_fail(outcomes(3, run), message)


def explode(_):
    raise KeyError("the fuse blew")


def explode_in_backward(x):
    x.register_hook(explode)
    return x


@pytest.mark.parametrize("fault", [explode, explode_in_backward])
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_an_exception_on_one_stage_reaches_all_with_its_traceback(stage, fault):
    x, y = regression()

    def run(streams):
        model = mlp(4)
        model[stage] = Apply(lambda x, linear: fault(linear(x)), model[stage])
        pipe = Pipeline(model, loss_fn=F.mse_loss, streams=streams)
        try:
            pipe.step(x, target=y)
        finally:
            with pytest.raises(ClosedError, match="the fuse blew"):
                pipe.evaluate(x)

    results = outcomes(4, run)
    assert isinstance(results.pop(stage), KeyError)
    for error in results:
        assert isinstance(error, PeerError)
        assert f"stage {stage} failed in step" in str(error)
        assert "in explode" in str(error)
