"""Works out what each of `State`'s arguments is, and under which name the disk has it."""

import random
import sys
from collections.abc import Mapping
from functools import partial
from itertools import chain, count
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Sampler

from stagewire.checkpoints import CheckpointError
from stagewire.elastic.state import generators
from stagewire.elastic.state.items import Accessed, Item, Trainer
from stagewire.elastic.state.models import Model, SplitModel
from stagewire.elastic.state.values import Value


def track(values: dict[str, Any]) -> dict[str, Item]:
    """In the order in which they must be restored."""
    models = {
        name: Model(_unwrapped(name, value))
        for name, value in values.items()
        if isinstance(value, nn.Module | SplitModel)
    }
    trainers = {
        name: _trainer(name, value, models, values)
        for name, value in values.items()
        if isinstance(value, Optimizer)
    }
    others = {name: _other(name, values) for name in values if name not in models | trainers}
    return {**models, **trainers, **others, generators.NAME: generators.Generators()}


def stored_names(kinds: Mapping[str, tuple[str, bool]]) -> dict[str, str]:
    """Given each item's kind, and whether it is split. `pipe.load` looks for its own names."""
    names = {name: f"state.{name}" for name in kinds}
    models = [name for name, (kind, _) in kinds.items() if kind == Model.kind]
    if models:
        names[max(models, key=lambda name: (kinds[name][1], name == "model"))] = "model"
    trainers = (name for name, (kind, _) in kinds.items() if kind == Trainer.kind)
    numbered = chain(["optimizer"], (f"optimizer{number}" for number in count(2)))
    return names | dict(zip(trainers, numbered, strict=False))


def _unwrapped(name: str, model: Any) -> Any:
    if not isinstance(model, nn.Module):
        return model
    fsdp = sys.modules.get("torch.distributed.fsdp")
    sharded = (fsdp.FSDPModule, fsdp.FullyShardedDataParallel) if fsdp else ()
    if any(isinstance(module, sharded) for module in model.modules()) or any(
        type(parameter).__name__ == "DTensor" for parameter in model.parameters()
    ):
        raise CheckpointError(
            f"State cannot track {name}, which is sharded by FSDP or has DTensors: save it with "
            "torch.distributed.checkpoint, or split it with Pipeline"
        )
    inner = getattr(model, "_orig_mod", model)
    return inner.module if isinstance(inner, DistributedDataParallel | DataParallel) else model


def _trainer(
    name: str, optimizer: Optimizer, models: Mapping[str, Model], values: Mapping[str, Any]
) -> Trainer:
    trained = {id(p) for group in optimizer.param_groups for p in group["params"]}
    for model in models.values():
        if trained <= model.share.names.keys():
            return Trainer(optimizer, model.share.names, model.share.stage, model.split)
    # It trains several items, so each name starts with the item's.
    names: dict[int, str | None] = {id(values[item]): item for item in values}
    owners = {item: m for item, m in models.items() if trained & m.share.names.keys()}
    for item, model in owners.items():
        names |= {key: each and f"{item}.{each}" for key, each in model.share.names.items()}
    if not trained <= names.keys():
        raise CheckpointError(
            f"{name} trains parameters that State does not track: pass their module, or the "
            "pipeline, to State as well"
        )
    stages = [model.share.stage for model in owners.values() if model.split]
    return Trainer(optimizer, names, max(stages, default=0), bool(stages))


def _other(name: str, values: dict[str, Any]) -> Item:
    value = values[name]
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return Accessed(name, value.state_dict, value.load_state_dict)
    if isinstance(value, torch.Generator | np.random.RandomState):
        return Accessed(name, value.get_state, value.set_state)
    if isinstance(value, random.Random):
        return Accessed(name, value.getstate, value.setstate)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return Accessed(name, partial(getattr, bits, "state"), partial(setattr, bits, "state"))
    if isinstance(value, Sampler | DataLoader):
        raise CheckpointError(
            f"State cannot track {name}: a {type(value).__name__} does not know which samples have "
            "been trained on. stagewire.elastic.data.ElasticDataLoader does"
        )
    return Value(name, values)
