"""What is particular to PEFT: its wrappers rename the base model's weights, and add their own.

PEFT is no dependency. A model can have its wrappers only if the user has imported it.
"""

import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

from torch import nn

_WRAPPING = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")


def _is(module: nn.Module, library: str, name: str) -> bool:
    return isinstance(module, getattr(sys.modules.get(library), name, ()))


def base_of(module: Any) -> nn.Module | None:
    """The user's model, if `module` is the `PeftModel` around it."""
    return module.get_base_model() if _is(module, "peft.peft_model", "PeftModel") else None


def wrapped_child(module: nn.Module) -> str | None:
    """If `module` is a wrapper, the one child that belongs to the base model."""
    if _is(module, "peft.tuners.tuners_utils", "BaseTunerLayer"):
        return "base_layer"
    if _is(module, "peft.utils.other", "AuxiliaryTrainingWrapper"):
        return "original_module"
    return None


def unwrapped(name: str) -> str:
    """The name that a weight had before PEFT wrapped its module or copied it for training."""
    return _WRAPPING.sub("", name)


def added_weights(model: nn.Module) -> set[int]:
    """The `id` of each weight that only an adapter has."""
    added = set()
    for module in model.modules():
        if (child := wrapped_child(module)) is not None:
            for name, tensor in chain(module.named_parameters(), module.named_buffers()):
                if name.partition(".")[0] not in (child, "modules_to_save"):
                    added.add(id(tensor))
    return added


def initialisers(model: nn.Module) -> Iterator[tuple[str, nn.Module, Callable[[], None]]]:
    """Other tuners, and LoRA variants that start from the base weights, are left uninitialised."""
    configs: dict[str, Any] = {}
    for path, module in model.named_modules():
        configs |= vars(module).get("peft_config", {})
        if _is(module, "peft.tuners.lora.layer", "LoraLayer"):
            yield path, module, partial(_start_lora, module, dict(configs))
        elif _is(module, "peft.utils.other", "ModulesToSaveWrapper"):
            yield path, module, partial(_copy_original, module)


def _start_lora(layer: Any, configs: dict[str, Any]) -> None:
    for adapter in chain(layer.lora_A, layer.lora_embedding_A):
        method = configs[adapter].init_lora_weights
        if method is False and adapter in layer.lora_A:
            layer.lora_A[adapter].reset_parameters()
            layer.lora_B[adapter].reset_parameters()
        elif str(method).lower() in ("true", "gaussian"):
            layer.reset_lora_parameters(adapter, method)


def _copy_original(wrapper: Any) -> None:
    original = wrapper.original_module.state_dict(keep_vars=True)
    for copy in wrapper.modules_to_save.values():
        for name, tensor in copy.state_dict(keep_vars=True).items():
            tensor.copy_(original[name])
