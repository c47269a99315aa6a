"""The autograd nodes whose weight gradients are worth putting off: matrix products, convolutions.

Asking autograd again later would keep the whole graph's activations alive, and would run its hooks
twice. So the two tensors that a weight's gradient needs are taken from the node as it runs, and
the gradient is later computed with the very calls that the node would have made.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from stagewire.pipeline.errors import PipelineError
from stagewire.pipeline.recomputation import checkpoint

# torch declares neither the types of its nodes nor what they saved.
Node = Any
Edge = tuple[Node, int]

BUILT_IN: dict[str, Any] = {
    name: kind for name, kind in vars(torch._C._functions).items() if isinstance(kind, type)
}


class Product:
    """One node's put-off work. It watches the node until `release` is called."""

    __slots__ = ("_handle", "_held", "_ran", "_settings", "below", "edges", "node")

    # The node's edges from this one on lead to weights.
    first_weight: ClassVar[int]

    def __init__(
        self, node: Node, edges: list[GradientEdge], below: set[Node], ran: list["Product"]
    ) -> None:
        """`below` are the nodes that `edges` lead to. It joins `ran` when it gets a gradient."""
        self.node, self.edges, self.below, self._ran = node, edges, below, ran
        self._handle = node.register_hook(self._take)

    @property
    def watched(self) -> bool:
        """Whether someone else has a hook that expects to see all of the node's results."""
        return len(self._handle.hooks_dict_ref()) > 1

    @staticmethod
    def suits(node: Node) -> bool:
        return unpacks_freely(node)

    def release(self) -> None:
        self._handle.remove()
        self.node = self._ran = None  # type: ignore[assignment]

    def gradients(self) -> Sequence[Tensor]:
        """One for each edge. Frees what they were made from."""
        seed, seed_version, operand, operand_version = self._held
        del self._held
        if seed._version != seed_version or operand._version != operand_version:
            raise PipelineError(
                "a layer's input or gradient was changed in place between the two halves of a "
                "backward pass: change a copy instead, or pass schedule='1f1b'"
            )
        return self._differentiate(seed, operand)

    def _take(self, _: object, seeds: tuple[Tensor | None]) -> None:
        if (seed := seeds[0]) is not None:
            operand = self._read(self.node).detach()
            self._held = seed, seed._version, operand, operand._version
            self._ran.append(self)

    def _read(self, node: Node) -> Tensor:
        """Note the node's settings, and return the operand that is not the weight."""
        raise NotImplementedError

    def _differentiate(self, seed: Tensor, operand: Tensor) -> Sequence[Tensor]:
        raise NotImplementedError


class _Mm(Product):
    __slots__ = ()
    first_weight = 1
    _operand: ClassVar[str] = "_saved_self"

    @staticmethod
    def suits(node: Node) -> bool:
        return _is_free(node._raw_saved_self)

    def _read(self, node: Node) -> Tensor:
        self._settings: Any = node._saved_mat2_sym_strides == (1, node._saved_mat2_sym_sizes[0])
        operand: Tensor = getattr(node, self._operand)
        return operand

    def _differentiate(self, seed: Tensor, operand: Tensor) -> Sequence[Tensor]:
        by_column = self._settings
        if by_column and seed.layout is operand.layout is torch.strided:
            return (seed.t().mm(operand.conj()).t(),)
        return (operand.t().conj().mm(seed),)


class _Addmm(_Mm):
    """The bias is not put off: its gradient is cheapest while the seed is in the cache."""

    __slots__ = ()
    first_weight = 2
    _operand = "_saved_mat1"

    @staticmethod
    def suits(node: Node) -> bool:
        return node._saved_alpha == 1 and _is_free(node._raw_saved_mat1)


class _Convolution(Product):
    """The bias is put off too, since some kernels compute both gradients to get either."""

    __slots__ = ()
    first_weight = 1

    def _read(self, node: Node) -> Tensor:
        wanted = [False, *(child is not None for child, _ in node.next_functions[1:])]
        self._settings = (
            node._saved_weight.detach(),
            node._saved_bias_sym_sizes_opt,
            node._saved_stride,
            node._saved_padding,
            node._saved_dilation,
            node._saved_transposed,
            node._saved_output_padding,
            node._saved_groups,
            wanted,
        )
        operand: Tensor = node._saved_input
        return operand

    def _differentiate(self, seed: Tensor, operand: Tensor) -> Sequence[Tensor]:
        results = torch.ops.aten.convolution_backward.default(seed, operand, *self._settings)
        return [
            result for result, wanted in zip(results, self._settings[-1], strict=True) if wanted
        ]


PRODUCTS: dict[type, type[Product]] = {
    BUILT_IN["MmBackward0"]: _Mm,
    BUILT_IN["AddmmBackward0"]: _Addmm,
    BUILT_IN["ConvolutionBackward0"]: _Convolution,
}


def unpacks_freely(node: Node) -> bool:
    """Whether what a built-in node saved can be read again, or in another pass, at no cost.

    torch.utils.checkpoint, for one, would recompute its layers, and offloading would copy twice.
    """
    for name in _saved_by(node.__class__):
        saved = getattr(node, name)
        if not all(map(_is_free, saved if isinstance(saved, tuple) else (saved,))):
            return False
    return True


def _is_free(saved: Any) -> bool:
    hook = saved.unpack_hook
    return hook is None or getattr(hook, "__module__", None) == checkpoint.__name__


@cache
def _saved_by(kind: type) -> tuple[str, ...]:
    return tuple(name for name in dir(kind) if name.startswith("_raw_saved_"))
