"""`Pipe`: an `nn.Sequential` spread over the devices of one process, fed in micro-batches."""

from collections.abc import Iterator
from contextlib import nullcontext
from itertools import chain
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from stagewire.pipeline.batchnorm import deferring, find_batch_norms
from stagewire.pipeline.changes import version
from stagewire.pipeline.checkpoint import check_mode, count_checkpointed
from stagewire.pipeline.errors import PipelineError
from stagewire.pipeline.microbatch import NoChunk, gather, scatter
from stagewire.pipeline.partition import find_partitions, storage_device
from stagewire.pipeline.result import refer_to
from stagewire.pipeline.sequence import children_of
from stagewire.pipeline.skip import verify_skippables
from stagewire.pipeline.wavefront import Plan, Wavefront
from stagewire.pipeline.workers import Workers
from stagewire.rpc import RRef


class Pipe(nn.Module):
    """Runs each child of `module` where its weights are, with the devices working at once.

    Args:
        module: An `nn.Sequential` whose children are already on their devices, or in `WithDevice`.
        chunks: How many micro-batches to cut each batch into, at most.
        checkpoint: Which micro-batches drop their activations and recompute them for the backward
            pass: `"always"`, `"except_last"` or `"never"`. Applies in training mode only.
        deferred_batch_norm: Update running statistics once for each batch, from all of it.
    """

    def __init__(
        self,
        module: nn.Sequential,
        chunks: int = 1,
        checkpoint: str = "except_last",
        deferred_batch_norm: bool = False,
    ) -> None:
        super().__init__()
        self.chunks = int(chunks)
        if self.chunks < 1:
            raise ValueError(f"chunks must be at least 1, not {chunks}")
        check_mode(checkpoint)
        self.checkpoint = checkpoint
        children_of(module)
        verify_skippables(module)
        self._deferred = find_batch_norms(module) if deferred_batch_norm else []
        partitions = find_partitions(module)
        self.partitions = nn.ModuleList(partitions)
        self.devices = [partition.device for partition in partitions]
        self._plan = Plan(partitions)
        self._workers = Workers()

    def forward(self, *inputs: Any, **keywords: Any) -> RRef[Any]:
        """Run a batch. The arguments go to the first layer, and the output is `.local_value()`.

        Tensors are cut along dimension 0. Anything else, and a tensor in `NoChunk`, goes whole to
        every micro-batch. Output tensors are joined again; other outputs come back as lists.
        """
        whole = self._check_inputs([*inputs, *keywords.values()])
        calls = scatter(inputs, keywords, self.chunks if self.devices else 1)
        if not self.devices:
            return refer_to(calls[0].args[0] if len(inputs) == 1 else calls[0].args)
        count = len(calls)
        recompute = self.training and torch.is_grad_enabled()
        checkpointed = count_checkpointed(self.checkpoint, count) if recompute else 0
        wavefront = Wavefront(self._plan, calls, checkpointed)
        del calls  # Each piece can go as soon as the first partition is done with it.
        with deferring(self._deferred, count) if self._deferred and count > 1 else nullcontext():
            outputs = wavefront.run(self._workers)
        if count > 1 and any(version(tensor) != was for tensor, was in whole):
            raise PipelineError(
                "a layer changed in place a tensor that all micro-batches share: clone it first"
            )
        return refer_to(gather(outputs))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, index: int) -> nn.Module:
        return list(self)[index]

    def __iter__(self) -> Iterator[nn.Module]:
        return chain.from_iterable(chain.from_iterable(self._plan.segments))

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Change the weights' dtype. Their devices are fixed."""
        if {"device", "tensor"} & kwargs.keys() or (args and not isinstance(args[0], torch.dtype)):
            _refuse_to_move()
        return super().to(*args, **kwargs)

    def cuda(self, device: int | torch.device | None = None) -> NoReturn:
        _refuse_to_move()

    def cpu(self) -> NoReturn:
        _refuse_to_move()

    def _check_inputs(self, values: list[Any]) -> list[tuple[Tensor, int]]:
        """Returns the tensors that will not be cut, with their versions."""
        tensors = [value for value in values if isinstance(value, Tensor)]
        if not any(tensor.ndim for tensor in tensors):
            raise TypeError("no argument is a tensor with a batch dimension")
        for tensor in tensors:
            if self.devices and tensor.ndim and tensor.device != storage_device(self.devices[0]):
                raise ValueError(
                    f"an input is on {tensor.device}: move it to {self.devices[0]}, the first "
                    "partition's device"
                )
        whole = [value.tensor for value in values if isinstance(value, NoChunk)]
        return [(t, version(t)) for t in chain(whole, (t for t in tensors if not t.ndim))]


def _refuse_to_move() -> NoReturn:
    raise TypeError("a Pipe cannot change devices: place the layers before wrapping them")
