"""What a torch call does besides computing a result, as far as its name and arguments tell."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from stagewire.pipeline.nested import flatten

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
