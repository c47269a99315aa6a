"""Follows persistent buffers that were filled, resized or emptied after the model was built.

Only the stage that runs a buffer's module sees that happen. A checkpoint lists such buffers, so
that a new model takes them in whatever shape they have, while any other misfit is still refused.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn

from stagewire.checkpoints.errors import CheckpointError
from stagewire.checkpoints.torch_modules import Slot, saved_name, slots_of
from stagewire.checkpoints.torch_values import ItemReader


class Place(NamedTuple):
    path: str
    attribute: str

    @property
    def name(self) -> str:
        return saved_name(f"{self.path}.{self.attribute}".removeprefix("."))


class Reshaped:
    """`keeps` says whether this rank keeps the buffer at a place."""

    def __init__(self, model: nn.Module, keeps: Callable[[Place], bool] = lambda _: True) -> None:
        self.model, self._keeps = model, keeps
        self._built = self._shapes()

    def find(self) -> dict[Place, bool]:
        """This rank's that are no longer as they were built, and whether each has a value."""
        now = self._shapes()
        return {
            place: now.get(place) is not None
            for place in self._built | now
            if now.get(place) != self._built.get(place) and self._keeps(place)
        }

    def as_saved(self, found: Mapping[Place, bool], saved: ItemReader) -> dict[Place, bool]:
        """Those that the checkpoint lists or that were `found`, and whether it has a value."""
        modules = {saved_name(path): (path, m) for path, m in self.model.named_modules()}
        places = list(found)
        for name in saved.about.get("reshaped", ()):
            prefix, _, attribute = name.rpartition(".")
            path, module = modules.get(prefix, ("", None))
            if module is None or attribute in module._non_persistent_buffers_set:
                continue
            if attribute in module._buffers or not hasattr(module, attribute):
                places.append(Place(path, attribute))
        return {place: place.name in saved.entries for place in places}

    def slots(self, places: Mapping[Place, bool]) -> dict[str, Slot]:
        """The model's slots, if the buffers at `places` had a value just where that says so."""
        with ExitStack() as undo, torch._C.DisableTorchFunctionSubclass():
            for (path, attribute), has_value in places.items():
                attributes = vars(self.model.get_submodule(path))
                buffers = attributes["_buffers"]
                undo.callback(attributes.__setitem__, "_buffers", buffers)
                if (buffers.get(attribute) is not None) != has_value:
                    stand_in = torch.empty(0) if has_value else None
                    attributes["_buffers"] = buffers | {attribute: stand_in}
            return slots_of(self.model)

    def prepare(self, places: Mapping[Place, bool], saved: ItemReader) -> Callable[[], None]:
        """Read this stage's. The returned call puts them in place."""
        values = {
            place: saved.read_verified(place.name) if has_value else None
            for place, has_value in places.items()
            if self._keeps(place)
        }
        for place, value in values.items():
            if not isinstance(value, Tensor | None):
                raise CheckpointError(f"{place.name} of {saved.directory} is not a tensor")

        def load() -> None:
            for (path, attribute), value in values.items():
                module = self.model.get_submodule(path)
                beside = chain(module.buffers(), module.parameters(), self.model.parameters())
                device = next((tensor.device for tensor in beside), None)
                module._buffers[attribute] = None if value is None else value.to(device)

        return load

    def _shapes(self) -> dict[Place, torch.Size | None]:
        return {
            Place(path, attribute): None if buffer is None else buffer.shape
            for path, module in self.model.named_modules()
            for attribute, buffer in module._buffers.items()
            if attribute not in module._non_persistent_buffers_set
        }
