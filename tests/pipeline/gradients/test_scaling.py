import math

import pytest
import torch

from stagewire.errors import PeerError
from stagewire.pipeline.errors import PipelineError
from stagewire.pipeline.gradients.scaling import GradScaler
from stagewire.pipeline.group import Group
from tests.pipeline.ranks import on_ranks, outcomes
from tests.pipeline.stages import assert_same_bits, weight


def train(scaler, names, fused, unscale):
    """The second of four steps overflows in `b`. Nothing ever uses `idle`."""
    weights = {name: weight(3) for name in names}
    optimizer = torch.optim.Adam([{"params": list(weights.values())}], fused=fused)
    scales = []
    for step in range(4):
        for name in {"a", "b"} & set(names):
            value = math.inf if (step, name) == (1, "b") else step + 1.0
            weights[name].grad = scaler.scale(torch.full((3,), value))
        if unscale:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scales.append(scaler.get_scale())
    return weights, scales, scaler.state_dict()


@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_one_stages_overflow_is_everyones(fused, unscale):
    options = {"init_scale": 8.0, "growth_interval": 2}
    shares = [["a"], ["b"], ["idle"], []]
    wanted, _, state = train(
        torch.amp.GradScaler("cpu", **options), ["a", "b", "idle"], fused, unscale
    )

    def body(streams):
        scaler = GradScaler(Group(streams), "cpu", **options)
        return train(scaler, shares[streams.rank], fused, unscale)

    for weights, scales, own_state in on_ranks(4, body):
        assert scales == [8, 4, 4, 8]
        assert own_state == state
        assert_same_bits(weights, {name: wanted[name] for name in weights})


def test_a_saved_state_loads_and_a_disabled_scaler_does_nothing():
    def body(streams):
        scaler = GradScaler(Group(streams), "cpu")
        scaler.load_state_dict(torch.amp.GradScaler("cpu", init_scale=32.0).state_dict())
        disabled = GradScaler(Group(streams), "cpu", enabled=False)
        return scaler.scale(torch.ones(())), train(disabled, ["a"], False, True)[1]

    assert on_ranks(1, body) == [(32, [1] * 4)]


def test_a_rank_that_leaves_out_its_step_is_told():
    def body(streams):
        group = Group(streams)
        if streams.rank == 0:
            train(GradScaler(group, "cpu"), ["a"], False, False)
        with group.operation("step"):
            group.agree("step")

    first, second = outcomes(2, body)
    assert isinstance(first, PeerError)
    assert isinstance(second, PipelineError)
    assert "GradScaler" in str(second)
