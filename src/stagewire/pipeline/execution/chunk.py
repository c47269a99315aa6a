"""A run of layers, as the executor sees it, and the simple kind that an `nn.Sequential` makes."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from stagewire.pipeline.batches.microbatch import Call
from stagewire.pipeline.devices.randomness import derive, restart_at, seed_python
from stagewire.pipeline.model.sequence import modules_in
from stagewire.pipeline.recomputation.checkpoint import Checkpoint, Region, is_recomputing
from stagewire.pipeline.skip.namespace import Key
from stagewire.pipeline.skip.store import thread
from stagewire.pipeline.tensors.boundary import Arrival, pack

# Seeding takes as long as a small layer does, so it is left out for those that never draw.
_NEVER_RANDOM = frozenset(
    {nn.Linear, nn.Conv1d, nn.Conv2d, nn.Embedding, nn.LayerNorm, nn.RMSNorm, nn.Flatten}
    | {nn.Identity, nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Sigmoid, nn.Tanh}
)


class Task(NamedTuple):
    """One micro-batch, on its way forward through one chunk."""

    microbatch: int
    seed: int
    call: Call | None
    """The model's arguments, for a chunk that `needs_call`."""
    region: Region | None
    """Set if the pass is to be recomputed."""
    watching: AbstractContextManager[Any] | None
    """Set on the last chunk if the loss must see what the model does."""

    def run(self, function: Callable[..., Any], *arguments: Any) -> tuple[Any, Checkpoint | None]:
        if self.region is None:
            return function(*arguments), None
        return self.region.run(function, *arguments)

    def watched(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.watching is None or is_recomputing() else self.watching


class Passed(NamedTuple):
    value: Any
    """The message for the next chunk or, from the last, the model's output."""
    leaves: list[Tensor]
    """Their gradients are what the previous chunk expects back, in this order."""
    roots: list[Tensor]
    """The tensors that the next chunk will send gradients for."""
    checkpoint: Checkpoint | None


class Chunk(Protocol):
    modules: list[nn.Module]
    """Every module whose code runs in it."""
    needs_call: bool
    seeds_python: bool
    """Whether it has code that may draw from `random` or NumPy, and so seeds them."""

    def forward(self, message: Any, task: Task) -> Passed: ...

    def release(self, microbatch: int) -> None:
        """Later chunks have finished with this micro-batch."""

    def carriers(self, passed: Passed) -> tuple[set[int], set[int]]:
        """By id: objects whose contents reach later chunks, and tensors that may be anywhere."""


class SequenceChunk:
    """Layers that are called in turn, each with what the one before returned."""

    def __init__(
        self,
        layers: Sequence[nn.Module],
        start: int,
        is_last: bool,
        skips: Sequence[Key],
        device: torch.device,
    ) -> None:
        """`start` layers come before these. `skips` lists the model's, alike on all ranks."""
        self.modules = modules_in(layers)
        self.needs_call = start == 0
        self._layers = list(enumerate(layers, start))
        self._in_python = {
            number
            for number, layer in self._layers
            if not all(type(part).__module__.startswith("torch.") for part in layer.modules())
        }
        self.seeds_python = bool(self._in_python)
        self._is_last = is_last
        self._skips = skips
        self._device = device

    def forward(self, message: Any, task: Task) -> Passed:
        def run(*values: Any) -> Any:
            with task.watched():
                return self._run(task.seed, *values)

        arrival = None if self.needs_call else Arrival(message)
        if arrival is None:
            assert task.call is not None
            values = task.call.args, task.call.keywords or None, None
        elif self._skips:
            values = (arrival.value[0],), None, arrival.value[1]
        else:
            values = (arrival.value,), None, None
        if task.region is None and task.watching is None:
            value, checkpoint = self._run(task.seed, *values), None
        else:
            value, checkpoint = task.run(run, *values)
        if arrival is not None:
            arrival.check_aliases()
        value, roots = (value, []) if self._is_last else pack(value)
        return Passed(value, [] if arrival is None else arrival.leaves, roots, checkpoint)

    def release(self, microbatch: int) -> None:
        pass

    def carriers(self, passed: Passed) -> tuple[set[int], set[int]]:
        return set(), set()

    def _run(
        self,
        seed: int,
        args: tuple[Any, ...],
        keywords: dict[str, Any] | None,
        waiting: dict[int, Tensor | None] | None,
    ) -> Any:
        if not self._skips:
            return self._call_layers(seed, args, keywords)
        store = {self._skips[number]: skip for number, skip in (waiting or {}).items()}
        outer, thread.store = thread.store, store
        try:
            value = self._call_layers(seed, args, keywords)
        finally:
            thread.store = outer
        if self._is_last:
            return value
        # A namespace is a different object in each process, so skips travel under their numbers.
        return value, {self._skips.index(key): skip for key, skip in store.items()}

    def _call_layers(
        self, seed: int, args: tuple[Any, ...], keywords: dict[str, Any] | None
    ) -> Any:
        for number, layer in self._layers:
            if type(layer) not in _NEVER_RANDOM or layer._forward_hooks or layer._forward_pre_hooks:
                restart_at(own_seed := derive(seed, number), self._device)
                if number in self._in_python:
                    seed_python(own_seed)
            args, keywords = (layer(*args, **keywords) if keywords else layer(*args),), None
        return args[0]
