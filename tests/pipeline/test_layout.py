import copy
import time
from collections import OrderedDict
from itertools import combinations, pairwise
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from stagewire.pipeline.balance import balance
from stagewire.pipeline.layout import Wishes, lay_out
from tests.pipeline.ranks import Apply, assert_matches_unsplit, mlp, regression


def layout_of(model, stages, split=None, *, sample=None, schedule="1f1b"):
    group = SimpleNamespace(
        rank=0, stages=stages, replicas=1, broadcast=lambda value, source: value
    )
    return lay_out(model, Wishes(split, sample, schedule, 4, 1.0, torch.device("cpu")), group)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.integers(0, 20), min_size=1, max_size=8), st.integers(1, 8))
def test_balance_minimises_the_slowest_stage(costs, stages):
    stages = min(stages, len(costs))

    def loads(cuts):
        return [sum(costs[start:end]) for start, end in pairwise([0, *cuts, len(costs)])]

    every_split = list(combinations(range(1, len(costs)), stages - 1))
    cuts = balance(costs, stages)
    assert tuple(cuts) in every_split
    assert max(loads(cuts)) == min(max(loads(split)) for split in every_split)
    if sum(cost > 0 for cost in costs) >= stages:
        assert min(loads(cuts)) > 0


def test_a_large_embedding_table_is_cheap_to_run():
    model = nn.Sequential(nn.Embedding(10_000, 4), *mlp(4))
    assert layout_of(model, 2).split == ("3",)


def nested():
    return nn.Sequential(OrderedDict(stem=nn.Linear(4, 4), blocks=mlp(3), head=nn.Linear(4, 4)))


@pytest.mark.parametrize(
    ("split", "names"),
    [
        (["blocks", "head"], ("blocks.0", "head")),
        (["blocks.1", "blocks.2"], ("blocks.1", "blocks.2")),
        ([1, -1], ("blocks.0", "head")),
    ],
)
def test_split_by_name_or_index(split, names):
    assert layout_of(nested(), 3, split).split == names


@pytest.mark.parametrize(
    ("split", "error", "message"),
    [
        ("head", TypeError, "must be a list"),
        ("blocks, head", TypeError, r"such as \['blocks', 'head'\]"),
        (3, TypeError, "the number of stages is that of the job's ranks"),
        ([1, 1, 1], ValueError, "where stages begin, not their sizes"),
        (["head"], ValueError, "makes 2 chunks"),
        (["block", "head"], ValueError, "no layer with 'block'"),
        ([1, 3], ValueError, "no layer with 3; a number counts, from 0, among"),
        (["stem", "head"], ValueError, "leaves a stage empty"),
        (["head", "blocks"], ValueError, "leaves a stage empty"),
    ],
)
def test_bad_splits_are_refused(split, error, message):
    with pytest.raises(error, match=message):
        layout_of(nested(), 3, split)


def order(model, stages=2, **options):
    return [use.name for use in layout_of(model, stages, **options).uses]


class Block(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(4, width) for _ in range(2))

    def forward(self, x):
        return sum(expert(x)[:, :4] for expert in self.experts)


def blocks(count=2):
    return nn.ModuleList(Block() for _ in range(count))


class Shuffled(nn.Module):
    """Defined in another order than it runs in."""

    def __init__(self):
        super().__init__()
        self.head, self.norm, self.unused = nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4)
        self.parts = nn.ModuleDict({"stack": blocks(), "embed": nn.Linear(4, 4)})
        self.activation = nn.ReLU()

    def forward(self, x):
        past = [None] * len(self.parts.stack)
        for block in self.parts.stack:
            block.train(self.training)
        x = self.parts["embed"](x.to(self.head.weight.dtype))
        if not past:
            return self.head(x)
        return self.head(self.norm(self.body(x)))

    def body(self, x):
        for _, block in enumerate(self.parts.stack):
            x = self.activation(block(x))
        return x


def test_the_order_of_layers_is_read_from_forward():
    wanted = ["parts.embed", "parts.stack.0", "parts.stack.1", "norm", "unused", "head"]
    assert order(Shuffled()) == order(Shuffled(), sample=torch.ones(4, 4)) == wanted
    assert layout_of(Shuffled(), 2, [1]).split == ("parts.stack.1",)


class Woven(nn.Module):
    def __init__(self):
        super().__init__()
        self.ups, self.norms = blocks(), nn.ModuleList(nn.LayerNorm(4) for _ in range(2))
        self.downs, self.embed, self.shared = blocks(), nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        x = self.embed(x)
        for i in range(2):
            x = self.shared(self.norms[i](self.downs[i](x)))
        for up in reversed(self.ups):
            x = up(x)
        return x @ self.embed.weight


