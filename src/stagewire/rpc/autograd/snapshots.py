"""Lets a backward pass use the weights of its own forward pass, though they have changed since."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor

from stagewire.errors import StagewireError


def saving_copies_of_weights() -> AbstractContextManager[object]:
    return torch.autograd.graph.saved_tensors_hooks(_save, _load)


def _save(tensor: Tensor) -> tuple[Tensor, int]:
    base = tensor if tensor._base is None else tensor._base
    is_weight = base.is_leaf and base.requires_grad
    saved = tensor.detach().clone() if is_weight else tensor.detach()
    return saved, saved._version


def _load(packed: tuple[Tensor, int]) -> Tensor:
    # Under these hooks, torch leaves this check to us.
    saved, version = packed
    if saved._version != version:
        raise StagewireError(
            f"a tensor of shape {list(saved.shape)} that the backward pass needs was changed in "
            "place after the forward pass used it"
        )
    return saved
