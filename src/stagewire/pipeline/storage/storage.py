"""Saves, loads and gathers a model of which each rank holds a share, as if it were whole."""

import copy
import os
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stagewire.checkpoints import (
    Checkpoint,
    CheckpointError,
    Draft,
    Part,
    torch_modules,
    torch_optimizers,
    write_part,
)
from stagewire.checkpoints.sharing import share_out
from stagewire.checkpoints.torch_modules import Slot, check_names, prepare_slots, slots_of
from stagewire.checkpoints.torch_optimizers import optimizer_part, prepare_optimizer
from stagewire.checkpoints.torch_reshaped import Place, Reshaped
from stagewire.checkpoints.torch_shares import Share
from stagewire.checkpoints.torch_values import ItemReader
from stagewire.checkpoints.writing import join_parts
from stagewire.pipeline.errors import Refusal
from stagewire.pipeline.group import Group
from stagewire.pipeline.model.weight import Weight
from stagewire.pipeline.storage.exports import check_directory, exports
from stagewire.pipeline.storage.refusing import SHARING, on_all, open_on_all
from stagewire.transport import Streams

PathLike = str | os.PathLike[str]
Optimizers = Optimizer | Sequence[Optimizer | None] | None


def load_checkpoint(path: PathLike, model: nn.Module, optimizer: Optimizers = None) -> int | None:
    """Load what `Pipeline.save` wrote into a plain, whole model, and into its optimizer.

    Returns the number of steps that the pipeline had run. Raises `CheckpointError`, with nothing
    changed, if the checkpoint is damaged or does not fit.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    parameters = [Weight((name,), p, (0,), (0,)) for name, p in model.named_parameters()]
    return Storage(model, parameters, [], Group(Streams(None, 1))).load(path, optimizer)


class Storage:
    """`layers` gives each layer's stage, which holds the extra state of the modules inside it."""

    def __init__(
        self,
        model: nn.Module,
        parameters: Sequence[Weight],
        buffers: Sequence[Weight],
        group: Group,
        layers: Mapping[str, int] | None = None,
    ) -> None:
        self._model, self._group = model, group
        # Only the keys matter here, so hooks may read the stubs of other stages' weights.
        with torch._C.DisableTorchFunctionSubclass():
            self._slots = slots_of(model)
            self._metadata = getattr(model.state_dict(keep_vars=True), "_metadata", None)
        holders = {id(w.tensor): w.stages for w in chain(parameters, buffers)}
        self._stages = {
            slot: holders.get(id(slot.weight)) or (_stage_of(slot.path, layers or {}, group),)
            for slot in self._slots.values()
        }
        self._held = [slot for slot, stages in self._stages.items() if group.stage in stages]
        kept = {Place(slot.path, slot.attribute): stages for slot, stages in self._stages.items()}
        self._keepers = keepers = partial(_keepers, kept, layers or {}, group)
        self._reshaped = Reshaped(model, lambda place: group.stage in keepers(place))
        self._parameters = [w.tensor for w in parameters if group.stage in w.stages]
        saved_names = {id(slot.weight): slot.names[0] for slot in self._held}
        self._names = {
            id(w.tensor): saved_names.get(id(w.tensor), w.name) if group.stage in w.stages else None
            for w in parameters
        }

    @property
    def share(self) -> Share:
        """With this rank's buffers as they are now. Not joint."""
        view = self._with(self._reshaped.find())
        return Share(list(view._stages), view._held, self._names, self._group.stage, self._reshaped)

    def save(self, path: PathLike, optimizer: Optimizers, steps: int) -> None:
        group, directory = self._group, Path(path).expanduser()
        optimizers = self._begin("save", optimizer)
        parts: dict[str, Part] = {}
        drafts: list[Draft] = []
        reshaped = self._find_reshaped()

        def offer() -> tuple[str | None, dict[tuple[str, str], int]]:
            parts.update(self._with(reshaped)._parts(optimizers, steps))
            if reshaped:
                parts["model"].about["reshaped"] = sorted(place.name for place in reshaped)
            if group.rank == 0:
                drafts.append(stack.enter_context(Draft(directory)))
                check_directory(self._model, drafts[0])
            sizes = {
                (item, name): sum(array.nbytes for array in entry.arrays.values())
                for item, part in parts.items()
                for name, entry in part.entries.items()
            }
            return drafts[0].folder.name if drafts else None, sizes

        def write() -> dict[str, Any]:
            if not os.path.isdir(folder):
                raise CheckpointError(f"{directory} is not where rank 0 is saving: {SHARING}")
            for item, part in parts.items():
                part.entries = {n: e for n, e in part.entries.items() if (item, n) in mine}
            return {item: write_part(folder, item, group.rank, p) for item, p in parts.items()}

        def commit() -> None:
            for draft in drafts:
                items = join_parts(records)
                draft.commit(items, exports(self._model, draft, items["model"]))
            stack.close()  # Another rank's next move may be to take the lock.

        try:
            with ExitStack() as stack:
                names, offers = zip(*on_all(group, offer), strict=True)
                folder, mine = directory / names[0], share_out(offers)[group.rank]
                records = on_all(group, write)
                on_all(group, commit)
        except Refusal:
            group.gather(None)  # No rank goes on before the draft's space and lock are free.
            raise

    def load(self, path: PathLike, optimizer: Optimizers) -> int | None:
        """Returns the saved number of steps."""
        group, optimizers = self._group, self._begin("load", optimizer)
        opened: list[Checkpoint] = []
        changes: list[Callable[[], None]] = []
        found = self._find_reshaped()

        def open_() -> str:
            opened.append(stack.enter_context(Checkpoint(Path(path).expanduser())))
            return opened[0].folder

        def prepare() -> int | None:
            model = ItemReader(opened[0], "model", torch_modules.KIND)
            reshaped = self._reshaped.as_saved(found, model)
            check_names(self._with(reshaped)._slots.values(), model)
            fixed = [slot for slot in self._held if (slot.path, slot.attribute) not in reshaped]
            changes.append(prepare_slots(fixed, model))
            changes.append(self._reshaped.prepare(reshaped, model))
            for item, each in optimizers.items():
                saved = ItemReader(opened[0], item, torch_optimizers.KIND)
                changes.append(prepare_optimizer(each, self._names, group.stage, saved))
            steps: int | None = model.about.get("steps")
            return steps

        with ExitStack() as stack:
            open_on_all(group, open_)
            steps: int | None = on_all(group, prepare)[0]
            # A failure from here on is no refusal: it leaves a mixture, and closes the pipeline.
            for change in changes:
                change()
        self._finish_device_work()
        group.gather(None)
        return steps

    def state_dict(self, ranks: int | Iterable[int] | None = None) -> dict[str, Any]:
        """A copy of the whole model's state on the CPU of each of `ranks`; empty on the others."""
        group, everyone = self._group, range(self._group.size)
        chosen = everyone if ranks is None else [ranks] if isinstance(ranks, int) else list(ranks)
        if any(theirs != set(chosen) for theirs in group.gather(set(chosen))):
            raise Refusal("every rank must pass the same ranks to state_dict")
        if not set(chosen) <= set(everyone):
            raise Refusal(f"state_dict got ranks={chosen}, but they go from 0 to {group.size - 1}")
        return self._with(self._find_reshaped())._gather(chosen)

    def _find_reshaped(self) -> dict[Place, bool]:
        """Joint. Of the stages that keep a buffer, the first one's counts."""
        group, own = self._group, self._reshaped.find()
        own = {place: has for place, has in own.items() if self._keepers(place)[0] == group.rank}
        return {place: has for found in group.gather(own) for place, has in found.items()}

    def _with(self, reshaped: Mapping[Place, bool]) -> "Storage":
        """A view in which those of these buffers that have a value have a slot, and no others."""
        if not reshaped:
            return self
        view = copy.copy(self)
        view._slots = {k: self._slots.get(k, s) for k, s in self._reshaped.slots(reshaped).items()}
        view._stages = {
            slot: self._stages.get(slot) or self._keepers(Place(slot.path, slot.attribute))
            for slot in view._slots.values()
        }
        view._held = [slot for slot, stages in view._stages.items() if self._group.stage in stages]
        return view

    def _gather(self, chosen: Sequence[int]) -> dict[str, Any]:
        group, values = self._group, {}
        for slot in self._stages:
            readers = {rank for rank in chosen if self._source(slot, rank) == group.rank}
            if readers:
                value = slot.value()
                if isinstance(value, Tensor):
                    value = value.detach().to("cpu", copy=group.rank in readers)
                else:
                    value = copy.deepcopy(value)
                values[slot] = group.broadcast(value, group.rank, among=list(readers))
                if group.rank not in readers:
                    del values[slot]
        if group.rank not in chosen:
            return {}
        for slot in self._stages:
            if slot not in values:
                values[slot] = group.broadcast(None, self._source(slot, group.rank))
        state: Any = OrderedDict((key, values[slot]) for key, slot in self._slots.items())
        if self._metadata is not None:
            state._metadata = copy.deepcopy(self._metadata)
        return state  # type: ignore[no-any-return]

    def _source(self, slot: Slot, reader: int) -> int:
        """Copies of a parameter are equal, so any will do. For other state, the first counts."""
        stages = self._stages[slot]
        if not isinstance(slot.weight, nn.Parameter):
            return stages[0]
        stage = reader % self._group.stages
        return reader if stage in stages else reader - stage + stages[0]

    def _parts(self, optimizers: dict[str, Optimizer], steps: int) -> dict[str, Part]:
        """All that this rank could write."""
        model = Part(torch_modules.KIND, {}, {"steps": steps})
        for slot in self._held:
            if self._source(slot, self._group.rank) == self._group.rank:
                model.entries |= torch_modules.entries_of(slot)
        return {"model": model} | {
            item: optimizer_part(optimizer, self._names, self._group.stage)
            for item, optimizer in optimizers.items()
        }

    def _begin(self, call: str, optimizer: Optimizers) -> dict[str, Optimizer]:
        """The optimizers by item name, once it is clear that no rank forgot its own."""
        listed: list[Any] = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]

        def check() -> tuple[bool, bool]:
            for each in listed:
                if each is not None and not hasattr(each, "param_groups"):
                    raise CheckpointError(f"{call} takes optimizers, not a {type(each).__name__}")
            passed = any(each is not None for each in listed)
            return passed, any(parameter.requires_grad for parameter in self._parameters)

        answers = on_all(self._group, check)
        if any(passed for passed, _ in answers) and (False, True) in answers:
            raise Refusal(
                f"rank {answers.index((False, True))} passed no optimizer to {call}, though it "
                "has parameters to train and other ranks passed theirs"
            )
        self._finish_device_work()
        return {
            f"optimizer{index + 1 if index else ''}": each
            for index, each in enumerate(listed)
            if each is not None
        }

    def _finish_device_work(self) -> None:
        """The copies run on other threads, which do not follow the caller's stream."""
        for device in {parameter.device for parameter in self._parameters}:
            if device.type == "cuda":
                torch.cuda.synchronize(device)


def _keepers(
    known: Mapping[Place, tuple[int, ...]], layers: Mapping[str, int], group: Group, place: Place
) -> tuple[int, ...]:
    first = _stage_of(place.path, layers, group)
    is_in_layer = any(f"{place.path}.".startswith(f"{layer}.") for layer in layers)
    others = [] if is_in_layer else [stage for stage in range(group.stages) if stage != first]
    return known.get(place, (first, *others))


def _stage_of(module: str, layers: Mapping[str, int], group: Group) -> int:
    while module and module not in layers:
        module = module.rpartition(".")[0]
    # Outside the layers, only the last layer's stage runs the model's code to its end.
    return layers.get(module, next(reversed(list(layers.values())), group.stages - 1))
