"""The two ends of a graph edge between workers.

    sender      tensor --> Tap          Tap's backward waits for the gradient
    receiver    Graft --> tensor        Graft's backward sends it

Outside a backward pass, neither does anything. `part.Part` connects them for the length of one.
"""

from typing import Any

import torch
from torch import Tensor

from stagewire.errors import StagewireError
from stagewire.rpc.tracing import MessageId

# The engine runs only the nodes that lead to a wanted leaf. Every Graft leads to this one.
with torch.inference_mode(False):
    ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


class Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return torch.empty((), device="cpu")

    @staticmethod
    def backward(ctx: Any, *unused: Tensor) -> Any:
        return ctx.receive()


class Graft(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, context: int, message: MessageId, *tensors: Tensor
    ) -> Any:
        ctx.context, ctx.message, ctx.send = context, message, None
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(*tensors)
        return tensors

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        if ctx.send is None:
            raise StagewireError(
                "this tensor came from another worker inside an autograd context: use "
                "stagewire.rpc.autograd.backward(context_id, [loss]), or detach() it"
            )
        ctx.send(gradients)
        return (None,) * (3 + len(gradients))


def tap(tensors: list[Tensor]) -> list[Tensor]:
    """Capture where each tensor is in the graph now; it may be changed in place later."""
    if not torch.is_grad_enabled():
        return []
    return [Tap.apply(tensor) for tensor in tensors]  # type: ignore[no-untyped-call]


def graft(tensors: list[Tensor], context: int, message: MessageId) -> None:
    """Make the leaves that have just arrived into results of their message, in place."""
    if any(tensor.is_inference() for tensor in tensors):
        return
    with torch.enable_grad():
        for tensor in tensors:
            tensor.requires_grad_(False)
        Graft.apply(ANCHOR, context, message, *tensors)  # type: ignore[no-untyped-call]
