"""Empties the weights that belong to other stages, in the model that every rank goes on running.

They keep their shape, dtype and device, which a model's `forward` often asks about. Any other use
raises, where a stale copy would have been trained or saved without a word.
"""

import inspect
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from stagewire.pipeline.errors import PipelineError
from stagewire.pipeline.metadata import FORM, HISTORY, PLACE, without_templates
from stagewire.pipeline.nested import flatten
from stagewire.pipeline.weight import Weight

_SETTERS = {getattr(Tensor, name).__set__ for name in ("grad", "requires_grad")}
_HARMLESS = FORM | HISTORY | _SETTERS | {Tensor.requires_grad_}

_CLIPPING = inspect.unwrap(nn.utils.clip_grad_norm_).__code__


def refuse_torchs_clipping() -> None:
    """Raise if the caller was called by torch's function, which sees one stage's gradients."""
    if sys._getframe(2).f_code is _CLIPPING:
        raise PipelineError(
            "torch's clip_grad_norm_ would clip each stage by its own norm: call "
            "pipe.clip_grad_norm_(max_norm), which uses the whole model's"
        )


class Hollow(Tensor):
    _description: str
    _like: Tensor
    """An empty tensor on this stage's device."""

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in PLACE:
            return func(args[0]._like)
        if (others := without_templates(func, args, lambda v: isinstance(v, Hollow))) is not args:
            return func(*others, **kwargs or {})
        if func in _HARMLESS:
            refuse_torchs_clipping()
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        values = flatten((args, tuple((kwargs or {}).values())))
        hollow = next(value for value in values if isinstance(value, Hollow))
        raise PipelineError(
            f"{hollow._description}, and this rank does not hold it. Use pipe.state_dict() or "
            "pipe.save() for the whole model's weights. If a layer needs it, make it an attribute "
            "of that layer, so that it is tied; loss_fn may use only the last layers' weights."
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<{self._description}>"


class _HollowParameter(Hollow, nn.Parameter):
    pass


def hollow_out(model: nn.Module, weight: Weight, device: torch.device) -> Weight:
    """Free `weight`, and return it as the model now has it."""
    tensor = weight.tensor
    # One element stands for all. Should compiled code get past the guard, it shows.
    filler = torch.nan if tensor.is_floating_point() else 0
    stub = torch.full((), filler, dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
    hollow: Any
    if type(tensor) is nn.Parameter and tensor.layout is torch.strided:
        # In place, to reach whoever else refers to it, such as a loss function's closure.
        tensor.grad, tensor.data, hollow = None, stub, tensor
        hollow.__class__ = _HollowParameter
    else:
        # A buffer may be a constant that the script also uses elsewhere.
        kind = _HollowParameter if isinstance(tensor, nn.Parameter) else Hollow
        hollow = Tensor._make_subclass(kind, stub, tensor.requires_grad)
        for name in weight.names:
            path, _, key = name.rpartition(".")
            owner = model.get_submodule(path)
            (owner._parameters if key in owner._parameters else owner._buffers)[key] = hollow
    stages = " and ".join(map(str, weight.stages))
    hollow._description = f"{weight.name} belongs to stage {stages}"
    hollow._like = torch.empty(0, device=device)
    return replace(weight, tensor=hollow)
