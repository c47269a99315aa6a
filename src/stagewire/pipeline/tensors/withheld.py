"""A tensor that an earlier chunk made and has not sent, in case nothing here needs it.

At a cut, a model's `forward` holds far more than later layers use: old locals, a cache of keys and
values, every layer's hidden state. Which of them matter shows only when the code runs, and may
depend on the data. So each crosses as a shape, and its contents follow on first use.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from stagewire.pipeline.tensors.metadata import FORM, HISTORY

_ANSWERED_HERE = FORM | HISTORY


class Withheld(Tensor):
    _fetch: Callable[[], Tensor]
    _leaf: Tensor | None
    contents: Tensor | None
    """The plain tensor that takes its place in operations, once one has needed it."""

    def resolve(self) -> Tensor:
        if self.contents is None:
            with torch._C.DisableTorchFunction():
                self.contents = _feeding(self._leaf, self._fetch)
        return self.contents

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _ANSWERED_HERE:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        args, kwargs = tree_map_only(Withheld, Withheld.resolve, (args, kwargs or {}))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """TorchScript and C++ come in here, with autograd already following the leaf."""
        args, kwargs = tree_map_only(Withheld, Withheld._bare, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _bare(self) -> Tensor:
        return self._fetch() if self.contents is None else self.contents.detach()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Tensor.detach, (self.resolve().detach(),)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<{self.dtype} tensor of shape {list(self.shape)} from an earlier stage>"


def withhold(
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    fetch: Callable[[], Tensor],
    leaf: Tensor | None,
) -> Withheld:
    """A stand-in for what `fetch` returns. However it is used, its gradient ends up in `leaf`."""
    make = partial(Tensor._make_wrapper_subclass, Withheld, shape, dtype=dtype, device=device)
    tensor = cast(Withheld, _feeding(leaf, make))
    tensor._fetch, tensor._leaf, tensor.contents = fetch, leaf, None
    return tensor


def is_withheld(tensor: Tensor) -> bool:
    return type(tensor) is Withheld


def _feeding(leaf: Tensor | None, make: Callable[[], Tensor]) -> Tensor:
    if leaf is None:
        return make()
    with torch.enable_grad():
        return cast(Tensor, _Feed.apply(leaf, make))


class _Feed(torch.autograd.Function):
    """Has autograd take a new tensor for the leaf itself."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor, make: Callable[[], Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return make()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return gradient, None
