from collections import OrderedDict
from itertools import combinations, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from stagewire.pipeline.balance import balance
from stagewire.pipeline.layout import lay_out
from tests.pipeline.ranks import mlp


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
    assert lay_out(model, 2, None).split == ("3",)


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
    assert lay_out(nested(), 3, split).split == names


@pytest.mark.parametrize(
    ("split", "error", "message"),
    [
        ("head", TypeError, "must be a list"),
        (["head"], ValueError, "makes 2 stages, but the job has 3"),
        (["block", "head"], ValueError, "no layer with 'block'"),
        ([1, 3], ValueError, "no layer with 3"),
        (["stem", "head"], ValueError, "leaves a stage empty"),
        (["head", "blocks"], ValueError, "leaves a stage empty"),
    ],
)
def test_bad_splits_are_refused(split, error, message):
    with pytest.raises(error, match=message):
        lay_out(nested(), 3, split)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def hooked():
    model = mlp()
    model.register_forward_hook(lambda module, args, output: 2 * output)
    return model


@pytest.mark.parametrize("build", [hooked, lambda: Residual(*mlp()), lambda: nn.Linear(4, 4)])
def test_only_a_plain_sequence_is_cut_open(build):
    with pytest.raises(TypeError, match=r"must be an nn\.Sequential"):
        lay_out(build(), 2, None)
    assert lay_out(nn.Sequential(build(), build()), 2, None).split == ("1",)


def sharing_data():
    model = mlp(2)
    model[1].weight.data = model[0].weight.data
    return model


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: mlp(1), "1 layers cannot fill 2 stages"),
        (lambda: nn.Sequential(nn.LazyLinear(4), nn.ReLU()), r"0\.weight is lazy"),
        (lambda: mlp().to("meta"), r"0\.weight is on meta"),
        (sharing_data, r"0\.weight and 1\.weight share memory"),
    ],
)
def test_models_that_cannot_be_split_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        lay_out(build(), 2, None)
