"""A parameter or a buffer of the whole model, and where it lives."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Weight:
    names: tuple[str, ...]
    """Every name that it has in the model. The first is the one that `named_parameters` gives."""
    tensor: Tensor
    """The model's own tensor. On a stage that does not hold it, only its shape and dtype remain."""
    chunks: tuple[int, ...]
    """The chunks that use it, in ascending order. More than one means that it is tied."""
    stages: tuple[int, ...]
    """The stages that run those chunks, in ascending order. Each holds one copy."""
    persistent: bool = True
    """False for a buffer that `state_dict` leaves out."""

    @property
    def name(self) -> str:
        return self.names[0]
