"""Works out a model's loss for the whole batch, from the totals of the scalars that it is made of.

    loss = sum / count + 0.01 * balance

Here `sum` and `count` add up over micro-batches and 0.01 is a constant, so the same formula on
their totals is exact. Its derivatives there are the seeds of each micro-batch's backward pass.
`balance` fits no rule. It is cut off as one term, and averaged.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stagewire.pipeline.errors import PipelineError
from stagewire.pipeline.loss.probe import Findings, Key, Rule, keyed
from stagewire.pipeline.loss.reductions import names
from stagewire.pipeline.loss.scalars import Kind, Scalar
from stagewire.pipeline.loss.steps import replay
from stagewire.pipeline.loss.tape import DIVISIONS

_ADDITIVE = names("""
    add cat clone concat detach flatten getitem hstack iadd isub mean neg radd reshape rsub squeeze
    stack sub subtract sum unsqueeze view""")
PRODUCTS = names("imul mul multiply rmul")


def refusal(reason: str) -> PipelineError:
    return PipelineError(
        f"the model's loss for the whole batch cannot be made from its micro-batches' losses, "
        f"because {reason}. Pass loss_fn= to compute the loss from the model's outputs, which is "
        'always exact, or declare what the loss divides by with normalizer= ("samples", "sum" or '
        "a function of a micro-batch's arguments)."
    )


class Term(NamedTuple):
    scalar: Scalar
    key: Key
    rule: Rule


class Formula:
    """One micro-batch's loss, as operations on terms."""

    def __init__(self, root: Scalar, findings: Findings) -> None:
        history = root.history()
        keys = keyed(history)
        rules = {
            part: findings.rules[key] if key in findings.rules else _unprobed_rule(part)
            for part, key in keys.items()
            if part.func is None
        }
        cut = _auxiliary(history, rules)
        self._history = root.history(given=cut) if cut else history
        self.terms = [
            Term(part, keys[part], Rule.AUXILIARY if part in cut else rules[part] or Rule.AUXILIARY)
            for part in self._history
            if part in cut or part.func is None
        ]
        self.unprobed = [
            term for term in self.terms if term.scalar.in_mean and term.key not in findings.rules
        ]
        """Means that the model takes only in training mode."""
        self.signature = [
            *[(term.key, term.rule) for term in self.terms],
            *[keys[part] for part in self._history],
        ]
        wanted = findings.sums()
        if missing := wanted - set(keys.values()):
            raise refusal(
                f"its term at {min(missing)[0]} was there in eval mode, but is now skipped or "
                "hidden in an autograd.Function"
            )
        if not any(term.key in wanted for term in self.terms):
            sites = ", ".join(sorted({term.key[0] for term in self.terms if term.scalar in cut}))
            raise refusal(
                "no term of it is seen to be a sum or a mean over samples"
                + (f" (see {sites})" if sites else "")
            )

    def forget_tensors(self) -> None:
        """Let go of the micro-batch's graph. The formula can still be worked out."""
        for part in self._history[-1].history():
            part.value = 0.0

    def is_linear(self, known: Collection[int]) -> bool:
        """Whether the derivatives follow from the totals of the `known` terms alone."""
        unknown = {term.scalar for i, term in enumerate(self.terms) if i not in known}
        terms = {term.scalar for term in self.terms}
        for part in self._history:
            if part not in terms and not unknown.isdisjoint(part.operands()):
                if not _is_linear_in(part, unknown):
                    return False
                unknown.add(part)
        return True

    def value(self, totals: Sequence[Tensor]) -> Tensor:
        values = {term.scalar: total for term, total in zip(self.terms, totals, strict=True)}
        value: Tensor = replay(self._history, values)
        return value.reshape(())

    def derivatives(self, totals: Sequence[Tensor]) -> list[float]:
        leaves = [total.detach().requires_grad_(total.is_floating_point()) for total in totals]
        with torch.enable_grad():
            if (value := self.value(leaves)).requires_grad:
                torch.autograd.backward(value)
        return [0.0 if leaf.grad is None else leaf.grad.item() for leaf in leaves]


def is_blank(root: Scalar, findings: Findings) -> bool:
    """Whether the model skipped its loss, as some do for a batch with no targets."""
    if root.number():
        return False
    sums = findings.sums()
    return bool(sums) and sums.isdisjoint(keyed(root.history()).values())


def _unprobed_rule(part: Scalar) -> Rule | None:
    if part.kind is Kind.NUMBER:
        return Rule.CONSTANT
    if part.in_mean and not part.mixed:
        return Rule.SIZE if part.from_shape else Rule.SUM
    return None


def _auxiliary(history: list[Scalar], rules: dict[Scalar, Rule | None]) -> set[Scalar]:
    """The largest parts that fit no rule and cannot be split into one that does and a rest."""
    unfit = {part for part, rule in rules.items() if rule is None}
    if not unfit:
        return set()
    varying = {part for part, rule in rules.items() if rule is not Rule.CONSTANT}
    has_fit = varying - unfit
    for part in history:
        for group in (unfit, varying, has_fit):
            if not group.isdisjoint(part.operands()):
                group.add(part)
    cut, reached = set(), {history[-1]}
    for part in reversed(history):
        if part in reached and part in unfit:
            if part in has_fit and _is_linear_in(part, varying):
                reached.update(part.operands())
            elif isinstance(part.value, Tensor) and part.value.numel() > 1:
                raise refusal(f"at {part.site} it stacks terms that mix samples")
            else:
                cut.add(part)
    return cut


def _is_linear_in(operation: Scalar, variables: set[Scalar]) -> bool:
    varies = [operand in variables for operand in operation.operands()]
    if operation.name in PRODUCTS:
        return sum(varies) <= 1
    if operation.name in DIVISIONS:
        return not any(varies[1:]) and operation.kwargs.get("rounding_mode") is None
    return operation.name in _ADDITIVE
