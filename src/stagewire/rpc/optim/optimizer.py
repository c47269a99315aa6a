"""The caller's side of a distributed optimizer.

The settings live here, in `param_groups`, and go to the owners with every step. That makes this an
`Optimizer` like any other to torch's schedulers. The parameters and their state never move.
"""

import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from stagewire.errors import StagewireError
from stagewire.rpc import current
from stagewire.rpc.api import remote
from stagewire.rpc.fanout import at_once
from stagewire.rpc.optim.shard import Recipe, Settings, Shard, Share, settings_of
from stagewire.rpc.rref import RRef


class DistributedOptimizer(Optimizer):
    """Runs `optimizer_class(parameters, *args, **kwargs)` on each worker that owns any of them.

    `params_rref` holds RRefs to parameters, local or remote, or groups of them such as
    `{"params": rrefs, "lr": 0.1}`. On each worker, the steps of all optimizers take turns.
    """

    def __init__(
        self,
        optimizer_class: Callable[..., Optimizer],
        params_rref: Iterable[RRef[Any] | dict[str, Any]],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        _check_class(optimizer_class)
        if isinstance(params_rref, RRef | Tensor):
            raise TypeError("params_rref must be a list of RRefs; write [rref]")
        entries: list[Any] = list(params_rref)
        grouped = entries and all(isinstance(entry, dict) for entry in entries)
        groups = [_checked(group) for group in (entries if grouped else [{"params": entries}])]
        self._recipe = Recipe(optimizer_class, args, kwargs)
        self._shards: dict[str, RRef[Shard]] = {}
        # The base class would add the groups one by one, but some optimizers prepare their state
        # only for those that their constructor sees.
        super().__init__([{"params": []}], dict(kwargs))
        self.param_groups.clear()
        self._add(groups)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._add([_checked(param_group)])

    def step(self, context_id: int | None) -> None:  # type: ignore[override]
        """Update the parameters that have a gradient in that context, and wait for every owner.

        `.grad` is neither read nor changed, unless `context_id` is None: then it is what is used.
        """
        if self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks:
            self.profile_hook_step(DistributedOptimizer._step)(self, context_id)
        else:
            self._step(context_id)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset `.grad` on the owners. Only `backward(..., fill_grad=True)` calls for it."""
        self._everywhere("zero_grad", set_to_none)

    def clip_grad_norm_(
        self,
        context_id: int | None,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
    ) -> Tensor:
        """Scale the gradients that `step` would use, so that their joint norm is within `max_norm`.

        Returns the norm that they had.
        """
        _check_context(context_id)
        max_norm, norm_type = float(max_norm), float(norm_type)
        if not max_norm >= 0:
            raise ValueError(f"max_norm must not be negative, but is {max_norm}")
        norms = list(itertools.chain(*self._everywhere("norms", context_id, norm_type)))
        if not norms:
            return torch.tensor(0.0)
        total: Tensor = torch.linalg.vector_norm(torch.cat([n.cpu() for n in norms]), norm_type)
        if error_if_nonfinite and not total.isfinite():
            raise StagewireError(f"the gradients' norm is {total.item()}, so it cannot be clipped")
        factor = max_norm / (total.item() + 1e-6)
        if not factor >= 1:  # NaN spreads, as it does in one process
            self._everywhere("scale", context_id, factor)
        return total

    def state_dict(self) -> dict[str, Any]:
        """A copy on the CPU, laid out as if one `optimizer_class` had all the parameters."""
        for before in self._optimizer_state_dict_pre_hooks.values():
            before(self)
        state: dict[Any, Any] = {}
        settings = self._settings()
        for their_state, their_settings in self._everywhere("save", self._settings()):
            state |= their_state
            for index, theirs in their_settings.items():
                settings[index] |= theirs
        numbers = itertools.count()
        groups = [
            ours | {"params": [next(numbers) for _ in group["params"]]}
            for ours, group in zip(settings, self.param_groups, strict=True)
        ]
        saved = {"state": state, "param_groups": groups}
        for after in self._optimizer_state_dict_post_hooks.values():
            saved = after(self, saved) or saved
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load what this or an ordinary optimizer saved, wherever the parameters lived then."""
        if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= set(state_dict):
            raise ValueError("an optimizer's state dict must have 'state' and 'param_groups'")
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = dict(state_dict)
            state_dict = before(self, state_dict) or state_dict
        state, groups = state_dict["state"], state_dict["param_groups"]
        theirs, ours = ([len(g["params"]) for g in side] for side in (groups, self.param_groups))
        if theirs != ours:
            raise ValueError(
                f"the state dict has parameter groups of sizes {theirs}, but this optimizer's "
                f"have {ours}"
            )
        keys = [key for group in groups for key in group["params"]]
        common = {key: state[key] for key in state.keys() - keys}
        parts = {owner: dict(common) for owner in self._shards}
        for number, (key, rref) in enumerate(zip(keys, self._rrefs(), strict=True)):
            if key in state:
                parts[rref.owner_name()][number] = state[key]
        settings = [settings_of(group) for group in groups]
        _call_all([(self._shards[owner], "load", (parts[owner], settings)) for owner in parts])
        for group, loaded in zip(self.param_groups, settings, strict=True):
            group |= _unshared(loaded)
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def __getstate__(self) -> dict[str, Any]:
        """Sent to another worker, it steps the same shards, with settings of its own."""
        return super().__getstate__() | {"_recipe": self._recipe, "_shards": self._shards}

    def __deepcopy__(self, memo: object) -> None:
        raise TypeError("a DistributedOptimizer cannot be copied; use its state_dict()")

    def _patch_step_function(self) -> None:
        """torch's wrapper costs half as much as a small step, and each owner's has it already."""

    def _step(self, context_id: int | None) -> None:
        _check_context(context_id)
        self._everywhere("step", context_id, self._settings())

    def _rrefs(self) -> list[RRef[Any]]:
        return [rref for group in self.param_groups for rref in group["params"]]

    def _settings(self) -> list[Settings]:
        return [settings_of(group) for group in self.param_groups]

    def _everywhere(self, method: str, *args: object) -> list[Any]:
        return _call_all([(shard, method, args) for shard in self._shards.values()])

    def _add(self, groups: list[dict[str, Any]]) -> None:
        first = len(self.param_groups)
        numbers = itertools.count(len(self._rrefs()))
        shares: dict[str, list[Share]] = defaultdict(list)
        for index, group in enumerate(groups, first):
            by_owner: dict[str, dict[int, RRef[Any]]] = defaultdict(dict)
            for rref in group["params"]:
                by_owner[rref.owner_name()][next(numbers)] = rref
            for owner, rrefs in by_owner.items():
                shares[owner].append(Share(index, settings_of(group), rrefs))

        shards = {owner: self._shards.get(owner) or remote(owner, Shard) for owner in shares}
        try:
            defaults = _call_all([(shards[o], "add", (self._recipe, shares[o])) for o in shares])
        except Exception:
            with suppress(StagewireError):
                self._everywhere("retract", first)
            raise
        self._shards |= shards
        self.defaults = defaults[0] if defaults else self.defaults
        self.param_groups += (_unshared(self.defaults) | group for group in groups)


def _call_all(calls: list[tuple[RRef[Shard], str, tuple[Any, ...]]]) -> list[Any]:
    """The results by shard: this worker's first, if it has one."""
    own = [call for call in calls if call[0].is_owner()]
    ours, theirs = at_once(
        [
            partial(shard._start, method, args)
            for shard, method, args in calls
            if not shard.is_owner()
        ],
        lambda: [getattr(shard.local_value(), method)(*args) for shard, method, args in own],
    )
    return ours + theirs


def _unshared(settings: Settings) -> Settings:
    """Schedulers change a tensor, such as a learning rate, in place."""
    return {name: v.clone() if isinstance(v, Tensor) else v for name, v in settings.items()}


def _check_class(optimizer_class: Any) -> None:
    if not callable(optimizer_class):
        raise TypeError(
            f"optimizer_class must be a class such as torch.optim.SGD, not {optimizer_class!r}"
        )
    if step := getattr(optimizer_class, "step", None):
        try:
            inspect.signature(step).bind("self")
        except TypeError:
            raise TypeError(
                f"{optimizer_class.__name__} needs a closure that evaluates the whole model, so "
                "each owner cannot run it on its own parameters"
            ) from None


def _checked(group: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(group, dict) or "params" not in group:
        raise TypeError("a parameter group must be a dict with the key 'params'")
    given = group["params"]
    if isinstance(given, set | frozenset):
        raise TypeError(
            "a group's parameters must be in a list: a set's order changes between runs"
        )
    rrefs = [given] if isinstance(given, RRef | Tensor) else list(given)
    for rref in rrefs:
        if not isinstance(rref, RRef):
            raise TypeError(
                f"each parameter must be an RRef, not {type(rref).__name__}; wrap a local one as "
                "RRef(parameter), and get a RemoteModule's from remote_parameters()"
            )
    return group | {"params": rrefs}


def _check_context(context_id: int | None) -> None:
    """An owner cannot tell a context that has ended from one that never reached it."""
    if context_id is not None:
        if not isinstance(context_id, int):
            raise TypeError(f"context_id must be an autograd context's id, not {context_id!r}")
        current.runtime().traces.get(context_id)
