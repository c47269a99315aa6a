"""A module or a pipeline as an item, which follows what training does to its structure.

A restart builds the model as it first was. Buffers can be restored into that in any shape, but
parameters cannot, so a commit refuses a change to their names or shapes while nothing is lost.
"""

from collections.abc import Callable, Iterable
from itertools import chain
from operator import attrgetter, getitem, is_
from typing import Any, Protocol, runtime_checkable

import torch
from torch import nn

from stagewire.checkpoints import CheckpointError, Part, torch_modules
from stagewire.checkpoints.errors import some
from stagewire.checkpoints.torch_modules import check_names, entries_of, prepare_slots, saved_name
from stagewire.checkpoints.torch_shares import Share
from stagewire.checkpoints.torch_values import ItemReader
from stagewire.elastic.state.items import Changes, Item

_shape = attrgetter("shape")


@runtime_checkable
class SplitModel(Protocol):
    """How `State` sees a `Pipeline`."""

    @property
    def steps(self) -> int: ...
    def held_share(self) -> Share: ...
    def resume_at(self, steps: int) -> None: ...


class Model(Item):
    kind = torch_modules.KIND
    _members: list[Any]

    def __init__(self, model: nn.Module | SplitModel) -> None:
        self._pipeline: SplitModel | None = None
        if isinstance(model, nn.Module):
            self.share = Share.whole(model)
        else:
            self.share, self._pipeline, self.split = model.held_share(), model, True
        self._reshaped = self.share.reshaped
        self._parameters = self._parameter_shapes()
        self._list()

    def watched(self) -> Iterable[Any]:
        members = list(chain.from_iterable(map(dict.values, self._tables)))
        if len(members) != len(self._members) or not all(map(is_, members, self._members)):
            self._members = members
            if self._outline() != self._listed:
                self._list_again()
        if list(map(_shape, self._buffers)) != self._shapes:  # `resize_` may keep the address.
            self._list_again()
        return chain([self._version], map(getitem, self._homes, self._attributes))

    def lasting(self) -> Part:
        before, now = self._parameters, self._parameter_shapes()
        if changed := [name for name in before | now if before.get(name) != now.get(name)]:
            raise _refusal(f"{some(changed)} came, went or changed shape")
        for slot, home in zip(self._weights, self._homes, strict=True):
            slot.weight = home[slot.attribute]  # It may have been assigned a new one.
        self._note_buffers()
        part = Part(self.kind, {n: e for s in self._weights for n, e in entries_of(s).items()}, {})
        if reshaped := self._reshaped.find():
            part.about["reshaped"] = sorted(place.name for place in reshaped)
        return part

    def changing(self) -> Changes:
        return {name: entry for s in self._extras for name, entry in entries_of(s).items()}

    def about(self) -> dict[str, Any]:
        return {"steps": self._pipeline.steps} if self._pipeline else {}

    def needed(self, entries: Iterable[str]) -> Iterable[str]:
        others = set(self.share.slots).difference(self.share.held)
        return set(entries).difference(name for slot in others for name in slot.names)

    def may_differ(self, entry: str) -> bool:
        """Buffers may: DDP too gives every rank the first one's statistics."""
        return entry not in self._parameters and all(entry not in s.names for s in self._extras)

    def prepare(self, saved: ItemReader) -> Callable[[], None]:
        places = self._reshaped.as_saved(self._reshaped.find(), saved)
        check_names(self._reshaped.slots(places).values() if places else self.share.slots, saved)
        fixed = [slot for slot in self.share.held if (slot.path, slot.attribute) not in places]
        load_fixed, load_rest = prepare_slots(fixed, saved), self._reshaped.prepare(places, saved)

        def load() -> None:
            load_fixed()
            load_rest()
            if self._pipeline:
                self._pipeline.resume_at(saved.about.get("steps", 0))

        return load

    def _list_again(self) -> None:
        model = self._reshaped.model
        if self._pipeline:
            modules = set(model.modules())
            if gone := sorted({s.path for s in self.share.held if s.module not in modules}):
                raise _refusal(f"the pipeline's {some(gone)} was replaced")
            self.share = self._pipeline.held_share()
        else:
            self.share = Share.whole(model, self._reshaped)
        self._list()

    def _list(self) -> None:
        held = self.share.held
        self._weights = [slot for slot in held if slot.weight is not None]
        self._extras = [slot for slot in held if slot.weight is None]
        self._homes: list[dict[str, Any]] = [
            s.module._buffers if s.attribute in s.module._buffers else s.module._parameters
            for s in self._weights
        ]
        self._attributes = [slot.attribute for slot in self._weights]
        self._tables: list[dict[str, Any]] = [
            table
            for module in self._reshaped.model.modules()
            for table in (module._modules, module._parameters, module._buffers)
        ]
        self._members = list(chain.from_iterable(map(dict.values, self._tables)))
        self._listed: list[tuple[str, Any]] = self._outline()
        self._note_buffers()
        #: Watched, so that nothing made from an earlier list is used again.
        self._version: torch.Tensor = torch.empty(0, device="cpu")

    def _note_buffers(self) -> None:
        weights = map(getitem, self._homes, self._attributes)
        self._buffers = [each for each in weights if not isinstance(each, nn.Parameter)]
        self._shapes = list(map(_shape, self._buffers))

    def _outline(self) -> list[tuple[str, Any]]:
        """What the slots depend on: the names, the modules, and which tensors are there or tied."""
        numbers: dict[int, int] = {}
        return [
            (name, numbers.setdefault(id(m), len(numbers)) if isinstance(m, torch.Tensor) else m)
            for table in self._tables
            for name, m in table.items()
        ]

    def _parameter_shapes(self) -> dict[str, torch.Size]:
        named = self._reshaped.model.named_parameters(remove_duplicate=False)
        return {saved_name(name): parameter.shape for name, parameter in named}


def _refusal(change: str) -> CheckpointError:
    return CheckpointError(
        f"cannot commit: {change} after the State was made, so a restart could not load it. "
        "Finish building the model first, or go on with a new State and another path"
    )
