"""The caller's side of a remote module: an `nn.Module` that has no weights of its own."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import Context
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NoReturn, Self

import torch
from torch import nn

from stagewire import rpc
from stagewire.remote_module import host, placement
from stagewire.remote_module.host import Host, Hosted
from stagewire.remote_module.interfaces import methods_of, proxies_of
from stagewire.remote_module.parameters import HasRemoteParameters
from stagewire.rpc import Future, RRef, current
from stagewire.rpc.calls import as_arguments
from stagewire.rpc.placing import toward
from stagewire.transport.gpu.maps import CPU

# On loading, torch shows a module only its own entry of a state dict's metadata. So a handle's
# entry also holds those of all the remote submodules, under this key.
_INNER = "remote_module"
_ASSIGN = "assign_to_params_buffers"
_ATTRIBUTES = "on", "device", "module_rref", "training"

_Interface = type | None


def _refused(name: str, remedy: str) -> Any:
    def refuse(self: object, *args: object, **kwargs: object) -> NoReturn:
        raise ValueError(f"{name}() is not supported by RemoteModule: {remedy}")

    return refuse


def _on_the_owner(name: str) -> Any:
    return _refused(name, f"run it on the owner, with get_module_rref().remote().{name}(...)")


def _only_for_parents(name: str, remedy: str) -> Any:
    """An empty list would hide the mistake. But DDP and others ask each submodule for its own."""
    inherited, refuse = getattr(nn.Module, name), _refused(name, remedy)

    def members(self: nn.Module, *args: Any, **kwargs: Any) -> Iterator[Any]:
        recurse = kwargs.get("recurse", False not in args[:2])
        found: Iterator[Any] = (refuse if recurse else inherited)(self, *args, **kwargs)
        return found

    return members


class RemoteModule(nn.Module, HasRemoteParameters):
    """Makes `module_cls(*args, **kwargs)` at `remote_device`, and stands in for it here.

    `remote_device` is "NAME/DEVICE" or "rank:RANK/DEVICE"; the device defaults to the CPU. Given an
    `interface` class, the handle gets each of its public methods, and an `_async` form of each.
    A handle can be passed to any worker, and the module lives while any of them has one.
    """

    on: str
    device: torch.device
    module_rref: RRef[nn.Module]

    def __init__(
        self,
        remote_device: str,
        module_cls: Callable[..., nn.Module],
        args: Iterable[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        _module_interface_cls: _Interface = None,
        *,
        interface: _Interface = None,
    ) -> None:
        super().__init__()
        worker, device = placement.parse(remote_device)
        if isinstance(module_cls, nn.Module) or not callable(module_cls):
            raise TypeError(
                "module_cls must be a class or function that makes a module, such as nn.Linear, "
                f"not an instance of {type(module_cls).__name__}"
            )
        args = () if args is None else as_arguments(args)
        interface = interface or _module_interface_cls
        recipe = module_cls, args, dict(kwargs or {}), device, _names_in(interface)
        self._attach(
            _untraced(device, rpc.rpc_sync, worker, host.create, recipe), device, interface
        )

    @classmethod
    def init_from_module_rref(
        cls,
        remote_device: str,
        module_rref: RRef[nn.Module],
        _module_interface_cls: _Interface = None,
        *,
        interface: _Interface = None,
    ) -> Self:
        """A handle to a module that exists. It stays where it is; inputs go to the named device."""
        if not isinstance(module_rref, RRef):
            raise TypeError(f"module_rref must be an RRef, not {type(module_rref).__name__}")
        owner = module_rref.owner_name()
        device = placement.device_on(owner, remote_device)
        interface = interface or _module_interface_cls
        hosted = rpc.rpc_sync(owner, host.adopt, (module_rref, device, _names_in(interface)))
        self = cls.__new__(cls)
        nn.Module.__init__(self)
        self._attach(hosted, device, interface)
        return self

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return _call(self._host, self.device, "forward", args, kwargs)

    def forward_async(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        return _call_async(self._host, self.device, "forward", args, kwargs)

    def remote_parameters(self, recurse: bool = True) -> list[RRef[nn.Parameter]]:
        """RRefs to the module's parameters, as `DistributedOptimizer` takes them."""
        rrefs: list[RRef[nn.Parameter]] = self._ask("parameters", recurse)
        return rrefs

    def get_module_rref(self) -> RRef[nn.Module]:
        return self.module_rref

    def train(self, mode: bool = True) -> Self:
        self._ask("change", "train", mode)
        return super().train(mode)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self._ask("change", "requires_grad_", requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._ask("change", "zero_grad", set_to_none)

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        """`fn` runs on the owner."""
        self._ask("change", "apply", fn)
        return self

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        if metadata := getattr(state_dict, "_metadata", None):
            state_dict = OrderedDict(state_dict)
            vars(state_dict)["_metadata"] = {"": {_INNER: dict(metadata)} | metadata.get("", {})}
        return super().load_state_dict(state_dict, strict, assign)

    def extra_repr(self) -> str:
        return f"{self.on}/{self.device}"

    parameters = _only_for_parents("parameters", "use remote_parameters()")
    named_parameters = _only_for_parents("named_parameters", "use remote_parameters()")
    buffers = _only_for_parents("buffers", "state_dict() has copies of them")
    named_buffers = _only_for_parents("named_buffers", "state_dict() has copies of them")
    to, cpu, cuda, xpu, ipu, mtia, to_empty = (
        _refused(name, "remote_device sets the device, and module_cls the dtype")
        for name in ("to", "cpu", "cuda", "xpu", "ipu", "mtia", "to_empty")
    )
    type, float, double, half, bfloat16, share_memory = map(
        _on_the_owner, ("type", "float", "double", "half", "bfloat16", "share_memory")
    )
    add_module, register_buffer, register_parameter = map(
        _on_the_owner, ("add_module", "register_buffer", "register_parameter")
    )

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: value for name, value in state.items() if name not in self._proxies}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._install_interface()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A handle to a copy on the same owner: a target network must not share the weights."""
        twin = memo[id(self)] = self.__class__.__new__(self.__class__)
        vars(twin).update(copy.deepcopy(self.__getstate__(), memo))
        twin._attach(self._ask("duplicate"), self.device, self._interface)
        return twin

    if TYPE_CHECKING:  # an interface's methods

        def __getattr__(self, name: str) -> Any: ...

    def _attach(self, hosted: Hosted, device: torch.device, interface: Any) -> None:
        self._host, self.module_rref, self.training = hosted
        self.on, self.device, self._interface = hosted.host.owner_name(), device, interface
        self._install_interface()

    def _install_interface(self) -> None:
        proxies = {}
        if self._interface:
            # They must not refer to the handle: a cycle would keep the module after its last use.
            sends = (partial(send, self._host, self.device) for send in (_call, _call_async))
            proxies = proxies_of(self._interface, *sends)
        for name in {"forward", "forward_async"} & proxies.keys():
            if getattr(self.__class__, name) is not getattr(RemoteModule, name):
                del proxies[name]  # a subclass has its own
        vars(self).update(proxies, _proxies=frozenset(proxies))

    def _ask(self, method: str, *args: object) -> Any:
        return _untraced(self.device, getattr(self._host.rpc_sync(), method), *args)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        values, metadata = self._ask("save")
        destination.update((prefix + key, value) for key, value in values.items())
        if (all_metadata := getattr(destination, "_metadata", None)) is not None:
            all_metadata.update((prefix + name, entry) for name, entry in metadata.items() if name)
            all_metadata[prefix[:-1]] = metadata.get("", {}) | {_INNER: metadata}

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        lists = missing_keys, unexpected_keys, error_msgs
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state_dict, prefix, local_metadata, strict, *lists)
        values = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        own = {key: value for key, value in local_metadata.items() if key != _ASSIGN}
        # A local model's state has no inner entries here; one with no metadata has none anywhere.
        metadata, complete = own.get(_INNER, {"": own}), _INNER in own or not own
        assign = local_metadata.get(_ASSIGN, False)
        missing, unexpected, errors = self._ask("load", values, metadata, complete, assign)
        missing_keys += (prefix + key for key in missing)
        unexpected_keys += (prefix + key for key in unexpected)
        error_msgs += (f"{prefix[:-1] or 'the module'} on {self.on}: {error}" for error in errors)


def _call(host: RRef[Host], device: torch.device, name: str, args: Any, kwargs: Any) -> Any:
    return _toward(device, host.rpc_sync().run_method, name, torch.is_grad_enabled(), args, kwargs)


def _call_async(
    host: RRef[Host], device: torch.device, name: str, args: Any, kwargs: Any
) -> Future[Any]:
    run = host.rpc_async().run_method
    future: Future[Any] = _toward(device, run, name, torch.is_grad_enabled(), args, kwargs)
    return future


def _toward(device: torch.device, call: Callable[..., Any], *args: object) -> Any:
    """Make a call with the module's own device map."""
    if (target := _ordinal(device)) != CPU:
        current.runtime().placing.activate()
    token = toward.set(target)
    try:
        return call(*args)
    finally:
        toward.reset(token)


@cache
def _ordinal(device: torch.device) -> int:
    return (device.index or 0) if device.type == "cuda" else CPU


def _untraced(device: torch.device, call: Callable[..., Any], *args: object) -> Any:
    """Weights that travel inside an autograd context would arrive as results, not as leaves."""
    return Context().run(_toward, device, call, *args)


def _names_in(interface: _Interface) -> list[str]:
    if interface is None:
        return []
    names = [method.name for method in methods_of(interface)]
    for name in names:
        if name != "forward" and (name in _ATTRIBUTES or hasattr(RemoteModule, name)):
            raise TypeError(f"{interface.__name__}.{name} would hide RemoteModule's own {name}")
        if f"{name}_async" in names:
            raise TypeError(
                f"{interface.__name__}.{name}_async would hide the form of {name} that returns a "
                "future; leave it out, as that form is made for you"
            )
    return names
