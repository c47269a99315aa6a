"""One rank's share of a model: all that must be known of it to save and restore it by name."""

from dataclasses import dataclass
from typing import Self

from torch import nn

from stagewire.checkpoints.torch_modules import Slot, saved_name, slots_of
from stagewire.checkpoints.torch_optimizers import Names
from stagewire.checkpoints.torch_reshaped import Reshaped


@dataclass(frozen=True)
class Share:
    #: The whole model's.
    slots: list[Slot]
    #: Those that this rank has a value for.
    held: list[Slot]
    names: Names
    stage: int
    reshaped: Reshaped

    @classmethod
    def whole(cls, model: nn.Module, reshaped: Reshaped | None = None) -> Self:
        """`reshaped` is that of an earlier share, which knows the model as it was built."""
        slots = list(dict.fromkeys(slots_of(model).values()))
        names = {id(parameter): saved_name(name) for name, parameter in model.named_parameters()}
        names |= {id(slot.weight): slot.names[0] for slot in slots if id(slot.weight) in names}
        return cls(slots, slots, names, 0, reshaped or Reshaped(model))
