"""Backward passes that cross workers, under the names of `torch.distributed.autograd`."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from stagewire.rpc import current, tracing
from stagewire.rpc.autograd.coordinator import run_backward

__all__ = ["backward", "context", "get_gradients", "is_available"]


def is_available() -> bool:
    return True


class context:
    """Records the calls made inside it, for `backward`. Entering it gives the context's id.

    With `snapshot_weights`, every worker saves copies of the weights that its backward pass will
    need, so that another trainer may step them in between.
    """

    def __init__(self, *, snapshot_weights: bool = False) -> None:
        self._snapshot_weights = snapshot_weights

    def __enter__(self) -> int:
        self._traces = current.runtime().traces
        self._trace = trace = self._traces.begin(self._snapshot_weights)
        self._token, self._scope = tracing.active.set(trace), trace.scope()
        self._scope.__enter__()
        return trace.id

    def __exit__(self, *exception: Any) -> None:
        try:
            self._scope.__exit__(*exception)
            tracing.active.reset(self._token)
        finally:
            self._traces.end(self._trace.id)


def backward(
    context_id: int, roots: Iterable[Tensor], retain_graph: bool = False, *, fill_grad: bool = False
) -> None:
    """Compute the gradients of the scalars `roots` on every worker, and wait for all of them.

    They accumulate in the context. With `fill_grad`, they accumulate in each leaf's `.grad`
    instead, as in one process, and `get_gradients` gives those.
    """
    if not isinstance(context_id, int):
        raise TypeError("the context's id comes first: write backward(context_id, [loss])")
    if isinstance(roots, Tensor):
        raise TypeError("roots must be a list of tensors; write [loss]")
    run_backward(current.runtime(), context_id, list(roots), retain_graph, fill_grad)


def get_gradients(context_id: int) -> dict[Tensor, Tensor]:
    """This worker's leaves and their gradients in that context."""
    trace = current.runtime().traces.get(context_id)
    with trace.lock:
        return dict(trace.gradients)
