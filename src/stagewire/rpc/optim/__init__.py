"""Optimizes parameters on many workers, under the name of `torch.distributed.optim`."""

from stagewire.rpc.optim.optimizer import DistributedOptimizer

__all__ = ["DistributedOptimizer"]
