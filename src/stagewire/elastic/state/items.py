"""The kinds of thing that `State` tracks, each as named entries that can be saved and restored.

A commit must cost little more than its bytes, so an item tells apart the entries that stay the same
for as long as it has the same tensors, and the few that must be described anew each time.
"""

from collections.abc import Callable, Iterable
from itertools import chain
from operator import getitem
from typing import Any, Protocol, runtime_checkable

from torch import Tensor, nn
from torch.optim import Optimizer

from stagewire.checkpoints import Entry, Part, torch_modules, torch_optimizers
from stagewire.checkpoints.torch_modules import check_names, entries_of, prepare_slots
from stagewire.checkpoints.torch_optimizers import Names, optimizer_part, prepare_optimizer
from stagewire.checkpoints.torch_shares import Share
from stagewire.checkpoints.torch_values import ItemReader, entry_of

#: By an entry's name, or by that name and a path to a member of its value.
Changes = dict[Any, Entry]

_SCALARS = frozenset({type(None), bool, int, float, str})


@runtime_checkable
class SplitModel(Protocol):
    """How `State` sees a `Pipeline`."""

    @property
    def steps(self) -> int: ...
    def held_share(self) -> Share: ...
    def resume_at(self, steps: int) -> None: ...


class Item:
    kind = "value"
    #: Its entries mean the same on every rank, and each rank has only some of them.
    split = False

    def watched(self) -> Iterable[Any]:
        """`lasting` stays true for as long as these are the same tensors."""
        return ()

    def lasting(self) -> Part:
        return Part(self.kind, {})

    def changing(self) -> Changes:
        return {}

    def about(self) -> dict[str, Any]:
        return {}

    def needed(self, entries: Iterable[str]) -> Iterable[str]:
        """Which of the saved entries this rank will read."""
        return entries

    def may_differ(self, entry: str) -> bool:
        """Whether the first rank's value will do for all, when the number of ranks has changed."""
        return False

    def prepare(self, saved: ItemReader) -> Callable[[], None]:
        """Checks that the saved state fits. The returned call loads it."""
        raise NotImplementedError


class Model(Item):
    kind = torch_modules.KIND

    def __init__(self, model: nn.Module | SplitModel) -> None:
        self._pipeline: SplitModel | None = None
        if isinstance(model, nn.Module):
            self.share = Share.whole(model)
        else:
            self.share, self._pipeline, self.split = model.held_share(), model, True
        held = self.share.held
        self._weights = [slot for slot in held if slot.weight is not None]
        self._extras = [slot for slot in held if slot.weight is None]
        self._homes = [
            s.module._buffers if s.attribute in s.module._buffers else s.module._parameters
            for s in self._weights
        ]
        self._attributes = [slot.attribute for slot in self._weights]
        self._buffers = {
            name
            for s in self._weights
            if not isinstance(s.weight, nn.Parameter)
            for name in s.names
        }

    def watched(self) -> Iterable[Any]:
        return map(getitem, self._homes, self._attributes)

    def lasting(self) -> Part:
        for slot, current in zip(self._weights, self.watched(), strict=True):
            slot.weight = current  # It may have been assigned a new parameter.
        return Part(self.kind, {n: e for s in self._weights for n, e in entries_of(s).items()})

    def changing(self) -> Changes:
        return {name: entry for s in self._extras for name, entry in entries_of(s).items()}

    def about(self) -> dict[str, Any]:
        return {"steps": self._pipeline.steps} if self._pipeline else {}

    def needed(self, entries: Iterable[str]) -> Iterable[str]:
        return {name for slot in self.share.held for name in slot.names}.intersection(entries)

    def may_differ(self, entry: str) -> bool:
        return entry in self._buffers  # DDP too gives every rank the first one's statistics.

    def prepare(self, saved: ItemReader) -> Callable[[], None]:
        check_names(self.share.slots, saved)
        load_weights = prepare_slots(self.share.held, saved)

        def load() -> None:
            load_weights()
            if self._pipeline:
                self._pipeline.resume_at(saved.about.get("steps", 0))

        return load


class Trainer(Item):
    """An optimizer."""

    kind = torch_optimizers.KIND

    def __init__(self, optimizer: Optimizer, names: Names, stage: int, split: bool) -> None:
        self.optimizer, self._names, self._stage, self.split = optimizer, names, stage, split
        self._fixed: list[dict[str, Any]] = []
        # Otherwise its `state_dict` may hold anything, and is asked for at each commit.
        self._is_ordinary = type(optimizer).state_dict is Optimizer.state_dict and not (
            optimizer._optimizer_state_dict_pre_hooks or optimizer._optimizer_state_dict_post_hooks
        )

    def watched(self) -> Iterable[Any]:
        optimizer = self.optimizer
        if not self._is_ordinary:
            return [optimizer]
        parameters = (group["params"] for group in optimizer.param_groups)
        return chain(*parameters, *map(dict.values, optimizer.state.values()))

    def lasting(self) -> Part:
        self._fixed = [
            {key: value for key, value in group.items() if _is_fixed(value)}
            for group in self.optimizer.param_groups
        ]
        return optimizer_part(self.optimizer, self._names, self._stage)

    def changing(self) -> Changes:
        entry = f"groups/{self._stage}"
        return {
            (entry, "groups", index, "options", key): entry_of(value, f"{entry}/{index}/{key}")
            for index, fixed in enumerate(self._fixed)
            for key, value in self.optimizer.param_groups[index].items()
            if value is not fixed.get(key, fixed) and key not in torch_optimizers.POSITIONAL
        }

    def needed(self, entries: Iterable[str]) -> Iterable[str]:
        own = {f"state/{name}" for name in self._names.values() if name is not None}
        return [entry for entry in entries if entry in own or entry.startswith("groups/")]

    def prepare(self, saved: ItemReader) -> Callable[[], None]:
        return prepare_optimizer(self.optimizer, self._names, self._stage, saved)


def _is_fixed(value: Any) -> bool:
    return all(map(_is_fixed, value)) if type(value) is tuple else type(value) in _SCALARS


class Accessed(Item):
    """Whatever has a pair of methods that give and take its state."""

    kind = "object"

    def __init__(self, name: str, get: Callable[[], Any], put: Callable[[Any], object]) -> None:
        self._name, self._get, self._put = name, get, put

    def changing(self) -> Changes:
        return {"value": entry_of(self._get(), self._name)}

    def prepare(self, saved: ItemReader) -> Callable[[], None]:
        value = saved.read_verified("value")

        def load() -> None:
            self._put(value)

        return load
