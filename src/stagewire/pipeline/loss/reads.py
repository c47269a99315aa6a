"""Notes where the values in a tensor may have turned into Python numbers or into sizes.

From then on, a number that looks like a constant, or like the batch size, may be neither.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stagewire.pipeline.loss.reductions import names
from stagewire.pipeline.loss.steps import leaves

CONVERSIONS = names("float index int item numpy tolist")
_SELECTIONS = names("argwhere masked_select nonzero unique unique_consecutive")
NOTABLE = CONVERSIONS | _SELECTIONS | {"getitem", "where"}


class Reads:
    def __init__(self) -> None:
        self.any = False
        self.has_selected = False
        """Whether a mask or the like decided a tensor's size."""
        self._numbers: set[float] = set()
        self._sizes: set[int] = set()

    def note(self, name: str, args: Sequence[Any], tensors: list[Tensor], result: Any) -> None:
        if name in CONVERSIONS:
            if not isinstance(result, Tensor | bool):  # A flag is read for checks, not for sums.
                self.any = True
                self._numbers.update(v for v in leaves([result]) if type(v) in (int, float))
        elif (
            name in _SELECTIONS
            or (name == "where" and len(args) == 1)
            or (name == "getitem" and any(t.dtype is torch.bool or not t.ndim for t in tensors[1:]))
        ):
            self.any = self.has_selected = True
            self._sizes.update(leaves([result])[0].shape[:1])

    def may_have_given(self, value: Any) -> bool:
        # Python may have added to a length that it read, but shifts and markers are small.
        if not self._numbers or type(value) not in (int, float):
            return False
        return value in self._numbers or value > 1

    def has_given(self, value: Any) -> bool:
        return type(value) in (int, float) and value > 1 and value in self._numbers

    def may_be_floor(self, divisor: float) -> bool:
        """Whether it looks like what `max(count, 1)` or `count + 1e-8` made of a count of zero."""
        counts = self._numbers | self._sizes
        return 0 in counts and divisor not in counts and 0 < divisor <= 1
