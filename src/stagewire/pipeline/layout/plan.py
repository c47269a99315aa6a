"""Chooses the cuts, or finds the user's, and works out who holds what."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from stagewire.pipeline.costs import Cost, merge
from stagewire.pipeline.devices import moved
from stagewire.pipeline.group import Group
from stagewire.pipeline.hollow import Hollow
from stagewire.pipeline.layout.layers import Anatomy, Use, estimate_cost
from stagewire.pipeline.layout.memo import Memo
from stagewire.pipeline.layout.order import fill_in, read_order
from stagewire.pipeline.layout.survey import survey
from stagewire.pipeline.microbatch import Batch
from stagewire.pipeline.nested import take_apart_locally
from stagewire.pipeline.placement import arrange, place
from stagewire.pipeline.schedule import Placement
from stagewire.pipeline.sequence import children_of
from stagewire.pipeline.skip.namespace import Key
from stagewire.pipeline.skip.skippable import declared_skips
from stagewire.pipeline.weight import Weight


@dataclass(frozen=True)
class Wishes:
    """The constructor's arguments that bear on the layout."""

    split: Sequence[str | int] | None
    sample: Any
    schedule: str
    microbatches: int
    memory: float
    device: torch.device


@dataclass(frozen=True)
class Layout:
    model: nn.Module
    is_sequence: bool
    """Whether the model is nothing more than its layers, called in turn."""
    uses: list[Use]
    runs: list[tuple[str, Cost]]
    """The stretches of `uses` that are never cut, each under the name of its first."""
    cuts: list[int]
    """The first run of each chunk after the first."""
    starts: list[int]
    """The first use of each chunk after the first."""
    placement: Placement
    parameters: list[Weight]
    buffers: list[Weight]
    loose: frozenset[str]
    """The names of the weights that are in no layer. Every chunk has these."""
    skips: list[Key]

    @property
    def split(self) -> tuple[str, ...]:
        return tuple(self.runs[cut][0] for cut in self.cuts)

    def chunk_of(self, use: int) -> int:
        return bisect_right(self.starts, use)

    def stage_of_layers(self) -> dict[str, int]:
        return {
            use.name: self.placement[self.chunk_of(place)]
            for place, use in enumerate(self.uses)
            if use.layer is not None
        }

    def describe(self) -> list[str]:
        """Everything that must be the same on all ranks, in lines that an error can quote."""
        return [
            *(f"{use.name}: {type(use.layer).__name__}" for use in self.uses),
            *(
                f"{weight.name}: {weight.tensor.dtype} {list(weight.tensor.shape)}"
                for weight in chain(self.parameters, self.buffers)
            ),
            f"split={list(self.split)}",
            *(f"{w.name} tied across {w.chunks}" for w in self.parameters if len(w.chunks) > 1),
        ]


def lay_out(model: nn.Module, wishes: Wishes, group: Group) -> Layout:
    """Joint if there is a sample: rank 0's measurements decide."""
    split = wishes.split
    if split is not None and (isinstance(split, str) or not isinstance(split, Sequence)):
        listed = [part.strip() for part in split.split(",")] if isinstance(split, str) else [split]
        raise TypeError(
            f"split must be a list of the layers at which stages begin, such as {listed}; "
            "the number of stages is that of the job's ranks"
        )
    _check_weights_exist(model)
    needed = group.stages * (2 if wishes.schedule in ("interleaved", "zb-v") else 1)
    anatomy = Anatomy(model, group.stages, [name for name in split or () if isinstance(name, str)])
    uses = read_order(anatomy)
    while len(_possible_starts(uses, needed)) < needed - 1 and anatomy.open_heaviest(uses):
        uses = read_order(anatomy)
    if anatomy.is_sequence:
        for module in anatomy.opened:
            children_of(module)
    if wishes.sample is not None:
        uses = _surveyed(anatomy, uses, wishes, group)
    uses = uses or [Use("")]
    costs = [use.cost or Cost(_work(use)) for use in uses]
    names = _distinct(use.name for use in uses)

    chosen = [] if split is None else _find_starts(model, uses, names, split)
    bounds = sorted({*_possible_starts(uses, needed), *chosen})
    runs = merge(costs, bounds)
    if split is None:
        tied = _tied_ends(uses)
        cuts, placement = arrange(
            runs, group.stages, wishes.schedule, wishes.microbatches, wishes.memory, tied
        )
        chosen = [bounds[cut - 1] for cut in cuts]
    else:
        cuts = [bounds.index(start) + 1 for start in chosen]
        placement = place(wishes.schedule, group.stages, len(cuts) + 1)

    parameters, buffers, loose = _share_out(model, uses, chosen, placement)
    _check_no_hidden_ties(parameters)
    named_runs = [(names[start], run) for start, run in zip([0, *bounds], runs, strict=True)]
    return Layout(
        model,
        anatomy.is_sequence,
        uses,
        named_runs,
        list(cuts),
        chosen,
        placement,
        parameters,
        buffers,
        loose,
        declared_skips(model),
    )


