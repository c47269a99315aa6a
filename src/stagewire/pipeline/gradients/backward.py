"""Splits a backward pass in two: what the previous stage is waiting for, and what can wait.

        x ──▶ mm ──▶ norm ──▶ y      The input pass is one ordinary run of autograd, which frees the
              ▲       ▲              graph as it goes. It leaves out only the edges from products
      w ──▶ cast      g              (mm) to branches of nothing but weights (cast, w). The weight
                                     pass computes those edges, and runs autograd on the branches.

No node runs twice, so neither does a hook. Every sum has the terms and the order that it has in the
fused pass, so the gradients are the same to the last bit. A branch for which that cannot be shown
stays in the input pass.
"""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, get_gradient_edge

from stagewire.pipeline.gradients.products import (
    BUILT_IN,
    PRODUCTS,
    Edge,
    Node,
    Product,
    unpacks_freely,
)

_ACCUMULATE = BUILT_IN["AccumulateGrad"]
_BUILT_IN = frozenset(BUILT_IN.values())
_PLAIN = _BUILT_IN.difference(PRODUCTS)
# A longer branch is likely to be an activation's, and walking each to its end would be quadratic.
_LONGEST_BRANCH = 64
# The gradients of all of a weight's uses are in memory at once.
_MOST_USES = 8

# torch.autograd.backward would check each seed again, in Python.
_run_autograd: Any = torch.autograd.Variable._execution_engine.run_backward


class WeightPass:
    """The second half of a backward pass. Calling it again does nothing."""

    __slots__ = ("_groups",)

    def __init__(self, groups: list[list[Product]]) -> None:
        """Products whose branches meet are in one group, in the order in which they ran."""
        self._groups = groups[::-1]  # The model's end comes first, as replicas expect.

    def __call__(self) -> None:
        # Group by group, so that each gradient is added, and freed, before the next is made.
        while self._groups:
            edges: list[GradientEdge] = []
            seeds: list[Tensor] = []
            # Autograd's own formulas never meet `__torch_function__`.
            with torch._C.DisableTorchFunction():
                for product in self._groups.pop():
                    edges += product.edges
                    seeds += product.gradients()
            _run_autograd(tuple(edges), tuple(seeds), False, False, (), True, True)

    def nodes(self) -> Iterator[Node]:
        """Those that it has yet to run."""
        return chain.from_iterable([each.below for group in self._groups for each in group])


def backward_inputs(
    roots: Sequence[Tensor],
    seeds: Sequence[Tensor | None],
    leaves: Sequence[Tensor],
    waiting: Iterable[WeightPass] = (),
) -> WeightPass:
    """Fill each leaf's `grad` now, and return the call that finishes the weights' gradients.

    A root whose seed is None is skipped. `waiting` are the same layers' earlier weight passes,
    oldest first: they are run now if this pass would otherwise overtake them at a weight.
    """
    used = [pair for pair in zip(roots, seeds, strict=True) if pair[1] is not None]
    if not used:
        return WeightPass([])
    used_roots, used_seeds = zip(*used, strict=True)
    split = _Split(leaves)
    try:
        # With no leaves nobody is waiting, and the fused pass is the cheapest.
        divisible = bool(leaves) and split.plan(_nodes_of(used_roots))
        waiting = list(waiting)
        if not divisible or any(not split.now.isdisjoint(each.nodes()) for each in waiting):
            for earlier in waiting:
                earlier()
        if not divisible or not split.products:
            split.release()
            torch.autograd.backward(used_roots, used_seeds)
            return WeightPass([])
        torch.autograd.backward(used_roots, used_seeds, inputs=split.ends())
        return split.remainder()
    finally:
        split.release()


def weights_ahead(ahead: Sequence[Tensor] | WeightPass) -> list[Tensor] | None:
    """The tensors whose `grad` a pass from these roots, or this weight pass, adds to once.

    None if the graph does not show them all.
    """
    if isinstance(ahead, WeightPass):
        return [node.variable for node in set(ahead.nodes()) if type(node) is _ACCUMULATE]
    stack = _nodes_of(ahead)
    seen = set()
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            if _runs_autograd(type(node)):
                return None
            seen.add(node)
            stack += [child for child, _ in node.next_functions]
    return [node.variable for node in seen if type(node) is _ACCUMULATE]


