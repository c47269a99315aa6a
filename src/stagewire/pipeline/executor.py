"""Runs one stage's part of a schedule: the layers, the traffic and, on the last stage, the loss."""

from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stagewire.pipeline.boundary import Arrival, backpropagate, pack
from stagewire.pipeline.checkpoint import Checkpoint, Region
from stagewire.pipeline.group import Group
from stagewire.pipeline.loss import StepLoss
from stagewire.pipeline.microbatch import Batch
from stagewire.pipeline.schedule import Pass, Program, forwards_first

# Sent upstream in place of the first gradient when the loss needs the whole batch's output.
_NEED_ALL_OUTPUTS = None


class Executor:
    """The state of one call on one stage."""

    def __init__(
        self, layers: Sequence[nn.Module], group: Group, batch: Batch, checkpointed: int = 0
    ) -> None:
        """The first `checkpointed` micro-batches are recomputed."""
        self._call = partial(_call_layers, layers)
        self._checkpointed = checkpointed
        self._region = Region(self._call, layers, torch.device("cpu")) if checkpointed else None
        self._checkpoints: dict[int, Checkpoint | None] = {}
        self._batch = batch
        self._send, self._recv = group.streams.send, group.streams.recv
        self._previous, self._next = group.rank - 1, group.rank + 1
        self._first, self._last = group.rank == 0, group.rank == group.size - 1
        self._inputs = batch.inputs()
        # For each micro-batch between its two passes, the ends of this stage's graph.
        self._leaves: dict[int, list[Tensor]] = {}
        self._roots: dict[int, list[Tensor]] = {}

    def train(self, program: Program, loss: StepLoss | None) -> None:
        """Run `program`. The last stage, and only it, passes a `loss`."""
        actions = deque(program)
        while actions:
            kind, microbatch = action = actions.popleft()
            if kind is Pass.FORWARD:
                self._forward(microbatch, loss)
            elif not self._backward(microbatch, loss):
                actions = deque(forwards_first([action, *actions]))

    def evaluate(self) -> list[Any]:
        """Run every forward pass. Returns each micro-batch's output on the last stage."""
        outputs = []
        for microbatch in range(len(self._batch.sizes)):
            output, _ = self._run_layers(microbatch)
            if self._last:
                outputs.append(output)
            else:
                self._send(self._next, pack(output)[0])
        return outputs

    def _run_layers(self, microbatch: int) -> tuple[Any, list[Tensor]]:
        arrival = None if self._first else Arrival(self._recv(self._previous))
        value = next(self._inputs) if arrival is None else arrival.value
        if self._region is not None and microbatch < self._checkpointed:
            value, self._checkpoints[microbatch] = self._region.run(value)
        else:
            value = self._call(value)
        if arrival is None:
            return value, []
        arrival.check_aliases()
        return value, arrival.leaves

    def _forward(self, microbatch: int, loss: StepLoss | None) -> None:
        output, self._leaves[microbatch] = self._run_layers(microbatch)
        if loss is not None:
            loss.forward(microbatch, output)
        else:
            message, self._roots[microbatch] = pack(output)
            self._send(self._next, message)

    def _backward(self, microbatch: int, loss: StepLoss | None) -> bool:
        """Returns False, having done nothing, if the remaining forward passes must come first."""
        checkpoint = self._checkpoints.pop(microbatch, None)
        if loss is not None:
            done = loss.backward(microbatch)
        else:
            if checkpoint is not None and self._roots[microbatch]:
                checkpoint.recompute()  # Now, while the next stage is still making the gradients.
            gradients = self._recv(self._next)
            if done := gradients is not _NEED_ALL_OUTPUTS:
                backpropagate(self._roots.pop(microbatch), gradients)
        if not self._first:
            # A frozen stage gets an empty tuple, which keeps it from running ahead without bound.
            self._send(
                self._previous,
                tuple([leaf.grad for leaf in self._leaves.pop(microbatch)])
                if done
                else _NEED_ALL_OUTPUTS,
            )
        return done


def _call_layers(layers: Sequence[nn.Module], value: Any) -> Any:
    for layer in layers:
        value = layer(value)
    return value
