"""Drives a backward pass from the worker that has the loss.

First it follows the graph from worker to worker, to find which of the tensors that were sent the
loss depends on. Then all workers that have any run their parts at once.
"""

import secrets
from collections import defaultdict
from contextvars import Context
from typing import TYPE_CHECKING

from torch import Tensor

from stagewire.errors import PeerDiedError, StagewireError
from stagewire.rpc import current
from stagewire.rpc.autograd.part import Crossing, FailedElsewhereError, Part
from stagewire.rpc.calls import make_request
from stagewire.rpc.constants import UNSET_RPC_TIMEOUT
from stagewire.transport.group import Peer

if TYPE_CHECKING:
    from stagewire.rpc.runtime import Runtime


def run_backward(
    runtime: "Runtime", context_id: int, roots: list[Tensor], retain_graph: bool, fill_grad: bool
) -> None:
    trace = runtime.traces.get(context_id)
    if not roots:
        raise StagewireError("backward needs at least one root")
    for root in roots:
        if not isinstance(root, Tensor):
            raise TypeError(f"each root must be a tensor, not {type(root).__name__}")
        if not root.requires_grad:
            raise StagewireError("a root does not have requires_grad set")
        if root.numel() != 1:
            raise StagewireError(
                f"each root must be a scalar, but one has shape {list(root.shape)}"
            )
    id = secrets.randbits(62)
    ours = Part(runtime, trace, id)
    # The pass's own calls are not part of the forward pass.
    untraced = Context()
    others = untraced.run(_plan, runtime, ours, ours.add_roots(roots), context_id, id)

    request = make_request(_run_part, (context_id, id, retain_graph, fill_grad), None)
    futures = [untraced.run(runtime.calls.call_async, peer, request, 0) for peer in others]
    errors: list[Exception] = []
    for finish in lambda: ours.run(retain_graph, fill_grad), *(future.wait for future in futures):
        try:
            finish()
        except Exception as error:
            errors.append(error)
    if errors:
        try:
            raise min(errors, key=lambda error: isinstance(error, FailedElsewhereError))
        finally:
            errors.clear()


def _plan(
    runtime: "Runtime", ours: Part, crossings: list[Crossing], context_id: int, id: int
) -> set[Peer]:
    """Returns the other workers that have a part."""
    others: set[Peer] = set()
    while crossings:
        by_sender: dict[int, list[Crossing]] = defaultdict(list)
        for crossing in crossings:
            by_sender[crossing[0][0]].append(crossing)
        local = by_sender.pop(runtime.group.me.id, [])
        futures = []
        for sender, theirs in by_sender.items():
            if (peer := runtime.group.by_id.get(sender)) is None:
                raise PeerDiedError("a worker that took part in the forward pass has gone")
            others.add(peer)
            request = make_request(_plan_part, (context_id, id, theirs), None)
            futures.append(runtime.calls.call_async(peer, request, UNSET_RPC_TIMEOUT))
        crossings = ours.add_taps(local)
        for future in futures:
            crossings += future.wait()
    return others


def _plan_part(context_id: int, id: int, crossings: list[Crossing]) -> list[Crossing]:
    runtime = current.runtime()
    trace = runtime.traces.get(context_id)
    part: Part = trace.passes.get(id) or trace.passes.setdefault(id, Part(runtime, trace, id))
    return part.add_taps(crossings)


def _run_part(context_id: int, id: int, retain_graph: bool, fill_grad: bool) -> None:
    current.runtime().traces.get(context_id).passes.pop(id).run(retain_graph, fill_grad)
