"""Matches a file's tensors to the model's weights, and tells a new task from a wrong file.

Fine-tuning swaps heads, so each side may have modules that the other lacks. A difference inside the
body that they share, such as a block or a bias more or less, means another model's file.
"""

import re
from collections.abc import Iterator, Set
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stagewire.checkpoints import CheckpointError
from stagewire.checkpoints.errors import some
from stagewire.checkpoints.tensor_file import Stored, in_parallel
from stagewire.checkpoints.torch_modules import Slot, saved_name, slots_of
from stagewire.checkpoints.torch_values import read_tensor
from stagewire.pipeline.storage.sources import adapters, huggingface
from stagewire.pipeline.storage.sources.files import Recipe, SavedWeights


@dataclass(frozen=True)
class Fit:
    saved: SavedWeights
    recipes: dict[Slot, list[Recipe]]
    """A tied weight may have been saved under several of its names."""
    new: list[str]
    unused: list[str]

    def verify(self, held: Set[int]) -> None:
        """Check the data of the weights with these `id`s, and of all extra state."""
        mine = {s: r for s, r in self.recipes.items() if s.weight is None or id(s.weight) in held}
        in_parallel(Stored.verify, {i for r in chain(*mine.values()) for i in r.inputs})
        for first, *others in mine.values():
            for other in others:
                if other.inputs != first.inputs and not torch.equal(_read(first), _read(other)):
                    how = f"its {first.name} and {other.name} differ, but the model ties them"
                    raise _misfit(self.saved, how)

    def load_extra_state(self) -> None:
        for slot, [recipe, *_] in self.recipes.items():
            if slot.weight is None:
                slot.module.load_state_dict({slot.attribute: _read(recipe)}, strict=False)


class _Reading(NamedTuple):
    """One guess at which module the file was saved from."""

    module: Any
    slots: dict[str, list[Slot]]
    """By the names that they have in that module."""
    recipes: dict[str, Recipe]

    def matches(self) -> dict[Slot, list[Recipe]]:
        found: dict[Slot, list[Recipe]] = {}
        for name, slots in self.slots.items():
            for slot in slots if name in self.recipes else ():
                found.setdefault(slot, []).append(self.recipes[name])
        return found


def fit(model: nn.Module, saved: SavedWeights) -> Fit:
    """The same on every rank, since it reads no data."""
    slots = list(dict.fromkeys(slots_of(model).values()))
    reading = max(_readings(model, slots, saved), key=lambda reading: len(reading.matches()))
    recipes = reading.matches()
    if not recipes:
        ours = some(slot.names[0] for slot in slots)
        raise _misfit(saved, f"it has {some(saved.recipes)}, and the model has {ours}")
    for slot, found in recipes.items():
        for recipe in found:
            _check_alike(slot, recipe, saved)

    optional = _optional(model, slots)
    missing = [slot for slot in slots if slot not in recipes and slot not in optional]
    heads = _heads(model, slots, recipes.keys())
    if lacking := [slot.names[0] for slot in missing if slot not in heads]:
        raise _misfit(saved, f"it lacks {some(lacking)}")
    unused = list(_unused(reading))
    if surplus := [reading.recipes[name].name for name in _in_body(reading, unused)]:
        raise _misfit(saved, f"the model has no {some(surplus)}")
    new = [slot.names[0] for slot in missing]
    return Fit(saved, recipes, new, [reading.recipes[name].name for name in unused])


def _readings(model: nn.Module, slots: list[Slot], saved: SavedWeights) -> Iterator[_Reading]:
    """The file may be of the whole model, or of a transformers or PEFT base model inside it."""
    saved = saved._replace(recipes={saved_name(n): r for n, r in saved.recipes.items()})
    bases = {adapters.base_of(module) for module in model.modules()}
    outer: list[str] = []
    for path, module in model.named_modules():
        prefix = f"{saved_name(path)}.".removeprefix(".")
        pretrained = huggingface.is_pretrained(module)
        if pretrained and prefix.startswith(tuple(outer)):
            continue
        if pretrained or module in bases or module is model:
            names: dict[str, list[Slot]] = {}
            for slot, name in ((s, n) for s in slots for n in s.names if n.startswith(prefix)):
                names.setdefault(adapters.unwrapped(name.removeprefix(prefix)), []).append(slot)
            if pretrained:
                outer.append(prefix)
                yield _Reading(module, names, huggingface.translate(module, saved, names))
            else:
                yield _Reading(module, names, saved.recipes)
    exact = {name: [slot] for slot in slots for name in slot.names}
    yield _Reading(model, exact, saved.recipes)
    # As DistributedDataParallel saves them.
    yield _Reading(model, exact, {n.removeprefix("module."): r for n, r in saved.recipes.items()})