def test_lists_in_one_loop_take_turns_and_borrowed_weights_are_tied():
    assert order(Woven()) == [
        *("embed", "downs.0", "norms.0", "shared", "downs.1", "norms.1", "shared"),
        *("ups.1", "ups.0", "embed.weight"),
    ]
    layout = layout_of(Woven(), 3, ["downs.1", "ups.0"])
    tied = {weight.name: weight.chunks for weight in layout.parameters if len(weight.chunks) > 1}
    assert tied == {"embed.weight": (0, 2), "shared.weight": (0, 1), "shared.bias": (0, 1)}


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 4)

    def encode(self, x):
        return self.first(x)


class Roundabout(nn.Module):
    def __init__(self):
        super().__init__()
        self.ups, self.body, self.coder = blocks(), nn.Sequential(*blocks()), Coder()
        self.prompts, self.table = nn.ModuleDict({"a": nn.Linear(4, 4)}), nn.Linear(4, 4)

    def get_table(self):
        return self.table

    def forward(self, x):
        prompt = self.prompts["a".lower()]
        x = self.get_table()(prompt(x))
        x = nn.Sequential.forward(self.body, self.coder.encode(x))
        for i in reversed(range(2)):
            x = self.ups[i](x)
        return x


def test_getters_methods_variables_and_modules_that_are_handed_on():
    wanted = ["prompts.a", "table", "coder.first", "body.0", "body.1", "ups.1", "ups.0"]
    assert order(Roundabout()) == wanted
    assert_matches_unsplit(Roundabout(), [regression()], nn.functional.mse_loss, stages=4)


def test_a_table_built_from_stand_in_weights_is_not_kept():
    class Cached(nn.Linear):
        table = None

        def forward(self, x):
            if self.table is None:
                self.table = self.bias.detach().cos()
            return super().forward(x) * self.table

    model = nn.Sequential(*(Cached(4, 4, device="meta") for _ in range(2)))
    layout_of(model, 2, sample=torch.ones(4, 4))
    assert [layer.table for layer in model] == [None, None]


def test_blocks_stay_whole_unless_they_are_too_few_or_named():
    assert order(nn.Sequential(*blocks())) == ["0", "1"]
    assert order(nn.Sequential(*blocks()), 3) == ["0.experts.0", "0.experts.1", "1"]
    assert layout_of(nn.Sequential(*blocks()), 2, ["1.experts.1"]).split == ("1.experts.1",)


def test_a_stack_inside_one_heavy_layer_is_found():
    layer = nn.TransformerEncoderLayer(4, 1, 8, batch_first=True)
    model = nn.Sequential(nn.Linear(4, 4), nn.TransformerEncoder(layer, 4, None, False))
    assert layout_of(model, 2).split == ("1.layers.2",)


class Slow(nn.Module):
    def forward(self, x):
        time.sleep(0.02)
        return x


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_sample_balances_by_time_and_leaves_no_trace(device):
    with torch.device(device):
        model = nn.Sequential(Slow(), *mlp(4), nn.BatchNorm1d(4), nn.Dropout(), Slow(), Slow())
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert layout_of(model, 3, sample=torch.ones(8, 4)).split[1] == "8"
    assert torch.equal(state, torch.get_rng_state())
    assert all(parameter.grad is None for parameter in model.parameters())
    torch.testing.assert_close(model.state_dict(), before)


def test_a_restart_reuses_the_jobs_measurements(tmp_path, monkeypatch):
    def split(slow, samples):
        layers = [Apply(Slow() if i == slow else torch.sin) for i in range(4)]
        return layout_of(nn.Sequential(*layers), 2, sample=torch.ones(samples, 4)).split

    monkeypatch.setenv("STAGEWIRE_JOB_DIRECTORY", str(tmp_path))
    assert [split(0, 4), split(3, 4), split(3, 8)] == [("1",), ("1",), ("3",)]


def sharing_data():
    model = mlp(2)
    model[1].weight.data = model[0].weight.data
    return model


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: mlp(1), "1 layers cannot fill 2 stages"),
        (lambda: nn.Sequential(nn.LazyLinear(4), nn.ReLU()), r"0\.weight is lazy"),
        (sharing_data, r"0\.weight and 1\.weight share memory"),
    ],
)
def test_models_that_cannot_be_split_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        layout_of(build(), 2)
