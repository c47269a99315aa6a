"""The one event loop on which a process runs its service and its clients.

gRPC's asyncio API supports only one. Its blocking API would take three threads for each stream, and
wakes them several times a second.
"""

import asyncio
import threading
from collections.abc import Coroutine
from functools import cache
from typing import Any

_starting = threading.Lock()


def loop() -> asyncio.AbstractEventLoop:
    with _starting:
        return _start()


def run[T](work: Coroutine[Any, Any, T]) -> T:
    """Blocks the calling thread, which must not be the loop's."""
    return asyncio.run_coroutine_threadsafe(work, loop()).result()


@cache
def _start() -> asyncio.AbstractEventLoop:
    new = asyncio.new_event_loop()
    threading.Thread(target=new.run_forever, name="rendezvous-grpc", daemon=True).start()
    return new
