"""State that the stages' copies of a model could disagree on, or that a checkpoint could miss."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from stagewire.pipeline import CheckpointError, Pipeline, PipelineError, load_checkpoint
from stagewire.pipeline.storage import exports
from tests.pipeline.batches.test_batches import Net
from tests.pipeline.ranks import assert_matches_unsplit, mlp, on_pipeline, on_ranks, regression


def step(model, x, y, loss_fn=F.mse_loss, **options):
    return on_pipeline(model, 2, lambda pipe: pipe.step(x, target=y), loss_fn=loss_fn, **options)


def test_a_layers_buffer_that_glue_reads_may_not_change():
    class Noting(nn.Linear):
        def forward(self, x):
            self.load.copy_(x.detach().mean(0))
            return super().forward(x)

    model, (x, y) = Net(lambda self, x: self.chain(x) + self.blocks[0].load), regression()
    model.blocks[0] = Noting(4, 4)
    model.blocks[0].register_buffer("load", torch.zeros(4), persistent=False)
    with pytest.raises(PipelineError, match="have its layer return the value"):
        step(model, x, y, microbatches=1, sample=x)


def test_a_changing_buffer_outside_the_layers_is_sent_to_a_submodule():
    model = Net(lambda self, x: (h := self.chain(x), self.seen.add_(h.detach().sum()))[0])
    model.register_buffer("seen", torch.zeros(()))
    with pytest.raises(PipelineError, match="into a submodule"):
        step(model, *regression())


@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_tied_parameter_that_one_stage_writes_to_is_refused(microbatches):
    model, x = nn.Sequential(nn.Embedding(9, 4, max_norm=0.5), nn.Linear(4, 9)), torch.arange(4)
    model[1].weight = model[0].weight
    with pytest.raises(PipelineError, match=r"wrote to the parameter 0\.weight"):
        step(model, x, x, F.cross_entropy, microbatches=microbatches)


def test_all_stages_may_write_the_same_to_a_tied_parameter():
    def code(self, x):
        self.gain.data.clamp_(max=2)
        return self.chain(x) * self.gain

    model = Net(code)
    model.gain = nn.Parameter(torch.tensor(3.0))
    assert_matches_unsplit(model, [regression()], F.mse_loss)


def test_plain_tensor_attributes_start_from_rank_0s():
    models = [Net(lambda self, x: self.chain(x @ self.mix) + self.shifts[0]) for _ in range(2)]
    for model in models:
        model.mix, model.shifts = torch.randn(4, 4), [torch.randn(1).expand(4)]
    x = regression()[0]
    wanted = models[0](x)
    assert_close(on_ranks(2, lambda s: Pipeline(models[s.rank], streams=s).evaluate(x))[0], wanted)


@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norm_is_pointed_out(wrap, caplog):
    on_pipeline(nn.Sequential(*mlp(1), wrap(nn.Linear(4, 4))), 2, lambda pipe: None)
    assert caplog.text.count("layer 1 has spectral norm") == 1


class Growing(nn.Linear):
    def __init__(self, history=0):
        super().__init__(4, 4)
        self.register_buffer("late", None)
        self.register_buffer("history", torch.zeros(history))
        self.register_buffer("early", torch.ones(2))

    def forward(self, x):
        mean = x.detach().mean().reshape(1)
        self.late, self.history, self.early = mean, torch.cat([self.history, mean]), None
        self.register_buffer("new", -mean)
        return super().forward(x)


def test_buffers_are_saved_in_the_shape_that_they_have_now(tmp_path):
    model, (x, y) = nn.Sequential(Growing(), Growing()), regression()
    (trained := copy.deepcopy(model))(x)

    def check(state, wanted):
        assert list(state) == list(wanted.state_dict())
        assert_close(state, wanted.state_dict())

    def run(pipe):
        pipe.save(tmp_path / "before")
        pipe.step(x, target=y)
        check(pipe.state_dict(), trained)
        pipe.save(tmp_path / "after")
        pipe.step(x, target=y)
        for name, wanted in [("after", trained), ("before", model), ("after", trained)]:
            pipe.load(tmp_path / name)
            check(pipe.state_dict(), wanted)

    on_pipeline(model, 2, run, loss_fn=F.mse_loss, microbatches=1)
    load_checkpoint(tmp_path / "after", model)
    check(model.state_dict(), trained)
    with pytest.raises(CheckpointError, match="history has shape"):
        load_checkpoint(tmp_path / "before", nn.Sequential(Growing(3), Growing()))


def test_a_library_that_cannot_export_does_not_lose_the_save(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(exports, "_is_whole", lambda model: True)  # It has no config.
    model = mlp(2)
    on_pipeline(model, 2, lambda pipe: pipe.save(tmp_path))
    assert "from_pretrained will not open" in caplog.text
    assert load_checkpoint(tmp_path, model) == 0
