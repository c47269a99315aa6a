"""Gives a thread a CPU generator of its own, and replays the random numbers of a piece of work.

torch has one CPU generator for the whole process. Threads that share it get numbers that depend on
timing, so a seed fixes nothing and no saved state can bring a dropout mask back. The rule here is
that a generator has one user: a GPU's belongs to the thread that runs that GPU, and where several
threads run layers, each draws its CPU numbers from a private one.

A dispatch mode could substitute the private generator, but would put Python in front of every
operation. Instead, only the operations that take a generator get a kernel, under a dispatch key
that is on only in those threads. Everything else falls through in C++.
"""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, cast

import torch

from stagewire.pipeline.errors import PipelineError

# The one mode key that torch leaves empty. CustomRNGKeyId counts as a backend, so turning that on
# would send other operations to their slow generic kernels.
_KEY_NAME = "TESTING_ONLY_GenericMode"
_KEY = cast(torch._C.DispatchKey, torch._C._parse_dispatch_key(_KEY_NAME))
_libraries: list[torch.library.Library] = []  # Kernels last as long as their library.
_registering = threading.Lock()


class _Thread(threading.local):
    generator: torch.Generator | None = None


_thread = _Thread()


@contextmanager
def drawing_from(generator: torch.Generator) -> Iterator[None]:
    """Make `generator` this thread's default for the CPU."""
    with _registering:
        if not _libraries:
            _register_kernels()
    previous, _thread.generator = _thread.generator, generator
    try:
        with torch._C._IncludeDispatchKeyGuard(_KEY):
            yield
    finally:
        _thread.generator = previous


class RandomState:
    """Where this thread's generators stand: the CPU's, that of `device`, and any `others`."""

    __slots__ = ("_private", "_states")

    def __init__(self, device: torch.device, others: Iterable[torch.Generator]) -> None:
        private = _thread.generator
        self._private = None if private is None else private.get_state()
        shared = [torch.default_generator, *others] if private is None else [*others]
        if device.type == "cuda":
            shared.append(torch.cuda.default_generators[device.index])
        self._states = [(generator, generator.get_state()) for generator in shared]

    def rewind(self, undo: ExitStack) -> None:
        """Draw the same numbers again until `undo` closes, then go on as if none had been drawn."""
        if self._private is not None:
            undo.enter_context(drawing_from(torch.Generator().set_state(self._private)))
        for generator, state in self._states:
            undo.callback(generator.set_state, generator.get_state())
            generator.set_state(state)


def _register_kernels() -> None:
    library: Any = torch.library.Library
    others, aten = library("_", "IMPL"), library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, _KEY_NAME)
    for schema in torch._C._jit_get_all_schemas():
        if not schema.name.startswith("aten::") or "Generator? generator" not in str(schema):
            continue
        overloads = getattr(torch.ops.aten, schema.name.removeprefix("aten::"))
        operation = getattr(overloads, schema.overload_name or "default")
        # The rest, such as `rand` and `dropout`, are written in terms of these.
        if torch._C._dispatch_has_kernel(
            operation.name()
        ) and operation.has_kernel_for_dispatch_key(torch._C.DispatchKey.CPU):
            names = [argument.name for argument in schema.arguments]
            kernel = partial(_draw, operation, names.index("generator"))
            aten.impl(operation, kernel, _KEY_NAME)
    _libraries.extend([others, aten])


def _draw(operation: Callable[..., Any], place: int, /, *args: Any, **kwargs: Any) -> Any:
    given = args[place] if place < len(args) else kwargs.get("generator")
    tensor = next(arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Tensor))
    private = _thread.generator  # Autograd's threads inherit the dispatch key, but not this.
    # The compiler traces with stand-in tensors, and must not build one generator into its graph.
    real = not torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
    if given is None and private is not None and tensor.is_cpu and real:
        _refuse_torch_checkpoint()
        if place < len(args):
            args = (*args[:place], private, *args[place + 1 :])
        else:
            kwargs["generator"] = private
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_KEY)):
        return operation(*args, **kwargs)


def _refuse_torch_checkpoint() -> None:
    """It would rewind the process's generator, and so recompute with other numbers."""
    frame = sys._getframe().f_back
    while frame is not None:
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            raise PipelineError(
                "torch.utils.checkpoint cannot replay CPU random numbers while stages run on "
                "several threads: remove it, and use the pipeline's checkpoint argument"
            )
        frame = frame.f_back
