"""Finds the tensors at the path that the user gave as `weights=`, reading only headers."""

import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from stagewire.checkpoints import Checkpoint, CheckpointError, torch_modules
from stagewire.checkpoints.errors import some, trying_to
from stagewire.checkpoints.manifest import MANIFEST
from stagewire.checkpoints.tensor_file import Stored, TensorFile
from stagewire.checkpoints.torch_values import DTYPES, ItemReader

SINGLE = "model.safetensors"
INDEX = f"{SINGLE}.index.json"


@dataclass(frozen=True, eq=False)
class Recipe:
    """How to get one value out of the files."""

    name: str
    """As it was saved."""
    inputs: Sequence[Stored]
    value: Callable[[], Any]
    """A tensor, a `Stored` one that can be read straight into place, or a module's extra state."""
    shape: tuple[int, ...] | None = None
    dtype: torch.dtype | None = None
    is_direct: bool = False

    @classmethod
    def of(cls, name: str, stored: Stored) -> "Recipe":
        return cls(name, [stored], lambda: stored, stored.shape, DTYPES[stored.dtype], True)


class SavedWeights(NamedTuple):
    path: Path
    recipes: dict[str, Recipe]
    is_checkpoint: bool
    """Then its names and layouts are the modules' own, and need no conversion."""
    identity: object


def open_weights(path: Path, stack: ExitStack) -> SavedWeights:
    """The files stay open until `stack` closes."""
    with trying_to("read", path):
        file = _choose(path)
    if file.name == MANIFEST:
        checkpoint = stack.enter_context(Checkpoint(file.parent))
        model = ItemReader(checkpoint, "model", torch_modules.KIND)
        recipes = {
            name: Recipe.of(name, stored)
            if (stored := model.stored(name))
            else Recipe(name, model.tensors(name), partial(model.read, name))
            for name in model.entries
        }
        return SavedWeights(path, recipes, True, checkpoint.folder)

    if file.suffix.lower() == ".json":
        tensors = _open_shards(file, stack)
    else:
        tensors = stack.enter_context(closing(TensorFile(file))).tensors
    recipes = {name: Recipe.of(name, stored) for name, stored in tensors.items()}
    return SavedWeights(path, recipes, False, sum(t.nbytes for t in tensors.values()))


def _choose(path: Path) -> Path:
    if not path.exists():
        raise CheckpointError(
            f"weights={str(path)!r} does not exist. For a model on the Hugging Face Hub, pass the "
            "directory that huggingface_hub.snapshot_download returns."
        )
    if path.is_dir():
        for pattern in (MANIFEST, SINGLE, INDEX, "*.safetensors.index.json", "*.safetensors"):
            found = sorted(path.glob(pattern))
            if len(found) > 1:
                names = some(file.name for file in found)
                raise CheckpointError(f"{path} holds {names}: name one of them in weights=")
            if found:
                return found[0]
    elif path.suffix.lower() not in (".bin", ".pt", ".pth", ".ckpt"):
        return path
    raise CheckpointError(
        f"there is no safetensors file or checkpoint at {path}. Pickled weights are never loaded: "
        "convert them with safetensors.torch.save_file or save_pretrained."
    )


def _open_shards(index: Path, stack: ExitStack) -> dict[str, Stored]:
    with trying_to("read", index):
        text = index.read_bytes()
    try:
        shards = {name: Path(shard) for name, shard in json.loads(text)["weight_map"].items()}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise CheckpointError(f"{index} is damaged: it is not an index of shards") from None
    files: dict[Path, TensorFile] = {}
    for name, shard in shards.items():
        if shard not in files:
            if shard.is_absolute() or ".." in shard.parts:
                raise CheckpointError(f"{index} names a file outside its directory")
            files[shard] = stack.enter_context(closing(TensorFile(index.parent / shard)))
        if name not in files[shard].tensors:
            raise files[shard].damaged(f"it lacks {some([name])}, which {index.name} promises")
    return {name: files[shard].tensors[name] for name, shard in shards.items()}
