"""What torch's own losses divide by, and how their calls look to a `TorchFunctionMode`."""

import sys
import traceback
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


CLASS_LOSSES = frozenset({F.cross_entropy, F.nll_loss})
# Given a weight, these may divide by its sum.
WEIGHTED_MEANS = frozenset({F.huber_loss, F.l1_loss, F.mse_loss})
LOSSES = CLASS_LOSSES | {
    getattr(F, name)
    for name in names("""
        binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss
        hinge_embedding_loss huber_loss kl_div l1_loss margin_ranking_loss mse_loss
        multi_margin_loss multilabel_margin_loss multilabel_soft_margin_loss poisson_nll_loss
        smooth_l1_loss soft_margin_loss triplet_margin_loss""")
}


def name_of(func: Any) -> str:
    """Operators lose their underscores, and every property is named "get"."""
    return str(func.__name__).removeprefix("__").removesuffix("__")


def count_labels(ignored: int, weight: Tensor | None, labels: Tensor) -> float:
    kept = labels.ne(ignored)
    if weight is None:
        return kept.count_nonzero().item()
    return weight[labels[kept].long()].sum(dtype=torch.float64).item()


def _l1_weight() -> Any:
    """`l1_loss` leaves its weight out of what it hands to a mode, so read it from the caller."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next(f.f_locals.get("weight") for f in frames if f.f_code is F.l1_loss.__code__)


def weight_of(loss: Any, kwargs: dict[str, Any]) -> Any:
    return _l1_weight() if loss is F.l1_loss else kwargs.get("weight")
