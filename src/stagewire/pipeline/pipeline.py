"""`Pipeline`: a model whose layers are spread over the ranks of a job, used as if it were whole."""

import logging
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import zip_longest
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from stagewire.pipeline.checkpoint import check_mode, count_checkpointed
from stagewire.pipeline.errors import PipelineError
from stagewire.pipeline.executor import Executor
from stagewire.pipeline.group import Group
from stagewire.pipeline.layout import lay_out
from stagewire.pipeline.loss import Loss, LossFunction, StepLoss
from stagewire.pipeline.microbatch import Batch
from stagewire.pipeline.randomness import drawing_from
from stagewire.pipeline.schedule import one_forward_one_backward
from stagewire.pipeline.weights import Weights
from stagewire.transport import Streams

logger = logging.getLogger(__name__)

# With the process id, which a fork changes, this tells one process from all others on any host.
_INTERPRETER = uuid.uuid4().hex


class Pipeline:
    """One pipeline over the job's ranks, each of which runs one stage of `model`.

    The constructor, `step`, `evaluate` and `clip_grad_norm_` are joint: every rank calls them in
    the same order with the same arguments. If one raises on any rank, the pipeline closes and the
    other ranks raise a `PeerError` that carries the traceback.

    Args:
        model: An `nn.Sequential`, built on every rank. Training starts from rank 0's weights. The
            pipeline keeps only this rank's layers, and trains them in place.
        microbatches: How many pieces to cut each batch into, at most.
        loss_fn: `loss_fn(output, target)`, written as for the whole batch. It must have no side
            effects, since it is also called on stand-in outputs.
        split: The first layer of each stage after the first, by name or by index. By default the
            stages are balanced by their number of weights.
        checkpoint: Which micro-batches drop their activations and recompute them for the backward
            pass: `"always"` (or True), `"except_last"` or `"never"` (or False).
        streams: The ranks to run on, which the pipeline takes over. By default, the whole job.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        microbatches: int = 8,
        loss_fn: LossFunction | None = None,
        split: Sequence[str | int] | None = None,
        checkpoint: str | bool = "never",
        streams: Streams | None = None,
    ) -> None:
        self._group = group = Group(Streams.join("pipeline") if streams is None else streams)
        with group.operation("Pipeline()"):
            if not isinstance(microbatches, int):
                raise TypeError(f"microbatches must be an integer, not {microbatches!r}")
            if microbatches < 1:
                raise ValueError(f"microbatches must be at least 1, not {microbatches}")
            if loss_fn is not None and not callable(loss_fn):
                raise TypeError(f"loss_fn must be callable, not {loss_fn!r}")
            if isinstance(checkpoint, bool):
                checkpoint = "always" if checkpoint else "never"
            check_mode(checkpoint)
            layout = lay_out(model, group.size, split)
            self._check_same_everywhere([f"microbatches={microbatches}", *layout.describe()])
            self._weights = Weights(layout, group)
            self._generator = _generator_if_sharing_a_process(group)
        self._checkpoint = checkpoint
        self._layers = tuple(layout.stages[group.rank].values())
        self._split = layout.split
        self._microbatches = microbatches
        self._loss = None if loss_fn is None else Loss(loss_fn)
        if group.rank == 0 and microbatches > 1:
            _warn_of_batch_norm(model)

    @property
    def rank(self) -> int:
        """The stage that this process runs."""
        return self._group.rank

    @property
    def stages(self) -> int:
        return self._group.size

    @property
    def split(self) -> tuple[str, ...]:
        """The name of the first layer of each stage after the first."""
        return self._split

    def step(self, inputs: Any, /, *, target: Any = None) -> Tensor:
        """Run the whole batch forward and backward, adding to each parameter's `grad`.

        Returns the whole batch's loss, detached, on every rank.
        """
        last = self.stages - 1
        with self._group.operation("step"):
            function = self._require_loss()
            batch = self._begin("step", inputs, target)
            program = one_forward_one_backward(self.stages, len(batch.sizes))[self.rank]
            loss = StepLoss(function, batch) if self.rank == last else None
            checkpointed = count_checkpointed(self._checkpoint, len(batch.sizes))
            with self._weights.collecting_gradients(), self._own_random_numbers():
                Executor(self._layers, self._group, batch, checkpointed).train(program, loss)
            return cast(Tensor, self._group.broadcast(None if loss is None else loss.value(), last))

    def evaluate(self, inputs: Any, /, *, target: Any = None) -> Any:
        """Run the whole batch forward without gradients, in the mode set by `train` or `eval`.

        Returns the model's output on every rank or, given a `target`, the loss.
        """
        last = self.stages - 1
        with self._group.operation("evaluate"), torch.no_grad():
            function = None if target is None else self._require_loss()
            batch = self._begin("evaluate", inputs, target)
            with self._own_random_numbers():
                outputs = Executor(self._layers, self._group, batch).evaluate()
            result = None
            if self.rank == last:
                result = join(outputs, batch.sizes)
                if function is not None:
                    result = function(result, target)
            return self._group.broadcast(result, last)

    def clip_grad_norm_(
        self, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
    ) -> Tensor:
        """Scale the gradients so that the whole model's norm is at most `max_norm`.

        Returns that norm before scaling, on every rank.
        """
        with self._group.operation("clip_grad_norm_"):
            max_norm, norm_type = float(max_norm), float(norm_type)
            if not norm_type > 0:
                raise ValueError(f"norm_type must be positive, not {norm_type}")
            self._group.agree(f"clip_grad_norm_({max_norm}, {norm_type})")
            norm = self._weights.gradient_norm(norm_type)
        # Every rank sees the same norm and raises alike, so the pipeline can stay open.
        if error_if_nonfinite and not norm.isfinite():
            raise PipelineError(f"cannot clip gradients whose norm is {norm.item()}")
        nn.utils.clip_grads_with_norm_(list(self.parameters()), max_norm, norm)
        return norm

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """This rank's parameters, under the names that the whole model gives them."""
        for weight in self._weights.parameters:
            yield weight.name, cast(nn.Parameter, weight.tensor)

    def parameters(self) -> Iterator[nn.Parameter]:
        """This rank's parameters, for its optimizer."""
        for _, parameter in self.named_parameters():
            yield parameter

    def train(self, mode: bool = True) -> Self:
        """Put this rank's layers in training mode, or take them out of it."""
        for layer in self._layers:
            layer.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def close(self) -> None:
        """Leave the pipeline now. Exiting or dropping the last reference does the same."""
        self._group.close(f"stage {self.rank} called close()")

    def _require_loss(self) -> Loss:
        if self._loss is None:
            raise TypeError("there is no loss to compute: pass loss_fn= to Pipeline")
        return self._loss

    def _own_random_numbers(self) -> AbstractContextManager[None]:
        return nullcontext() if self._generator is None else drawing_from(self._generator)

    def _begin(self, call: str, inputs: Any, target: Any) -> Batch:
        batch = Batch(inputs, target, self._microbatches)
        if self.stages > 1:
            self._group.agree(call, batch.fingerprint())
        return batch

    def _check_same_everywhere(self, description: list[str]) -> None:
        first, *others = self._group.gather(description)
        for rank, other in enumerate(others, start=1):
            for ours, theirs in zip_longest(first, other):
                if ours != theirs:
                    raise PipelineError(
                        f"ranks 0 and {rank} built different pipelines: "
                        f"one has {ours!r} where the other has {theirs!r}"
                    )


def _generator_if_sharing_a_process(group: Group) -> torch.Generator | None:
    """Ranks that are threads of one process cannot share its generator and still replay masks."""
    process = _INTERPRETER, os.getpid()
    if group.gather(process).count(process) == 1:
        return None
    return torch.Generator().manual_seed((torch.initial_seed() + group.rank + 1) % 2**64)


def _warn_of_batch_norm(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.training:
            logger.warning(
                "layer %s is a batch norm: in training it takes its statistics from each "
                "micro-batch, so results will differ from the unsplit model's.",
                name,
            )
            return