class _Split:
    """Decides which nodes of one graph run in which pass."""

    def __init__(self, leaves: Sequence[Tensor]) -> None:
        self.now: set[Node] = set()
        self.products: list[Product] = []
        self._leaves = set(map(id, leaves))
        self._sinks: list[Node] = []
        self._groups: list[list[Product]] | None = None  # None: each product is its own
        self._ran: list[Product] = []

    def plan(self, stack: list[Node]) -> bool:
        """Returns False if the graph can only be run whole."""
        while stack:
            if not self._walk(stack):
                return False
            if self._each_stands_alone():
                self._groups = None
                break
            # A branch that is refused joins the input pass, which may then reach further ones.
            self._groups = _group(self.products)
            for group in self._groups:
                if not self._can_wait(group):
                    for product in group:
                        stack += [edge.node for edge in product.edges]
                        product.release()
            self.products = [product for product in self.products if product.node is not None]
        return True

    def ends(self) -> list[GradientEdge]:
        """Autograd runs the nodes that lead to these, and computes no edge to any other."""
        return [GradientEdge(node, 0) for node in self._sinks]

    def remainder(self) -> WeightPass:
        if self._groups is None:
            return WeightPass([[product] for product in self._ran])
        group_of = {product: id(group) for group in self._groups for product in group}
        groups: dict[int, list[Product]] = {}
        for product in self._ran:
            groups.setdefault(group_of[product], []).append(product)
        return WeightPass(list(groups.values()))

    def release(self) -> None:
        while self.products:
            self.products.pop().release()

    def _walk(self, stack: list[Node]) -> bool:
        """This loop is most of what splitting costs."""
        now, push = self.now, stack.append
        while stack:
            if (node := stack.pop()) in now:
                continue
            now.add(node)
            if (kind := type(node)) is _ACCUMULATE:
                self._sinks.append(node)
                continue
            edges = node.next_functions
            if kind not in _PLAIN:
                if kind in PRODUCTS:
                    edges = self._put_off(node, PRODUCTS[kind], edges)
                elif _runs_autograd(kind):
                    return False
                if not any(child for child, _ in edges):
                    self._sinks.append(node)
            for child, _ in edges:
                if child is not None:
                    push(child)
        return True

    def _put_off(self, node: Node, kind: type[Product], edges: Sequence[Edge]) -> Sequence[Edge]:
        """Returns the edges that are left to the input pass."""
        later = [GradientEdge(*edge) for edge in edges[kind.first_weight :] if edge[0]]
        if later and (below := self._branch(later)) and kind.suits(node):
            product = kind(node, later, below, self._ran)
            if not product.watched:
                self.products.append(product)
                return edges[: kind.first_weight]
            product.release()
        return edges

    def _branch(self, edges: list[GradientEdge]) -> set[Node] | None:
        """All that `edges` lead to, if it can be run in a pass of its own."""
        below = set()
        stack: list[Any] = edges.copy()
        while stack:
            if (node := stack.pop()[0]) is None or node in below:
                continue
            below.add(node)
            if type(node) is _ACCUMULATE:
                # A tensor's hook may be one of a set that counts on running in a single pass.
                if id(weight := node.variable) in self._leaves or weight._backward_hooks:
                    return None
            # Other code may be a collective, whose place among the others must not change.
            elif type(node) in _BUILT_IN and len(below) < _LONGEST_BRANCH and unpacks_freely(node):
                stack += node.next_functions
            else:
                return None
        return below

    def _each_stands_alone(self) -> bool:
        """The usual case: every branch has one way in, and meets nothing else."""
        below: set[Node] = set()
        count = 0
        for product in self.products:
            if len(product.edges) > 1:
                return False
            below |= product.below
            count += len(product.below)
        return len(below) == count and below.isdisjoint(self.now)

    def _can_wait(self, group: list[Product]) -> bool:
        below = set().union(*(product.below for product in group))
        # Autograd adds all seeds first, whereas the fused pass would mix them with other terms.
        fed = {child for node in below for child, _ in node.next_functions}
        return (
            len(group) <= _MOST_USES
            and self.now.isdisjoint(below)
            and fed.isdisjoint(edge.node for product in group for edge in product.edges)
        )


def _group(products: list[Product]) -> list[list[Product]]:
    """Put together the products whose branches meet."""
    groups: dict[Node, list[Product]] = {}
    for product in products:
        met = {id(groups[node]): groups[node] for node in product.below if node in groups}
        group = max(met.values(), key=len, default=[])
        for joining in [product], *(other for other in met.values() if other is not group):
            group += joining
            for member in joining:
                groups.update(dict.fromkeys(member.below, group))
    return list({id(group): group for group in groups.values()}.values())


def _nodes_of(roots: Sequence[Tensor]) -> list[Node]:
    return [root.grad_fn or get_gradient_edge(root).node for root in roots if root.requires_grad]


def _runs_autograd(kind: type) -> bool:
    """Whether this is a function whose backward starts another, as reentrant checkpoints do.

    The graph does not show the weights of such a function, and it may refuse a partial pass.
    """
    if not issubclass(kind, BackwardCFunction):
        return False
    function = inspect.unwrap(kind._forward_cls.backward)  # type: ignore[attr-defined]
    code = getattr(function, "__code__", None)
    return code is None or "backward" in code.co_names or "_is_checkpoint_valid" in code.co_names
