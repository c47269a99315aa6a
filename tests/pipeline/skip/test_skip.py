import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from stagewire.pipeline import Pipe, balance_by_size
from stagewire.pipeline.skip import Namespace, pop, skippable, stash, verify_skippables
from tests.pipeline.pipes import MODES, Call, assert_pipe_matches
from tests.pipeline.ranks import assert_matches_unsplit, regression


@skippable(stash=["x", "nothing"])
class Down(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        yield stash("x", y.sin())
        yield stash("nothing", None)
        return y.tanh()


@skippable(pop=["x", "nothing"])
class Up(nn.Linear):
    def forward(self, x):
        assert (yield pop("nothing")) is None
        return super().forward(x) * (yield pop("x")).mul_(2)


def unet():
    outer, inner = Namespace(), Namespace()
    return nn.Sequential(
        Down(4, 4).isolate(outer),
        Down(4, 4).isolate(inner, only=["x"]),
        nn.Sequential(Down(4, 4).isolate(own := Namespace()), Up(4, 4).isolate(own)),
        Up(4, 4).isolate(inner, only=["x"]),
        Up(4, 4).isolate(outer),
    )


@pytest.mark.parametrize("checkpoint", MODES)
@pytest.mark.parametrize("threads", [1, 2, 3])
def test_gradients_cross_skips(checkpoint, threads):
    assert_pipe_matches(unet(), torch.randn(7, 4), threads, chunks=3, checkpoint=checkpoint)


def test_copies_keep_their_pairs():
    model, x = unet(), torch.randn(2, 4)
    twin = nn.Sequential(*(pickle.loads(pickle.dumps(copy.deepcopy(layer))) for layer in model))
    assert torch.equal(Pipe(twin)(x).local_value(), model(x))


def test_a_model_with_skips_can_be_measured():
    assert sum(balance_by_size(2, unet(), torch.ones(4, 4))) == 5


@pytest.mark.parametrize("checkpoint", ["never", "always"])
@pytest.mark.parametrize(("stages", "split"), [(2, [2]), (5, [1, 2, 3, 4]), (2, [1, 2, 4])])
def test_gradients_cross_skips_between_processes(stages, split, checkpoint):
    options = {"stages": stages, "split": split, "checkpoint": checkpoint}
    assert_matches_unsplit(unet(), [regression()], F.mse_loss, **options)


def layer(*commands, **names):
    def forward(x):
        for command in commands:
            _ = yield command
        return x

    return skippable(**names)(Call)(forward)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([layer(stash=["a"])], "no later layer pops"),
        ([layer(pop=["a"]), layer(stash=["a"])], "no earlier layer stashes"),
        ([layer(stash=["a"]), layer(stash=["a"]), layer(pop=["a"])], "stashes 'a' again"),
        ([layer(stash=["a"]), layer(pop=["a"]), layer(pop=["a"])], "pops 'a' again"),
        ([layer(stash=["a"], pop=["a"])], "both stashes and pops"),
        ([layer(stash=["a"]).isolate(Namespace()), layer(pop=["a"])], "no earlier layer"),
    ],
)
@pytest.mark.parametrize("check", [verify_skippables, Pipe])
def test_unpaired_names_are_refused(layers, message, check):
    with pytest.raises(TypeError, match=message):
        check(nn.Sequential(*layers))


@pytest.mark.parametrize(
    ("module", "error", "message"),
    [
        (layer(stash("a", None)), RuntimeError, "cannot stash 'a'"),
        (layer(pop("a")), RuntimeError, "cannot pop 'a'"),
        (layer(pop("a"), pop=["a"]), RuntimeError, "has not been stashed"),
        (layer(stash=["a"], pop=["b"]), RuntimeError, "did not pop 'b' or stash 'a'"),
        (layer(3), TypeError, "may yield only"),
    ],
)
def test_a_layer_must_do_as_it_declared(module, error, message):
    with pytest.raises(error, match=message):
        module(torch.ones(1))


def test_names_are_checked():
    with pytest.raises(TypeError, match="list of skip names"):
        skippable(stash="name")
    with pytest.raises(ValueError, match="cannot isolate"):
        Down(1, 1).isolate(Namespace(), only=["y"])
