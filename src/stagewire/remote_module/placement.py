"""Reads where a module is to live: "worker1/cpu", "rank:1/cuda:0", or just the worker."""

import re
from contextlib import suppress
from typing import NamedTuple

import torch

_FORM = re.compile(r"(?:rank:(?P<rank>[0-9]+)|(?!rank:)(?P<name>[^/]+))(?:/(?P<device>[^/]*))?")


class Placement(NamedTuple):
    worker: str | int
    device: torch.device


def parse(remote_device: str) -> Placement:
    if not isinstance(remote_device, str):
        raise TypeError(f"remote_device must be a string like 'worker1/cpu', not {remote_device!r}")
    if not (match := _FORM.fullmatch(remote_device)):
        raise ValueError(
            "remote_device must be 'NAME/DEVICE' or 'rank:RANK/DEVICE', where '/DEVICE' may be "
            f"left out, not {remote_device!r}"
        )
    try:
        device = torch.device("cpu" if match["device"] is None else match["device"])
    except RuntimeError as error:
        raise RuntimeError(f"remote_device {remote_device!r} names no device: {error}") from None
    return Placement(match["name"] or int(match["rank"]), device)


def device_on(owner: str, remote_device: str | torch.device) -> torch.device:
    """For a module whose worker is already settled, so that a device alone will do."""
    if isinstance(remote_device, torch.device):
        return remote_device
    if isinstance(remote_device, str) and remote_device != owner:
        with suppress(RuntimeError):
            return torch.device(remote_device)
    return parse(remote_device).device
