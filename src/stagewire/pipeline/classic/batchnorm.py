"""Updates batch norm's running statistics once for a batch, although it arrives in pieces.

The layers stay the user's own. For the length of a batch each has scratch buffers and a momentum of
1, so its own kernel leaves there the statistics of each micro-batch, with no second pass.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

Moments = tuple[int, Tensor, Tensor]
"""The number of values in each channel, their mean and their unbiased variance."""


def find_batch_norms(model: nn.Module) -> list[_BatchNorm]:
    layers = []
    for name, module in model.named_modules():
        if isinstance(module, _BatchNorm) and module.track_running_stats:
            if isinstance(module.running_mean, nn.UninitializedBuffer):
                raise ValueError(f"layer {name} is lazy and has no shape yet: run the model once")
            layers.append(module)
    return layers


@contextmanager
def deferring(layers: Sequence[_BatchNorm], microbatches: int) -> Iterator[None]:
    """Wrap one batch. If it raises, the statistics stay as they were."""
    with ExitStack() as undo:
        seen = [(layer, _watch(layer, undo)) for layer in layers if layer.training]
        yield
    for layer, moments in seen:
        # A layer that the model uses twice is updated twice, as it would be without a pipeline.
        uses = 1 if len(moments) % microbatches else len(moments) // microbatches
        for use in range(uses):
            _update(layer, moments[use::uses])


def _watch(layer: Any, undo: ExitStack) -> list[Moments]:
    moments: list[Moments] = []

    def record(_: nn.Module, inputs: Any, output: Tensor) -> None:
        if count := output.numel() // layer.num_features:
            moments.append((count, layer.running_mean.clone(), layer.running_var.clone()))

    for name in ("running_mean", "running_var", "num_batches_tracked"):
        if (buffer := layer._buffers.get(name)) is not None:
            undo.callback(layer._buffers.__setitem__, name, buffer)
            layer._buffers[name] = torch.zeros_like(buffer)
    undo.callback(setattr, layer, "momentum", layer.momentum)
    layer.momentum = 1.0
    undo.enter_context(layer.register_forward_hook(record, prepend=True))
    return moments


def _update(layer: Any, moments: list[Moments]) -> None:
    sizes, *columns = zip(*moments, strict=True)
    wide = torch.promote_types(layer.running_mean.dtype, torch.float32)
    means, variances = (torch.stack(column).to(wide) for column in columns)
    counts, total = means.new_tensor(sizes)[:, None], sum(sizes)
    mean = (counts * means).sum(0) / total
    # Spread within the pieces plus spread between them: a sum of squares would cancel badly.
    variance = ((counts - 1) * variances + counts * (means - mean).square()).sum(0) / (total - 1)
    layer.num_batches_tracked += 1
    weight = 1 / layer.num_batches_tracked.item() if layer.momentum is None else layer.momentum
    for running, value in (layer.running_mean, mean), (layer.running_var, variance):
        # Like the layer's own kernel, count no version: a graph may have saved this buffer.
        running.data.lerp_(value.to(running.dtype), weight)
