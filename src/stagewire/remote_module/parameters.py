"""Lists the parameters of a model whose parts live on several workers."""

from abc import ABC, abstractmethod

from torch import nn

from stagewire.rpc import RRef


class HasRemoteParameters(ABC):
    @abstractmethod
    def remote_parameters(self, recurse: bool = True) -> list[RRef[nn.Parameter]]: ...


def parameter_rrefs(model: nn.Module) -> list[RRef[nn.Parameter]]:
    """RRefs to `model`'s own parameters and to those of every `RemoteModule` inside it.

    They come in the order that `parameters()` would have if all were local.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    rrefs: list[RRef[nn.Parameter]] = []
    seen: set[nn.Parameter] = set()
    for module in model.modules():
        if isinstance(module, HasRemoteParameters):
            rrefs += module.remote_parameters()
        for parameter in module.parameters(recurse=False):
            if parameter not in seen:
                seen.add(parameter)
                rrefs.append(RRef(parameter))
    return rrefs
