"""Gets between a model's own `forward` and what it calls, for the length of one call."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

Function = Callable[..., Any]
Handler = Callable[[Any, Function, tuple[Any, ...], dict[str, Any]], Any]
"""Is given what was called, the function that would have run, and the arguments."""


@contextmanager
def intercepting_layers(layers: Iterable[nn.Module], handler: Handler) -> Iterator[None]:
    """Route each call of one of `layers`, with its hooks, through `handler`."""

    def intercept(layer: nn.Module, run: Function, /, *args: Any, **kwargs: Any) -> Any:
        return handler(layer, run, args, kwargs)

    # This is where `Module.compile` puts the call that it has compiled.
    before = {layer: layer._compiled_call_impl for layer in layers}
    try:
        for layer, compiled in before.items():
            run = compiled or layer._call_impl
            vars(layer)["_compiled_call_impl"] = partial(intercept, layer, run)
        yield
    finally:
        for layer, compiled in before.items():
            vars(layer)["_compiled_call_impl"] = compiled


class _Thread(threading.local):
    handler: Handler | None = None


_thread = _Thread()
_ENTRY: Any = torch.autograd.function._SingleLevelFunction


def _apply(cls: type, /, *args: Any, **kwargs: Any) -> Any:
    run = super(_ENTRY, cls).apply
    handler = _thread.handler
    return run(*args, **kwargs) if handler is None else handler(cls, run, args, kwargs)


@contextmanager
def intercepting_functions(handler: Handler) -> Iterator[None]:
    """Route this thread's calls of `autograd.Function`s, which no mode sees, through `handler`."""
    if "apply" not in vars(_ENTRY):
        # Below `Function.apply`, which programs bind to names of their own when they are imported.
        _ENTRY.apply = classmethod(_apply)
    outer, _thread.handler = _thread.handler, handler
    try:
        yield
    finally:
        _thread.handler = outer


def active_modes() -> list[TorchFunctionMode]:
    return _get_current_function_mode_stack()  # type: ignore[no-untyped-call,no-any-return]


def set_modes(modes: list[TorchFunctionMode]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def checkpoint_region() -> object:
    """An object that stands for the call of `torch.utils.checkpoint` under way, if there is one."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    is_torchs = hooks and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"
    return hooks[0] if is_torchs else None


def hooks_of(module: nn.Module) -> list[tuple[dict[int, Any], int]]:
    """Where each forward hook and pre-hook is, but for torch's own, which only compute weights."""
    return [
        (hooks, key)
        for hooks in (module._forward_pre_hooks, module._forward_hooks)
        for key, hook in hooks.items()
        if not type(hook).__module__.startswith("torch.nn.utils")
    ]
