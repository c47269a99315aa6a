"""The result of a call that is under way.

`torch.futures.wait_all` and `collect_all` accept only torch's own futures, and never call an
overridden `wait`. So once torch is imported, futures also derive from its class, and a worker
thread completes them whether or not anyone waits.
"""

import functools
import logging
import os
import sys
import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from contextvars import copy_context
from typing import TYPE_CHECKING, Any, NoReturn

from stagewire._native import begin_blocking, end_blocking
from stagewire.errors import CallTimeoutError, ClosedError, PeerError, StagewireError
from stagewire.locks import signal_safe
from stagewire.rpc.failures import clone, detach

if TYPE_CHECKING:
    from stagewire.rpc.calls import Call
    from stagewire.transport.gpu.order import Order


_log = logging.getLogger("stagewire")

# A callback that completes another future returns that one's callbacks instead of running them, so
# that a long chain of `then`s needs no stack.
_Callback = Callable[[Any], "_Due | None"]
_Due = tuple["Future[Any]", Sequence[_Callback]]


class _Failure:
    """A future's exception.

    A function's own is logged if it is dropped unread: a trainer that was started with `remote` or
    `rpc_async` must not fail in silence.
    """

    def __init__(self, error: BaseException) -> None:
        self._error = error
        self._unread = not isinstance(error, CallTimeoutError | PeerError | ClosedError)

    def read(self) -> BaseException:
        self._unread = False
        return clone(self._error)

    def throw(self) -> NoReturn:
        raise self.read()

    def __del__(self) -> None:
        if self._unread:
            _log.error("a call failed, and nobody asked for its result", exc_info=self._error)


class Future[T]:
    # The one lock is held for a few instructions; a signal handler may take it again.
    _lock = signal_safe(threading.RLock())
    # Class-level defaults make a new future cost nothing.
    _torch_base: Any = None
    _done = False
    _value: Any = None
    _failure: _Failure | None = None
    _callbacks: list[_Callback] | None = None
    _gates: list[threading.Lock] | None = None  # one for each blocked thread
    # Set while a call is in flight. Waiting through it reads the reply on the waiting thread.
    _call: "Call | None" = None
    # The GPU streams on which the value was made. They are noted once this worker uses a GPU.
    _order: "Order | None" = None
    _note_streams: "Callable[[], Order] | None" = None

    # Type checkers would take an overridden __new__ for the constructor's signature.
    if not TYPE_CHECKING:

        def __new__(cls):
            kind = _torch_future() if cls is Future and sys.modules.get("torch") else cls
            return (kind._torch_base or object).__new__(kind)

    def done(self) -> bool:
        return self._done

    def wait(self) -> T:
        """Block until the future is complete. Returns its value, or raises its exception."""
        if not self._done:
            # Callbacks are left to a worker thread: they must not inherit the waiter's state.
            if (call := self._call) and not self._callbacks:
                call.settle()
            if not self._done:
                self.block()
        return self.value()

    def block(self, timeout: float | None = None) -> bool:
        """Wait without raising the future's exception. Returns whether it is complete."""
        gate = threading.Lock()
        gate.acquire()
        with self._lock:
            if self._done:
                return True
            self._gates = [*(self._gates or ()), gate]
        begin_blocking()
        try:
            return gate.acquire(timeout=-1 if timeout is None else min(timeout, 1e9))
        finally:
            end_blocking()
            with self._lock:
                if self._gates:
                    self._gates.remove(gate)

    def value(self) -> T:
        if not self._done:
            raise StagewireError("the future is not complete; use wait()")
        if self._failure:
            self._failure.throw()
        if self._order:
            self._order.follow()
        return self._value  # type: ignore[no-any-return]

    def exception(self) -> BaseException | None:
        """What `value` would raise, if the future is complete and has failed."""
        return self._failure.read() if self._failure else None

    def add_done_callback(self, callback: Callable[["Future[T]"], object]) -> None:
        """Call `callback(self)` on completion, or now. Its exceptions are logged."""
        context = copy_context()

        def bound(done: Future[T]) -> None:
            context.run(callback, done)

        self._enlist(bound)

    def then[S](self, callback: Callable[["Future[T]"], S]) -> "Future[S]":
        """A future of `callback(self)`, which runs on completion."""
        result: Future[S] = new_future()
        context = copy_context()

        def chain(done: Future[T]) -> _Due:
            try:
                value = context.run(callback, done)
            except BaseException as error:
                failure = detach(error, "this worker, in a callback")
                if _is_ctrl_c(error):
                    result.complete(None, failure)
                    raise
                error.with_traceback(None)  # or a callback that names it would keep its frames
                return result, context.run(result._publish, None, failure) or ()
            return result, context.run(result._publish, value, None) or ()

        self._enlist(chain)
        return result

    def set_result(self, result: T) -> None:
        if not self.complete(result, None):
            raise StagewireError("the future is already complete")

    def set_exception(self, result: BaseException) -> None:
        if not isinstance(result, BaseException):
            raise TypeError(f"set_exception takes an exception, not {result!r}")
        if not self.complete(None, detach(result, "the worker that set the future")):
            raise StagewireError("the future is already complete")

    def __await__(self) -> Generator[Any, None, T]:
        if not self._done:
            import asyncio

            loop = asyncio.get_running_loop()
            woken = loop.create_future()

            def wake(_: object) -> None:
                with suppress(RuntimeError):  # the loop has closed, and so nobody waits
                    loop.call_soon_threadsafe(
                        lambda: None if woken.done() else woken.set_result(None)
                    )

            self._enlist(wake)
            yield from woken
        return self.value()

    def __reduce__(self) -> Any:
        raise TypeError(
            "a future cannot be sent; to answer a call with its value, decorate the function "
            "with rpc.functions.async_execution"
        )

    def complete(self, value: Any, error: BaseException | None) -> bool:
        """Returns False, and does nothing, if the future is already complete."""
        if callbacks := self._publish(value, error):
            _run((self, callbacks))
        return callbacks is not None

    def _publish(self, value: Any, error: BaseException | None) -> Sequence[_Callback] | None:
        """Returns the callbacks that are now due; None if the future was already complete."""
        if self._note_streams and not (self._order or self._done):
            self._order = self._note_streams()
        with self._lock:
            if self._done:
                return None
            if error is not None:
                self._failure = _Failure(error)
            self._value, self._done, self._call = value, True, None
            callbacks, self._callbacks = self._callbacks, None
            # Ahead of the callbacks, which may themselves be waiting for these threads.
            while self._gates:
                self._gates.pop().release()
        if base := self._torch_base:
            if error is not None:
                base._set_unwrap_func(self, _Failure.throw)
            base.set_result(self, self._failure or value)
        return callbacks or ()

    def _enlist(self, callback: _Callback) -> None:
        with self._lock:
            if not self._done:
                if self._callbacks is None:
                    self._callbacks = []
                self._callbacks.append(callback)
                return
        _run((self, [callback]))


