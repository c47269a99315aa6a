"""Random numbers, autocast and compilation, whichever way the model is cut and run."""

import copy
import random
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from stagewire.pipeline import Pipeline
from tests.jobs import results
from tests.pipeline.ranks import Apply, mlp, on_pipeline, regression


def block():
    return Apply(lambda x, linear: F.dropout(linear(x), 0.3), nn.Linear(4, 4))


class Noisy(nn.Module):
    """Draws inside its layers and between them, and drops whole layers."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(block() for _ in range(8))

    def forward(self, x):
        noise = torch.empty_like(x).normal_()
        for layer in self.blocks:
            x = F.dropout(x, 0.1)
            if torch.rand([]) > 0.2:
                x = x + layer(x) * noise
        return x


def sequence():
    return nn.Sequential(*(block() for _ in range(8)))


def weights_after_training(model, batch, stages, **options):
    def train(pipe):
        optimizer = torch.optim.SGD(pipe.parameters(), lr=0.01)
        for _ in range(6):
            pipe.step(batch[0], target=batch[1])
            pipe.clip_grad_norm_(1.0)
            optimizer.step()
            optimizer.zero_grad()
        return dict(pipe.named_parameters())

    shares = on_pipeline(model, stages, train, loss_fn=F.mse_loss, microbatches=4, **options)
    return {name: weight for share in shares for name, weight in share.items()}


@pytest.mark.parametrize("build", [Noisy, sequence])
def test_a_seeded_run_is_bitwise_the_same_under_every_split_and_schedule(build):
    model, batch = build(), regression()
    wanted = weights_after_training(model, batch, 1)
    for stages, options in [
        (2, {"schedule": "gpipe", "split": [7]}),
        (3, {"schedule": "1f1b", "checkpoint": True}),
        (4, {"schedule": "zb-h1"}),
        (2, {"schedule": "zb-v"}),
        (2, {"schedule": "interleaved", "checkpoint": "except_last"}),
        (3, {"sample": batch[0]}),
    ]:
        found = weights_after_training(model, batch, stages, **options)
        torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    torch.manual_seed(1)
    other = weights_after_training(model, batch, 1)
    assert not any(torch.equal(other[name], wanted[name]) for name in wanted)


def test_every_step_and_evaluation_has_masks_of_its_own_and_the_scripts_generators_stay():
    class Drawing(Noisy):
        def forward(self, x):
            return super().forward(x * random.random() * np.random.rand())

    pipe, (x, y) = Pipeline(Drawing(), loss_fn=F.mse_loss), regression()
    before = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
    losses = [call(x, target=y).item() for call in (pipe.step, pipe.evaluate, pipe.evaluate) * 2]
    assert len(set(losses)) == 6
    after = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
    assert after == before


@pytest.mark.parametrize("reentrant", [False, True])
def test_torchs_checkpoint_around_layers_repeats_their_masks(reentrant):
    class Recomputing(Noisy):
        recompute = False

        def forward(self, x):
            def pair(x, first, second):
                return second(F.dropout(first(x), 0.1))

            x = self.blocks[0](x)
            for first, second in zip(self.blocks[1::2], self.blocks[2::2], strict=False):
                if self.recompute:
                    x = checkpoint(pair, x, first, second, use_reentrant=reentrant)
                else:
                    x = pair(x, first, second)
            return x

    model, (x, y) = Recomputing(), regression()
    twin = copy.deepcopy(model)
    twin.recompute = True
    for each in (model, twin):
        Pipeline(each, loss_fn=F.mse_loss, microbatches=2).step(x, target=y)
    for ours, theirs in zip(twin.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


@pytest.mark.parametrize("sequential", [False, True])
def test_every_stage_sees_autocast_and_grad_mode_in_both_passes(sequential):
    seen = []

    def record(x, linear):
        seen.append(((y := linear(x)).dtype, torch.is_grad_enabled()))
        return y

    model, (x, y) = Noisy(), regression()
    model.blocks = nn.ModuleList(Apply(record, nn.Linear(4, 4)) for _ in range(4))
    model = nn.Sequential(*model.blocks) if sequential else model

    def run(pipe):
        with torch.autocast("cpu", torch.bfloat16):
            pipe.step(x, target=y)
            pipe.evaluate(x)
        return {parameter.grad.dtype for parameter in pipe.parameters()}

    options = {"loss_fn": F.mse_loss, "checkpoint": True, "schedule": "zb-v"}
    assert on_pipeline(model, 2, run, **options) == [{torch.float32}] * 2
    assert set(seen) == {(torch.bfloat16, True), (torch.bfloat16, False)}


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Apply(lambda x, f: f(x).sin(), layer) for layer in mlp(4))

    def forward(self, x):
        for layer in self.blocks:
            x = x + layer(x)
        return x


def compiled_stage(how):
    torch.compiler.reset()
    torch.manual_seed(0)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    model, (x, y) = Stack(), regression()
    reference = copy.deepcopy(model)
    F.mse_loss(reference(x), y).backward()
    given = model
    if how == "whole":
        given = torch.compile(model, backend=backend)
    elif how == "in place":
        for layer in model.blocks:
            layer.compile(backend=backend)
    else:
        model.blocks = nn.ModuleList(torch.compile(b, backend=backend) for b in model.blocks)
    pipe = Pipeline(given, loss_fn=F.mse_loss, microbatches=4, schedule="zb-v", checkpoint=True)
    pipe.step(x, target=y)
    for name, parameter in pipe.named_parameters():
        wanted = reference.get_parameter(name.replace("_orig_mod.", ""))
        torch.testing.assert_close(parameter.grad, wanted.grad)
    return len(graphs)


def compiled_stages():
    warnings.filterwarnings("ignore", "The .grad attribute")  # The compiler's own doing.
    return [compiled_stage(how) for how in ("whole", "in place", "wrapped")]


def test_compiled_layers_are_compiled_once_and_give_the_same_gradients(job):
    ranks = [{"RANK": str(rank), "WORLD_SIZE": "2"} for rank in range(2)]
    assert results([job.start(compiled_stages, env=env) for env in ranks]) == [[2] * 3, [1] * 3]


def python_numbers():
    draws = []

    def draw(x, linear):
        draws.append(random.random() * np.random.rand())
        return linear(x) * draws[-1]

    class Drawing(Stack):
        def forward(self, x):
            for layer in self.blocks:
                x = layer(x) * random.random()
            return x

    torch.manual_seed(0)
    model, (x, y) = Drawing(), regression()
    model.blocks = nn.ModuleList(Apply(draw, layer) for layer in mlp(4))
    losses = [
        Pipeline(each, loss_fn=F.mse_loss, microbatches=1, checkpoint=True).step(x, target=y).item()
        for each in (nn.Sequential(*copy.deepcopy(model.blocks)), model)
    ]
    return losses, set(draws)


def test_pythons_random_numbers_do_not_depend_on_the_split_and_are_repeated(job):
    losses, draws = python_numbers()
    assert len(draws) == 8
    ranks = [{"RANK": str(rank), "WORLD_SIZE": "2"} for rank in range(2)]
    first, second = results([job.start(python_numbers, env=env) for env in ranks])
    assert first[0] == second[0] == losses
    assert first[1] | second[1] == draws
