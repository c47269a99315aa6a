"""What is particular to transformers: the names and layouts in which it saves weights.

transformers is no dependency. A model can be one of its own only if the user has imported it.
"""

import copy
import re
import sys
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

from torch import Tensor, nn

from stagewire.checkpoints import CheckpointError
from stagewire.checkpoints.errors import some
from stagewire.checkpoints.tensor_file import Stored
from stagewire.checkpoints.torch_values import outline, read_tensor
from stagewire.pipeline.storage.sources.files import Recipe, SavedWeights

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
            outlines = convert(target, outline)
        except (RuntimeError, ValueError, KeyError, IndexError) as error:
            raise CheckpointError(
                f"{saved.path} does not fit the model: transformers cannot make {target} from "
                f"{some(recipe.name for _, recipe in sources)}: {error}"
            ) from error
        inputs = [recipe.inputs[0] for _, recipe in sources]
        for name, form in outlines.items():
            value = partial(converted, target, name)
            recipes[name] = Recipe(name, inputs, value, tuple(form.shape), form.dtype)
    return recipes
