"""Chooses, for each call, how the whole batch's loss is put together from its micro-batches."""

from collections.abc import Hashable
from typing import NamedTuple

from torch import nn

from stagewire.pipeline.loss.declared import (
    DeclaredOutput,
    DeclaredStep,
    Normalizer,
    parse_normalizer,
)
from stagewire.pipeline.loss.function import Function, FunctionEvaluation, FunctionStep
from stagewire.pipeline.loss.output import Outputs, require_loss
from stagewire.pipeline.loss.own import OwnLoss
from stagewire.pipeline.loss.pieces import PiecesStep
from stagewire.pipeline.loss.probe import Findings, FirstCall, probe_rows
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
from stagewire.pipeline.loss.rows import Mixing, mixing_rows
from stagewire.pipeline.microbatch import Batch, Call
from stagewire.pipeline.ready import AnyBatch, ReadyBatch

# A string argument is part of a call's form, so one that never repeats makes new forms for ever.
_FORMS_KEPT = 1024


class Traits(NamedTuple):
    """What the model's modules say about it."""

    mixes: bool = False
    """Even in eval mode, as a batch norm without statistics does. That has been warned of."""
    has_sequences: bool = False
    """Whether any of them has a choice of which dimension counts samples."""


class Loss:
    """A pipeline's loss, on every rank. `gather` is None if there is only one replica."""

    def __init__(
        self,
        loss_fn: LossFunction | None,
        normalizer: Normalizer | None = None,
        gather: Gather | None = None,
        traits: Traits | None = None,
    ) -> None:
        self._traits = traits or Traits()
        if loss_fn is not None and not callable(loss_fn):
            raise TypeError(f"loss_fn must be callable, not {loss_fn!r}")
        given: object = loss_fn
        if isinstance(given, type) and issubclass(given, nn.Module):
            raise TypeError(f"loss_fn is a class; pass an instance, as in {given.__name__}()")
        self._normalizer = parse_normalizer(normalizer)
        self._gather = gather or alone
        self._notices = Notices()
        self._findings: dict[Hashable, Findings] = {}
        self._function = None if loss_fn is None else Function(loss_fn, self._gather, self._notices)

    @property
    def has_function(self) -> bool:
        return self._function is not None

    def check(self, batch: AnyBatch) -> None:
        if self._function is None and batch.has_target:
            raise TypeError(
                "there is no loss to compute from target=: pass loss_fn= to Pipeline, or give the "
                "model's forward an argument of that name"
            )

    def probe(self, batch: Batch, *, for_output: bool = False) -> list[Call]:
        """On every rank: calls to run first, in eval mode, for `checking`."""
        self.check(batch)
        if self._function is not None or self._normalizer is not None:
            is_needed = _is_cut(batch) and (for_output or self._normalizer is None)
            # A model that is given one sample at a time may be unable to take more.
            is_needed &= batch.sizes[:1] != [1] or self._traits.has_sequences
        else:
            is_needed = self._declared(batch) is None
        if not is_needed or not batch.sizes or (form := batch.form()) in self._findings:
            return []
        if len(self._findings) == _FORMS_KEPT:
            del self._findings[next(iter(self._findings))]
        self._findings[form] = Findings()
        return [batch.call_on(rows) for rows in probe_rows(batch)]

    def checking(self, batch: Batch, epsilon: float = 0.0) -> Collector:
        """Its result says whether `probe_again` is needed. `epsilon` is the model's rounding."""
        is_own = self._function is None and self._normalizer is None
        judges = self._normalizer is None and not self._traits.mixes and _is_cut(batch)
        return FirstCall(batch, self._findings[batch.form()], epsilon, is_own=is_own, judges=judges)

    def probe_again(self, batch: Batch) -> list[Call]:
        return [batch.call_on(rows) for rows in mixing_rows(probe_rows(batch)[2], batch.samples)]

    def checking_again(self, batch: Batch, epsilon: float) -> Collector:
        return Mixing(mixing_rows(probe_rows(batch)[2], batch.samples), epsilon, self._notices)

    def forget(self, batch: Batch) -> None:
        """The probe refused this form of call, and must do so again."""
        del self._findings[batch.form()]

    def training(self, batch: AnyBatch, scale: Scale | None = None) -> StepLoss:
        """Joint among replicas. Seeds come multiplied by `scale`, a gradient scaler's."""
        if (normalizer := self._declared(batch)) is not None:
            return DeclaredStep(self._loss_of(), normalizer, batch, self._gather, scale)
        if self._function is None:
            return self._own(batch, scale, training=True)
        if isinstance(batch, ReadyBatch):
            return PiecesStep(self._function, batch, scale, training=True)
        return FunctionStep(self._function, batch, scale)

    def evaluating(self, batch: AnyBatch) -> Collector:
        """Joint among replicas."""
        if self._function is not None and batch.has_target:
            if (normalizer := self._declared(batch)) is not None:
                loss_of = self._loss_of()
                return DeclaredStep(loss_of, normalizer, batch, self._gather, training=False)
            if isinstance(batch, ReadyBatch):
                return PiecesStep(self._function, batch, None, training=False)
            return FunctionEvaluation(self._function, batch)
        loss: Collector | None
        if self._function is not None or (len(batch.sizes) == 1 and self._gather is alone):
            loss = None
        elif self._normalizer is None:
            loss = self._own(batch, None, training=False)
        else:
            loss = DeclaredOutput(self._normalizer, batch, self._gather)
        return Outputs(batch, self._gather, loss, self._found(batch).axes)

    def _own(self, batch: AnyBatch, scale: Scale | None, *, training: bool) -> OwnLoss:
        findings = self._found(batch)
        return OwnLoss(batch, findings, self._gather, self._notices, scale, training=training)

    def _found(self, batch: AnyBatch) -> Findings:
        found = self._findings.get(batch.form()) if isinstance(batch, Batch) else None
        return found or Findings()

    def _declared(self, batch: AnyBatch) -> Normalizer | None:
        is_whole = len(batch.sizes) == 1 and self._gather is alone
        return "sum" if is_whole else self._normalizer

    def _loss_of(self) -> LossFunction:
        if self._function is None:
            return require_loss
        function = self._function.function
        return lambda output, target: one_element(function(output, target))


def _is_cut(batch: Batch) -> bool:
    return len(batch.sizes) > 1 or batch.share[1] > 1
