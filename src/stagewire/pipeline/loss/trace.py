"""Watches a loss function run on one micro-batch, to learn what its means divide by.

A mean over the whole batch is not the mean of the micro-batches' means: each must be weighted by
how many things it averaged, be they elements, unmasked tokens or class weights. The user's function
hides that number, but the torch calls that it makes do not.

A trace accepts only functions of one form, and stops any other at the first call that leaves it:

    per-sample operations  ->  sums and means ("terms")  ->  a linear combination of the terms

Given each mean's count over the whole batch, it rescales the means as they are made, so that the
function returns this micro-batch's share of the whole batch's loss.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stagewire.pipeline.loss.protocol import LossFunction
from stagewire.pipeline.loss.reductions import (
    CLASS_LOSSES,
    LOSSES,
    WEIGHTED_MEANS,
    count_labels,
    name_of,
    names,
    weight_of,
)
from stagewire.pipeline.nested import flatten, take_apart

_METADATA = names("dim get is_contiguous is_floating_point len numel size stride")
_RESHAPES = names("contiguous flatten reshape squeeze unsqueeze view")
_CASTS = names("clone contiguous double float to")
_PER_SAMPLE = _CASTS | names("""
    abs add and bfloat16 bool clamp clamp_max clamp_min clip cos detach div eq exp expand expand_as
    flatten full_like ge gt half int invert le log log1p log_sigmoid logical_and logical_not
    logical_or long lt masked_fill maximum minimum movedim mul ne neg one_hot ones_like or permute
    pow rdiv relu reshape reshape_as rpow rsub sigmoid sin softplus sqrt square squeeze sub tanh
    transpose truediv type_as unflatten unsqueeze view view_as where zeros_like""")
# These keep samples apart as long as the dimension that they work along is not the first.
_ALONG_A_DIMENSION = names("amax amin gather log_softmax logsumexp mean softmax sum")
_SCALINGS = names("div idiv imul mul rdiv rmul truediv")

_PLAIN_SUM = -1


class NotSeparable(BaseException):
    """The loss does not have the form. Not an `Exception`, so that the loss cannot catch it."""


class _Origin(NamedTuple):
    """What is known about a tensor that was computed from the batch."""

    tensor: Tensor  # Held so that its id is not reused.
    from_output: bool
    terms: frozenset[int]
    """The means that it combines, by number, and `_PLAIN_SUM`. Empty while it is per-sample."""


class Trace(TorchFunctionMode):
    """One run of a loss function. With no `totals` it only counts, and its result means nothing."""

    def __init__(
        self, loss_fn: LossFunction, output: Any, target: Any, totals: Sequence[float] | None = None
    ) -> None:
        super().__init__()
        self.calls: list[str] = []
        self.numbers: list[float] = []
        """The Python numbers that it multiplies or divides by."""
        self.counts: list[float] = []
        """What each mean divides by, up to a factor that is the same for all micro-batches."""
        self.counts_vary = False
        """Whether the counts depend on the target's values, and not only on its shape."""
        self.recount: Callable[[Tensor], float] | None = None
        """Gives the count for another target with no need for a trace, where that is possible."""
        self._target_reshaped = {id(target)}
        self.used: set[int] = set()
        """The ids of the tensors that the function looked at, among them some of the output's."""
        self._totals = totals
        self._has_selected = False
        self._origins = {
            id(tensor): _Origin(tensor, value is output, frozenset())
            for value in (target, output)
            for tensor in take_apart(value)[1]
        }
        with self:
            self.result = loss_fn(output, target)
        origin = self._origins.get(id(self.result))
        self._origins.clear()
        if origin is None or not origin.terms:
            raise NotSeparable("it does not end in a sum or a mean")
        self.is_one_mean = origin.terms == {0} and len(self.counts) == 1
        if not self.is_one_mean or self._has_selected:
            self.recount = None

    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        origins = self._origins_in((*args, *kwargs.values()))
        if not origins:
            return func(*args, **kwargs)
        self.used.update([id(origin.tensor) for origin in origins])
        name = name_of(func)
        if name in _METADATA and not isinstance(answer := func(*args, **kwargs), Tensor):
            if self._has_selected and isinstance(answer, int | tuple):
                raise NotSeparable("it reads a size that may depend on a mask")
            return answer
        if not args or kwargs.get("inplace") or kwargs.get("out") is not None:
            raise NotSeparable(f"of how it calls {name}")
        self.calls.append(name)
        if name.removesuffix("_") in _SCALINGS:
            self.numbers += [value for value in args if isinstance(value, int | float)]

        terms: frozenset[int] = frozenset()
        if any(origin.terms for origin in origins):
            result, terms = self._combine(name, func, args, kwargs)
        elif func in LOSSES:
            result, terms = self._torch_loss(func, args, kwargs)
        elif name in ("sum", "mean") and _dimensions(args, kwargs) is None:
            result, terms = self._reduce(name, func, args, kwargs)
        elif self._is_per_sample(name, args, kwargs):
            result = func(*args, **kwargs)
        else:
            raise NotSeparable(f"its call to {name} is not known to keep samples apart")
        if not isinstance(result, Tensor):
            raise NotSeparable(f"it turns a tensor into a Python {name}")
        if name in _RESHAPES and id(args[0]) in self._target_reshaped:
            self._target_reshaped.add(id(result))
        from_output = any(origin.from_output for origin in origins)
        self._origins[id(result)] = _Origin(result, from_output, terms)
        return result

    def _origins_in(self, values: Iterable[Any]) -> list[_Origin]:
        return [origin for value in flatten(values) if (origin := self._origins.get(id(value)))]

    def _is_per_sample(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        if name == "getitem":
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            for index in indices:
                if isinstance(index, Tensor) and index.dtype is torch.bool:
                    self._counts_depend_on(index)
                    self._has_selected = True
            rows = indices[0] if indices else None
            is_table = id(args[0]) not in self._origins  # Such as class_weights[target].
            return is_table or isinstance(rows, Tensor) or rows in (None, ..., slice(None))
        if name in _ALONG_A_DIMENSION:
            dimensions = _dimensions(args, kwargs) or [0]
            return all(isinstance(d, int) and d not in (0, -args[0].ndim) for d in dimensions)
        return name in _PER_SAMPLE and (name != "where" or len(args) + len(kwargs) == 3)

    def _counts_depend_on(self, tensor: Tensor) -> None:
        # All counts are needed before the first backward pass, when most outputs do not exist yet.
        if any(origin.from_output for origin in self._origins_in([tensor])):
            raise NotSeparable("what it averages over depends on the model's output")
        self.counts_vary = True

    def _torch_loss(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Tensor, frozenset[int]]:
        # torch's losses hand a mode their operands by position and their options by name.
        reduction = kwargs["reduction"]
        weight = weight_of(func, kwargs)
        if kwargs.get("size_average") is not None or kwargs.get("reduce") is not None:
            raise NotSeparable("it uses the deprecated size_average or reduce")
        if func in CLASS_LOSSES and self._origins_in([weight]):
            raise NotSeparable("its class weights come from the batch")
        if weight is not None and func in WEIGHTED_MEANS:
            raise NotSeparable(f"it gives {func.__name__} a weight, which may change the divisor")
        if reduction == "none":
            return func(*args, **kwargs), frozenset()

        def compute(reduction: str) -> Any:
            if self._totals is None:
                return args[0].new_zeros(())
            return func(*args, **{**kwargs, "reduction": reduction})

        if reduction == "sum":
            return compute("sum"), frozenset({_PLAIN_SUM})
        count: float = args[0].numel()
        if func in CLASS_LOSSES and not args[1].is_floating_point():
            self._counts_depend_on(args[1])
            counter = partial(count_labels, kwargs["ignore_index"], weight)
            count = counter(args[1])
            if id(args[1]) in self._target_reshaped:
                self.recount = counter
        return self._mean(count, lambda: compute(reduction), lambda: compute("sum"))

    def _reduce(
        self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Tensor, frozenset[int]]:
        if name == "sum":
            return func(*args, **kwargs), frozenset({_PLAIN_SUM})
        return self._mean(args[0].numel(), lambda: func(*args, **kwargs), args[0].sum)

    def _combine(
        self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Tensor, frozenset[int]]:
        """Arithmetic on terms. Shares add up to the whole only if it is linear."""
        name = name.removesuffix("_")  # A term is the function's own, so it may work in place.
        operands = [self._origins.get(id(argument)) for argument in args]
        terms = [operand.terms for operand in operands if operand is not None]
        constants = [a for a, operand in zip(args, operands, strict=True) if operand is None]

        if not all(terms) or (kwargs and name not in _CASTS):
            linear = False
        elif name in ("add", "sub"):  # Python's sum() starts from 0.
            linear = all(isinstance(c, int | float) and c == 0 for c in constants)
        elif name in ("div", "truediv", "idiv"):
            if terms == [{_PLAIN_SUM}, {_PLAIN_SUM}] and not args[1].requires_grad:
                self._counts_depend_on(args[1])  # A masked mean: (loss * mask).sum() / mask.sum().
                return self._mean(args[1].item(), lambda: args[0] / args[1], lambda: args[0])
            linear = operands[1] is None
        else:
            linear = len(terms) == 1 and (name in _CASTS or name in ("mul", "neg", "mean", "sum"))
        if not linear:
            raise NotSeparable(f"it applies {name} to a sum or a mean over the batch")
        return func(*args, **kwargs), frozenset().union(*terms)

    def _mean(
        self, count: float, mean: Callable[[], Tensor], summed: Callable[[], Tensor]
    ) -> tuple[Tensor, frozenset[int]]:
        number = len(self.counts)
        self.counts.append(count)
        if self._totals is None:
            return mean(), frozenset({number})
        if number >= len(self._totals):
            raise NotSeparable("it takes more means on some micro-batches than on others")
        total = self._totals[number]
        # The mean of nothing is NaN, so a fully masked micro-batch goes through its sum.
        share = mean() * (count / total) if count and total else summed() / total
        return share, frozenset({number})


def _dimensions(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any] | None:
    dim = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))
    return None if dim is None else flatten([dim])
