"""Layers that declare the skip tensors they give and take, so that a pipeline can route them."""

import functools
from collections import Counter
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor, nn

from stagewire.pipeline.errors import PipelineError
from stagewire.pipeline.skip.namespace import Key, Namespace
from stagewire.pipeline.skip.store import thread


@dataclass(slots=True, eq=False)
class stash:
    """`yield stash(name, tensor)` leaves a tensor, or None, for a later layer."""

    name: str
    tensor: Tensor | None


@dataclass(slots=True, eq=False)
class pop:
    """`tensor = yield pop(name)` takes what an earlier layer stashed."""

    name: str


class Skippable(nn.Module):
    """The base that `skippable` adds to a class."""

    stashable_names: tuple[str, ...]
    poppable_names: tuple[str, ...]
    _namespaces: dict[str, Namespace]  # Replaced, never changed: instances share the empty one.

    def isolate(self, ns: Namespace, *, only: Iterable[str] | None = None) -> Self:
        """Move this layer's skip names, or `only` some of them, into `ns`. Returns the layer."""
        declared = self.stashable_names + self.poppable_names
        names = declared if only is None else _names(only)
        if unknown := set(names) - set(declared):
            raise ValueError(f"cannot isolate {sorted(unknown)}: the layer has only {declared}")
        self._namespaces = self._namespaces | dict.fromkeys(names, ns)
        return self

    def _key(self, name: str) -> Key:
        return self._namespaces.get(name), name

    def _obey(self, commands: Any) -> Any:
        """Run what the user's `forward` returned to its end, and return the layer's output."""
        to_stash, to_pop = set(self.stashable_names), set(self.poppable_names)
        output = commands
        if isinstance(commands, Generator):
            reply = None
            while True:
                try:
                    command = commands.send(reply)
                except StopIteration as end:
                    output = end.value
                    break
                reply = self._answer(command, to_stash, to_pop)
        if to_stash or to_pop:
            missed = [f"stash {n!r}" for n in to_stash] + [f"pop {n!r}" for n in to_pop]
            raise PipelineError(f"{type(self).__name__} did not {' or '.join(sorted(missed))}")
        return output

    def _answer(self, command: object, to_stash: set[str], to_pop: set[str]) -> Tensor | None:
        layer = type(self).__name__
        if not isinstance(command, stash | pop):
            raise TypeError(f"{layer} may yield only stash() or pop(), not {command!r}")
        verb, name = type(command).__name__, command.name
        if name not in (self.stashable_names if verb == "stash" else self.poppable_names):
            raise PipelineError(f"{layer} cannot {verb} {name!r}: add it to skippable({verb}=...)")
        if isinstance(command, stash):
            to_stash.discard(name)
            thread.store[self._key(name)] = command.tensor
            return None
        to_pop.discard(name)
        if self._key(name) not in thread.store:
            raise PipelineError(f"{layer} cannot pop {name!r}, which has not been stashed")
        return thread.store.pop(self._key(name))


def skippable(
    stash: Iterable[str] = (), pop: Iterable[str] = ()
) -> Callable[[type[nn.Module]], type[Skippable]]:
    """A class decorator for a layer whose `forward` yields these `stash` and `pop` commands."""
    stashable, poppable = _names(stash), _names(pop)

    def decorate(base: type[nn.Module]) -> type[Skippable]:
        @functools.wraps(base.forward)
        def forward(self: Skippable, *args: Any, **kwargs: Any) -> Any:
            return self._obey(commands(self, *args, **kwargs))

        # A decorated class may be decorated again, and only one `forward` may obey the commands.
        commands = getattr(base.forward, "_commands", base.forward)
        vars(forward)["_commands"] = commands
        members = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
        members |= {"forward": forward, "_namespaces": {}}
        members |= {"stashable_names": stashable, "poppable_names": poppable}
        bases = (base,) if issubclass(base, Skippable) else (base, Skippable)
        return type(base.__name__, bases, members)

    return decorate


def verify_skippables(module: nn.Sequential) -> None:
    """Raise `TypeError` unless each skip name is stashed once and then popped once."""
    faults = []
    stashed_by: dict[Key, str] = {}
    popped: set[Key] = set()
    for name, layer in module._modules.items():
        if layer is None:
            continue
        if isinstance(layer, Skippable):
            for both in sorted({*layer.stashable_names} & {*layer.poppable_names}):
                faults.append(f"layer {name} both stashes and pops {both!r}")
        stashes, pops = crossing_skips([layer])
        for key in pops:
            if key in popped:
                faults.append(f"layer {name} pops {key[1]!r} again: isolate it in a Namespace")
            elif key not in stashed_by:
                faults.append(f"layer {name} pops {key[1]!r}, which no earlier layer stashes")
            popped.add(key)
        for key in stashes:
            if key in stashed_by:
                faults.append(f"layer {name} stashes {key[1]!r} again: isolate it in a Namespace")
            stashed_by[key] = name
    for key, name in stashed_by.items():
        if key not in popped:
            faults.append(f"layer {name} stashes {key[1]!r}, which no later layer pops")
    if faults:
        raise TypeError("the skip connections do not pair up:\n  " + "\n  ".join(faults))


def crossing_skips(layers: Iterable[nn.Module]) -> tuple[list[Key], list[Key]]:
    """The skips that leave `layers`, and those that enter. Pairs within them cancel out."""
    surplus: Counter[Key] = Counter()
    for layer in layers:
        for _, module in layer.named_modules(remove_duplicate=False):
            if isinstance(module, Skippable):
                surplus.update(map(module._key, module.stashable_names))
                surplus.subtract(map(module._key, module.poppable_names))
    return list((+surplus).elements()), list((-surplus).elements())


def declared_skips(model: nn.Module) -> list[Key]:
    """All of the model's, in an order that is the same in every process."""
    skippables = (module for module in model.modules() if isinstance(module, Skippable))
    keys = (m._key(name) for m in skippables for name in m.stashable_names + m.poppable_names)
    return list(dict.fromkeys(keys))


def _names(names: Iterable[str]) -> tuple[str, ...]:
    if isinstance(names, str):
        raise TypeError(f"expected a list of skip names, such as [{names!r}]")
    return tuple(dict.fromkeys(names))
