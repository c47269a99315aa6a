"""The runtime that this process's module-level functions use."""

from typing import TYPE_CHECKING

from stagewire.errors import ClosedError

if TYPE_CHECKING:
    from stagewire.rpc.runtime import Runtime

active: "Runtime | None" = None


def runtime() -> "Runtime":
    if active is None:
        raise ClosedError("RPC is not running here: call rpc.init_rpc first")
    return active
