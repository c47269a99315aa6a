"""What a forward pass started from: its arguments, and the state of its layers.

Both may have changed by the time it is repeated. A layer may work in place or append to a cache
that it was handed, and later micro-batches move the buffers on. The repeat works on copies, so it
sees what the first pass saw and changes nothing a second time.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from stagewire.pipeline.aliasing import alias, sharing_memory
from stagewire.pipeline.changes import version
from stagewire.pipeline.errors import PipelineError
from stagewire.pipeline.nested import take_apart_locally

# Smaller buffers are kept whether or not they seem to change: batch norm's kernels, for one, write
# to theirs without counting a version.
_LARGE_BUFFER_BYTES = 256 * 1024


class Arguments:
    __slots__ = ("_copies", "_originals", "_rebuild", "_written")

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self._rebuild, tensors = take_apart_locally(arguments)
        # Even one that these layers only read may be passed on to a layer that writes to it.
        self._copies = [_copy(tensor).requires_grad_(tensor.requires_grad) for tensor in tensors]
        self._originals = [(tensor, version(tensor)) for tensor in tensors]
        self._written: list[int] = []

    def settle(self) -> bool:
        """Call after the first pass. Returns whether the copies can stand in for the originals."""
        originals, self._originals = self._originals, []
        self._written = [i for i, (tensor, was) in enumerate(originals) if version(tensor) != was]
        # A write to one of two views shows in the other, but not in its copy.
        return len(self._written) < 2 or not sharing_memory(
            [originals[i][0] for i in self._written]
        )

    def restore(self) -> Any:
        tensors = self._copies.copy()
        for place in self._written:
            fresh = _copy(tensors[place])
            tensors[place] = (
                alias(fresh.requires_grad_()) if tensors[place].requires_grad else fresh
            )
        return self._rebuild(tensors)


class LayerState:
    __slots__ = ("_buffers", "_copies", "_large", "_modules", "_training")

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules = modules
        self._training = [module.training for module in modules]
        self._buffers = [(module, dict(module._buffers)) for module in modules if module._buffers]
        self._copies: dict[int, Tensor] = {}
        self._large: list[tuple[Tensor, int]] = []
        for _, buffers in self._buffers:
            for buffer in buffers.values():
                if buffer is not None and not buffer.requires_grad:
                    self._copies[id(buffer)] = _copy(buffer)
                    if buffer.numel() * buffer.element_size() > _LARGE_BUFFER_BYTES:
                        self._large.append((buffer, version(buffer)))

    def settle(self) -> None:
        """Call after the first pass, to let go of the copies of large tables that it only read."""
        if self._large:
            self._large = [(buffer, was) for buffer, was in self._large if version(buffer) == was]
            for buffer, _ in self._large:
                self._copies.pop(id(buffer), None)

    def restore(self, undo: ExitStack) -> None:
        """Put the layers back as they were until `undo` closes."""
        for buffer, was in self._large:
            if version(buffer) != was:
                raise PipelineError(
                    f"a buffer of shape {list(buffer.shape)} was changed in place before the "
                    "recomputation that needs it: assign a new tensor, or pass checkpoint='never'"
                )
        for module, training in zip(self._modules, self._training, strict=True):
            if module.training != training:
                undo.callback(setattr, module, "training", module.training)
                module.training = training
        scratch = {key: _copy(copy) for key, copy in self._copies.items()}
        for module, buffers in self._buffers:
            attributes = vars(module)
            undo.callback(attributes.__setitem__, "_buffers", module._buffers)
            attributes["_buffers"] = {name: scratch.get(id(b), b) for name, b in buffers.items()}


def _copy(tensor: Tensor) -> Tensor:
    """A copy with the same strides, since they decide which kernels run and what those save."""
    tensor = tensor.detach()
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_contiguous():
        return tensor.clone()
    shape, strides = tensor.shape, tensor.stride()
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return tensor.as_strided((span,), (1,)).clone().as_strided(shape, strides).detach()
