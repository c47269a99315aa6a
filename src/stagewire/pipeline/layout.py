"""Which rank owns each layer and each weight, and whether the model can be cut there at all."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise

from torch import Tensor, nn

from stagewire.pipeline.balance import balance, estimate_cost
from stagewire.pipeline.sequence import children_of, is_plain_sequence
from stagewire.pipeline.skip.skippable import crossing_skips


@dataclass(frozen=True)
class Weight:
    """A parameter or a buffer."""

    name: str
    """The name that the whole model lists it under."""
    tensor: Tensor
    ranks: tuple[int, ...]
    """The stages that use it, in ascending order. More than one means that it is tied."""


@dataclass(frozen=True)
class Layout:
    """The whole model by stage. It keeps every layer alive, so nothing holds on to it."""

    stages: list[dict[str, nn.Module]]
    parameters: list[Weight]
    buffers: list[Weight]

    @property
    def split(self) -> tuple[str, ...]:
        return tuple(next(iter(stage)) for stage in self.stages[1:])

    def describe(self) -> list[str]:
        """Everything that must be the same on all ranks, in lines that an error can quote."""
        return [
            *(f"{name}: {type(layer).__name__}" for s in self.stages for name, layer in s.items()),
            *(
                f"{weight.name}: {weight.tensor.dtype} {list(weight.tensor.shape)}"
                for weight in chain(self.parameters, self.buffers)
            ),
            f"split={list(self.split)}",
            *(f"{w.name} tied across {w.ranks}" for w in self.parameters if len(w.ranks) > 1),
        ]


def lay_out(model: nn.Module, stages: int, split: Sequence[str | int] | None) -> Layout:
    """Cut `model` into `stages` runs of layers, at `split` or else where they balance best."""
    layers = list(_layers(model))
    _check_weights_exist(model)
    if len(layers) < stages:
        raise ValueError(
            f"a model of {len(layers)} layers cannot fill {stages} stages: start fewer processes"
        )
    if split is None:
        cuts = balance([estimate_cost(layer) for _, layer in layers], stages)
    else:
        cuts = _find_cuts(model, [name for name, _ in layers], split, stages)
    runs = [dict(layers[start:end]) for start, end in pairwise([0, *cuts, len(layers)])]

    _check_skips_stay_on_their_stage(runs)

    users: dict[int, set[int]] = {}
    for rank, run in enumerate(runs):
        for layer in run.values():
            for tensor in chain(layer.parameters(), layer.buffers()):
                users.setdefault(id(tensor), set()).add(rank)

    def weights(named: Iterator[tuple[str, Tensor]]) -> list[Weight]:
        return [Weight(name, tensor, tuple(sorted(users[id(tensor)]))) for name, tensor in named]

    layout = Layout(runs, weights(model.named_parameters()), weights(model.named_buffers()))
    _check_no_hidden_ties(layout.parameters)
    return layout


def _layers(sequence: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in children_of(sequence, prefix).items():
        if is_plain_sequence(child):
            yield from _layers(child, f"{prefix}{name}.")
        else:
            yield prefix + name, child


def _find_cuts(
    model: nn.Module, names: list[str], split: Sequence[str | int], stages: int
) -> list[int]:
    if isinstance(split, str) or not isinstance(split, Sequence):
        raise TypeError(f"split must be a list of layer names or indices, such as [{split!r}]")
    if len(split) != stages - 1:
        raise ValueError(
            f"split={list(split)} makes {len(split) + 1} stages, but the job has {stages}: "
            "name the first layer of each stage after the first"
        )
    children = list(model._modules)
    cuts = []
    for boundary in split:
        is_index = isinstance(boundary, int) and -len(children) <= boundary < len(children)
        wanted = children[int(boundary)] if is_index else boundary
        inside = [i for i, name in enumerate(names) if f"{name}.".startswith(f"{wanted}.")]
        if not inside:
            raise ValueError(f"split names no layer with {boundary!r}; the layers are {names}")
        cuts.append(inside[0])
    if any(start >= end for start, end in pairwise([0, *cuts])):
        raise ValueError(
            f"split={list(split)} leaves a stage empty: name layers after the first, in order"
        )
    return cuts


def _check_weights_exist(model: nn.Module) -> None:
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        if isinstance(tensor, nn.UninitializedParameter | nn.UninitializedBuffer):
            raise ValueError(f"{name} is lazy and has no shape yet: run the model once first")
        if tensor.device.type != "cpu":
            raise ValueError(f"{name} is on {tensor.device}, but a pipeline runs on the CPU")


def _check_skips_stay_on_their_stage(runs: list[dict[str, nn.Module]]) -> None:
    for rank, run in enumerate(runs):
        for _, name in chain(*crossing_skips(run.values())):
            raise ValueError(
                f"the skip {name!r} has only one end on stage {rank}: choose a split that keeps "
                "its stash and pop together, or pass the tensor on in the layers' return values"
            )


def _check_no_hidden_ties(parameters: list[Weight]) -> None:
    """Two parameters over the same memory move together in one process, and would not in two."""
    seen: dict[int, Weight] = {}
    for weight in parameters:
        if weight.tensor.is_sparse or weight.tensor.numel() == 0:
            continue
        other = seen.setdefault(weight.tensor.data_ptr(), weight)
        if other.ranks != weight.ranks:
            raise ValueError(
                f"{other.name} and {weight.name} share memory across stages but are different "
                "parameters: tie them by assigning the Parameter itself, not its data"
            )
