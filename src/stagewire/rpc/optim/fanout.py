"""Calls a method on several owners at once, and leaves none still working when it returns."""

from collections.abc import Sequence
from contextvars import Context
from typing import Any

from stagewire.rpc.rref import RRef

MethodCall = tuple[RRef[Any], str, tuple[Any, ...]]


def call_all(calls: Sequence[MethodCall]) -> list[Any]:
    """The results, in order. If any call fails, the others finish before its error is raised."""
    # These calls are no part of a forward pass, and must not spread its context.
    return Context().run(_call_all, calls)


def _call_all(calls: Sequence[MethodCall]) -> list[Any]:
    if not calls:
        return []
    # This thread makes one call itself, which saves a future: the local one, if there is one.
    own = next((index for index, call in enumerate(calls) if call[0].is_owner()), len(calls) - 1)
    results: list[Any] = [None] * len(calls)
    futures, errors = {}, []
    for index, (rref, method, args) in enumerate(calls):
        if index != own:
            try:
                futures[index] = getattr(rref.rpc_async(), method)(*args)
            except Exception as error:
                errors.append(error)
    for index in own, *futures:
        try:
            results[index] = _call(*calls[own]) if index == own else futures[index].wait()
        except Exception as error:
            errors.append(error)
    if errors:
        try:
            raise errors[0]
        finally:
            errors.clear()  # the traceback holds this frame
    return results


def _call(rref: RRef[Any], method: str, args: tuple[Any, ...]) -> Any:
    return getattr(rref.local_value() if rref.is_owner() else rref.rpc_sync(), method)(*args)
