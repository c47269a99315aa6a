"""The calling side: sends requests, and turns replies into values, exceptions and futures."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from types import BuiltinFunctionType, FunctionType
from typing import Any

from stagewire._native import Parcel
from stagewire.errors import CallTimeoutError, ClosedError, PeerError, StagewireError
from stagewire.rpc.envelopes import Envelopes
from stagewire.rpc.failures import rebuild
from stagewire.rpc.futures import Future, new_future
from stagewire.rpc.ledger import RefId
from stagewire.rpc.options import seconds
from stagewire.transport.group import Peer
from stagewire.transport.names import name_of

# What to run, its arguments and its keyword arguments. What to run is a function, the name of one,
# or for a method of a value that the callee owns, the value's id or RRef and the method's
# name. With no name, the value is fetched.
Request = tuple[Any, tuple[Any, ...], tuple[tuple[str, Any], ...]]

_NAMEABLE = frozenset({FunctionType, BuiltinFunctionType, type})
_names: dict[object, str] = {}


def make_request(
    func: Callable[..., Any], args: Iterable[Any] | None, kwargs: Mapping[str, Any] | None
) -> Request:
    target: object = _names.get(func) if type(func) in _NAMEABLE else None
    if target is None:
        if not callable(func):
            raise TypeError(f"func must be callable, not {func!r}")
        target = func
        if type(func) in _NAMEABLE and (name := name_of(func)):
            target = _names[func] = name
    if type(args) is not tuple:
        if hasattr(args, "shape") or isinstance(args, str | bytes):
            raise TypeError(f"args must be a tuple, not {type(args).__name__}; write args=(x,)")
        args = () if args is None else tuple(args)
    return target, args, tuple(kwargs.items()) if kwargs else ()


def _explain(error: StagewireError, target: Any, timeout: float) -> StagewireError:
    """Add the operation to a failure of the transport."""
    if isinstance(target, tuple):
        what = f"calling {target[1]} on an RRef" if target[1] else "fetching an RRef"
    else:
        name = target if isinstance(target, str) else getattr(target, "__qualname__", "a function")
        what = f"calling {name.replace(':', '.')}"
    advice = ""
    if isinstance(error, CallTimeoutError):
        advice = f" (the limit was {timeout:g} s; pass a longer timeout, or 0 for none)"
    return type(error)(f"{what} failed: {error}{advice}")


_LINK_ERRORS = CallTimeoutError, PeerError, ClosedError


class Call:
    """A request that has been sent. Exactly one thread gets its outcome."""

    __slots__ = ("id", "peer", "target", "timeout")

    def __init__(self, peer: Peer, id: int, target: Any, timeout: float) -> None:
        self.peer, self.id, self.target, self.timeout = peer, id, target, timeout


class Calls:
    def __init__(self, envelopes: Envelopes, default_timeout: float) -> None:
        self.default_timeout = seconds(default_timeout)
        self._seal, self._open = envelopes.seal, envelopes.open
        self._next_id = itertools.count().__next__
        # A call stays here until its callbacks have run, since they may make further calls.
        self._futures: dict[int, tuple[Future[Any], Call, object]] = {}

    def limit(self, timeout: float) -> float:
        return self.default_timeout if timeout == -1 else seconds(timeout)

    def call(self, peer: Peer, request: Request, timeout: float) -> Any:
        timeout = self.default_timeout if timeout == -1 else seconds(timeout)
        packet = self._seal(request, peer)
        try:
            reply = peer.link.call(self._next_id(), packet, timeout)
        except _LINK_ERRORS as error:
            raise _explain(error, request[0], timeout) from None
        return self.result(reply)

    def start(self, peer: Peer, request: Request, timeout: float, keep_as: RefId | None) -> Call:
        """Send a request whose reply waits, waking nobody, for `collect` or `link.forget`."""
        call = Call(peer, self._next_id(), request[0], self.limit(timeout))
        packet = self._seal(request, peer, keep_as)
        try:
            peer.link.start(call.id, packet, call.timeout, False)
        except _LINK_ERRORS as error:
            raise _explain(error, call.target, call.timeout) from None
        return call

    def collect(self, call: Call, timeout: float = math.inf) -> Parcel | None:
        """None if another thread has collected it."""
        try:
            return call.peer.link.collect(call.id, timeout)
        except _LINK_ERRORS as error:
            raise _explain(error, call.target, min(call.timeout, timeout)) from None

    def result(self, reply: Parcel) -> Any:
        value = self._open(reply, reply.note)
        if reply.failed:
            raise rebuild(value)
        return value

    def call_async(
        self, peer: Peer, request: Request, timeout: float, keep_alive: object = None
    ) -> Future[Any]:
        """A failure of the link goes into the future, like any other outcome of the call."""
        call = Call(peer, self._next_id(), request[0], self.limit(timeout))
        packet = self._seal(request, peer)
        future = new_future()
        future._collect = functools.partial(self.settle, call.id)
        self._futures[call.id] = future, call, keep_alive
        try:
            peer.link.start(call.id, packet, call.timeout, True)
        except BaseException as error:
            self._futures.pop(call.id, None)
            if not isinstance(error, _LINK_ERRORS):
                raise
            if not future.done():
                future.set_exception(_explain(error, call.target, call.timeout))
        return future

    def settle(self, id: int) -> None:
        """Wait for a call and complete its future, unless another thread does."""
        if (pending := self._futures.get(id)) is None:
            return
        future, call, _ = pending
        value, error = None, None
        try:
            if (reply := self.collect(call)) is None:
                return
        except _LINK_ERRORS as failure:
            error = failure
        else:
            try:
                value = self.result(reply)
            except Exception as failure:
                error = failure
            except BaseException as interruption:
                error = StagewireError(f"{interruption!r} came while the reply was being loaded")
                raise
            finally:
                self._finish(id, future, value, error)
            return
        self._finish(id, future, value, error)

    def _finish(self, id: int, future: Future[Any], value: Any, error: Exception | None) -> None:
        try:
            if not future._done:
                future.set_result(value) if error is None else future.set_exception(error)
        finally:
            self._futures.pop(id, None)

    def busy(self) -> bool:
        return bool(self._futures)

    def settle_all(self) -> None:
        """Once every link has failed."""
        for id in list(self._futures):
            self.settle(id)
