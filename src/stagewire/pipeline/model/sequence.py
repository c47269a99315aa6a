"""Whether a model is only a row of layers, so that running them apart changes nothing."""

from collections.abc import Iterable

from torch import nn


def is_plain_sequence(module: nn.Module) -> bool:
    """Whether calling `module` is nothing more than calling its children in turn."""
    return (
        isinstance(module, nn.Sequential)
        and getattr(module.forward, "__func__", None) is nn.Sequential.forward
        and type(module).__call__ is nn.Sequential.__call__
        and not (module._forward_hooks or module._forward_pre_hooks)
        and not (module._backward_hooks or module._backward_pre_hooks)
        and not (module._parameters or module._buffers)
    )


def children_of(module: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """The children by name, even one that appears twice. Refuses a model that is more than them."""
    if not is_plain_sequence(module):
        raise TypeError(
            f"cannot split a {type(module).__name__}: the model must be an nn.Sequential with no "
            "forward method, hooks or weights of its own. Move those into one of its layers."
        )
    children = {}
    for name, child in module._modules.items():
        if child is None:
            raise TypeError(f"layer {prefix}{name} is None: use nn.Identity for an empty layer")
        children[name] = child
    return children


def modules_in(layers: Iterable[nn.Module]) -> list[nn.Module]:
    """The layers and all that is inside them, each once."""
    return list(dict.fromkeys(module for layer in layers for module in layer.modules()))
