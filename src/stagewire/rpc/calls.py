"""The calling side: sends requests, and turns replies into values, exceptions and futures."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from types import BuiltinFunctionType, FunctionType
from typing import Any

from stagewire._native import Parcel
from stagewire.errors import CallTimeoutError, ClosedError, PeerError, StagewireError
from stagewire.rpc.constants import UNSET_RPC_TIMEOUT
from stagewire.rpc.envelopes import Envelopes
from stagewire.rpc.failures import annotate, detach, rebuild
from stagewire.rpc.futures import Future, new_future
from stagewire.rpc.ledger import RefId
from stagewire.rpc.options import seconds
from stagewire.rpc.tracing import Trace, active
from stagewire.transport.group import Peer
from stagewire.transport.names import name_of

# What to run, its arguments and its keyword arguments. What to run is a function, the name of one,
# or for a method of a value that the callee owns, the value's id or RRef and the method's
# name. With no name, the value is fetched.
Request = tuple[Any, tuple[Any, ...], dict[str, Any] | None]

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
        args = () if args is None else as_arguments(args)
    return target, args, dict(kwargs) if kwargs else None


def as_arguments(args: object) -> tuple[Any, ...]:
    if hasattr(args, "shape") or isinstance(args, str | bytes) or not isinstance(args, Iterable):
        raise TypeError(f"args must be a tuple, not {type(args).__name__}; write args=(x,)")
    return tuple(args)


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
_FOR_EVER = (math.inf,)
_UNLOADABLE = "The function returned, but its result could not be loaded here."


class Call:
    """A request that has been sent. Exactly one thread gets its outcome."""

    __slots__ = ("calls", "future", "id", "keep_alive", "peer", "target", "timeout", "trace")
    future: Future[Any]
    keep_alive: object
    trace: Trace | None

    def __init__(self, calls: "Calls", peer: Peer, target: Any, timeout: float) -> None:
        self.calls, self.peer, self.target = calls, peer, target
        self.id = calls.next_id()
        self.timeout = calls.limit(timeout)

    def collect(self, timeout: float = math.inf) -> Parcel | None:
        """None if another thread has collected it."""
        try:
            return self.peer.link.collect(self.id, timeout)
        except _LINK_ERRORS as error:
            raise _explain(error, self.target, min(self.timeout, timeout)) from None

    def result(self) -> Any:
        """Wait for a call that only this thread collects. Returns its value, or raises."""
        reply = self.collect()
        assert reply
        return self.calls.result(reply, self.timeout)

    def settle(self) -> None:
        """Wait for the call and complete its future, unless another thread does."""
        reply = None
        try:
            try:
                # After a plain call, signal handlers would run before the reply was assigned, and
                # one that raised would lose it and strand the future. Unpacking gives them no turn.
                (reply,) = map(self.peer.link.collect, (self.id,), _FOR_EVER)
            except _LINK_ERRORS as error:
                return self.finish(None, _explain(error, self.target, self.timeout))
            if reply is None:
                return None
            try:
                if (order := self.future._order) is None:
                    value = self.calls.open(reply, reply.note, self.timeout)
                else:
                    # torch's `wait_all` orders no stream, so the result is made on the caller's.
                    with order.entered():
                        value = self.calls.open(reply, reply.note, self.timeout, order)
            except Exception as error:
                annotate(error, _UNLOADABLE)
                return self.finish(None, detach(error, "this worker"))
            if reply.failed:
                return self.finish(None, rebuild(value))
            return self.finish(value, None)
        except BaseException as raised:
            # With no reply, this came from a signal handler, and leaves the call in flight.
            if reply is not None:
                self.finish(None, StagewireError(f"{raised!r} came while the reply was loading"))
            raise

    def finish(self, value: Any, error: BaseException | None) -> None:
        # Callbacks that torch's `collect_all` chains to the future continue the call's context.
        token = self.trace and active.set(self.trace)
        try:
            self.future.complete(value, error)
        finally:
            if token:
                active.reset(token)
            self.calls.unfinished.pop(self.id, None)


class Calls:
    def __init__(self, envelopes: Envelopes, default_timeout: float) -> None:
        self.default_timeout = seconds(default_timeout)
        self._seal, self.open = envelopes.seal, envelopes.open
        self._placing = envelopes.placing
        self.next_id = itertools.count().__next__
        # Calls with futures. Each stays until its callbacks have run, as they may make more calls.
        self.unfinished: dict[int, Call] = {}

    def limit(self, timeout: float) -> float:
        return self.default_timeout if timeout == UNSET_RPC_TIMEOUT else seconds(timeout)

    def call(self, peer: Peer, request: Request, timeout: float) -> Any:
        timeout = self.limit(timeout)
        packet = self._seal(request, peer)
        try:
            reply = peer.link.call(self.next_id(), packet, timeout)
        except _LINK_ERRORS as error:
            raise _explain(error, request[0], timeout) from None
        return self.result(reply, timeout)

    def start(
        self, peer: Peer, request: Request, timeout: float, keep_as: RefId | None = None
    ) -> Call:
        """Send a request whose reply waits, waking nobody, for `collect` or `link.forget`."""
        call = Call(self, peer, request[0], timeout)
        packet = self._seal(request, peer, keep_as)
        try:
            peer.link.start(call.id, packet, call.timeout, False)
        except _LINK_ERRORS as error:
            raise _explain(error, call.target, call.timeout) from None
        except BaseException:
            peer.link.forget(call.id)
            raise
        return call

    def result(self, reply: Parcel, timeout: float) -> Any:
        try:
            value = self.open(reply, reply.note, timeout)
        except Exception as error:
            annotate(error, _UNLOADABLE)
            raise
        if reply.failed:
            raise rebuild(value)
        return value

    def call_async(
        self, peer: Peer, request: Request, timeout: float, keep_alive: object = None
    ) -> Future[Any]:
        """A failure of the link goes into the future, like any other outcome of the call."""
        call = Call(self, peer, request[0], timeout)
        future = call.future = new_future()
        try:
            packet = self._seal(request, peer)
        except PeerError as error:
            if peer.alive:  # it came from an RRef among the arguments
                raise
            future.complete(None, _explain(error, call.target, call.timeout))
            return future
        future._call, call.keep_alive, call.trace = call, keep_alive, active.get()
        if self._placing.active:
            future._order = self._placing.current_streams()
        self.unfinished[call.id] = call
        try:
            peer.link.start(call.id, packet, call.timeout, True)
        except _LINK_ERRORS as error:
            call.finish(None, _explain(error, call.target, call.timeout))
        except BaseException:
            self.unfinished.pop(call.id, None)
            peer.link.forget(call.id)
            raise
        return future

    def settle_all(self) -> None:
        """Once every link has failed."""
        for call in list(self.unfinished.values()):
            call.settle()
