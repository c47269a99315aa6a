"""A loss whose weighting needs no finding out: the user declared it, or there is one piece."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from stagewire.pipeline.batches.ready import AnyBatch
from stagewire.pipeline.loss.output import find_loss
from stagewire.pipeline.loss.protocol import (
    Collector,
    Gather,
    Scale,
    Seeds,
    Shares,
    StepLoss,
    trained_nothing,
)

Normalizer = Callable[..., Any] | str
_NAMED = ("sum", "samples")


def parse_normalizer(normalizer: object) -> Normalizer | None:
    if normalizer is None or callable(normalizer):
        return normalizer
    if isinstance(normalizer, str) and normalizer.strip().lower() in _NAMED:
        return normalizer.strip().lower()
    raise (ValueError if isinstance(normalizer, str) else TypeError)(
        f'normalizer must be "sum", "samples" or a function, not {normalizer!r}'
    )


class DeclaredStep(StepLoss):
    """`loss_of(output, target)` is a micro-batch's loss. The constructor is joint."""

    def __init__(
        self,
        loss_of: Callable[[Any, Any], Tensor],
        normalizer: Normalizer,
        batch: AnyBatch,
        gather: Gather,
        scale: Scale | None = None,
        *,
        training: bool = True,
    ) -> None:
        self._loss_of = loss_of
        self._targets = batch.targets()
        self._shares = Shares(gather, scale)
        self._training = training
        counts = _counts(normalizer, batch) if callable(normalizer) else batch.sizes
        total, samples = map(sum, zip(*gather((sum(counts), sum(batch.sizes))), strict=True))
        if not samples:
            raise ValueError("the batch is empty on every replica")
        if not total:  # Nothing counts anywhere, so the model's own answer stands, NaN or zero.
            counts, total = batch.sizes, samples
        self._weights = [1.0 if normalizer == "sum" else count / total for count in counts]

    def forward(self, microbatch: int, output: Any) -> None:
        loss = self._loss_of(output, self._targets[microbatch])
        self._shares.add(microbatch, loss, self._weights[microbatch])

    def seeds(self, microbatch: int) -> Seeds:
        return self._shares.seeds(microbatch)

    def finish(self) -> Tensor:
        if self._training and any(self._weights) and not self._shares.had_gradient:
            raise trained_nothing()
        return self._shares.total()


class DeclaredOutput(Collector):
    """The loss in `evaluate`'s output. A call without one, as for logits, needs no normalizer."""

    def __init__(self, normalizer: Normalizer, batch: AnyBatch, gather: Gather) -> None:
        self._normalizer = normalizer
        self._batch = batch
        self._gather = gather
        self._losses: list[Tensor] = []

    def forward(self, microbatch: int, output: Any) -> None:
        if (loss := find_loss(output)) is not None:
            self._losses.append(loss)

    def finish(self) -> Tensor | None:
        if not all(self._gather(len(self._losses) == len(self._batch.sizes))):
            return None
        step = DeclaredStep(
            lambda loss, _: loss, self._normalizer, self._batch, self._gather, training=False
        )
        for microbatch, loss in enumerate(self._losses):
            step.forward(microbatch, loss)
        return step.finish()


def _counts(normalizer: Callable[..., Any], batch: AnyBatch) -> list[Any]:
    counts = []
    for (args, keywords), target in zip(batch.calls(), batch.targets(), strict=True):
        given = {"target": target} if batch.has_target else {}
        count = normalizer(*args, **(keywords or {}), **given)
        try:
            counts.append(float(count))
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(f"normalizer must return one number, not {count!r}") from None
        if not 0 <= counts[-1] < math.inf:
            raise ValueError(f"normalizer must return a finite count of at least 0, not {count}")
    return counts
