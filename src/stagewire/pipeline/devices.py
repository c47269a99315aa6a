"""Chooses the device that a rank's layers run on."""

import os
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import Any

import torch
from torch import nn

from stagewire.pipeline.nested import take_apart_locally


def choose_device(wanted: torch.device | str | int | None, model: nn.Module) -> torch.device:
    """None is where the model is, and `"auto"` a GPU if there is one. A GPU gets an index."""
    if wanted is None:
        tensors = chain(model.parameters(), model.buffers())
        wanted = next((t.device for t in tensors if not (t.is_cpu or t.is_meta)), "cpu")
    elif isinstance(wanted, str) and (wanted := wanted.strip().lower()) == "auto":
        wanted = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device("cuda", wanted) if isinstance(wanted, int) else torch.device(wanted)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ValueError(f"device must be the CPU or a CUDA GPU, not {device}")
    count = torch.cuda.device_count()
    if count <= (device.index or 0):
        raise ValueError(f"device is {device}, but torch sees {count} GPUs")
    if device.index is None:
        # With more ranks than cards, they share.
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK") or 0) % count)
    return device


def making_current(device: torch.device) -> AbstractContextManager[Any]:
    """So that a layer's `.cuda()` means its own card."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def moved(values: tuple[Any, ...], device: torch.device) -> Any:
    """A copy of `values` with every tensor on `device`."""
    rebuild, tensors = take_apart_locally(values)
    return rebuild([tensor.to(device) for tensor in tensors])
