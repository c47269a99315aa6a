"""Handlers that answer later, without holding a thread."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_F = TypeVar("_F")

MARK = "_answers_with_future"


def async_execution(fn: Callable[_P, _F]) -> Callable[_P, _F]:
    """Mark a function that returns a future: a call of it is answered with the future's value.

    Put it inside `staticmethod` and `classmethod`. An `async def` function needs no mark.
    """

    @functools.wraps(fn)
    def marked(*args: _P.args, **kwargs: _P.kwargs) -> _F:
        return fn(*args, **kwargs)

    setattr(marked, MARK, True)
    return marked
