"""The questions that a tensor can answer when its contents are on another rank."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

PROPERTIES = frozenset(
    """device dim dtype element_size get_device is_complex is_cpu is_cuda is_floating_point is_meta
    is_mps is_nested is_quantized is_sparse is_xla is_xpu itemsize layout nbytes ndim ndimension
    nelement numel shape size __len__""".split()  # noqa: SIM905
)
"""Those whose answers stay the same for as long as the tensor lives."""


def _handlers(*names: str) -> frozenset[Any]:
    """What `__torch_function__` is handed when a tensor is asked for these attributes."""
    members = (getattr(Tensor, name) for name in names)
    return frozenset(member if callable(member) else member.__get__ for member in members)


FORM = _handlers(*PROPERTIES) | {torch.is_complex, torch.is_floating_point, torch.numel}

PLACE = _handlers("device", "is_cpu", "is_cuda", "is_meta")

HISTORY = _handlers(
    "grad", "grad_fn", "is_leaf", "output_nr", "requires_grad", "retains_grad", "_base", "_version"
)
"""What autograd knows of a tensor."""

_MAKERS = _handlers("new_empty", "new_full", "new_ones", "new_tensor", "new_zeros")
_CASTS = _handlers("to", "type_as")


def without_templates(
    function: Any,
    args: Sequence[Any],
    is_elsewhere: Callable[[Any], bool],
    like: Tensor | None = None,
) -> Sequence[Any]:
    """In `w.new_zeros(n)` or `x.type_as(w)`, an empty tensor does as well as `w`.

    It is on the device of `like`, or else on that of `w`.
    """
    place = 0 if function in _MAKERS else 1 if function in _CASTS else len(args)
    if place >= len(args) or not is_elsewhere(template := args[place]):
        return args
    empty = torch.empty(0, dtype=template.dtype, device=(template if like is None else like).device)
    return (*args[:place], empty, *args[place + 1 :])
