"""Reading a data set from the middle, after a restart that may have changed the number of ranks.

This is the one module of the package that needs torch.
"""

from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, TypeVar

import torch
from torch.utils.data import Dataset, DistributedSampler

__all__ = ["CyclingIterator", "ElasticDistributedSampler"]

_Item = TypeVar("_Item")


class ElasticDistributedSampler(DistributedSampler[_Item]):
    """This rank's share of the samples from `start_index` on, shuffled anew by `set_epoch`.

    The shares are disjoint, except that a few samples repeat to make them equally long.
    """

    def __init__(
        self,
        dataset: Dataset[Any],
        num_replicas: int | None = None,
        rank: int | None = None,
        start_index: int = 0,
    ) -> None:
        if not isinstance(dataset, Sized):
            raise TypeError(f"the data set must have a length, and {type(dataset)} has none")
        if not 0 <= start_index < len(dataset):
            raise ValueError(
                f"start_index must be at least 0 and less than the data set's {len(dataset)} "
                f"samples, not {start_index}"
            )
        self._remaining = len(dataset) - start_index
        super().__init__(dataset, num_replicas, rank)
        self.start_index = start_index
        self.num_samples = -(-self._remaining // self.num_replicas)
        self.total_size = self.num_samples * self.num_replicas

    def __iter__(self) -> Iterator[_Item]:
        shuffler = torch.Generator().manual_seed(self.seed + self.epoch)
        order = torch.randperm(self._remaining, generator=shuffler)
        # Places past the end wrap around, more than once if ranks outnumber the samples.
        places = torch.arange(self.rank, self.total_size, self.num_replicas) % self._remaining
        return iter((order[places] + self.start_index).tolist())


class CyclingIterator(Iterator[_Item]):
    """The items of `generator_fn(epoch)`, for each epoch from `start_epoch` up to `n`."""

    def __init__(
        self, n: int, generator_fn: Callable[[int], Iterable[_Item]], start_epoch: int = 0
    ) -> None:
        self._epochs = map(generator_fn, range(start_epoch, n))
        self._items = iter(next(self._epochs, ()))

    def __next__(self) -> _Item:
        # No generator, since one that has raised is finished, and a caller may skip a bad sample.
        while True:
            try:
                return next(self._items)
            except StopIteration:
                self._items = iter(next(self._epochs))
