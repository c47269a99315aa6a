"""Tells whether a tensor has been written to."""

import torch
from torch import Tensor

from stagewire.checkpoints.torch_values import is_plain

# Batch norm's kernel, for one, writes without counting a version, so small buffers are compared.
_LARGEST_COMPARED = 1 << 18


def version(tensor: Tensor) -> int:
    """A number that rises when the tensor is written to. Inference tensors keep none."""
    try:
        return tensor._version
    except RuntimeError:
        return 0


def evidence(tensor: Tensor) -> Tensor | int:
    """What will show whether it has been written to: a copy, or its version."""
    if is_plain(tensor) and tensor.nbytes <= _LARGEST_COMPARED:
        return tensor.detach().clone()
    return version(tensor)


def same(one: Tensor, other: Tensor) -> bool:
    if not alike(one, other) or one.layout is not torch.strided:
        return False
    return torch.equal(one, other) or torch.allclose(one, other, 0, 0, equal_nan=True)


def alike(one: Tensor, other: Tensor) -> bool:
    return (one.shape, one.dtype, one.layout) == (other.shape, other.dtype, other.layout)


def is_unchanged(tensor: Tensor, mark: Tensor | int) -> bool:
    """`mark` is its `evidence` from before."""
    return same(tensor, mark) if isinstance(mark, Tensor) else version(tensor) == mark
