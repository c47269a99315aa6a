"""Watches a model's forward pass, to learn how it makes its loss.

A loss is a small formula over scalars: sums over the batch, counts and constants. A mean is a sum
divided by a count. The tape records that formula, which `formula` can then work out for the whole
batch from the totals of its parts.
"""

import re
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from stagewire.pipeline.changes import version
from stagewire.pipeline.loss.reads import CONVERSIONS, NOTABLE, Reads
from stagewire.pipeline.loss.recipes import Recipes
from stagewire.pipeline.loss.reductions import (
    LOSSES,
    WEIGHTED_MEANS,
    count_labels,
    name_of,
    names,
    weight_of,
)
from stagewire.pipeline.loss.scalars import Kind, Scalar
from stagewire.pipeline.loss.steps import Step, leaves, substitute
from stagewire.pipeline.metadata import FORM, HISTORY
from stagewire.pipeline.microbatch import Call
from stagewire.pipeline.replay.operations import may_be_random, written_by
from stagewire.pipeline.withheld import Withheld

_LOSSES = {loss.__name__ for loss in LOSSES} | names("""
    ctc_loss gaussian_nll_loss linear_cross_entropy triplet_margin_with_distance_loss""")
_LABELS_AT = {"cross_entropy": 1, "nll_loss": 1, "linear_cross_entropy": 2}
_REDUCTIONS = names("count_nonzero mean nansum sum")
_QUESTIONS = FORM | HISTORY
_CASTS = names("bfloat16 clone contiguous cpu cuda double float half to type type_as")
_RESHAPES = names("reshape reshape_as squeeze view view_as")
_JOINS = names("cat concat hstack stack")
_LIKE_ANOTHER = re.compile("^new_|_like$")
_NOT_FORMULA = CONVERSIONS | names("bool copy_ format repr")
DIVISIONS = names("div divide idiv itruediv true_divide truediv")
# A number given to one of these is an operand. To any other it is a dimension or an option.
_ARITHMETIC = DIVISIONS | names("""
    add clamp clamp_max clamp_min clip iadd imul isub mul multiply pow radd rdiv rmul rpow rsub
    rtruediv sub subtract where""")


