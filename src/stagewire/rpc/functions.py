"""Handlers that answer later, without holding a thread."""

import functools
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, ParamSpec

_P = ParamSpec("_P")

# torch's decorator sets this too, to the function, so either may be used.
_MARK = "_wrapped_async_rpc_function"
_DECORATED = FunctionType, MethodType


def async_execution[**P, F](fn: Callable[P, F]) -> Callable[P, F]:
    """Mark a function that returns a future: a call of it is answered with the future's value.

    Put it inside `staticmethod` and `classmethod`. An `async def` function needs no mark.
    """

    @functools.wraps(fn)
    def marked(*args: P.args, **kwargs: P.kwargs) -> F:
        return fn(*args, **kwargs)

    setattr(marked, _MARK, fn)
    return marked


def answers_later(function: object) -> bool:
    # Other callables, such as modules and mocks, may make attributes up, or be slow to deny them.
    return type(function) in _DECORATED and hasattr(function, _MARK)


def value_of(done: Any) -> Any:
    """From a complete future: ours, torch's, or one of `concurrent.futures`."""
    return done.value() if hasattr(done, "value") else done.result()
