"""What is particular to transformers: its saved names, and the files `from_pretrained` looks for.

transformers is no dependency. A model can be one of its own only if the user has imported it.
"""

import copy
import json
import re
import sys
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from stagewire.checkpoints import CheckpointError, Draft
from stagewire.checkpoints.errors import some
from stagewire.checkpoints.manifest import Item
from stagewire.checkpoints.tensor_file import Stored
from stagewire.checkpoints.torch_values import DTYPES, read_tensor
from stagewire.pipeline.sources import adapters
from stagewire.pipeline.sources.files import INDEX, SINGLE, Recipe, SavedWeights

# Buffers that older releases saved with every model that had them.
_ONCE_SAVED = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")


def is_pretrained(module: nn.Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return isinstance(module, getattr(library, "PreTrainedModel", ()))


def may_lack(model: Any, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in model._keys_to_ignore_on_load_missing or ())


def may_drop(model: Any, name: str) -> bool:
    patterns = (*_ONCE_SAVED, *(model._keys_to_ignore_on_load_unexpected or ()))
    return any(re.search(pattern, name) for pattern in patterns)


def translate(model: Any, saved: SavedWeights, names: Mapping[str, Any]) -> dict[str, Recipe]:
    """The recipes under the model's `names`, by the rules that `from_pretrained` would apply."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules = [] if saved.is_checkpoint else get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    prefix, known = model.base_model_prefix, dict(names)

    recipes: dict[str, Recipe] = {}
    conversions: dict[str, list[tuple[str, Recipe]]] = {}
    for old in sorted(saved.recipes, key=loading.dot_natural_key):
        new, pattern = loading.rename_source_key(old, renamings, converters, prefix, known)
        if new not in known and old in known:
            new, pattern = old, None
        if pattern is None or new not in known:
            recipes[new] = saved.recipes[old]
        else:
            conversions.setdefault(new, []).append((pattern, saved.recipes[old]))

    def convert(target: str, read: Callable[[Stored], Tensor]) -> dict[str, Tensor]:
        sources = conversions[target]
        converter = copy.deepcopy(next(c for c in converters if sources[0][0] in c.source_patterns))
        for pattern, recipe in sources:
            lazily: Any = partial(read, recipe.inputs[0])
            converter.add_tensor(target, recipe.name, pattern, lazily)
        results = converter.convert(target, model=model, config=model.config)
        return {name: r[0] if isinstance(r, list) else r for name, r in results.items()}

    latest = lru_cache(maxsize=1)(convert)  # One conversion may yield several weights.

    def converted(target: str, name: str) -> Tensor:
        return latest(target, read_tensor)[name]

    for target, sources in conversions.items():
        try:
            outlines = convert(target, _outline)
        except (RuntimeError, ValueError, KeyError, IndexError) as error:
            raise CheckpointError(
                f"{saved.path} does not fit the model: transformers cannot make {target} from "
                f"{some(recipe.name for _, recipe in sources)}: {error}"
            ) from error
        inputs = [recipe.inputs[0] for _, recipe in sources]
        for name, outline in outlines.items():
            value = partial(converted, target, name)
            recipes[name] = Recipe(name, inputs, value, tuple(outline.shape), outline.dtype)
    return recipes


def _outline(stored: Stored) -> Tensor:
    return torch.empty(stored.shape, dtype=DTYPES[stored.dtype], device="meta")


def check_directory(model: nn.Module, draft: Draft) -> None:
    if _exported(model) is not None:
        for name in filter(draft.is_foreign, (SINGLE, INDEX)):
            raise CheckpointError(
                f"{draft.directory} already holds a {name}, which from_pretrained would load in "
                "place of this save: choose another directory, or remove that file"
            )


def exports(model: nn.Module, draft: Draft, item: Item) -> dict[str, bytes]:
    """The files with which `from_pretrained` opens the checkpoint's directory."""
    if (pretrained := _exported(model)) is None:
        return {}
    config = copy.deepcopy(pretrained.config)
    config.architectures = [type(pretrained).__name__]
    config.dtype = pretrained.dtype
    vars(config).pop("transformers_weights", None)
    files = {"config.json": config.to_json_string()}
    if pretrained.can_generate():
        files["generation_config.json"] = pretrained.generation_config.to_json_string()
    shards = {
        tensor: f"{draft.folder.name}/{file}"
        for file, seal in item["files"].items()
        for tensor in seal["tensors"]
    }
    size = sum(seal["size"] for seal in item["files"].values())
    files[INDEX] = json.dumps({"metadata": {"total_size": size}, "weight_map": shards}, indent=2)
    return {name: text.encode() for name, text in files.items()}


def _exported(model: nn.Module) -> Any:
    """With adapters inside, `from_pretrained` would not know the names, and start them afresh."""
    model = model._modules.get("_orig_mod") or model
    adapted = any(adapters.wrapped_child(module) for module in model.modules())
    return model if is_pretrained(model) and not adapted else None
