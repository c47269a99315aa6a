"""Chooses, for each call, how the whole batch's loss is put together from its micro-batches."""

from collections.abc import Hashable

from stagewire.pipeline.loss.declared import (
    DeclaredOutput,
    DeclaredStep,
    Normalizer,
    parse_normalizer,
)
from stagewire.pipeline.loss.function import Function, FunctionEvaluation, FunctionStep
from stagewire.pipeline.loss.output import Outputs, require_loss
from stagewire.pipeline.loss.own import OwnLoss
from stagewire.pipeline.loss.probe import Findings, Probe, probe_rows
from stagewire.pipeline.loss.protocol import (
    Collector,
    Gather,
    LossFunction,
    Notices,
    Scale,
    StepLoss,
    alone,
    one_element,
)
from stagewire.pipeline.microbatch import Batch, Call


class Loss:
    """A pipeline's loss, on every rank. `gather` is None if there is only one replica."""

    def __init__(
        self,
        loss_fn: LossFunction | None,
        normalizer: Normalizer | None = None,
        gather: Gather | None = None,
    ) -> None:
        if loss_fn is not None and not callable(loss_fn):
            raise TypeError(f"loss_fn must be callable, not {loss_fn!r}")
        self._normalizer = parse_normalizer(normalizer)
        self._gather = gather or alone
        self._notices = Notices()
        self._findings: dict[Hashable, Findings] = {}
        self._function = None if loss_fn is None else Function(loss_fn, self._gather, self._notices)

    def probe(self, batch: Batch) -> list[Call]:
        """On every rank: calls to run first, in eval mode without gradients, for `checking`."""
        if self._function is None and batch.has_target:
            raise TypeError("there is no loss to compute from target=: pass loss_fn= to Pipeline")
        if self._function is not None or self._declared(batch) is not None or not batch.sizes:
            return []
        if (form := batch.form()) in self._findings:
            return []
        self._findings[form] = Findings()
        return [batch.call_on(rows) for rows in probe_rows(batch)]

    def checking(self, batch: Batch) -> Collector:
        return Probe(batch, self._findings[batch.form()])

    def training(self, batch: Batch, scale: Scale | None = None) -> StepLoss:
        """Joint among replicas. Seeds come multiplied by `scale`, a gradient scaler's."""
        if (normalizer := self._declared(batch)) is not None:
            return DeclaredStep(self._loss_of(), normalizer, batch, self._gather, scale)
        if self._function is not None:
            return FunctionStep(self._function, batch, scale)
        return self._own(batch, scale, training=True)

    def evaluating(self, batch: Batch) -> Collector:
        """Joint among replicas."""
        if self._function is not None and batch.has_target:
            if (normalizer := self._declared(batch)) is None:
                return FunctionEvaluation(self._function, batch)
            return DeclaredStep(self._loss_of(), normalizer, batch, self._gather, training=False)
        if self._function is not None or (len(batch.sizes) == 1 and self._gather is alone):
            return Outputs(batch, self._gather, None)
        if self._normalizer is None:
            return Outputs(batch, self._gather, self._own(batch, None, training=False))
        return Outputs(batch, self._gather, DeclaredOutput(self._normalizer, batch, self._gather))

    def _own(self, batch: Batch, scale: Scale | None, *, training: bool) -> OwnLoss:
        findings = self._findings[batch.form()] if batch.sizes else Findings()
        return OwnLoss(batch, findings, self._gather, self._notices, scale, training=training)

    def _declared(self, batch: Batch) -> Normalizer | None:
        is_whole = len(batch.sizes) == 1 and self._gather is alone
        return "sum" if is_whole else self._normalizer

    def _loss_of(self) -> LossFunction:
        if self._function is None:
            return require_loss
        function = self._function.function
        return lambda output, target: one_element(function(output, target))
