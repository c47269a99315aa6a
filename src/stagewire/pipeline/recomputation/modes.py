"""Carries the grad, inference and autocast modes, which torch keeps by thread, to other work."""

from contextlib import ExitStack
from typing import NamedTuple, Self

import torch

_DEVICE_TYPES = ("cpu", "cuda")


class Modes(NamedTuple):
    grad: bool
    inference: bool
    autocast: tuple[torch.dtype | None, ...]
    """For each device type, what it casts to, or None if it is off."""

    @classmethod
    def current(cls) -> Self:
        return cls(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), _autocast())

    def enter(self, undo: ExitStack, *, cache_casts: bool) -> None:
        """Put this thread in these modes until `undo` closes."""
        if self.inference != torch.is_inference_mode_enabled():
            undo.enter_context(torch.inference_mode(self.inference))
        if self.grad != torch.is_grad_enabled():
            undo.callback(torch._C._set_grad_enabled, not self.grad)
            torch._C._set_grad_enabled(self.grad)
        if not (any(self.autocast) or torch._C._is_any_autocast_enabled()):
            return
        for kind, wanted, found in zip(_DEVICE_TYPES, self.autocast, _autocast(), strict=True):
            if wanted or found:
                undo.enter_context(torch.autocast(kind, wanted, wanted is not None, cache_casts))


def _autocast() -> tuple[torch.dtype | None, ...]:
    return tuple(
        [
            torch.get_autocast_dtype(k) if torch.is_autocast_enabled(k) else None
            for k in _DEVICE_TYPES
        ]
    )
