"""Turns an interface class into methods that check a call's arguments before it is sent."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from stagewire.rpc import Future

Send = Callable[[str, tuple[Any, ...], dict[str, Any]], Any]


class Method(NamedTuple):
    name: str
    signature: inspect.Signature  # without `self`
    doc: str | None


def methods_of(interface: type) -> list[Method]:
    """Its public methods, inherited ones too. Of those that every module has, only `forward`."""
    if not isinstance(interface, type):
        raise TypeError(f"an interface must be a class, not {interface!r}")
    methods = []
    for name in dir(interface):
        if name.startswith("_") or (name != "forward" and hasattr(nn.Module, name)):
            continue
        member = inspect.getattr_static(interface, name)
        if isinstance(member, FunctionType):
            function: Any = functools.partial(member, None)
        elif isinstance(member, staticmethod | classmethod):
            function = getattr(interface, name)
        else:
            continue
        try:
            signature = inspect.signature(function)
        except ValueError:
            raise TypeError(f"{interface.__name__}.{name} must take self first") from None
        methods.append(Method(name, signature, getattr(interface, name).__doc__))
    if not methods:
        raise TypeError(f"the interface {interface.__name__} has no public methods")
    return methods


def proxies_of(interface: type, blocking: Send, later: Send) -> dict[str, Callable[..., Any]]:
    """Each method under its own name, and again with `_async` to return a future."""
    proxies = {}
    for method in methods_of(interface):
        result = method.signature.return_annotation
        promise = Future if result is inspect.Signature.empty else _future_of(result)
        for name, send, returns in (
            (method.name, blocking, result),
            (f"{method.name}_async", later, promise),
        ):
            proxy = proxies[name] = _proxy(f"{interface.__name__}.{name}", method, send)
            proxy.__name__, proxy.__doc__ = name, method.doc
            vars(proxy)["__signature__"] = method.signature.replace(return_annotation=returns)
    return proxies


def _future_of(annotation: Any) -> Any:
    return Future[annotation]


def _proxy(title: str, method: Method, send: Send) -> Callable[..., Any]:
    # Binding takes microseconds, and depends only on the arguments' number and names.
    @functools.lru_cache(maxsize=64)
    def check(count: int, *names: str) -> None:
        try:
            method.signature.bind(*range(count), **dict.fromkeys(names))
        except TypeError as error:
            raise TypeError(f"{title}{method.signature}: {error}") from None

    def proxy(*args: Any, **kwargs: Any) -> Any:
        check(len(args), *kwargs)
        return send(method.name, args, kwargs)

    proxy.__qualname__ = title
    return proxy
