"""DDP parameters inside a context get averaged gradients."""

import contextlib
import gc

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from stagewire import rpc
from stagewire.rpc import autograd


def train(rank, options, fill_grad):
    dist.init_process_group("gloo", rank=rank, world_size=2)
    model = DistributedDataParallel(torch.nn.Linear(1, 1, bias=False), **options)
    weight, seen, found = model.module.weight, [], []
    weight.register_hook(lambda gradient: seen.append(gradient.item()))
    for passes in 1, 1, 2:
        weight.grad = None
        with autograd.context() as context:
            for left in reversed(range(passes)):
                with model.no_sync() if left else contextlib.nullcontext():
                    sample = torch.tensor([1.0 + 2 * rank], requires_grad=True)
                    loss = model(rpc.rpc_sync(1 - rank, torch.mul, (sample, 2)))
                    autograd.backward(context, [loss], fill_grad=fill_grad)
            found.append(autograd.get_gradients(context)[weight].clone())
            assert (weight.grad is not None) == fill_grad
    # Were the model the last to hold the group, torch would join gloo's threads under the GIL.
    del model
    gc.collect()
    dist.destroy_process_group()
    return [gradient.item() for gradient in found], seen


@pytest.mark.parametrize(
    ("options", "fill_grad"),
    [
        ({}, False),
        ({}, True),
        ({"find_unused_parameters": True}, False),
        ({"gradient_as_bucket_view": True}, False),
    ],
)
def test_replicas_get_the_average(job, options, fill_grad):
    found = job.run_rpc(train, 2, options, fill_grad, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert found == [([4, 4, 8], [2] * 4), ([4, 4, 8], [6] * 4)]


class Branches(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.ones(1) for _ in range(3))

    def forward(self, rank):
        return self.weights[0] * 2 + (self.weights[1] * 6 if rank else 0)


def train_branches(rank, options):
    dist.init_process_group("gloo", rank=rank, world_size=2)
    model, found = DistributedDataParallel(Branches(), **options), []
    for _ in range(2):
        with autograd.context() as context:
            if options.get("static_graph"):
                with pytest.raises(RuntimeError, match=r"static_graph.*fill_grad=True"):
                    autograd.backward(context, [model(rank)])
                break
            autograd.backward(context, [model(rank)])
            gradients = autograd.get_gradients(context)
            found.append([w in gradients and gradients[w].item() for w in model.parameters()])
    assert all(weight.grad is None for weight in model.parameters())
    del model
    gc.collect()
    dist.destroy_process_group()
    return found


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"find_unused_parameters": True}, [[2, 3, False]] * 2), ({"static_graph": True}, [])],
)
def test_a_branch_that_one_replica_takes(job, options, expected):
    found = job.run_rpc(train_branches, 2, options, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert found == [expected, expected]
