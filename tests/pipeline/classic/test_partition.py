"""Choosing a balance for a `Pipe`, and applying it."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from stagewire.pipeline import Pipe, balance_by_size, balance_by_time, partition_model
from stagewire.pipeline.classic import profiling
from tests.pipeline.pipes import Call
from tests.pipeline.ranks import mlp


@pytest.mark.parametrize("devices", [["cpu", "cpu"], ["cpu", "cpu:1", "cpu:2"]])
def test_layers_are_grouped_and_placed(devices):
    model, x = mlp(5), torch.randn(4, 4)
    pipe = Pipe(partition_model(model, [2, 3], devices), 2)
    assert [list(partition) for partition in pipe.partitions] == [[*model[:2]], [*model[2:]]]
    assert list(map(str, pipe.devices)) == devices[:2]
    torch.testing.assert_close(pipe(x).local_value(), model(x))


def test_a_group_without_weights_keeps_its_device():
    model = partition_model(nn.Sequential(nn.Linear(1, 1), nn.ReLU()), [1, 1], ["cpu", "meta"])
    assert [device.type for device in Pipe(model).devices] == ["cpu", "meta"]


def test_without_a_gpu_the_default_is_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert Pipe(partition_model(mlp(), [1, 2])).devices == [torch.device("cpu")] * 2


@pytest.mark.parametrize("balance", [[1, 1], [2, 2], [3, 0], [4, -1], []])
def test_a_balance_must_cover_the_model(balance):
    with pytest.raises(ValueError, match="add up to the model's 3 layers"):
        partition_model(mlp(), balance)


def test_there_must_be_enough_devices():
    with pytest.raises(IndexError, match="as many devices"):
        partition_model(mlp(), [1, 2], ["cpu"])


def test_balance_by_time(monkeypatch):
    clock = [0]

    def takes(milliseconds):
        def tick(x):
            clock[0] += milliseconds * 10**6
            return x

        return Call(tick)

    monkeypatch.setattr(profiling, "time", SimpleNamespace(perf_counter_ns=lambda: clock[0]))
    model = nn.Sequential(*map(takes, [1, 2, 3, 6]))
    assert balance_by_time(2, model, torch.ones(1), timeout=0.1) == [3, 1]


def test_balance_by_size_weighs_parameters_against_activations():
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Tanh(), nn.Tanh())
    x = torch.ones(1024, 64)
    assert balance_by_size(2, model, x) == [2, 2]
    assert balance_by_size(2, model, x, chunks=64) == [1, 3]
    assert balance_by_size(2, model, x, param_scale=100) == [1, 3]


@pytest.mark.parametrize("measure", [balance_by_size, lambda *a: balance_by_time(*a, timeout=0)])
def test_measuring_leaves_no_trace(measure):
    model = nn.Sequential(nn.ReLU(inplace=True), *mlp(1), nn.BatchNorm1d(4), nn.Dropout()).eval()
    x = torch.randn(4, 4)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    assert sum(measure(2, model, x)) == 4
    torch.testing.assert_close((model.state_dict(), x, torch.get_rng_state()), before)
    assert all(p.grad is None for p in model.parameters())
    assert not model[2].training
    for partitions in 0, 5:
        with pytest.raises(ValueError, match="from 1 to"):
            measure(partitions, model, x)
