"""What a torch call does besides computing a result, as far as its name and arguments tell."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stagewire.pipeline.errors import PipelineError
from stagewire.pipeline.tensors.nested import flatten

DIFFERENTIATING = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)

_RANDOM = re.compile(
    r"rand|dropout|attention|bernoulli|binomial|multinomial|poisson$|gumbel|rrelu|_standard_gamma"
    r"|dirichlet|^normal$|(normal|uniform|exponential|geometric|cauchy|orthogonal)_$"
)
_IN_PLACE = re.compile(
    r"[^_]_$|^__(setitem|i(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor|[lr]shift))__$"
)


def name_of(function: Any) -> str:
    name: str = getattr(function, "__name__", "")
    return function.__self__.__name__ if name in ("__get__", "__set__") else name


@functools.cache
def may_be_random(name: str) -> bool:
    return _RANDOM.search(name) is not None


def written_by(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments that the call writes to."""
    if (out := kwargs.get("out")) is not None:
        return flatten([out])
    if _is_in_place(name) or kwargs.get("inplace"):
        return flatten(args[:1] or [*kwargs.values()][:1])
    return []


@functools.cache
def _is_in_place(name: str) -> bool:
    return _IN_PLACE.search(name) is not None


def check_differentiation(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Refuse a derivative, taken inside `forward`, whose path may run through an earlier chunk."""
    inputs = args[1] if function is torch.autograd.grad else kwargs.get("inputs") or ()
    ends = {_node_of(tensor) for tensor in flatten([inputs]) if tensor.requires_grad}
    waiting = [_node_of(tensor) for tensor in flatten([args[0]]) if tensor.requires_grad]
    seen = {None, *ends}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            # Whatever an earlier chunk made begins here as a leaf that is no parameter.
            if not isinstance(getattr(node, "variable", None), nn.Parameter | None):
                raise PipelineError(
                    f"the model's forward calls autograd's {function.__name__} on a value that "
                    "depends on an earlier stage, where the graph cannot be followed. Keep the "
                    "layers that it differentiates through on one stage."
                )
            waiting.extend(parent for parent, _ in node.next_functions)


def _node_of(tensor: Tensor) -> Any:
    return torch.autograd.graph.get_gradient_edge(tensor).node
