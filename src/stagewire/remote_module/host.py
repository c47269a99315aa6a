"""The owner's side of a remote module: runs what the handles ask for, on the module's device."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterable
from types import CoroutineType
from typing import Any, NamedTuple

import torch
from torch import nn

from stagewire.remote_module.moving import move
from stagewire.remote_module.parameters import parameter_rrefs
from stagewire.rpc import Future, RRef
from stagewire.rpc.functions import answers_later, value_of

_CPU = torch.device("cpu")

Metadata = dict[str, dict[str, Any]]
"""What torch keeps beside a state dict: by submodule, the version of its format."""


class Hosted(NamedTuple):
    """What a handle needs."""

    host: RRef["Host"]
    module: RRef[nn.Module]
    training: bool


def create(
    module_cls: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    device: torch.device,
    methods: list[str],
) -> Hosted:
    module = module_cls(*args, **kwargs)
    _check(module, "module_cls must make", methods)
    return _host(RRef(module.to(device)), device)


def adopt(rref: RRef[nn.Module], device: torch.device, methods: list[str]) -> Hosted:
    _check(rref.local_value(), "module_rref must refer to", methods)
    return _host(rref, device)


def _check(module: object, demand: str, methods: Iterable[str]) -> None:
    kind = type(module).__name__
    if not isinstance(module, nn.Module):
        raise ValueError(f"{demand} an nn.Module, not {kind}")
    if missing := [name for name in methods if not callable(getattr(module, name, None))]:
        raise TypeError(f"{kind} lacks these methods of the interface: {', '.join(missing)}")


def _host(rref: RRef[nn.Module], device: torch.device) -> Hosted:
    module = rref.local_value()
    return Hosted(RRef(Host(module, device)), rref, module.training)


class Host:
    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self._module, self._device = module, device
        self._on_cpu = device.type == "cpu"
        # From a GPU, the reply's device map takes results to the caller's device.
        self._results_to = None if device.type == "cuda" else _CPU

    def run_method(self, name: str, grad: bool, args: Any, kwargs: Any) -> Any:
        """`grad` is the caller's mode. Under its `no_grad`, no gradient may reach the module."""
        if not grad and torch.is_grad_enabled():
            with torch.no_grad():
                return self.run_method(name, grad, args, kwargs)
        if not self._on_cpu:
            args, kwargs = move((args, kwargs), self._device)
        method = getattr(self._module, name)
        # Calling the module itself runs its hooks, on which lazy and pruned modules depend.
        result = (self._module if name == "forward" else method)(*args, **kwargs)
        if type(result) is CoroutineType or answers_later(method):
            return self._finish(result, grad)
        return result if self._on_cpu or not self._results_to else move(result, _CPU)

    async def _finish(self, pending: Any, grad: bool) -> Any:
        if type(pending) is CoroutineType:
            result = await pending
        else:
            # torch's futures cannot be awaited.
            done: Future[None] = Future()
            pending.add_done_callback(lambda _: done.set_result(None))
            await done
            result = value_of(pending)
        # Grad mode belongs to a thread, so it did not cover the work that came later.
        return move(result, self._results_to, detach=not grad)

    def change(self, name: str, *args: object) -> None:
        """For methods such as `train`, which return the module; that must not travel."""
        getattr(self._module, name)(*args)

    def parameters(self, recurse: bool) -> list[RRef[nn.Parameter]]:
        if recurse:
            return parameter_rrefs(self._module)
        return [RRef(parameter) for parameter in self._module.parameters(recurse=False)]

    def duplicate(self) -> Hosted:
        return _host(RRef(copy.deepcopy(self._module)), self._device)

    def save(self) -> tuple[dict[str, Any], Metadata]:
        state = self._module.state_dict()
        return move(dict(state), _CPU), dict(getattr(state, "_metadata", {}))

    def load(
        self, values: dict[str, Any], metadata: Metadata, complete: bool, assign: bool
    ) -> tuple[list[str], list[str], list[str]]:
        """Returns the missing keys, the unexpected keys and the errors."""
        if not complete:
            # Modules take a state with no version for their oldest format, which is least likely.
            modules = self._module.named_modules(remove_duplicate=False)
            metadata = {name: {"version": module._version} for name, module in modules} | metadata
        state: Any = OrderedDict(move(values, self._device) if assign else values)
        state._metadata = metadata
        try:
            missing, unexpected = self._module.load_state_dict(state, strict=False, assign=assign)
        except RuntimeError as error:
            return [], [], [str(error)]
        return missing, unexpected, []