class Tape(TorchFunctionMode):
    """One micro-batch's record. Given its `call`, it also keeps recipes for the counts."""

    def __init__(self, call: Call | None = None, *, probing: bool = False) -> None:
        super().__init__()
        self.reads = Reads()
        self.recipes = None if call is None else Recipes(call, self.reads)
        self.epsilon = 0.0
        """While probing, that of the coarsest type in use."""
        self._probing = probing
        self._is_idle = call is None and not probing
        """While so, a call matters only if it is `NOTABLE`, or takes or makes a scalar."""
        # These hold their tensors, so that no id is reused.
        self._scalars: dict[int, tuple[Tensor, tuple[int, bool], Scalar]] = {}
        self._mixed: dict[int, Tensor] = {}
        self._squeezed: dict[int, Tensor] = {}
        """Values of a single sample, which only look like scalars."""

    def finish(self, loss: Tensor) -> Scalar:
        root = self._operand(_contents(loss), "the model's output")
        for tensors in (self._scalars, self._mixed, self._squeezed):
            tensors.clear()
        if self.recipes is not None:
            self.recipes.forget_tensors()
        return root

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _QUESTIONS:
            return func(*args, **kwargs)
        if Withheld in types:
            args, kwargs = substitute((args, kwargs), _contents)
        name = name_of(func)
        first = args[0] if args else None
        if self._is_idle and name not in NOTABLE and isinstance(first, Tensor) and first.ndim:
            if isinstance(result := func(*args, **kwargs), Tensor) and not result.ndim:
                self._note_scalar(name, func, args, kwargs, _tensors_in(args, kwargs), result)
            return result
        tensors = _tensors_in(args, kwargs)
        recipes = self.recipes
        step = None if recipes is None else recipes.prepare(name, func, args, kwargs, tensors)
        operation = self._operation(name, func, args, kwargs, tensors)

        result = func(*args, **kwargs)

        if recipes is not None and step is not None:
            recipes.record(step, first, result)
        if name in NOTABLE:
            self.reads.note(name, args, tensors, result)
            if recipes is not None and name == "getitem":
                recipes.note_indexing(args[1], result)
        if operation is not None and self._stays_in_formula(operation, tensors, result):
            self._keep(result, operation)
        elif isinstance(result, Tensor) and not result.ndim and tensors:
            self._note_scalar(name, func, args, kwargs, tensors, result)
        elif (self._scalars and self._is_mixed(tensors)) or (
            name in DIVISIONS and any(map(self.reads.has_given, args))
        ):
            changed = [args[0] if name == "setitem" else result]
            self._mixed.update({id(t): t for t in leaves(changed) if isinstance(t, Tensor)})
        if self._probing:
            floats = [tensor.dtype for tensor in tensors if tensor.dtype.is_floating_point]
            self.epsilon = max([self.epsilon, *(torch.finfo(dtype).eps for dtype in floats)])
        return result

    def _operation(
        self, name: str, func: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> Scalar | None:
        """If this call is on scalars alone, its record. Made first, as it may work in place."""
        if name in _CASTS:
            tensors = tensors[:1]
        if not tensors or not all(map(self._is_scalar, tensors)) or name in _NOT_FORMULA:
            return None
        if _LIKE_ANOTHER.search(name) or may_be_random(name) or "out" in kwargs:
            return None
        site, name = _site(), name.removesuffix("_")

        def record(value: Any) -> Any:
            if isinstance(value, Tensor):
                return self._operand(value, site)
            if type(value) in (int, float) and name in _ARITHMETIC:
                return Scalar(kind=Kind.NUMBER, name=name, site=site, value=value, from_shape=True)
            return value

        if name in _CASTS:  # The whole batch's formula is worked out in double precision.
            name, func, args, kwargs = "clone", Tensor.clone, tensors, {}
        args = substitute(args, record)
        kwargs = {key: v if key == "alpha" else substitute(v, record) for key, v in kwargs.items()}
        if name in DIVISIONS and len(args) == 2 and args[1].kind is Kind.NUMBER:
            args[1].is_floor = self.reads.may_be_floor(args[1].number()) and _is_zero(args[0])
        writes = bool(written_by(func.__name__, args, kwargs))
        operation = Scalar(func, args, kwargs, writes, name=name, site=site)
        operation.reduced = any(operand.reduced for operand in operation.operands())
        if not torch.is_grad_enabled() and tensors[0].requires_grad:
            return Scalar(Tensor.detach, (operation,), name="detach", reduced=operation.reduced)
        return operation

    def _stays_in_formula(self, operation: Scalar, tensors: list[Tensor], result: Any) -> bool:
        if not isinstance(result, Tensor):
            return False
        if operation.name == "clone":
            return result.dtype.is_floating_point or not tensors[0].dtype.is_floating_point
        return result.numel() <= tensors[0].numel() or operation.name in _JOINS

    def _note_scalar(
        self,
        name: str,
        func: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: list[Tensor],
        result: Tensor,
    ) -> None:
        """A call made a 0-d tensor out of the samples."""
        is_loss = name in _LOSSES and func is getattr(F, name, None)
        reduction = kwargs["reduction"] if is_loss else name
        if reduction not in _REDUCTIONS and reduction != "batchmean":
            if name in _RESHAPES or any(id(tensor) in self._squeezed for tensor in tensors):
                self._squeezed[id(result)] = result
            return
        if is_loss and _has_unknown_divisor(func, kwargs):
            return
        site = _site()
        total = Scalar(kind=Kind.SUM, name=name, site=site, reduced=True, extent=tensors[0].numel())
        total.mixed = self._is_mixed(tensors)
        if self._probing and not is_loss and result.dtype.is_floating_point:
            total.magnitude = float(tensors[0].abs().nansum(dtype=torch.float32))
        self._keep(result, total)
        if not reduction.endswith("mean"):
            total.recipe = None if self.recipes is None else self.recipes.of(result)
            return
        count = self._count(name, args, kwargs, tensors[0], site)
        total.in_mean, total.factor = True, count.number()
        if not total.factor:
            # The mean of nothing is NaN, but its sum is sound. That is computed outside any hooks
            # for recomputation, which would not repeat it.
            with saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
                summed = func(*args, **{**kwargs, "reduction": "sum"}) if is_loss else None
                total.value, total.factor = tensors[0].sum() if summed is None else summed, 1.0
        self._keep(result, Scalar(torch.div, (total, count), name="div", site=site, reduced=True))

    def _count(
        self, name: str, args: Sequence[Any], kwargs: dict[str, Any], first: Tensor, site: str
    ) -> Scalar:
        """What a mean divides by, up to a factor that is the same for all micro-batches."""
        count = Scalar(kind=Kind.COUNT, name=name, site=site, in_mean=True)
        if name not in _LABELS_AT or (labels := args[_LABELS_AT[name]]).dtype.is_floating_point:
            count.value, count.from_shape = first.numel(), True
            if self.recipes is not None:
                alike = [t for t in args[:2] if isinstance(t, Tensor) and t.shape == first.shape]
                count.recipe = next(filter(None, map(self.recipes.of_size, alike)), None)
            return count
        ignored, weight = kwargs["ignore_index"], kwargs["weight"]
        ignored = -100 if ignored is None else ignored
        count.value = count_labels(ignored, weight, labels)
        if self.recipes is not None and (recipe := self.recipes.of(labels)) is not None:
            count.recipe = Step(count_labels, (ignored, weight, recipe))
        return count

    def _known(self, tensor: Tensor) -> Scalar | None:
        known = self._scalars.get(id(tensor))
        return known[2] if known is not None and known[1] == _state(tensor) else None

    def _is_scalar(self, tensor: Tensor) -> bool:
        if id(tensor) in self._scalars:
            return not tensor.ndim or self._known(tensor) is not None
        return not tensor.ndim and id(tensor) not in self._squeezed

    def _is_mixed(self, tensors: list[Tensor]) -> bool:
        return any(
            id(tensor) in self._mixed or ((known := self._known(tensor)) and known.reduced)
            for tensor in tensors
        )

    def _operand(self, tensor: Tensor, site: str) -> Scalar:
        return self._known(tensor) or self._keep(tensor, Scalar(kind=Kind.OPAQUE, site=site))

    def _keep(self, tensor: Tensor, scalar: Scalar) -> Scalar:
        scalar.value = tensor.clone()
        self._is_idle &= not (scalar.reduced or tensor.ndim)
        self._scalars[id(tensor)] = tensor, _state(tensor), scalar
        return scalar


def _tensors_in(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    return [value for value in leaves((args, kwargs)) if isinstance(value, Tensor)]


def _contents(value: Any) -> Any:
    return value.resolve() if isinstance(value, Withheld) else value


def _state(tensor: Tensor) -> tuple[int, bool]:
    """Changes if something out of sight writes to it, or an `autograd.Function` returns it."""
    return version(tensor), tensor.requires_grad


def _is_zero(scalar: Scalar) -> bool:
    return not (scalar.value.any() if isinstance(scalar.value, Tensor) else scalar.value)


def _has_unknown_divisor(func: Any, kwargs: dict[str, Any]) -> bool:
    weight = weight_of(func, kwargs)
    if weight is not None and func in WEIGHTED_MEANS:
        return True
    return kwargs.get("size_average") is not None or kwargs.get("reduce") is not None


def _site() -> str:
    """The model's line that is running. It tells one term from another across calls."""
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(
        ("torch.", "stagewire.")
    ):
        frame = frame.f_back
    return f"{frame.f_globals.get('__name__')}:{frame.f_lineno}"
