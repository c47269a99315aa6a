"""The files with which `from_pretrained` opens a checkpoint's directory.

For a transformers model they are its configuration and an index of the checkpoint's own files. For
a LoRA model they are the adapter alone, as PEFT would save it.
"""

import copy
import json
import logging
import tempfile
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from stagewire.checkpoints import CheckpointError, Draft
from stagewire.checkpoints.manifest import Item
from stagewire.checkpoints.tensor_file import TensorFile
from stagewire.checkpoints.torch_modules import saved_name
from stagewire.checkpoints.torch_values import outline, read_tensor
from stagewire.pipeline.storage.sources import adapters
from stagewire.pipeline.storage.sources.files import INDEX, SINGLE
from stagewire.pipeline.storage.sources.huggingface import is_pretrained

logger = logging.getLogger("stagewire.pipeline.exports")

_ADAPTER = "adapter_model.safetensors"


def check_directory(model: nn.Module, draft: Draft) -> None:
    rivals = [SINGLE, INDEX] if _is_whole(model) else [_ADAPTER] if _is_lora(model) else []
    for name in filter(draft.is_foreign, rivals):
        raise CheckpointError(
            f"{draft.directory} already holds a {name}, which from_pretrained would load in "
            "place of this save: choose another directory, or remove that file"
        )


def exports(model: nn.Module, draft: Draft, item: Item) -> dict[str, bytes]:
    try:
        if _is_whole(model):
            return _model_files(model, draft, item)
        return _adapter_files(model, draft, item) if _is_lora(model) else {}
    except CheckpointError:
        raise
    except Exception as error:
        # A configuration that its own library cannot write is no reason to lose the training.
        logger.warning("from_pretrained will not open %s: %s", draft.directory, error)
        return {}


def _is_whole(model: nn.Module) -> bool:
    """With adapters inside, `from_pretrained` would not know the names, and start them afresh."""
    return is_pretrained(model) and not any(map(adapters.wrapped_child, model.modules()))


def _is_lora(model: Any) -> bool:
    # PEFT has no single active configuration while several adapters are.
    with suppress(Exception):
        return adapters.base_of(model) is not None and model.active_peft_config.peft_type == "LORA"
    return False


def _model_files(model: Any, draft: Draft, item: Item) -> dict[str, bytes]:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    vars(config).pop("transformers_weights", None)
    files = {"config.json": config.to_json_string()}
    if model.can_generate():
        files["generation_config.json"] = model.generation_config.to_json_string()
    shards = {
        tensor: f"{draft.folder.name}/{file}"
        for file, seal in item["files"].items()
        for tensor in seal["tensors"]
    }
    size = sum(seal["size"] for seal in item["files"].values())
    files[INDEX] = json.dumps({"metadata": {"total_size": size}, "weight_map": shards}, indent=2)
    return {name: text.encode() for name, text in files.items()}


def _adapter_files(model: Any, draft: Draft, item: Item) -> dict[str, bytes]:
    from peft import get_peft_model_state_dict

    added = adapters.added_weights(model)
    needed = {
        saved_name(name)
        for name, p in model.named_parameters()
        if id(p) in added or p.requires_grad
    }
    state = {}
    for name, seal in item["files"].items():
        with closing(TensorFile(draft.folder / name, seal)) as file:
            for key, stored in file.tensors.items():
                wanted = key in needed or ".modules_to_save." in key
                state[key] = read_tensor(stored) if wanted else outline(stored)
    for key, value in item["entries"].items():
        if isinstance(value, dict) and "tensor" in value:
            state[key] = state[value["tensor"]]
    with torch._C.DisableTorchFunctionSubclass():  # It lists the keys of other stages' modules.
        kept = get_peft_model_state_dict(
            model, state, model.active_adapter, save_embedding_layers=False
        )
    # What is left as an outline is frozen, and so the base model's.
    tensors = {key: value.clone() for key, value in kept.items() if not value.is_meta}

    config = copy.deepcopy(model.active_peft_config)
    config.inference_mode = True
    with tempfile.TemporaryDirectory() as directory:
        config.save_pretrained(directory)
        files = {path.name: path.read_bytes() for path in Path(directory).iterdir()}
    return files | {_ADAPTER: safetensors.torch.save(tensors, {"format": "pt"})}
