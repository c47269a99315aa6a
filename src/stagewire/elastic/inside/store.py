"""Sparing warm workers the pause that torch takes when rank 0 does not listen yet.

After a refused connection, torch's store sleeps for about half a second. Warm workers reach it
within milliseconds of each other, so that sleep would be most of a restart.
"""

import functools
import os
import socket
import sys
import time
from typing import Any

# After this many seconds, torch's own retries cost little in proportion.
_PATIENCE = 2.0


def dial_promptly() -> None:
    """Makes `init_process_group` wait for rank 0's port in short steps before it connects."""
    module: Any = sys.modules.get("torch.distributed.rendezvous")
    create = getattr(module, "_create_c10d_store", None)
    if create is None:
        return

    @functools.wraps(create)
    def create_when_listening(host: str, port: int, rank: int, *rest: Any, **options: Any) -> Any:
        if rank != 0 and str(port) == os.environ.get("MASTER_PORT"):
            _await_listener(host, port)
        return create(host, port, rank, *rest, **options)

    module._create_c10d_store = create_when_listening


def _await_listener(host: str, port: int) -> None:
    start = time.monotonic()
    while (waited := time.monotonic() - start) < _PATIENCE:
        try:
            socket.create_connection((host, port), _PATIENCE).close()
        except ConnectionRefusedError:
            time.sleep(0.001 + waited / 10)
        except OSError:
            return  # torch will meet the same trouble, and explain it.
        else:
            return
