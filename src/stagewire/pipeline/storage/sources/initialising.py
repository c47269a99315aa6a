"""Runs a meta model's own initialisers for some of its weights, with one result under any split.

An initialiser may reach any weight below its module, whoever holds it. So it never sees the model's
tensors: each is exchanged, as it enters a torch function, for the real tensor that is being made,
or else for a scratch one that is dropped when the next comes. The initialiser then does exactly the
same on every rank, drawing from a generator seeded by its module's name.
"""

import hashlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stagewire.checkpoints import CheckpointError
from stagewire.checkpoints.errors import some
from stagewire.checkpoints.torch_modules import saved_name
from stagewire.pipeline.devices.randomness import drawing_from
from stagewire.pipeline.storage.sources import adapters, huggingface

# Of each row, a constructor is taken to call the first that its class has.
_METHODS = (
    ("reset_parameters", "_reset_parameters"),
    ("init_weights", "initialize_weights", "_initialize_weights", "_init_weights"),
)
_UNSET = 0xA5


class _Initialiser(NamedTuple):
    path: str
    module: nn.Module
    label: str
    run: Callable[[], object]


def initialise(model: nn.Module, wanted: Sequence[Tensor], seed: int) -> list[Tensor]:
    """Values on the CPU for the `wanted` weights, which are not changed themselves."""
    names = {id(t): name for name, t in chain(model.named_parameters(), model.named_buffers())}
    values = {id(tensor): _unset(tensor) for tensor in wanted}
    # A tied weight belongs to the module that names it first, and to those above that one.
    below: dict[str, set[int]] = {}
    for name in chain(_loose_tensors(model), (names[key] for key in values)):
        for path in _ancestors(name):
            below.setdefault(path, set())
    for key in values:
        for path in _ancestors(names[key]):
            below[path].add(key)

    for path, module, label, run in _initialisers(model) if below else ():
        if path in below:
            digest = hashlib.sha256(f"{seed}/{saved_name(path)}/{label}".encode()).digest()
            generator = torch.Generator().manual_seed(int.from_bytes(digest[:8]))
            with (
                torch.no_grad(),
                torch.device("cpu"),
                drawing_from(generator),
                _Exchange(names, values, below[path]),
                _keeping_objects(module),
            ):
                run()

    unset = [names[key] for key, value in values.items() if _is_unset(value)]
    if unset := [*unset, *_loose_tensors(model)]:
        raise CheckpointError(
            f"nothing gives a value to {some(unset)}, on the meta device. Set each in a "
            'reset_parameters method of its module, or create it with device="cpu".'
        )
    return [values[id(tensor)].to(tensor.dtype) for tensor in wanted]


def _ancestors(name: str) -> Iterator[str]:
    while name:
        name = name.rpartition(".")[0]
        yield name


def _loose_tensors(model: nn.Module) -> Iterator[str]:
    """Meta tensors that are plain attributes. Some operations would take them for real ones."""
    for path, module in model.named_modules():
        # Hooks recompute theirs, and transformers builds its own models on the meta device too.
        if not module._forward_pre_hooks and not module.__module__.startswith("transformers."):
            for name, value in vars(module).items():
                if type(value) is Tensor and value.is_meta:
                    yield f"{path}.{name}".removeprefix(".")


def _initialisers(model: nn.Module) -> Iterator[_Initialiser]:
    """In the order in which constructors would have called them."""
    for path, module in _bottom_up(model, "", set(), lambda child: True):
        if huggingface.is_pretrained(module):
            yield from _applied(path, module, "_init_weights")
            continue
        # On the class, because wrappers forward unknown attributes to what they wrap.
        for row in _METHODS if adapters.wrapped_child(module) is None else ():
            for name in (name for name in row if callable(getattr(type(module), name, None))):
                if _takes(method := getattr(module, name), 0):
                    yield _Initialiser(path, module, name, method)
                    break
                if name == "_init_weights" and _takes(method, 1):
                    yield from _applied(path, module, name)
    for path, module, run in adapters.initialisers(model):
        yield _Initialiser(path, module, "adapter", run)


def _applied(path: str, owner: nn.Module, name: str) -> Iterator[_Initialiser]:
    """As in `owner.apply(method)`, except that transformers' models look after themselves."""
    for below, module in _bottom_up(owner, path, set(), lambda m: not huggingface.is_pretrained(m)):
        label = f"{name} of {saved_name(path)}"
        yield _Initialiser(below, module, label, partial(getattr(owner, name), module))


def _bottom_up(
    module: nn.Module, path: str, seen: set[nn.Module], enter: Callable[[nn.Module], bool]
) -> Iterator[tuple[str, nn.Module]]:
    """Leaves out adapters, whose layers would otherwise start as any others of their kind."""
    seen.add(module)
    only = adapters.wrapped_child(module)
    for name, child in module.named_children():
        if child not in seen and only in (None, name) and enter(child):
            yield from _bottom_up(child, f"{path}.{name}".removeprefix("."), seen, enter)
    yield path, module


def _takes(method: Callable[..., object], count: int) -> bool:
    try:
        inspect.signature(method).bind(*[None] * count)
    except TypeError:
        return False
    return True


class _Exchange(TorchFunctionMode):
    def __init__(
        self, weights: Mapping[int, str], values: Mapping[int, Tensor], writable: set[int]
    ) -> None:
        super().__init__()
        self._weights, self._values, self._writable = weights, values, writable
        self._scratch: dict[int, Tensor] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        used: dict[int, Tensor] = {}
        args = self._exchange(args, used)
        kwargs = {name: self._exchange(value, used) for name, value in (kwargs or {}).items()}
        self._scratch = used or self._scratch
        return func(*args, **kwargs)

    def _exchange(self, value: Any, used: dict[int, Tensor]) -> Any:
        if type(value) in (list, tuple):
            return type(value)(self._exchange(member, used) for member in value)
        if (key := id(value)) not in self._weights:
            return value
        if key in self._writable:
            return self._values[key]
        if key not in self._scratch:
            known = self._values.get(key, value)
            copy = _unset(known) if known.is_meta else known.detach().to("cpu", copy=True)
            self._scratch[key] = copy
        return used.setdefault(key, self._scratch[key])


@contextmanager
def _keeping_objects(module: nn.Module) -> Iterator[None]:
    """An initialiser may assign a new tensor. Ties refer to the old, which takes its value."""
    tables: list[Any] = [t for m in module.modules() for t in (m._parameters, m._buffers)]
    before = [(table, name, old) for table in tables for name, old in table.items()]
    yield
    for table, name, old in before:
        if old is not None and (new := table.get(name)) is not old:
            table[name] = old
            if new is not None:
                old.copy_(new)


def _unset(like: Tensor) -> Tensor:
    """Memory in which whatever is left unwritten, or is computed from that, can be recognised."""
    tensor = torch.empty_like(like, device="cpu", requires_grad=False)
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.fill_(torch.nan)
    tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).fill_(_UNSET)
    return tensor


def _is_unset(tensor: Tensor) -> bool:
    if tensor.is_floating_point() or tensor.is_complex():
        return bool(tensor.isnan().any())
    size = tensor.element_size()
    unset = (tensor.reshape(-1).view(torch.uint8).view(-1, size) == _UNSET).all(dim=1)
    # A narrow integer may well have that value here and there.
    return bool(unset.any() and (size >= 4 or tensor.dtype is torch.bool or unset.all()))
