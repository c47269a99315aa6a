"""Lets a model run on a few samples, for a check, with as little trace of it as possible."""

import copy
import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from stagewire.locks import signal_safe
from stagewire.pipeline.errors import PipelineError
from stagewire.pipeline.loss import Traits
from stagewire.pipeline.model.hollow import Hollow
from stagewire.pipeline.tensors.changes import evidence, same

_GRAPH_BYTES = 256 << 20

# The compiler's stance is the process's, and ranks may be threads.
_lock = signal_safe(threading.Lock())
_stance = ExitStack()
_rehearsals = 0


@contextmanager
def rehearsing(model: nn.Module, *, with_graph: bool, is_large: bool) -> Iterator[None]:
    """Eval mode. Small persistent buffers and extra state get their values back afterwards.

    A model that is only ever trained may count on having a graph, as to register a hook. Where the
    rehearsal `is_large` beside a micro-batch, that graph keeps only its latest tensors.
    """
    with ExitStack() as undo, torch.set_grad_enabled(with_graph), _uncompiled():
        if with_graph and is_large:
            undo.enter_context(_keeping_the_latest())
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False
            if _has_extra_state_here(module):
                undo.callback(module.set_extra_state, copy.deepcopy(module.get_extra_state()))
            for name, buffer in module._buffers.items():
                is_state = name not in module._non_persistent_buffers_set
                if is_state and buffer is not None and not isinstance(buffer, Hollow):
                    undo.callback(_restore, module, name, buffer, evidence(buffer))
        yield


def traits_of(model: nn.Module) -> Traits:
    norms = (m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm))
    return Traits(
        mixes=any(norm.running_mean is None for norm in norms),
        has_sequences=any(hasattr(module, "batch_first") for module in model.modules()),
    )


def coarsest_epsilon(model: nn.Module, device: torch.device) -> float:
    dtypes = {parameter.dtype for parameter in model.parameters()}
    if torch.is_autocast_enabled(device.type):
        dtypes.add(torch.get_autocast_dtype(device.type))
    if torch.backends.mkldnn.matmul.fp32_precision == "bf16":  # type: ignore[attr-defined]
        dtypes.add(torch.bfloat16)
    return max((torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point), default=0.0)


def _has_extra_state_here(module: nn.Module) -> bool:
    methods = "get_extra_state", "set_extra_state"
    if any(getattr(type(module), name) is getattr(nn.Module, name) for name in methods):
        return False
    return not any(isinstance(t, Hollow) for t in (*module.parameters(), *module.buffers()))


def _restore(module: nn.Module, name: str, buffer: Tensor, was: Tensor | int) -> None:
    now = module._buffers.get(name)
    # One that changed its shape is a cache, whose size the module may have noted elsewhere.
    if isinstance(was, Tensor) and now is not None and now.shape == buffer.shape == was.shape:
        module._buffers[name] = buffer
        if not same(buffer, was):
            buffer.detach().copy_(was)


class _Box:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Tensor | None = tensor.detach()


def _keeping_the_latest() -> saved_tensors_hooks:
    kept: deque[tuple[weakref.ref[_Box], int]] = deque()
    total = 0

    def keep(tensor: Tensor) -> _Box:
        nonlocal total
        box, size = _Box(tensor), tensor.numel() * tensor.element_size()
        kept.append((weakref.ref(box), size))
        total += size
        while total > _GRAPH_BYTES:
            oldest, size = kept.popleft()
            total -= size
            if (alive := oldest()) is not None:
                alive.tensor = None
        return box

    def fetch(box: _Box) -> Tensor:
        if box.tensor is None:
            raise PipelineError(
                "the model takes gradients in its forward pass, and is too large for the first "
                "call's check to keep its graph: declare normalizer=, which skips the check"
            )
        return box.tensor

    return saved_tensors_hooks(keep, fetch)


@contextmanager
def _uncompiled() -> Iterator[None]:
    """Compiling for these sizes would take long, and leave the real code with dynamic shapes."""
    global _rehearsals
    with _lock:
        _rehearsals += 1
        if _rehearsals == 1 and "torch._dynamo" in sys.modules:
            _stance.enter_context(torch.compiler.set_stance("force_eager"))
    try:
        yield
    finally:
        with _lock:
            _rehearsals -= 1
            if not _rehearsals:
                _stance.close()
