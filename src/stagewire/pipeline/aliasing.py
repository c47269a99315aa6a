"""Finds the tensors that share memory, and makes aliases that autograd takes for new tensors."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor

# Below this size a copy costs less than a call to a Python autograd function.
_CHEAP_COPY_BYTES = 64 * 1024


def sharing_groups(tensors: Mapping[int, Tensor]) -> list[list[int]]:
    """The keys of tensors that lie in one storage, for each storage that has several."""
    users = defaultdict(list)
    for key, tensor in tensors.items():
        if tensor.layout is torch.strided and tensor.numel():
            users[tensor.untyped_storage().data_ptr()].append(key)
    return [keys for keys in users.values() if len(keys) > 1]


def sharing_memory(tensors: list[Tensor]) -> tuple[int, ...]:
    return tuple(chain.from_iterable(sharing_groups(dict(enumerate(tensors)))))


def writable(leaf: Tensor) -> Tensor:
    """Autograd forbids writing to a leaf or a view of one, and a first layer may work in place."""
    if leaf.layout is not torch.strided or leaf.nbytes <= _CHEAP_COPY_BYTES:
        return leaf.clone()
    return alias(leaf)


def alias(leaf: Tensor) -> Tensor:
    """The same memory and strides, in a tensor that may be written to."""
    same: Tensor = _Alias.apply(leaf)
    return same


class _Alias(torch.autograd.Function):
    """The same memory, which autograd takes for a new tensor."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return gradient


def storage_sizes(tensors: list[Tensor]) -> dict[int, int]:
    """Bytes by address, so that memory which several tensors share counts once."""
    storages = (tensor.untyped_storage() for tensor in tensors if tensor.layout is torch.strided)
    return {storage.data_ptr(): storage.nbytes() for storage in storages}
