"""An optimizer's state under its parameters' names, so that it can follow them to another rank.

torch numbers parameters by position, which means nothing once the model is split another way. The
entry `state/<name>` is one parameter's state; `groups/<stage>` is one stage's parameter groups,
with whatever else its optimizer's `state_dict` holds.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from stagewire.checkpoints.errors import CheckpointError, some
from stagewire.checkpoints.tensor_file import Stored, in_parallel
from stagewire.checkpoints.torch_values import ItemReader, entry_of
from stagewire.checkpoints.writing import Part

KIND = "optimizer"

Names = Mapping[int, str | None]
"""By `id`, the name of each of the model's parameters, or None for those held elsewhere."""

POSITIONAL = ("params", "param_names")


def optimizer_part(optimizer: Optimizer, names: Names, stage: int) -> Part:
    rest = optimizer.state_dict()
    state, entries, groups = dict(rest.pop("state")), {}, []
    for group, members in zip(rest.pop("param_groups"), _members(optimizer, names), strict=True):
        dtypes = {}
        for index, (parameter, name) in zip(group["params"], members, strict=True):
            own = state.pop(index, None)
            if name is not None:
                dtypes[name] = parameter.dtype
                if own:
                    entries[f"state/{name}"] = entry_of(own, f"state/{name}")
        options = {key: value for key, value in group.items() if key not in POSITIONAL}
        groups.append({"parameters": dtypes, "options": options})
    whole = {"groups": groups, "state": state, "rest": rest}
    entries[f"groups/{stage}"] = entry_of(whole, f"groups/{stage}")
    return Part(KIND, entries, {"class": type(optimizer).__name__})


def prepare_optimizer(
    optimizer: Optimizer, names: Names, stage: int, saved: ItemReader
) -> Callable[[], None]:
    """Check that the saved state fits and is whole. The returned call loads it."""
    if saved.about["class"] != type(optimizer).__name__:
        raise _misfit(saved, f"it is {saved.about['class']}'s, not {type(optimizer).__name__}'s")
    stages = {key: saved.read_verified(key) for key in saved.entries if key.startswith("groups/")}
    nearest = stages.get(f"groups/{stage}") or next(iter(stages.values()))
    homes: dict[str, list[dict[str, Any]]] = {}
    for group in (group for whole in stages.values() for group in whole["groups"]):
        for name in group["parameters"]:
            homes.setdefault(name, []).append(group)

    groups: list[dict[str, Any]] = []
    parameters: list[tuple[Tensor, str | None]] = []
    for index, members in enumerate(_members(optimizer, names)):
        if new := [n for p, n in members if n is not None and n not in homes and p.requires_grad]:
            raise _misfit(saved, f"the saved one did not train {some(new)}")
        options = _common_options([n for _, n in members if n in homes], homes, saved)
        if options is None:  # The group trains nothing on this stage, but a scheduler may read it.
            alike = nearest["groups"][index : index + 1]
            options = alike[0]["options"] if alike else optimizer.param_groups[index]
        indices = range(len(parameters), len(parameters) + len(members))
        groups.append({**options, "params": list(indices)})
        parameters += members

    with_state = {n for n in names.values() if n is not None and f"state/{n}" in saved.entries}
    if dropped := with_state - {name for _, name in parameters}:
        raise _misfit(saved, f"this one does not train {some(sorted(dropped))}")
    wanted = {i: name for i, (_, name) in enumerate(parameters) if name in with_state}
    in_parallel(Stored.verify, [t for n in wanted.values() for t in saved.tensors(f"state/{n}")])

    def load() -> None:
        optimizer.state.clear()  # Makes room first.
        states = in_parallel(saved.read, [f"state/{name}" for name in wanted.values()])
        state = dict(zip(wanted, states, strict=True))
        with _casting():
            optimizer.load_state_dict(
                {**nearest["rest"], "state": nearest["state"] | state, "param_groups": groups}
            )
        for index, name in wanted.items():
            parameter = parameters[index][0]
            if homes[name][0]["parameters"][name] == parameter.dtype:
                _undo_casts(optimizer.state.get(parameter, {}), state[index])

    return load


def _members(optimizer: Optimizer, names: Names) -> Iterator[list[tuple[Tensor, Any]]]:
    for index, group in enumerate(optimizer.param_groups):
        for parameter in group["params"]:
            if id(parameter) not in names:
                raise CheckpointError(
                    f"group {index} of the optimizer has a parameter of shape "
                    f"{list(parameter.shape)} that is not the model's, and so has no name to be "
                    "saved under: make it an attribute of one of the model's modules"
                )
        yield [(parameter, names[id(parameter)]) for parameter in group["params"]]


def _common_options(
    members: list[Any], homes: Mapping[str, list[dict[str, Any]]], saved: ItemReader
) -> dict[str, Any] | None:
    """The hyper-parameters that all were saved with. A tied weight has some from each stage."""
    if not members:
        return None
    candidates: list[dict[str, Any]] = [group["options"] for group in homes[members[0]]]
    for name in members[1:]:
        theirs = [group["options"] for group in homes[name]]
        agreeing = [ours for ours in candidates if any(not _differences(ours, t) for t in theirs)]
        if not agreeing:
            key = _differences(candidates[0], theirs[0])[0]
            raise _misfit(
                saved,
                f"{members[0]} was saved with {key}={candidates[0].get(key)!r} and {name} with "
                f"{key}={theirs[0].get(key)!r}, so they must be in different parameter groups",
            )
        candidates = agreeing
    return candidates[0]


def _differences(ours: dict[str, Any], theirs: dict[str, Any]) -> list[str]:
    if ours is theirs:
        return []
    return [key for key in ours | theirs if not _equal(ours.get(key), theirs.get(key))]


def _equal(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, Tensor) and isinstance(theirs, Tensor):
        return torch.equal(ours, theirs)
    if isinstance(ours, list | tuple) and isinstance(theirs, list | tuple):
        return len(ours) == len(theirs) and all(map(_equal, ours, theirs))
    return ours == theirs if type(ours) in (int, float) else repr(ours) == repr(theirs)


def _casting() -> AbstractContextManager[object]:
    """State must follow a parameter whose dtype has changed. Newer torch warns unless told so."""
    choose = getattr(torch.optim, "preserve_state_dtype_on_load", None)
    return choose(False) if choose else nullcontext()


def _undo_casts(loaded: dict[Any, Any], saved: dict[Any, Any]) -> None:
    """`load_state_dict` casts state to its parameter's dtype, rounding a float32 master copy."""
    for key, value in saved.items():
        cast = loaded.get(key)
        if isinstance(value, Tensor) and isinstance(cast, Tensor) and cast.dtype != value.dtype:
            loaded[key] = value.to(cast.device)


def _misfit(saved: ItemReader, how: str) -> CheckpointError:
    return CheckpointError(f"the state in {saved.directory} does not fit the optimizer: {how}")
