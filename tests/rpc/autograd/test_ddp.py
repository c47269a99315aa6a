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
