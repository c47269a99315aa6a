"""The thread on which `async def` handlers run. It exists only once one has been called."""

import asyncio
import threading
from collections.abc import Coroutine
from typing import Any

from stagewire.rpc.failures import describe, rebuild
from stagewire.rpc.futures import Future


class EventLoop:
    def __init__(self, where: object) -> None:
        self._where = where
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = self._runner.get_loop()
        self._tasks: set[asyncio.Task[None]] = set()  # the loop itself keeps only weak references
        self._thread = threading.Thread(target=self._run, name="stagewire-async", daemon=True)
        self._thread.start()

    def submit(self, coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
        future: Future[Any] = Future()
        self._loop.call_soon_threadsafe(self._start, coroutine, future)
        return future

    def stop(self) -> None:
        """Cancel the handlers that still wait."""
        self._loop.call_soon_threadsafe(self._loop.stop)
        if self._thread is not threading.current_thread():
            self._thread.join(1)

    def _run(self) -> None:
        with self._runner:
            self._loop.run_forever()

    def _start(self, coroutine: Coroutine[Any, Any, Any], future: Future[Any]) -> None:
        task = self._loop.create_task(self._drive(coroutine, future))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _drive(self, coroutine: Coroutine[Any, Any, Any], future: Future[Any]) -> None:
        try:
            value = await coroutine
        except BaseException as error:  # SystemExit would otherwise end the loop
            future.set_exception(rebuild(describe(error, self._where)))
        else:
            future.set_result(value)
