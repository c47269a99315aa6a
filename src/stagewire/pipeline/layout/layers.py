"""Finds the layers of any model: the modules that one stage owns as a whole.

Going down from the model, a module is *opened* if the blocks are somewhere below it. An opened
module's `forward` runs on every stage. Each of its children is opened too, or is a layer, or has no
weights and so counts as part of its parent's code.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from torch import Tensor, nn

from stagewire.pipeline.costs import Cost
from stagewire.pipeline.sequence import is_plain_sequence


@dataclass
class Use:
    """One call to a layer or, with no `layer`, a use of some layer's `weight` from outside it."""

    name: str
    layer: nn.Module | None = None
    weight: Tensor | None = None
    is_block: bool = False
    is_tangled: bool = False
    """Whether it may really come before the previous use, so that no cut should part the two."""
    cost: Cost | None = None
    """Set if it was seen and measured."""


class Anatomy:
    """Which modules are opened."""

    def __init__(self, model: nn.Module, stages: int, named: Iterable[str]) -> None:
        """Whatever lies above a module in `named` is opened, so that a chunk can start there."""
        self.model = model
        self.opened: set[nn.Module] = set()
        self._prefixes = {name[:i] for name in named for i, c in enumerate(name) if c == "."}
        self._heavy = estimate_cost(model) / (2 * max(stages, 2))
        self._open(model, "")

    @property
    def is_sequence(self) -> bool:
        """Whether the model is nothing more than its layers, called in turn."""
        return all(map(is_plain_sequence, self.opened))

    def is_layer(self, child: nn.Module, parent: nn.Module) -> bool:
        return child not in self.opened and (
            is_row(parent)
            or (_has_weights(child) and not isinstance(child, nn.ParameterList | nn.ParameterDict))
        )

    def open_heaviest(self, uses: Iterable[Use]) -> bool:
        """Make more layers out of one. Returns False if none has parts."""
        composite = [
            (use.layer, use.name)
            for use in uses
            if use.layer is not None
            and not (is_compiled(use.layer) or use.layer._parameters)
            and sum(bool(part._parameters) for part in use.layer.modules()) > 1
        ]
        if composite:
            self._open(*max(composite, key=lambda pair: estimate_cost(pair[0])))
        return bool(composite)

    def _open(self, module: nn.Module, name: str) -> None:
        self.opened.add(module)
        twins = Counter((type(child), estimate_cost(child)) for child in module.children())
        for key, child in named_children(module):
            path = f"{name}.{key}".lstrip(".")
            if child in self.opened or is_compiled(child):
                continue
            if path in self._prefixes or _is_holder(child):
                self._open(child, path)
            elif any(map(_is_stack, child.modules())):
                # One of several equal blocks stays whole: the stack in it is its heads or experts.
                cost = estimate_cost(child)
                if not is_row(module) or (cost > self._heavy and twins[type(child), cost] == 1):
                    self._open(child, path)


def named_children(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Unlike torch's, this lists a child once for each name that it has."""
    return ((name, child) for name, child in module._modules.items() if child is not None)


def is_row(module: nn.Module) -> bool:
    """Whether the children of `module` are presumably called one after another."""
    if isinstance(module, nn.ModuleDict):
        return len({type(child) for child in module.children()}) == 1
    return isinstance(module, nn.ModuleList | nn.Sequential)


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


def _is_holder(module: nn.Module) -> bool:
    has_no_forward = type(module).forward is nn.Module.forward
    return is_plain_sequence(module) or (has_no_forward and bool(module._modules))


def _is_stack(module: nn.Module) -> bool:
    """Whether `module` lists blocks of one kind. `Sequential(Linear, GELU, Linear)` does not."""
    if not is_row(module):
        return False
    blocks = [child for _, child in named_children(module) if _has_weights(child)]
    if isinstance(module, nn.Sequential):
        blocks = [block for block in blocks if block._modules]
    return len({type(block) for block in blocks}) < len(blocks) or (
        len(blocks) == len(module._modules) == 1 and bool(blocks[0]._modules)
    )


def _has_weights(module: nn.Module) -> bool:
    return any(
        any(parameter is not None for parameter in part._parameters.values())
        or part._buffers.keys() - part._non_persistent_buffers_set
        for part in module.modules()
    )


def estimate_cost(layer: nn.Module) -> int:
    """Work per sample, taken to be the number of weights that the sample meets."""
    cost = 0
    for module in layer.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            cost += module.embedding_dim  # A look-up reads one row, however long the table is.
        else:
            cost += sum(parameter.numel() for parameter in module.parameters(recurse=False))
    return cost
