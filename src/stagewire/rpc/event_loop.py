"""The thread on which `async def` handlers run. It exists only once one has been called."""

import asyncio
import threading
import types
from collections.abc import Coroutine, Generator
from typing import Any

from stagewire.rpc.failures import detach
from stagewire.rpc.futures import Future, Slot
from stagewire.rpc.thread_state import (
    reset_thread_state,
    restore_thread_state,
    set_thread_state_aside,
)
from stagewire.transport.workers import make_exit

_STOP_ATTEMPTS, _STOP_PATIENCE = 4, 0.5


class EventLoop:
    def __init__(self, where: object) -> None:
        self._where = where
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = self._runner.get_loop()
        self._tasks: set[asyncio.Task[None]] = set()  # the loop itself keeps only weak references
        self._thread = threading.Thread(target=self._run, name="stagewire-async", daemon=True)
        self._thread.start()

    def submit(self, coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
        future = Slot()
        self._loop.call_soon_threadsafe(self._start, coroutine, future)
        return future

    def stop(self) -> None:
        """Cancel the handlers that still wait, and end those that never do."""
        self._loop.call_soon_threadsafe(self._loop.stop)
        if self._thread is threading.current_thread():
            return
        for _ in range(_STOP_ATTEMPTS):
            self._thread.join(_STOP_PATIENCE)
            if not self._thread.is_alive():
                return
            make_exit(self._thread)

    def _run(self) -> None:
        with self._runner:
            self._loop.run_forever()

    def _start(self, coroutine: Coroutine[Any, Any, Any], future: Future[Any]) -> None:
        task = self._loop.create_task(self._drive(coroutine, future))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _drive(self, coroutine: Coroutine[Any, Any, Any], future: Future[Any]) -> None:
        try:
            value = await _with_own_modes(coroutine)
        except BaseException as error:  # SystemExit would otherwise end the loop
            future.complete(None, detach(error, self._where))
            error.with_traceback(None)  # or a handler that names it would keep its frames
        else:
            future.set_result(value)


@types.coroutine
def _with_own_modes(coroutine: Coroutine[Any, Any, Any]) -> Generator[Any, Any, Any]:
    """Await `coroutine`. Its `with torch.no_grad()` does not reach those that run meanwhile."""
    thrown: list[BaseException] = []  # a variable would tie the exception to this frame
    try:
        while True:
            try:
                awaited = coroutine.throw(thrown.pop()) if thrown else coroutine.send(None)
            except StopIteration as stop:
                return stop.value
            state = set_thread_state_aside()
            try:
                yield awaited
            except BaseException as error:
                thrown.append(error)
            restore_thread_state(state)
    finally:
        reset_thread_state()
