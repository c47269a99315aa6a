"""The orders that `auto` may pick, run by a real `Pipeline`."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from stagewire.pipeline.scheduling.ordering import best_order
from stagewire.pipeline.scheduling.planner import Planner
from stagewire.pipeline.scheduling.schedule import count_splits
from stagewire.pipeline.scheduling.simulator import Load
from tests.pipeline.ranks import assert_matches_unsplit, mlp, on_pipeline, regression


@pytest.mark.parametrize(
    ("schedule", "split"), [("1f1b", [1, 3]), ("zb-v", [1, 2, 3, 4, 5])], ids=["line", "V"]
)
def test_the_order_does_not_change_a_bit(schedule, split, monkeypatch):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.2)) for _ in range(6)))
    model[-1][0].weight = model[0][0].weight
    batches = [regression(14) for _ in range(6)]
    orders = set()

    def train(pipe):
        losses = [pipe.step(inputs, target=target) for inputs, target in batches]
        return losses, [parameter.grad for parameter in pipe.parameters()]

    def run(schedule):
        torch.manual_seed(1)
        options = {"split": split, "microbatches": 7, "loss_fn": F.mse_loss}
        return on_pipeline(model, 3, train, schedule=schedule, **options)

    def for_random_costs(planner, microbatches):
        rng = random.Random(planner._steps)
        loads = [Load(rng.random(), 2, 1.1, 1, latency=rng.random()) for _ in planner._placement]
        limit = 2 + planner._steps
        order = best_order(planner._placement, loads, microbatches, limit, (), 5000).schedule
        orders.add(order)
        return order

    wanted = run(schedule)
    monkeypatch.setattr(Planner, "schedule", for_random_costs)
    torch.testing.assert_close(run("auto"), wanted, rtol=0, atol=0)
    assert len(orders) > 3
    assert any(map(count_splits, orders))


@pytest.mark.parametrize("split", [[2], [1, 2, 3], [1, 2, 3, 4, 5]])
def test_auto_learns_from_steps_of_any_size(split):
    batches = [regression(samples) for samples in (8, 3, 1, 8, 2, 8)]
    assert_matches_unsplit(mlp(6), batches, F.mse_loss, split=split, microbatches=4)


def test_a_pipeline_reports_its_last_step():
    inputs, target = regression()

    def body(pipe):
        for _ in range(4):
            pipe.step(inputs, target=target)
        return pipe.report()

    options = {"schedule": "zb-v", "microbatches": 4, "replicas": 2}
    report, *others = on_pipeline(mlp(4), 4, body, loss_fn=F.mse_loss, **options)
    assert others == [report] * 3
    assert (report.schedule, report.microbatches, report.split) == ("zb-v", 4, ("1", "2", "3"))
    assert [stage.chunks for stage in report.stages] == [
        {0: ("0",), 3: ("3",)},
        {1: ("1",), 2: ("2",)},
    ] * 2
    assert all(stage.held == 2 and 0 < stage.compute < report.duration for stage in report.stages)
