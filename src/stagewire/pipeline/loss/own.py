"""Gets the whole batch's loss and gradients out of a model that computes its own loss.

Each backward pass starts at the terms of the loss, not at the loss: seeded with the derivatives of
the whole batch's formula, they give exact gradients, and a masked micro-batch gives no NaN. If
those derivatives need only counts that can be predicted, backward passes start at once. If not,
they wait until every micro-batch's terms are known.
"""

import math
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewire.pipeline.batches.microbatch import Call
from stagewire.pipeline.batches.ready import AnyBatch, ReadyBatch
from stagewire.pipeline.loss.assumed import assume_rules
from stagewire.pipeline.loss.formula import Formula, Term, is_blank, refusal
from stagewire.pipeline.loss.output import find_loss, require_loss
from stagewire.pipeline.loss.probe import Findings, Rule
from stagewire.pipeline.loss.protocol import (
    Gather,
    Notices,
    Scale,
    Seeds,
    StepLoss,
    trained_nothing,
)
from stagewire.pipeline.loss.tape import Tape

_ADDED = (Rule.SUM, Rule.SIZE, Rule.RECIPROCAL)


class _Report(NamedTuple):
    """What one replica tells the others: for each term that it knows, what it adds to the total."""

    signature: list[Any]
    samples: int
    amounts: dict[int, float]


