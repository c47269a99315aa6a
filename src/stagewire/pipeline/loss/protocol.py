"""What the executor asks of a loss, and the simplest way to answer: a weighted sum."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from stagewire.pipeline.batches.microbatch import Call
from stagewire.pipeline.errors import PipelineError

logger = logging.getLogger(__package__)

LossFunction = Callable[[Any, Any], Tensor]
Gather = Callable[[Any], list[Any]]
"""Joint among the last chunks of all replicas: what each passed, this one's own by reference."""
Scale = Callable[[Tensor], Tensor]
Seeds = tuple[Sequence[Tensor], Sequence[Tensor]]

_UNWATCHED = nullcontext()


class Collector(ABC):
    """Takes the outputs of one call's micro-batches, in order, on the last chunk."""

    def watching(self, microbatch: int, call: Call) -> AbstractContextManager[Any]:
        """To be entered around the forward pass that is given `call`."""
        return _UNWATCHED

    @abstractmethod
    def forward(self, microbatch: int, output: Any) -> None: ...

    @abstractmethod
    def finish(self) -> Any:
        """Joint among replicas, including those that had no micro-batch."""


class StepLoss(Collector):
    """The loss of one step. `finish` returns the whole batch's, detached."""

    joined = False
    """Valid after the first forward pass: whether all must come before any backward pass."""

    @abstractmethod
    def seeds(self, microbatch: int) -> Seeds:
        """The roots of a backward pass and their gradients. A masked micro-batch may have none."""


class Shares:
    """A loss that is a weighted sum of the micro-batches' losses.

    Seeding the backward pass with the weight, where multiplying would do, spares every micro-batch
    two operations and a graph node.
    """

    def __init__(self, gather: Gather, scale: Scale | None) -> None:
        self._gather = gather
        self._scale = scale
        self._waiting: dict[int, tuple[Tensor, float]] = {}
        self._values: list[Tensor] = []
        self._weights: list[float] = []
        self.had_gradient = False

    def add(self, microbatch: int, loss: Tensor, weight: float) -> None:
        if loss.requires_grad:
            self.had_gradient = True
        if weight:  # Otherwise the loss is a mean of nothing, and would spread its NaN.
            self._values.append(loss.detach())
            self._weights.append(weight)
            if loss.requires_grad:
                self._waiting[microbatch] = loss, weight

    def seeds(self, microbatch: int) -> Seeds:
        if (share := self._waiting.pop(microbatch, None)) is None:
            return (), ()
        seed = torch.full_like(*share)
        return (share[0],), (seed if self._scale is None else self._scale(seed),)

    def total(self) -> Tensor:
        own = None
        if self._values:
            values = torch.stack(self._values).flatten()
            wide = values.to(torch.promote_types(values.dtype, torch.float32))
            own = (wide * wide.new_tensor(self._weights)).sum().to(values.dtype)
        first, *others = [part for part in self._gather(own) if part is not None]
        device = first.device if own is None else own.device
        total: Tensor = sum([part.to(device) for part in others], first.to(device))
        return total


class Notices:
    """Logs each subject once in a pipeline's life."""

    def __init__(self) -> None:
        self._subjects: set[str] = set()

    def warn(self, subject: str, message: str) -> None:
        if subject not in self._subjects:
            self._subjects.add(subject)
            logger.warning("%s", message)


def alone(value: Any) -> list[Any]:
    """The `Gather` of a pipeline with one replica."""
    return [value]


def trained_nothing() -> PipelineError:
    return PipelineError(
        "the loss does not require gradients, so the step trained nothing: the model is frozen, "
        "or gradients are turned off. Use evaluate for a forward pass alone."
    )


def one_element(loss: object) -> Tensor:
    if isinstance(loss, Tensor) and loss.numel() == 1:
        return loss
    found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
    raise TypeError(f"loss_fn must return a tensor of one element, not {found}")
