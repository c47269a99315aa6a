"""Trades time for memory: drops a forward pass's activations, and makes them again for backward.

The first pass builds the ordinary autograd graph, and only the tensors that the graph saved are
dropped. So gradients take the paths that they always would: through any structure, to parameters
whose inputs need none, under `autograd.grad` and to any order. The first node that asks for a
dropped tensor has the pass repeated, which refills them all; autograd then frees them as it goes.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from stagewire.pipeline.changes import version
from stagewire.pipeline.errors import PipelineError
from stagewire.pipeline.modes import Modes
from stagewire.pipeline.nested import take_apart_locally
from stagewire.pipeline.randomness import RandomState
from stagewire.pipeline.snapshot import Arguments, LayerState
from stagewire.pipeline.withheld import is_withheld


class _Thread(threading.local):
    checkpointing = False
    recomputing = False


_thread = _Thread()


def is_checkpointing() -> bool:
    """Whether this thread is in a forward pass that the backward pass will repeat."""
    return _thread.checkpointing


def is_recomputing() -> bool:
    """Whether this thread is repeating a forward pass. A layer should then skip side effects."""
    return _thread.recomputing


def count_checkpointed(mode: str, microbatches: int) -> int:
    """How many of a batch's first micro-batches `mode` recomputes."""
    return {"always": microbatches, "except_last": microbatches - 1, "never": 0}[mode]


def check_mode(mode: object) -> None:
    if mode not in ("always", "except_last", "never"):
        raise ValueError(f"checkpoint must be 'always', 'except_last' or 'never', not {mode!r}")


class Region:
    """Layers that are recomputed together. Made for one batch, in the modes that it runs in."""

    def __init__(self, modules: Sequence[nn.Module], device: torch.device) -> None:
        """`modules` are all whose code will run, inner ones included."""
        self.device = device
        self.modules = modules
        self.modes = Modes.current()
        attributes = (value for module in self.modules for value in vars(module).values())
        self.generators = [value for value in attributes if type(value) is torch.Generator]
        self._lazy = [module for module in self.modules if isinstance(module, LazyModuleMixin)]

    def run(self, function: Callable[..., Any], *arguments: Any) -> tuple[Any, "Checkpoint | None"]:
        """Call `function`. Returns its result, and the checkpoint unless none could be made."""
        # The pass that initialises a layer draws random numbers that a second one would not.
        if self._lazy and any(map(_is_uninitialized, self._lazy)):
            return function(*arguments), None
        checkpoint = Checkpoint(self, function, arguments)
        return checkpoint.run(arguments), checkpoint


class Checkpoint:
    """One pass through a region. The graph keeps it alive for as long as it may be needed."""

    __slots__ = ("_arguments", "_filled", "_function", "_layers", "_random", "_region", "_slots")

    def __init__(
        self, region: Region, function: Callable[..., Any], arguments: tuple[Any, ...]
    ) -> None:
        self._function = function
        self._region = region
        self._arguments = Arguments(arguments)
        self._layers = LayerState(region.modules)
        self._random = RandomState(region.device, region.generators)
        self._slots: list[weakref.ref[_Slot]] = []
        self._filled = True

    def run(self, arguments: tuple[Any, ...]) -> Any:
        repeatable = False
        outer, _thread.checkpointing = _thread.checkpointing, True
        try:
            with saved_tensors_hooks(self._save, _Slot.load):
                result = self._function(*arguments)
            self._layers.settle()
            repeatable = self._arguments.settle()
        finally:
            _thread.checkpointing = outer
            # The slots were full until now for the sake of layers that differentiate in `forward`.
            for reference in self._slots if repeatable else ():
                if (slot := reference()) is not None:
                    slot.tensor = None
        self._filled = not repeatable
        if not self._slots:
            self._recompute_on_backward(result)
        return result

    def recompute(self) -> None:
        """Refill the graph now, if that has not been done yet."""
        if self._filled:
            return
        slots = iter(self._slots)

        def refill(tensor: Tensor) -> Tensor:
            if (reference := next(slots, None)) is None:
                raise _diverged()
            with torch._C.DisableTorchFunction():
                detached = _detached(tensor)
                if (slot := reference()) is not None:
                    slot.refill(tensor, detached)
            return detached

        with ExitStack() as undo:
            # A cached cast of an argument would outlive this micro-batch.
            self._region.modes.enter(undo, cache_casts=False)
            self._random.rewind(undo)
            self._layers.restore(undo)
            arguments = self._arguments.restore()
            undo.callback(setattr, _thread, "recomputing", _thread.recomputing)
            _thread.recomputing = True
            with saved_tensors_hooks(refill, _unchanged):
                self._function(*arguments)
        if next(slots, None) is not None:
            raise _diverged()
        self._filled = True
        del self._arguments, self._function, self._layers, self._random

    def _save(self, tensor: Tensor) -> "_Slot":
        with torch._C.DisableTorchFunction():  # This is no part of the model, for a mode to see.
            slot = _Slot(self, tensor)
        self._slots.append(weakref.ref(slot))
        return slot

    def _recompute_on_backward(self, result: Any) -> None:
        """No node will ask for a tensor, but a layer may count on what `is_checkpointing` said."""
        for tensor in take_apart_locally((result,))[1]:
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(lambda _: self.recompute())


class _Slot:
    """What the graph holds in place of a saved tensor."""

    __slots__ = ("__weakref__", "checkpoint", "form", "tensor", "version")

    def __init__(self, checkpoint: Checkpoint, tensor: Tensor) -> None:
        self.checkpoint = checkpoint
        # Detached, since an output in its own node's slot would never be collected.
        self.tensor: Tensor | None = _detached(tensor)
        self.form = _form(tensor)
        self.version = version(tensor)

    def refill(self, tensor: Tensor, detached: Tensor) -> None:
        if _form(tensor) != self.form:
            raise _diverged()
        # A weight keeps its first version, so that `load` notices an optimizer step in between.
        base = tensor._base
        if type(tensor if base is None else base) is not nn.Parameter:
            self.version = version(tensor)
        self.tensor = detached

    def load(self) -> Tensor:
        self.checkpoint.recompute()
        assert self.tensor is not None
        # Autograd leaves this check to whoever takes over its saved tensors.
        if version(self.tensor) != self.version:
            raise PipelineError(
                f"a tensor of shape {list(self.tensor.shape)} that the backward pass needs was "
                "modified by an inplace operation: clone it first, or step the optimizer later"
            )
        return self.tensor


def _is_uninitialized(module: nn.Module) -> bool:
    return any(map(is_lazy, chain(module.parameters(), module.buffers())))


def _detached(tensor: Tensor) -> Tensor:
    return tensor if is_withheld(tensor) else tensor.detach()


def _form(tensor: Tensor) -> object:
    return tensor.dtype, None if tensor.is_nested else tensor.shape


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


def _diverged() -> PipelineError:
    return PipelineError(
        "the layers did something else when they were recomputed. They may depend only on their "
        "arguments, weights, buffers and torch's random numbers; if not, pass checkpoint='never'."
    )
