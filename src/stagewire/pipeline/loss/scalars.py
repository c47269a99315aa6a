"""The parts of a model's loss, as one micro-batch computed them."""

from dataclasses import dataclass
from enum import Enum

from torch import Tensor

from stagewire.pipeline.loss.steps import Step


class Kind(Enum):
    SUM = "sum"
    COUNT = "count"
    """What a mean divides by."""
    NUMBER = "number"
    """A Python number."""
    OPAQUE = "scalar"
    """A scalar tensor that was made in some other way, or out of sight."""
    OPERATION = "operation"


@dataclass(eq=False)
class Scalar(Step):
    """A part of the formula, whose value in one micro-batch is `value * factor`."""

    kind: Kind = Kind.OPERATION
    name: str = ""
    site: str = ""
    value: Tensor | float = 0.0
    """A tensor is a copy, which `loss += aux` cannot change and a backward pass can start from."""
    factor: float = 1.0
    recipe: Step | None = None
    from_shape: bool = False
    """Whether it is a Python number that may well be a size."""
    is_floor: bool = False
    """Whether it is what `max(count, 1)` or `count + 1e-8` made of a count of zero."""
    reduced: bool = False
    """Whether there is a sum in its history."""
    mixed: bool = False
    """Whether it sums values that another sum went into, as in `(x / mask.sum()).sum()`."""
    in_mean: bool = False
    extent: int = 0
    """How many elements were summed."""
    magnitude: float = 0.0
    """While probing, the sum of their absolute values, which bounds the rounding error."""

    def number(self) -> float:
        value = self.value
        return self.factor * float(value.detach() if isinstance(value, Tensor) else value)

    def trains(self) -> bool:
        return isinstance(self.value, Tensor) and self.value.requires_grad
