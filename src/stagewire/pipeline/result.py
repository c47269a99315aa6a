"""The RRef that a `Pipe` returns, in a process that may never have called `init_rpc`."""

from typing import Any, NoReturn

import torch

from stagewire.errors import ClosedError, StagewireError
from stagewire.rpc import RRef, current
from stagewire.rpc.constants import UNSET_RPC_TIMEOUT


def refer_to[T](value: T) -> RRef[T]:
    return _LocalRRef(value) if current.active is None else RRef(value)


class _LocalRRef[T](RRef[T]):
    """Has a value but no worker to own it."""

    def __init__(self, value: T) -> None:
        self._value = value

    def __del__(self) -> None:
        """Nobody counts this reference."""

    def is_owner(self) -> bool:
        return True

    def confirmed_by_owner(self) -> bool:
        return True

    def local_value(self) -> T:
        return self._value

    def to_here(self, timeout: float = UNSET_RPC_TIMEOUT) -> T:
        return self._value

    def backward(self, dist_autograd_ctx_id: int = -1, retain_graph: bool = False) -> None:
        if dist_autograd_ctx_id != -1:
            self._refuse()
        if not isinstance(root := self._value, torch.Tensor):
            raise StagewireError(f"backward() needs an RRef to a tensor, not {type(root).__name__}")
        torch.autograd.backward(root, retain_graph=retain_graph)

    def __repr__(self) -> str:
        return "RRef(local)"

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ClosedError("this RRef was made before rpc.init_rpc: use its local_value()")

    owner = owner_name = rpc_sync = rpc_async = remote = _lend = _refuse
