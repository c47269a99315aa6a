"""The result of a call that is under way.

`torch.futures.wait_all` and `collect_all` accept only torch's own futures, and never call an
overridden `wait`. So once torch is imported, futures also derive from its class, and a worker
thread completes them whether or not anyone waits.
"""

import functools
import logging
import sys
import threading
from collections.abc import Callable, Generator
from contextvars import copy_context
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from stagewire._native import begin_blocking, end_blocking
from stagewire.errors import StagewireError
from stagewire.rpc.failures import clone, describe, rebuild

if TYPE_CHECKING:
    from stagewire.rpc.calls import Call

T = TypeVar("T")
S = TypeVar("S")

_log = logging.getLogger("stagewire")


class Future(Generic[T]):
    # The one lock is held for a few instructions; a signal handler may take it again.
    _lock = threading.RLock()
    # Class-level defaults make a new future cost nothing.
    _torch_base: Any = None
    _done = False
    _value: Any = None
    _error: BaseException | None = None
    _callbacks: list[Callable[[Any], object]] | None = None
    # Set while a call is in flight. Waiting through it reads the reply on the waiting thread.
    _call: "Call | None" = None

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

        def release(_: object) -> None:
            gate.release()

        # Ahead of the callbacks, which may themselves be waiting for this thread.
        if not self._enlist(release, first=True):
            return True
        begin_blocking()
        try:
            return gate.acquire(timeout=-1 if timeout is None else min(timeout, 1e9))
        finally:
            end_blocking()
            with self._lock:
                if self._callbacks:
                    self._callbacks.remove(release)

    def value(self) -> T:
        if not self._done:
            raise StagewireError("the future is not complete; use wait()")
        if self._error is not None:
            raise clone(self._error)
        return self._value  # type: ignore[no-any-return]

    def exception(self) -> BaseException | None:
        """What `value` would raise, if the future is complete and has failed."""
        return self._error and clone(self._error)

    def add_done_callback(self, callback: Callable[["Future[T]"], object]) -> None:
        """Call `callback(self)` on completion, or now. Its exceptions are logged."""
        context = copy_context()

        def bound(done: Future[T]) -> None:
            context.run(callback, done)

        if not self._enlist(bound):
            self._run(bound)

    def then(self, callback: Callable[["Future[T]"], S]) -> "Future[S]":
        """A future of `callback(self)`, which runs on completion."""
        result: Future[S] = new_future()

        def chain(done: Future[T]) -> None:
            try:
                value = callback(done)
            except BaseException as error:
                # The traceback becomes text, so that its frames can go.
                result.set_exception(rebuild(describe(error, "this worker, in a callback")))
            else:
                result.set_result(value)

        self.add_done_callback(chain)
        return result

    def set_result(self, result: T) -> None:
        if not self.complete(result, None):
            raise StagewireError("the future is already complete")

    def set_exception(self, result: BaseException) -> None:
        if not self.complete(None, clone(result)):
            raise StagewireError("the future is already complete")

    def __await__(self) -> Generator[Any, None, T]:
        if not self._done:
            import asyncio
            import concurrent.futures

            completed: concurrent.futures.Future[None] = concurrent.futures.Future()
            completed.set_running_or_notify_cancel()
            self.add_done_callback(lambda _: completed.set_result(None))
            yield from asyncio.wrap_future(completed)
        return self.value()

    def __reduce__(self) -> Any:
        raise TypeError(
            "a future cannot be sent; to answer a call with its value, decorate the function "
            "with rpc.functions.async_execution"
        )

    def _enlist(self, callback: Callable[[Any], object], first: bool = False) -> bool:
        with self._lock:
            if self._done:
                return False
            if self._callbacks is None:
                self._callbacks = []
            self._callbacks.insert(0 if first else len(self._callbacks), callback)
            return True

    def complete(self, value: Any, error: BaseException | None) -> bool:
        """Returns False, and does nothing, if the future is already complete."""
        with self._lock:
            if self._done:
                return False
            self._value, self._error, self._done, self._call = value, error, True, None
            callbacks, self._callbacks = self._callbacks, None
        if base := self._torch_base:
            if error is not None:
                base._set_unwrap_func(self, _raise_clone)
            base.set_result(self, value if error is None else error)
        for callback in callbacks or ():
            self._run(callback)
        return True

    def _run(self, callback: Callable[[Any], object]) -> None:
        try:
            callback(self)
        except Exception:
            _log.exception("a future's callback raised")


def _raise_clone(error: BaseException) -> None:
    raise clone(error)


@functools.cache
def _torch_future() -> type[Future[Any]]:
    import torch

    base = torch._C.Future

    class TorchFuture(Future[Any], torch.futures.Future[Any]):  # type: ignore[misc]
        _torch_base = base

        def __init__(self) -> None:
            base.__init__(self, [])

    return TorchFuture


def new_future() -> Future[Any]:
    return _torch_future()() if sys.modules.get("torch") else Future()
