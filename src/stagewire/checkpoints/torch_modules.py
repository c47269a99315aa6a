"""A module's `state_dict`, as places that can be saved and loaded one by one.

`state_dict` and `load_state_dict` want the whole model, and no rank of a pipeline has it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from torch import Tensor, nn

from stagewire.checkpoints.errors import CheckpointError, some
from stagewire.checkpoints.tensor_file import Stored, in_parallel
from stagewire.checkpoints.torch_values import ItemReader, entry_of, overwrite
from stagewire.checkpoints.writing import Entry

KIND = "module"


def saved_name(key: str) -> str:
    """Compiling a module renames its weights, but must not make it another model."""
    return ".".join(part for part in key.split(".") if part != "_orig_mod")


@dataclass(eq=False)
class Slot:
    """A parameter, a buffer, or whatever else a module puts in its `state_dict`."""

    keys: list[str]
    """More than one means that it is tied."""
    module: nn.Module
    path: str
    """The module's name."""
    attribute: str
    """Its name within the module."""
    weight: Tensor | None
    """None for extra state."""

    @property
    def names(self) -> list[str]:
        return [saved_name(key) for key in self.keys]

    def value(self) -> Any:
        if self.weight is None:
            return self.module.state_dict(keep_vars=True)[self.attribute]
        # A module may replace its buffer instead of changing it.
        current = self.module._buffers.get(self.attribute)
        return self.weight if current is None else current


def slots_of(model: nn.Module) -> dict[str, Slot]:
    """The slot behind each key of `model.state_dict()`, in that order."""
    homes: dict[int, tuple[nn.Module, str, str]] = {}
    named = {}
    for path, module in model.named_modules():
        for attribute, tensor in chain(module._parameters.items(), module._buffers.items()):
            if tensor is not None:
                homes.setdefault(id(tensor), (module, path, attribute))
                named[f"{path}.{attribute}".removeprefix(".")] = tensor

    slots: dict[str, Slot] = {}
    by_weight: dict[int, Slot] = {}
    for key, value in model.state_dict(keep_vars=True).items():
        weight = value if id(value) in homes else named.get(key)  # A hook may have copied it.
        if weight is None:
            slots[key] = _extra_slot(model, key)
        else:
            slots[key] = by_weight.setdefault(id(weight), Slot([], *homes[id(weight)], weight))
            slots[key].keys.append(key)
    return slots


def _extra_slot(model: nn.Module, key: str) -> Slot:
    """The innermost module whose own `state_dict` yields the key."""
    parts = key.split(".")
    for depth in range(len(parts) - 1, 0, -1):
        path, attribute = ".".join(parts[:depth]), ".".join(parts[depth:])
        try:
            module = model.get_submodule(path)
        except AttributeError:
            continue
        if attribute in module.state_dict(keep_vars=True):
            return Slot([key], module, path, attribute, None)
    return Slot([key], model, "", key, None)


def entries_of(slot: Slot) -> dict[str, Entry]:
    """Each name of a tied weight has an entry, and all refer to one stored tensor."""
    first, *others = slot.names
    entry = entry_of(slot.value(), first)
    return {first: entry} | {name: Entry(entry.value, {}) for name in others}


def check_names(slots: Iterable[Slot], saved: ItemReader) -> None:
    names = dict.fromkeys(name for slot in slots for name in slot.names)
    missing = [name for name in names if name not in saved.entries]
    unexpected = [name for name in saved.entries if name not in names]
    problems = [
        f"{what} {some(found)}"
        for what, found in (("it lacks", missing), ("the model has no", unexpected))
        if found
    ]
    if problems:
        raise CheckpointError(f"{saved.directory} does not fit the model: {'; '.join(problems)}")


def prepare_slots(slots: Sequence[Slot], saved: ItemReader) -> Callable[[], None]:
    """Check that the saved values fit and are whole. The returned call loads them."""
    weights: list[tuple[Tensor, Tensor | Stored]] = []
    extras: dict[nn.Module, dict[str, Any]] = {}
    for slot in slots:
        name = slot.names[0]
        if slot.weight is None:
            extras.setdefault(slot.module, {})[slot.attribute] = saved.read_verified(name)
            continue
        target, value = slot.value(), saved.stored(name) or saved.read_verified(name)
        if problem := next(_misfits(slot, target, value, saved), None):
            raise CheckpointError(f"{saved.directory} does not fit the model: {problem}")
        weights.append((target, value))
    in_parallel(Stored.verify, [value for _, value in weights if isinstance(value, Stored)])

    def load() -> None:
        in_parallel(lambda pair: overwrite(*pair), weights)
        for module, state in extras.items():
            module.load_state_dict(state, strict=False)

    return load


def _misfits(slot: Slot, target: Tensor, value: Any, saved: ItemReader) -> Iterator[str]:
    first, *others = slot.names
    if target.is_meta:
        yield f"the model's {first} is on the meta device, and has no memory to load into"
    if not isinstance(value, Tensor | Stored):
        yield f"its {first} is not a tensor"
    if tuple(value.shape) != tuple(target.shape):
        yield f"its {first} has shape {list(value.shape)}, and the model's {list(target.shape)}"
    if getattr(value, "layout", "torch.strided") not in (target.layout, str(target.layout)):
        yield f"its {first} is not {target.layout}, as the model's is"
    sums = [stored.checksum for stored in saved.tensors(first)]
    for name in others:
        if [stored.checksum for stored in saved.tensors(name)] != sums:
            yield f"its {first} and {name} differ, but the model ties them"
