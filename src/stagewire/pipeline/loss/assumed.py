"""Reads the rules of a model's loss from its formula alone, for ready-made micro-batches.

Those cannot be joined, so no experiment can show which numbers grow with the batch. Sums and counts
add up, and all else must be constant. That leaves `total / 4`, which may be `total / len(y)`: so a
loss is taken only if it is a mean, or one sum that nothing but the call's own numbers scale.
"""

from torch import Tensor

from stagewire.pipeline.batches.ready import ReadyBatch
from stagewire.pipeline.loss.formula import PRODUCTS, refusal
from stagewire.pipeline.loss.probe import Key, Rule, keyed
from stagewire.pipeline.loss.scalars import Kind, Scalar
from stagewire.pipeline.loss.tape import DIVISIONS


def assume_rules(root: Scalar, batch: ReadyBatch) -> dict[Key, Rule | None]:
    """`root` is the first micro-batch's loss."""
    history = root.history()
    given = {
        float(value)
        for value in batch.arguments(0).values()
        if type(value) in (int, float) or (isinstance(value, Tensor) and not value.ndim)
    }
    degrees = _degrees(history)
    factors = [
        operand
        for part in history
        if part.name in PRODUCTS | DIVISIONS
        for operand in part.operands()
        if not (operand.reduced or operand.kind is Kind.COUNT or operand.trains())
        and (_is_vector(operand) or operand.number() not in given)
    ]
    if degrees[root]:
        if factors or sum(part.kind is Kind.SUM for part in history) > 1:
            site = next(part.site for part in history if degrees[part] and not part.in_mean)
            raise refusal(
                f"it scales or adds to the plain sum at {site}, and ready-made micro-batches do "
                "not show how that goes with the size of the batch"
            )
    elif len(set(batch.sizes)) == 1 and batch.sizes[0] > 2:  # Otherwise a size shows by changing.
        for factor in factors:
            if type(factor.value) is int and factor.value == batch.sizes[0]:
                raise refusal(f"its factor at {factor.site} may be the number of samples")
    return {key: _rule(part) for part, key in keyed(history).items() if part.func is None}


def _rule(part: Scalar) -> Rule | None:
    if part.kind in (Kind.SUM, Kind.COUNT):
        return None if part.mixed else Rule.SUM
    return Rule.CONSTANT


def _degrees(history: list[Scalar]) -> dict[Scalar, int]:
    """With which power of the batch's size each part grows."""
    degrees: dict[Scalar, int] = {}
    for part in history:
        operands = [degrees[operand] for operand in part.operands()]
        if part.func is None:
            degrees[part] = int(part.kind in (Kind.SUM, Kind.COUNT))
        elif part.name in PRODUCTS:
            degrees[part] = sum(operands)
        elif part.name in DIVISIONS:
            degrees[part] = operands[0] - sum(operands[1:])
        elif part.name in ("rdiv", "rtruediv", "reciprocal"):
            degrees[part] = sum(operands[1:]) - operands[0]
        else:
            degrees[part] = max(operands, key=abs, default=0)
    return degrees


def _is_vector(part: Scalar) -> bool:
    return isinstance(part.value, Tensor) and part.value.numel() > 1