class OwnLoss(StepLoss):
    """Without `training` it only works out the value, and `finish` gives None if there is none."""

    def __init__(
        self,
        batch: AnyBatch,
        findings: Findings,
        gather: Gather,
        notices: Notices,
        scale: Scale | None = None,
        *,
        training: bool = True,
    ) -> None:
        self._batch = batch
        self._findings = findings
        self._gather = gather
        self._notices = notices
        self._scale = scale
        self._training = training
        self._tape = Tape()
        self._formula: Formula | None = None
        self._like = torch.empty(())
        # By term: its value in the first micro-batch, and its amount, real or predicted, in each.
        self._first: list[Tensor] = []
        self._amounts: list[list[float]] = []
        self._predicted: dict[int, list[float]] = {}
        self._roots: dict[int, list[tuple[int, Tensor, float]]] = {}
        self._blanks: dict[int, Tensor] = {}
        self._derivatives: list[float] = []
        self._samples = 0
        self._totals: list[Tensor] | None = None
        self._trained: set[int] = set()
        if training and not batch.sizes:  # The others cannot wait for this one to reach `finish`.
            self.joined = any(self._gather(False))
            self._gather(None)
            self._totals = [] if self.joined else None

    def watching(self, microbatch: int, call: Call) -> AbstractContextManager[Any]:
        if not self._findings.has_loss and not self._is_first_ready(microbatch):
            return super().watching(microbatch, call)
        self._tape = Tape(call if self._training and microbatch == 0 else None)
        return self._tape

    def forward(self, microbatch: int, output: Any) -> None:
        root = None
        if self._is_first_ready(microbatch) and (found := find_loss(output)) is not None:
            assert isinstance(self._batch, ReadyBatch)
            root = self._tape.finish(found)
            self._findings = Findings(has_loss=True, rules=assume_rules(root, self._batch))
        if not self._findings.has_loss:
            if self._training:
                require_loss(output)
                raise refusal("it has none in eval mode, where it could be checked")
            return
        loss = require_loss(output)
        root, formula = root or self._tape.finish(loss), None
        if is_blank(root, self._findings):
            self._blanks[microbatch], self._roots[microbatch] = loss.detach().reshape(()), []
        else:
            formula = Formula(root, self._findings)
            if self._formula is None:
                self._begin(formula, loss)
            elif formula.signature != self._formula.signature:
                raise refusal(f"it is computed differently in micro-batch {microbatch}")
            self._take(microbatch, formula)
        if self._training and microbatch == 0:
            self._plan(formula)
        if self.joined and microbatch == len(self._batch.sizes) - 1:
            self._totals = self._settle()
            if self._formula is not None:
                self._derivatives = self._formula.derivatives(self._totals)
        if formula is not None:
            formula.forget_tensors()

    def seeds(self, microbatch: int) -> Seeds:
        roots, seeds = [], []
        for index, root, factor in self._roots.pop(microbatch):
            assert self._formula is not None
            is_added = self._formula.terms[index].rule in _ADDED
            weight = 1.0 if is_added else self._batch.sizes[microbatch] / self._samples
            seed = torch.full_like(root, self._derivatives[index] * weight * factor)
            roots.append(root)
            seeds.append(seed if self._scale is None else self._scale(seed))
        return roots, seeds

    def finish(self) -> Tensor | None:
        if self._training and self._formula is not None and not self._trained:
            raise trained_nothing()
        totals = self._settle() if self._totals is None else self._totals
        value = None if self._formula is None else self._formula.value(totals).to(self._like)
        values, blanks = zip(*self._gather((value, [*self._blanks.values()][:1])), strict=True)
        found = [v for v in (value, *values, *chain(*blanks)) if v is not None]
        if self._training and not found:
            raise ValueError("the batch is empty on every replica")
        return found[0] if found else None

    def _is_first_ready(self, microbatch: int) -> bool:
        """Ready-made micro-batches were not probed, so the first shows what the loss is."""
        return microbatch == 0 and isinstance(self._batch, ReadyBatch)

    def _begin(self, formula: Formula, loss: Tensor) -> None:
        self._formula, self._like = formula, loss.new_empty(())
        self._amounts = [[] for _ in formula.terms]
        for term in formula.terms:
            is_flag = isinstance(v := term.scalar.value, Tensor) and v.dtype is torch.bool
            dtype = torch.bool if is_flag else torch.float64
            self._first.append(torch.tensor(term.scalar.number(), dtype=dtype, device="cpu"))
            if term.rule is Rule.AUXILIARY:
                self._note_auxiliary(term)
        if self._findings.is_noisy or formula.unprobed:
            self._notices.warn(
                "unchecked",
                "the model's loss draws random numbers or has terms only in training mode, so it "
                "could not be checked that it adds up over micro-batches. Its sums and counts are "
                "taken to do so. Declare normalizer= to say otherwise.",
            )

    def _take(self, microbatch: int, formula: Formula) -> None:
        size, roots = self._batch.sizes[microbatch], []
        for index, term in enumerate(formula.terms):
            scalar, number = term.scalar, term.scalar.number()
            if trains := scalar.trains():
                assert isinstance(scalar.value, Tensor)
                roots.append((index, scalar.value, scalar.factor))
            if term.rule is Rule.CONSTANT and not _agree(term, number, self._first[index].item()):
                if not trains:
                    raise refusal(_changes(term))
                self._note_auxiliary(term)
            if term.rule is Rule.RECIPROCAL:
                amount = 1 / number if number else 0.0
            elif term.rule in _ADDED:
                amount = 0.0 if scalar.is_floor else number
            else:
                amount = number * size
            self._amounts[index].append(amount)
            if index in self._predicted and not _agree(
                term, amount, self._predicted[index][microbatch], max(self._predicted[index])
            ):
                raise refusal(
                    f"its count at {scalar.site} is {number:g} in micro-batch {microbatch}, and "
                    "depends on more than that micro-batch's own samples"
                )
        self._roots[microbatch] = roots
        self._trained.update([index for index, _, _ in roots])

    def _plan(self, formula: Formula | None) -> None:
        """Joint. Finds the derivatives now if every replica can predict what they depend on."""
        if formula is None:
            self.joined = any(self._gather(True))
            return
        predicted = {
            index: amounts
            for index, term in enumerate(formula.terms)
            if (amounts := self._predict(term, self._amounts[index][0])) is not None
        }
        self.joined = any(self._gather(not formula.is_linear(predicted)))
        if self.joined:
            self._notices.warn(
                "joined",
                "the model's loss is not a plain sum of means, or its counts cannot be told from "
                "the inputs. Backward passes will wait for the last forward pass, which is exact "
                "but holds all micro-batches' activations at once.",
            )
        else:
            self._predicted = predicted
            self._derivatives = formula.derivatives(self._total(formula, predicted))

    def _predict(self, term: Term, first: float) -> list[float] | None:
        sizes, recipes = self._batch.sizes, self._tape.recipes
        if term.scalar.trains():
            return None
        is_size = term.rule is Rule.SIZE and not self._tape.reads.any
        by_size = is_size or term.rule is Rule.CONSTANT
        if by_size or len(sizes) == 1:
            return [first * size / sizes[0] for size in sizes]
        if term.rule not in _ADDED or term.scalar.recipe is None or recipes is None:
            return None
        rest = recipes.predict(term.scalar.recipe, self._batch)
        return None if rest is None else [first, *rest]

    def _settle(self) -> list[Tensor]:
        """Joint. The totals, once every micro-batch has run."""
        if self._formula is None:
            self._gather(None)
            return []
        for microbatch in self._blanks:
            self._fill_blank(self._formula, microbatch)
        return self._total(self._formula, dict(enumerate(self._amounts)))

    def _fill_blank(self, formula: Formula, microbatch: int) -> None:
        """It adds nothing to sums over targets. What it would add to anything else is unknown."""
        for index, term in enumerate(formula.terms):
            predicted = self._predicted.get(index)
            if term.rule is Rule.CONSTANT and index not in self._trained:
                size = self._batch.sizes[microbatch]
                self._amounts[index].append(self._first[index].item() * size)
            elif term.rule is not Rule.SUM or (predicted and abs(predicted[microbatch]) > 1e-6):
                raise refusal(f"it is skipped in micro-batch {microbatch}, whose samples count")
        if not self._predicted:
            self._notices.warn(
                "blank",
                "the model skipped its loss for a micro-batch and returned zero. That micro-batch "
                "is taken to have no targets.",
            )

    def _total(self, formula: Formula, amounts: dict[int, list[float]]) -> list[Tensor]:
        """Joint. Each term's value for the whole batch, or any value if it is not yet known."""
        sums = {index: sum(column) for index, column in amounts.items()}
        own = _Report(formula.signature, sum(self._batch.sizes), sums)
        reports = [report for report in self._gather(own) if report is not None]
        if any(report.signature != own.signature for report in reports):
            raise refusal("it is computed differently on two replicas")
        self._samples = sum(report.samples for report in reports)
        totals = []
        for index, (term, first) in enumerate(zip(formula.terms, self._first, strict=True)):
            total = sum(report.amounts.get(index, math.nan) for report in reports)
            if not all(index in report.amounts for report in reports):
                total = 1.0
            elif term.rule is Rule.RECIPROCAL:
                total = 1 / total if total else 0.0
            elif term.rule in _ADDED:
                total = total or first.item()  # If every count is zero, its floor stands.
            else:
                total /= self._samples
                is_fixed = term.rule is Rule.CONSTANT and index not in self._trained
                if is_fixed and not _agree(term, total, first.item()):
                    raise refusal(_changes(term))
            totals.append(first.new_tensor(total))
        return totals

    def _note_auxiliary(self, term: Term) -> None:
        self._notices.warn(
            term.scalar.site,
            f"the term of the model's loss at {term.scalar.site} mixes samples, as a balancing "
            "loss does, or is made inside a block or on an earlier stage. It sees one micro-batch "
            "at a time and is averaged by samples, so it may differ from the unsplit model's.",
        )


def _agree(term: Term, ours: float, theirs: float, scale: float = 0.0) -> bool:
    value, tolerance = term.scalar.value, 1e-5
    if isinstance(value, Tensor) and value.dtype.is_floating_point:
        tolerance = max(tolerance, 4 * torch.finfo(value.dtype).eps)
    return math.isclose(ours, theirs, rel_tol=tolerance, abs_tol=tolerance * abs(scale))


def _changes(term: Term) -> str:
    return f"a coefficient at {term.scalar.site} changes from one micro-batch or replica to another"