class Slot(Future[Any]):
    """Holds an RRef's value. Users never see one, so it need not be torch's."""

    if not TYPE_CHECKING:
        __new__ = object.__new__

    @classmethod
    def holding(cls, value: Any) -> "Slot":
        """No other thread can see it yet, so it is completed without the lock."""
        self = cls()
        self._value, self._done = value, True
        if self._note_streams:
            self._order = self._note_streams()
        return self


def _run(due: _Due) -> None:
    stack = [(due[0], callback) for callback in reversed(due[1])]
    interrupted = False
    while stack:
        future, callback = stack.pop()
        try:
            if more := callback(future):
                stack += ((more[0], callback) for callback in reversed(more[1]))
        except SystemExit:  # as in a thread, it ends only the callback
            pass
        except BaseException as error:
            if _is_ctrl_c(error):
                interrupted = True
            else:
                _log.exception("a future's callback raised")
    if interrupted:
        raise KeyboardInterrupt


def _is_ctrl_c(error: BaseException) -> bool:
    on_main = threading.current_thread() is threading.main_thread()
    return on_main and isinstance(error, KeyboardInterrupt)


def _renew_lock() -> None:
    Future._lock = signal_safe(threading.RLock())


# The thread that held the lock at a fork does not exist in the child.
os.register_at_fork(after_in_child=_renew_lock)


@functools.cache
def _torch_future() -> type[Future[Any]]:
    import torch

    base = torch._C.Future

    class TorchFuture(Future[Any], torch.futures.Future[Any]):  # type: ignore[misc]
        _torch_base = base
        if not TYPE_CHECKING:
            __new__ = base.__new__

        def __init__(self) -> None:
            base.__init__(self, [])

    return TorchFuture


def new_future() -> Future[Any]:
    return _torch_future()() if sys.modules.get("torch") else Future()
