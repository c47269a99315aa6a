"""The kinds of thing that `State` tracks, each as named entries that can be saved and restored.

A commit must cost little more than its bytes, so an item tells apart the entries that stay the same
for as long as it has the same tensors, and the few that must be described anew each time.
"""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

from torch.optim import Optimizer

from stagewire.checkpoints import Entry, Part, torch_optimizers
from stagewire.checkpoints.torch_optimizers import Names, optimizer_part, prepare_optimizer
from stagewire.checkpoints.torch_values import ItemReader, entry_of

#: By an entry's name, or by that name and a path to a member of its value.
Changes = dict[Any, Entry]

_SCALARS = frozenset({type(None), bool, int, float, str})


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