def _possible_starts(uses: list[Use], chunks: int) -> list[int]:
    """The order is certain only among blocks and around them, so those places come first."""
    free = [i for i, use in enumerate(uses) if i and not use.is_tangled]
    safe = [i for i in free if uses[i].is_block or uses[i - 1].is_block or uses[i].cost]
    return safe if len(safe) >= chunks - 1 else free


def _surveyed(anatomy: Anatomy, uses: list[Use], wishes: Wishes, group: Group) -> list[Use]:
    model, sample = anatomy.model, wishes.sample
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    if anatomy.is_sequence or not (isinstance(sample, tuple) or hasattr(sample, "keys")):
        args, keywords = (sample,), {}
    else:
        args, keywords = (sample, {}) if isinstance(sample, tuple) else ((), dict(sample))
    args, keywords = moved((args, keywords), wishes.device)
    batch = Batch(args, keywords, None, wishes.microbatches, (0, group.replicas))
    layers = {use.name: use for use in uses if use.layer is not None}
    weights = dict(chain(model.named_parameters(), model.named_buffers()))
    tensors = [*weights.values(), *take_apart_locally(next(batch.calls()))[1]]
    memo = Memo([[*layers], [*weights], [(t.shape, t.dtype, t.requires_grad) for t in tensors]])
    if (found := group.broadcast(memo.read() if group.rank == 0 else None, 0)) is None:
        # Every rank runs it, in case a layer takes part in a collective.
        found = group.broadcast(survey(model, uses, batch, wishes.device), 0)
        if group.rank == 0:
            memo.write(found)
    seen = [
        Use(name, weight=weights[name], is_tangled=True)
        if cost is None
        else replace(layers[name], cost=cost, is_tangled=is_tangled)
        for name, cost, is_tangled in found
    ]
    if anatomy.is_sequence:  # A module that is listed twice has two names.
        return [replace(use, cost=real.cost) for use, real in zip(uses, seen, strict=True)]
    return fill_in(seen, uses)


def _work(use: Use) -> int:
    if use.layer is not None:
        return estimate_cost(use.layer)
    return 0 if use.weight is None else use.weight.numel()


def _tensors(use: Use) -> list[Tensor]:
    if use.layer is not None:
        return [*use.layer.parameters(), *use.layer.buffers()]
    return [] if use.weight is None else [use.weight]


