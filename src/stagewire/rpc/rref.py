"""References to values that live on one worker and may be used from any."""

import math
from collections.abc import Callable
from contextlib import suppress
from sys import is_finalizing
from typing import TYPE_CHECKING, Any, Self

from stagewire._native import Handle
from stagewire.errors import CallTimeoutError, ClosedError, PeerDiedError, StagewireError
from stagewire.rpc import current
from stagewire.rpc.calls import Call, Request, make_request
from stagewire.rpc.constants import UNSET_RPC_TIMEOUT
from stagewire.rpc.directory import WorkerInfo, info_of
from stagewire.rpc.failures import clone
from stagewire.rpc.futures import Slot, new_future
from stagewire.rpc.ledger import LoanId, RefId
from stagewire.rpc.references import References
from stagewire.transport.group import Member, Peer

if TYPE_CHECKING:
    from stagewire.rpc.runtime import Runtime


_STALE = "this RRef belongs to a group that has been shut down; make it again in the new one"


class RRef[T](Handle):
    """`RRef(value)` makes this worker the owner. The value lives while any worker holds an RRef."""

    _runtime: "Runtime"
    _id: RefId
    _owner: Member
    _peer: Peer | None = None  # the link to the owner; None if that had already gone
    # The owner's copies have the slot, and all others a loan.
    _slot: Slot | None = None
    _loan: LoanId | None = None
    # On the worker that called `remote`: that call until it has ended, and then its failure.
    _creation: Call | None = None
    _creation_failure: StagewireError | None = None

    def __init__(self, value: T, type_hint: object = None) -> None:
        runtime = self._runtime = current.runtime()
        self._id, self._owner = runtime.references.new_own_id(), runtime.group.me
        self._peer = runtime.references.peer_of(self._owner)
        self._slot = Slot.holding(value)

    @classmethod
    def _from_loan(
        cls, runtime: "Runtime", owner: Member, peer: Peer | None, ref: RefId, loan: LoanId
    ) -> Self:
        self = cls.__new__(cls)
        self._runtime, self._id, self._owner, self._peer = runtime, ref, owner, peer
        self._slot = runtime.references.hold(owner, ref, loan)
        if self._slot is None:
            self._loan = loan
        return self

    def __del__(self) -> None:
        if is_finalizing():  # the links are closed, and even their errors can no longer be made
            return
        try:
            if self._creation:
                self._creation.peer.link.forget(self._creation.id, wanted=True)
            if self._loan:
                self._runtime.references.drop(self._owner, self._peer, self._id, self._loan)
        except ClosedError:  # a forked child's copy is not a loan of its own
            pass

    def owner(self) -> WorkerInfo:
        return info_of(self._owner)

    def owner_name(self) -> str:
        return self._owner.name

    def is_owner(self) -> bool:
        return self._slot is not None

    def confirmed_by_owner(self) -> bool:
        """Whether the owner has answered the `remote` call that made this RRef."""
        if self._slot is not None:
            return True
        try:
            self._check_creation()
        except StagewireError:
            return False
        return self._creation is None

    def local_value(self) -> T:
        """On the owner, the value itself."""
        if self._slot is None:
            raise StagewireError(
                f"local_value() works only on the owner, {self._owner}; use to_here() for a copy"
            )
        return self.to_here(0)

    def to_here(self, timeout: float = UNSET_RPC_TIMEOUT) -> T:
        """A copy of the value, once it has been made. On the owner, the value itself."""
        calls = self._runtime.calls
        value: T
        if self._slot is not None:
            if not self._slot.done():
                self._await_slot(self._slot, calls.limit(timeout))
            value = self._slot.value()
        elif self._creation is None:
            value = calls.call(self._link(), self._request(None), timeout)
        else:
            # The fetch follows the creation at once, but the creation's own timeout still holds.
            fetch = calls.start(self._link(), self._request(None), timeout)
            try:
                self._await_creation(fetch.timeout)
                value = fetch.result()
            except BaseException:
                fetch.peer.link.forget(fetch.id)
                raise
        return value

    def rpc_sync(self, timeout: float = UNSET_RPC_TIMEOUT) -> Any:
        """A proxy whose methods run on the value, at its owner, and return their results."""
        return _Proxy(self._call_sync, timeout)

    def rpc_async(self, timeout: float = UNSET_RPC_TIMEOUT) -> Any:
        """Like `rpc_sync`, but each method returns a future."""
        return _Proxy(self._call_async, timeout)

    def remote(self, timeout: float = UNSET_RPC_TIMEOUT) -> Any:
        """Like `rpc_sync`, but each method returns an RRef to its result."""
        return _Proxy(self._call_remote, timeout)

    def backward(self, dist_autograd_ctx_id: int = -1, retain_graph: bool = False) -> None:
        """Run a backward pass from the value, a scalar: a distributed one if given a context."""
        if self._slot is None:
            if dist_autograd_ctx_id == -1:
                raise StagewireError("backward() on another worker's RRef needs a context's id")
            request = make_request(RRef.backward, (self, dist_autograd_ctx_id, retain_graph), None)
            self._runtime.calls.call(self._link(), request, UNSET_RPC_TIMEOUT)
            return
        import torch

        from stagewire.rpc import autograd

        if not isinstance(root := self.local_value(), torch.Tensor):
            raise StagewireError(f"backward() needs an RRef to a tensor, not {type(root).__name__}")
        if dist_autograd_ctx_id == -1:
            torch.autograd.backward(root, retain_graph=retain_graph)
        else:
            autograd.backward(dist_autograd_ctx_id, [root], retain_graph)

    def __repr__(self) -> str:
        return f"RRef({self._id[0] % 65536:04x}:{self._id[1]}, owned by {self._owner})"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> Any:
        raise StagewireError("an RRef can be pickled only as part of an RPC's arguments or result")

    def _lend(self, references: References) -> tuple[RefId, Member, Slot | None]:
        if references is not self._runtime.references:
            raise ClosedError(_STALE)
        self._check_creation()
        return self._id, self._owner, self._slot

    def _link(self) -> Peer:
        if self._runtime.group.closed:
            raise ClosedError(_STALE)
        self._check_creation()
        if self._peer is None:
            raise PeerDiedError(f"the owner of this RRef, {self._owner}, has gone")
        return self._peer

    def _request(self, method: str | None, args: Any = (), kwargs: Any = None) -> Request:
        # The ledger lists a value only while it is on loan, so the owner's request takes one.
        return (self._id if self._slot is None else self, method), args, kwargs or None

    def _call_sync(self, method: str, args: Any, kwargs: Any, timeout: float) -> Any:
        return self._runtime.calls.call(self._link(), self._request(method, args, kwargs), timeout)

    def _start(self, method: str, args: tuple[Any, ...]) -> Call:
        """The caller keeps this RRef until it has collected the call."""
        return self._runtime.calls.start(
            self._link(), self._request(method, args), UNSET_RPC_TIMEOUT
        )

    def _call_async(self, method: str, args: Any, kwargs: Any, timeout: float) -> Any:
        try:
            owner = self._link()
        except StagewireError as error:
            failed = new_future()
            failed.complete(None, clone(error))
            return failed
        request = self._request(method, args, kwargs)
        return self._runtime.calls.call_async(owner, request, timeout, keep_alive=self)

    def _call_remote(self, method: str, args: Any, kwargs: Any, timeout: float) -> Any:
        # The caller may drop both RRefs at once, so the request takes a loan of its own.
        request = (self, method), args, kwargs or None
        return self._runtime.remote(self._link(), request, timeout)

    def _check_creation(self) -> None:
        if (call := self._creation) and call.peer.link.settled(call.id):
            self._await_creation(math.inf)
        if self._creation_failure:
            raise clone(self._creation_failure)

    def _await_creation(self, timeout: float) -> None:
        if (call := self._creation) is None:
            return
        try:
            call.collect(timeout)
        except StagewireError as error:
            if not call.peer.link.settled(call.id):  # only this wait has timed out
                raise
            # The reply may have come just after this wait gave up.
            reply = None
            with suppress(StagewireError):
                reply = call.collect(0)
            if reply is None:
                self._creation_failure, self._creation = clone(error), None
                raise
        self._creation = None

    def _await_slot(self, slot: Slot, timeout: float) -> None:
        self._await_creation(timeout)
        self._check_creation()
        if not slot.block(timeout):
            raise CallTimeoutError(
                f"{self._owner} did not make this RRef's value within {timeout:g} s; pass a longer "
                "timeout, or 0 for none"
            )


class _Proxy:
    """Every attribute is a remote method, even those that any object has, such as `__str__`."""

    __slots__ = ("how",)

    def __init__(self, call: Callable[[str, Any, Any, float], Any], timeout: float) -> None:
        self.how = call, timeout

    def __getattribute__(self, method: str) -> Any:
        if method == "__class__":
            return _Proxy
        call, timeout = _how(self)
        return lambda *args, **kwargs: call(method, args, kwargs, timeout)


_how = vars(_Proxy)["how"].__get__
