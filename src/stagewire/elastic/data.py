"""Reading a data set from the middle, after a restart that may have changed the number of ranks.

This module needs torch, which the agent never loads.
"""

import multiprocessing
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler

__all__ = ["CyclingIterator", "ElasticDataLoader", "ElasticDistributedSampler"]


class ElasticDistributedSampler[Item](DistributedSampler[Item]):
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

    def __iter__(self) -> Iterator[Item]:
        shuffler = torch.Generator().manual_seed(self.seed + self.epoch)
        order = torch.randperm(self._remaining, generator=shuffler)
        # Places past the end wrap around, more than once if ranks outnumber the samples.
        places = torch.arange(self.rank, self.total_size, self.num_replicas) % self._remaining
        return iter((order[places] + self.start_index).tolist())


class ElasticDataLoader[Item]:
    """Batches that carry on after a restart, with no sample repeated or skipped. `State` tracks it.

    `batch_size` is that of all ranks together, so the batches do not depend on their number. Each
    pass yields the rest of the present epoch, which may be nothing, and then advances `epoch`. The
    position counts what has been handed out, not what `DataLoader`, which gets the other `options`,
    has read ahead.

    `num_replicas` and `rank` choose this rank's share. They default to those of torch's process
    group, and without one to the whole batch, which is what a `Pipeline` takes.
    """

    def __init__(
        self,
        dataset: Dataset[Item],
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        num_replicas: int | None = None,
        rank: int | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(dataset, Sized):
            raise TypeError(f"the data set must have a length, and {type(dataset)} has none")
        grouped = dist.is_available() and dist.is_initialized()
        if num_replicas is None:
            num_replicas = dist.get_world_size() if grouped else 1
        if rank is None:
            rank = dist.get_rank() if grouped and num_replicas > 1 else 0
        if not 0 <= rank < num_replicas:
            raise ValueError(f"rank {rank} is not one of {num_replicas} replicas")
        if batch_size < 1 or len(dataset) < (batch_size if drop_last else 1):
            raise ValueError(f"{len(dataset)} samples make no batch of {batch_size}")
        if not options.get("in_order", True):
            raise ValueError("in_order=False would lose track of which samples have been used")
        self.dataset, self.batch_size = dataset, batch_size
        self._samples, self._shuffle, self._seed = len(dataset), shuffle, seed
        self._drop_last, self._replicas, self._rank = drop_last, num_replicas, rank
        self.epoch = 0
        #: How many of this epoch's samples all ranks together have been given.
        self.position = 0
        #: Multiply this rank's mean loss by it, so that the ranks' average is the batch's mean.
        self.weight = 1.0
        # With the global generator, a pass that starts mid-epoch would shift all later numbers.
        self._generator = torch.Generator()
        # Python's own default would import the script, and torch, again at every restart.
        if options.get("num_workers") and not multiprocessing.get_start_method(allow_none=True):
            options.setdefault("multiprocessing_context", "fork")
        self._loader = DataLoader(
            dataset, batch_sampler=_Lazily(self._shares), generator=self._generator, **options
        )

    def __len__(self) -> int:
        """The batches of a whole epoch."""
        return len(self._starts(0))

    def __iter__(self) -> Iterator[Any]:
        self._generator.manual_seed(hash((self._seed, self.epoch, self.position, self._rank)))
        for batch in self._loader:
            size = min(self.batch_size, self._samples - self.position)
            self.weight = len(range(self._rank, size, self._replicas)) * self._replicas / size
            self.position += size
            yield batch
        # Only now, so that a script which resumes after the last batch still ends that epoch.
        self.epoch, self.position = self.epoch + 1, 0

    def state_dict(self) -> dict[str, int]:
        order = {"samples": self._samples, "shuffle": self._shuffle, "seed": self._seed}
        return {"epoch": self.epoch, "position": self.position, **order}

    def load_state_dict(self, state: dict[str, int]) -> None:
        if state["samples"] != self._samples:
            raise ValueError(
                f"the saved position is among {state['samples']} samples, not {self._samples}"
            )
        self.epoch, self.position = state["epoch"], state["position"]
        # The position means nothing in another order.
        self._shuffle = bool(state.get("shuffle", self._shuffle))
        self._seed = state.get("seed", self._seed)

    def _starts(self, position: int) -> range:
        end = self._samples - self.batch_size + 1 if self._drop_last else self._samples
        return range(position, end, self.batch_size)

    def _shares(self) -> Iterator[list[int]]:
        order = torch.arange(self._samples)
        if self._shuffle:
            shuffler = torch.Generator().manual_seed(hash((self._seed, self.epoch)))
            order = torch.randperm(self._samples, generator=shuffler)
        for start in self._starts(self.position):
            batch = order[start : start + self.batch_size].tolist()
            # A rank with no share must still take part in the step. Its weight is then 0.
            yield batch[self._rank :: self._replicas] or batch[:1]


class _Lazily(Iterable[list[int]]):
    def __init__(self, start: Callable[[], Iterator[list[int]]]) -> None:
        self._start = start

    def __iter__(self) -> Iterator[list[int]]:
        return self._start()


class CyclingIterator[Item](Iterator[Item]):
    """The items of `generator_fn(epoch)`, for each epoch from `start_epoch` up to `n`."""

    def __init__(
        self, n: int, generator_fn: Callable[[int], Iterable[Item]], start_epoch: int = 0
    ) -> None:
        self._epochs = map(generator_fn, range(start_epoch, n))
        self._items = iter(next(self._epochs, ()))

    def __next__(self) -> Item:
        # No generator, since one that has raised is finished, and a caller may skip a bad sample.
        while True:
            try:
                return next(self._items)
            except StopIteration:
                self._items = iter(next(self._epochs))
