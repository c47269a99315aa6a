"""Gives a thread a CPU generator of its own, and replays the random numbers of a piece of work.

torch has one CPU generator for the whole process. Threads that share it get numbers that depend on
timing, so a seed fixes nothing and no saved state can bring a dropout mask back. The rule here is
that a generator has one user: a GPU's belongs to the thread that runs that GPU, and where several
threads run layers, each draws its CPU numbers from a private one.

A dispatch mode could substitute the private generator, but would put Python in front of every
operation. Instead, only the random operations get a kernel, under a dispatch key
that is on only in those threads. Everything else falls through in C++.
"""

import random
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, cast

import numpy as np
import torch

from stagewire.locks import signal_safe
from stagewire.pipeline.errors import PipelineError

# The one mode key that torch leaves empty. CustomRNGKeyId counts as a backend, so turning that on
# would send other operations to their slow generic kernels.
_KEY_NAME = "TESTING_ONLY_GenericMode"
_KEY = cast(torch._C.DispatchKey, torch._C._parse_dispatch_key(_KEY_NAME))
_libraries: list[torch.library.Library] = []  # Kernels last as long as their library.
_registering = signal_safe(threading.Lock())
_lending = signal_safe(threading.RLock())
_REWINDERS = ("torch.utils.checkpoint", "torch._prims.rng_prims")  # Eager, and compiled.
_SIGNS_OF_RANDOMNESS = ("Generator? generator", "aten::rand", "aten::native_dropout(")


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


@contextmanager
def own_random_numbers(device: torch.device) -> Iterator[None]:
    """Let the body reseed this thread's generator and that of `device`, and leave them as found."""
    states = [(generator, generator.get_state()) for generator in _generators(device)]
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)


def derive(*key: int) -> int:
    """A seed that depends on `key` alone. Python hashes tuples of integers alike everywhere."""
    return hash(key) & (2**63 - 1)


def restart_at(seed: int, device: torch.device) -> None:
    """From here on, draw numbers that depend on `seed` alone, and not on the rank or the past."""
    for generator in _generators(device):
        generator.manual_seed(seed)


def current_seed() -> int:
    return (_thread.generator or torch.default_generator).initial_seed()


def _generators(device: torch.device) -> list[torch.Generator]:
    cpu = _thread.generator or torch.default_generator
    return [cpu, torch.cuda.default_generators[device.index]] if device.type == "cuda" else [cpu]


@contextmanager
def own_python_numbers() -> Iterator[None]:
    """Let the body call `seed_python`, and leave those generators as they were."""
    if _thread.generator is not None:
        yield
        return
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def seed_python(seed: int) -> None:
    """Seed `random` and NumPy, unless other threads are running layers and so share them."""
    if _thread.generator is None:
        random.seed(seed)
        np.random.seed(seed & 0xFFFFFFFF)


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
    keys = torch._C.DispatchKey
    for schema in torch._C._jit_get_all_schemas():
        namespace, name = schema.name.split("::")
        if namespace != "aten" or not any(word in str(schema) for word in _SIGNS_OF_RANDOMNESS):
            continue
        operation = getattr(getattr(torch.ops.aten, name), schema.overload_name or "default")
        if not torch._C._dispatch_has_kernel(operation.name()):
            continue
        has_kernel = operation.has_kernel_for_dispatch_key
        names = [argument.name for argument in schema.arguments]
        if "generator" in names and has_kernel(keys.CPU):
            kernel = partial(_draw, operation, names.index("generator"))
        elif not has_kernel(keys.CompositeImplicitAutograd):  # Those are taken apart early enough.
            kernel = partial(_draw, operation, None)
        else:
            continue
        aten.impl(operation, kernel, _KEY_NAME, with_keyset=True)
    _libraries.extend([others, aten])


def _draw(operation: Any, place: int | None, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run a random operation. Without a `place` for a generator, it calls one that has it."""
    keys = keys.remove(_KEY)
    # Autograd's threads inherit the dispatch key, but not the generator.
    if (private := _thread.generator) is None:
        return operation.redispatch(keys, *args, **kwargs)
    on_cpu = keys.has(torch._C.DispatchKey.CPU)
    if keys.has(torch._C.DispatchKey.Python):
        if on_cpu:
            _refuse_torch_checkpoint()
        # Below a dispatch mode or a tensor subclass, both of which the compiler uses, the key is
        # off and a generator might end up in a graph. Lend the process's the private state instead.
        with _lending, torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_KEY)):
            shared = torch.default_generator.get_state()
            torch.default_generator.set_state(private.get_state())
            try:
                return operation.redispatch(keys, *args, **kwargs)
            finally:
                private.set_state(torch.default_generator.get_state())
                torch.default_generator.set_state(shared)
    if place is not None and on_cpu:
        if place < len(args) and args[place] is None:
            _refuse_torch_checkpoint()
            args = (*args[:place], private, *args[place + 1 :])
        elif place >= len(args) and kwargs.get("generator") is None:
            _refuse_torch_checkpoint()
            kwargs["generator"] = private
    return operation.redispatch(keys, *args, **kwargs)


def _refuse_torch_checkpoint() -> None:
    """It would rewind the process's generator, and so recompute with other numbers."""
    frame = sys._getframe().f_back
    while frame is not None:
        if frame.f_globals.get("__name__") in _REWINDERS:
            raise PipelineError(
                "torch.utils.checkpoint cannot replay CPU random numbers while stages run on "
                "several threads: remove it, and use the pipeline's checkpoint argument"
            )
        frame = frame.f_back
