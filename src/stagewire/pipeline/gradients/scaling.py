"""Loss scaling for a model whose gradients are spread over ranks.

With a scaler of its own, a stage that overflowed would skip its update and lower its scale alone,
and from then on would divide its gradients by another number than the loss was multiplied by.
"""

from typing import Any

import torch
from torch import Tensor

from stagewire.pipeline.group import Group


class GradScaler(torch.amp.GradScaler):
    """Sees an overflow on any rank as its own. `unscale_` and `step` are joint."""

    def __init__(self, group: Group, device: torch.device | str, **options: Any) -> None:
        device = torch.device(device)
        super().__init__(device.type, **options)
        self._group = group
        # The first call makes the scale, and only the last stage has a loss to call it with.
        self.scale(torch.ones((), device=device))

    def _unscale_grads_(
        self,
        optimizer: torch.optim.Optimizer,
        inv_scale: Tensor,
        found_inf: Tensor,
        allow_fp16: bool,
    ) -> dict[torch.device, Tensor]:
        # Every check for overflow comes through here, that of the fused optimizers too.
        with self._group.operation("GradScaler.unscale_ or step"):
            self._group.agree("GradScaler.unscale_ or step")
            found = super()._unscale_grads_(optimizer, inv_scale, found_inf, allow_fp16)
            anywhere = any(self._group.gather(any(flag.item() for flag in found.values())))
        return {found_inf.device: torch.full_like(found_inf, anywhere)}
