"""Chooses the device that a rank's layers run on, and brings threads and values to it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn

from stagewire.pipeline.tensors.nested import take_apart_locally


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


@contextmanager
def making_current(device: torch.device) -> Iterator[None]:
    """So that a layer's `.cuda()` means its own card, and backward passes stay on this thread.

    Autograd's own thread would recompute layers without this one's state, and each of the many
    short passes of a split backward would wait for it to wake.
    """
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device), torch.autograd.set_multithreading_enabled(False):
        yield


def adopt_thread(device: torch.device) -> None:
    """A new thread is on the first card, and would leave a context there as it changed streams."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.current_stream(device).query()  # Binds the context, without which cuBLAS warns.


def move_loss(loss_fn: object, device: torch.device) -> None:
    """Such as its class weights. Call it once any of the model's own weights are in place."""
    if device.type != "cuda" or not isinstance(loss_fn, nn.Module):
        return
    for parameter in loss_fn.parameters():
        if parameter.device != device:
            parameter.data = parameter.data.to(device)
    for module in loss_fn.modules():
        for name, buffer in module._buffers.items():
            if buffer is not None and buffer.device != device:
                module._buffers[name] = buffer.to(device)


def moved(values: tuple[Any, ...], device: torch.device) -> Any:
    """A copy of `values` with every tensor on `device`."""
    rebuild, tensors = take_apart_locally(values)
    return rebuild([tensor.to(device) for tensor in tensors])
