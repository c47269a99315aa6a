import torch

from stagewire import rpc


def add_on_the_other(rank):
    other = f"w{1 - rank}"
    total = rpc.rpc_sync(other, torch.add, args=(torch.ones(2), rank))
    return total.tolist(), rpc.stats()["peers"][other]["channel"]


def test_both_workers_call_each_other(job, channel):
    assert job.run_rpc(add_on_the_other, 2) == [([1, 1], channel), ([2, 2], channel)]
