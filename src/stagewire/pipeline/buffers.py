"""Keeps the replicas' copies of a persistent buffer equal, and tells when a buffer has changed.

A layer may replace its buffer instead of writing to it, so each is looked up in its module anew.
Other buffers are caches, which each copy may fill as it likes.
"""

from collections.abc import Sequence

from torch import Tensor, nn

from stagewire.pipeline.changes import alike, evidence, same, version
from stagewire.pipeline.group import Group
from stagewire.pipeline.weight import Weight


class Buffers:
    """The persistent buffers that this stage holds."""

    def __init__(self, model: nn.Module, buffers: Sequence[Weight], group: Group) -> None:
        self._group = group
        held = [weight for weight in buffers if weight.persistent and group.stage in weight.stages]
        self._replicated = [
            Buffer(model, weight)
            for weight in held
            if len(weight.chunks) == 1 and group.replicas > 1
        ]

    def follow_first_replica(self) -> None:
        """Call after each step. Joint among replicas, which all get the first one's values."""
        if not self._replicated:
            return
        group = self._group
        copies = group.copies_of(group.stage)
        if group.replica == 0:
            tensors = [buffer.now()[0] for buffer in self._replicated]
            values = [None if tensor is None else tensor.detach() for tensor in tensors]
            group.broadcast(values, group.rank, copies)
        else:
            for buffer, value in zip(
                self._replicated, group.broadcast(None, copies[0]), strict=True
            ):
                buffer.set(value)


class Buffer:
    def __init__(self, model: nn.Module, weight: Weight) -> None:
        self.weight = weight
        paths = [name.rpartition(".") for name in weight.names]
        self._homes = [(model.get_submodule(path)._buffers, name) for path, _, name in paths]
        self._device = weight.tensor.device

    def now(self) -> list[Tensor | None]:
        """What is under each of its names."""
        return [buffers.get(name) for buffers, name in self._homes]

    def mark(self) -> tuple[list[Tensor | None], list[Tensor | int | None]]:
        tensors = self.now()
        return tensors, [None if tensor is None else evidence(tensor) for tensor in tensors]

    def changed_since(self, old: list[Tensor | None], marks: list[Tensor | int | None]) -> bool:
        for tensor, was, mark in zip(self.now(), old, marks, strict=True):
            if isinstance(mark, Tensor):
                if tensor is None or not same(tensor, mark):
                    return True
            elif tensor is not was or (tensor is not None and version(tensor) != mark):
                return True
        return False

    def set(self, value: Tensor | None) -> None:
        tensor = self.now()[0]
        value = None if value is None else value.to(self._device)
        if tensor is None or value is None or not alike(tensor, value):
            copy = None if value is None else value.clone()
            for buffers, name in self._homes:
                buffers[name] = copy
        # An expanded buffer cannot be written to, and is nearly always equal already.
        elif not same(tensor, value):
            tensor.detach().copy_(value)