def _check_alike(slot: Slot, recipe: Recipe, saved: SavedWeights) -> None:
    if (weight := slot.weight) is None:
        return
    if recipe.shape is not None and recipe.shape != tuple(weight.shape):
        shapes = f"shape {list(recipe.shape)}, and the model's {list(weight.shape)}"
        raise _misfit(saved, f"its {recipe.name} has {shapes}")
    # A cast between floats is a choice of precision. Integers in their place are quantised.
    differs = recipe.dtype and recipe.dtype.is_floating_point != weight.is_floating_point()
    if differs and isinstance(weight, nn.Parameter):
        raise _misfit(saved, f"its {recipe.name} is {recipe.dtype}, and the model's {weight.dtype}")


def _optional(model: nn.Module, slots: list[Slot]) -> set[Slot]:
    """What a file of the right model may lack without remark."""
    added = adapters.added_weights(model)
    optional = {s for s in slots if id(s.weight) in added or s.attribute == "num_batches_tracked"}
    for module in filter(huggingface.is_pretrained, model.modules()):
        inside = set(module.modules())
        optional |= {
            slot
            for slot in slots
            if slot.module in inside and huggingface.may_lack(module, slot.names[0])
        }
    return optional


def _heads(model: nn.Module, slots: list[Slot], loaded: Set[Slot]) -> set[Slot]:
    """Those of the missing that may be new: whole modules, outside the body, and not blocks."""
    begun = {slot.module for slot in loaded}
    patterns = {_pattern(name) for slot in loaded for name in slot.names}
    heads = {s for s in slots if s.module not in begun and _pattern(s.names[0]) not in patterns}

    pretrained: list[Any] = list(filter(huggingface.is_pretrained, model.modules()))
    for body in [module.base_model for module in pretrained] or [model]:
        inside = set(body.modules())
        members = [slot for slot in slots if slot.module in inside]
        last = max((i for i, slot in enumerate(members) if slot in loaded), default=len(members))
        heads -= set(members[:last])
        if pretrained:  # Only such things as a pooler may follow, and no further stack.
            lists = (module for module in inside if isinstance(module, nn.ModuleList))
            stacked = {module for stack in lists for module in stack.modules()}
            heads -= {slot for slot in members if slot.module in stacked}
    return heads | {slot for slot in slots if slot.weight is None}


def _unused(reading: _Reading) -> Iterator[str]:
    buffers = {name for name, _ in reading.module.named_buffers(remove_duplicate=False)}
    pretrained = huggingface.is_pretrained(reading.module)
    for name in reading.recipes:
        if name in reading.slots or not buffers.isdisjoint(_spellings(reading, name)):
            continue
        if not pretrained or not huggingface.may_drop(reading.module, name):
            yield name


def _in_body(reading: _Reading, unused: list[str]) -> Iterator[str]:
    """Those that belong to a layer that the model has, or to a block of one of its stacks."""
    leaves = {
        name.rpartition(".")[0]
        for name, slots in reading.slots.items()
        if not slots[0].module._modules
    }
    patterns = {_pattern(name) for name in reading.slots}
    stacks = {pattern.partition("#")[0] for pattern in patterns if "#" in pattern}
    for name in unused:
        for spelling in _spellings(reading, name):
            pattern, (owner, _, attribute) = _pattern(spelling), spelling.rpartition(".")
            # Blocks once saved their masks too, so only a weight proves another architecture.
            stacked = attribute == "weight" and pattern.partition("#")[0] in stacks
            if stacked or pattern in patterns or owner in leaves:
                yield name
                break


def _spellings(reading: _Reading, name: str) -> tuple[str, ...]:
    if not huggingface.is_pretrained(reading.module):
        return (name,)
    prefix = f"{reading.module.base_model_prefix}."
    return name, prefix + name, name.removeprefix(prefix)


def _pattern(name: str) -> str:
    """The same for a weight in every block of a stack."""
    return re.sub(r"(?<![^.])\d+(?=\.)", "#", name)


def _read(recipe: Recipe) -> Any:
    value: Tensor | Stored = recipe.value()
    return read_tensor(value) if isinstance(value, Stored) else value


def _misfit(saved: SavedWeights, how: str) -> CheckpointError:
    return CheckpointError(f"{saved.path} does not fit the model: {how}")