def _tied_ends(uses: list[Use]) -> int:
    """How many trained weights the model's first and second half share."""
    first, second = (
        {id(t): t.numel() for use in half for t in _tensors(use) if t.requires_grad}
        for half in (uses[: len(uses) // 2], uses[len(uses) // 2 :])
    )
    return sum(first[key] for key in first.keys() & second.keys())


def _distinct(names: Iterable[str]) -> list[str]:
    """A layer's second call is `name#2`."""
    counts: Counter[str] = Counter()
    distinct = []
    for name in names:
        counts[name] += 1
        distinct.append(name if counts[name] == 1 else f"{name}#{counts[name]}")
    return distinct


def _find_starts(
    model: nn.Module, uses: list[Use], names: list[str], split: Sequence[str | int]
) -> list[int]:
    if isinstance(model, nn.Sequential):
        numbered = list(model._modules)
    else:
        numbered = [n for n, use in zip(names, uses, strict=True) if use.is_block > use.is_tangled]
    layers = {name: i for i, name in enumerate(names) if uses[i].layer is not None}
    starts = []
    for boundary in split:
        is_index = isinstance(boundary, int) and -len(numbered) <= boundary < len(numbered)
        wanted = numbered[int(boundary)] if is_index else boundary
        inside = [i for name, i in layers.items() if f"{name}.".startswith(f"{wanted}.")]
        if not inside:
            choices = f"the layers are {[*layers]}"
            if isinstance(boundary, int):
                choices = f"a number counts, from 0, among {numbered}"
            raise ValueError(f"split names no layer with {boundary!r}; {choices}")
        starts.append(inside[0])
    if any(start >= end for start, end in pairwise([0, *starts])):
        raise ValueError(
            f"split={list(split)} leaves a stage empty. It lists where stages begin, not their "
            "sizes: name layers after the first, in the order in which they run, which is "
            f"{[*layers]}"
        )
    return starts


def _share_out(
    model: nn.Module, uses: list[Use], starts: list[int], placement: Placement
) -> tuple[list[Weight], list[Weight], frozenset[str]]:
    users: dict[int, set[int]] = defaultdict(set)
    for place_, use in enumerate(uses):
        for tensor in _tensors(use):
            users[id(tensor)].add(bisect_right(starts, place_))
    in_layers = {part for use in uses if use.layer is not None for part in use.layer.modules()}
    loose: set[str] = set()
    transient: set[str] = set()
    for path, module in model.named_modules(remove_duplicate=False):
        qualify = partial(_qualify, path)
        transient.update(map(qualify, module._non_persistent_buffers_set))
        if module not in in_layers:
            loose.update(map(qualify, chain(module._parameters, module._buffers)))

    def weights(named: Iterable[tuple[str, Tensor]]) -> list[Weight]:
        found: dict[int, tuple[Tensor, list[str]]] = {}
        for name, tensor in named:
            found.setdefault(id(tensor), (tensor, []))[1].append(name)
        described = []
        for tensor, names in found.values():
            chunks = range(len(placement)) if loose.intersection(names) else users[id(tensor)]
            stages = tuple(sorted({placement[chunk] for chunk in chunks}))
            persistent = not transient.issuperset(names)
            described.append(Weight((*names,), tensor, (*sorted(chunks),), stages, persistent))
        return described

    parameters = weights(model.named_parameters(remove_duplicate=False))
    return parameters, weights(model.named_buffers(remove_duplicate=False)), frozenset(loose)


def _qualify(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _check_weights_exist(model: nn.Module) -> None:
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        if isinstance(tensor, nn.UninitializedParameter | nn.UninitializedBuffer):
            raise ValueError(f"{name} is lazy and has no shape yet: run the model once first")
        if isinstance(tensor, Hollow):
            raise ValueError(f"the model is part of another pipeline, where {tensor!r}")


def _check_no_hidden_ties(parameters: list[Weight]) -> None:
    """Two parameters over the same memory move together in one process, and would not in two."""
    seen: dict[int, Weight] = {}
    for weight in parameters:
        if weight.tensor.is_sparse or weight.tensor.is_meta or weight.tensor.numel() == 0:
            continue
        other = seen.setdefault(weight.tensor.data_ptr(), weight)
        if other.stages != weight.stages:
            raise ValueError(
                f"{other.name} and {weight.name} share memory across stages but are different "
                "parameters: tie them by assigning the Parameter itself, not its data"
            )
