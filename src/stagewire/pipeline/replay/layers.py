"""What a pass through `forward` must know of each layer: where it runs, and who looks inside."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from stagewire.pipeline.layout import Layout
from stagewire.pipeline.layout.layers import is_compiled


@dataclass(frozen=True)
class Layer:
    name: str
    modules: Sequence[nn.Module]
    """The layer itself, and all that are inside it."""
    homes: Sequence[int]
    """The chunk that makes its first call, its second, and so on."""
    chunks: frozenset[int]
    """The chunks that could run it, because they have all its weights."""
    is_held: bool
    """Whether one of those is on this stage."""
    is_watched: bool
    """Whether the loss looks inside it."""


def describe_layers(layout: Layout, stage: int) -> dict[nn.Module, Layer]:
    chunks_of = {id(w.tensor): w.chunks for w in (*layout.parameters, *layout.buffers)}
    last_block = max((i for i, use in enumerate(layout.uses) if use.is_block), default=-1)
    places: dict[nn.Module, list[int]] = {}
    for place, use in enumerate(layout.uses):
        if use.layer is not None:
            places.setdefault(use.layer, []).append(place)

    def having(tensors: Iterable[Tensor]) -> frozenset[int]:
        everywhere = frozenset(range(len(layout.placement)))
        return everywhere.intersection(*(chunks_of[id(tensor)] for tensor in tensors))

    layers = {}
    for module, found in places.items():
        chunks = having([*module.parameters(), *module.buffers()])
        homes = [layout.chunk_of(place) for place in found]
        layers[module] = Layer(
            name=layout.uses[found[0]].name,
            modules=list(module.modules()),
            homes=homes,
            chunks=chunks,
            is_held=any(layout.placement[chunk] == stage for chunk in homes),
            is_watched=found[0] > last_block and not any(map(is_compiled, module.modules())),
        )
    return layers
