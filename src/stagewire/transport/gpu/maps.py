"""The rules of device maps. They do no I/O, and need neither CUDA nor torch.

A device is its CUDA ordinal in the process that names it, or `CPU`.
"""

import re
from collections.abc import Callable, Iterable, Mapping

CPU = -1
ANY_GPU = -2  # as a key: every GPU that the map does not name

DeviceMap = Mapping[int, int]


def ordinal(device: object) -> int:
    """From an index, a name such as "cuda:1", or a `torch.device`."""
    match = re.fullmatch(r"cpu(?::0)?|(?:cuda:)?([0-9]+)", str(device).strip().lower())
    if not match:
        raise ValueError(f"a device must be 'cpu', 'cuda:INDEX' or an index, not {device!r}")
    return int(match[1] or CPU)


def name_of(device: int) -> str:
    return "cpu" if device == CPU else f"cuda:{device}"


def inverse(device_map: DeviceMap) -> dict[int, int]:
    return {theirs: ours for ours, theirs in device_map.items()}


def destination(device_map: DeviceMap, device: int) -> int | None:
    """None for a GPU that is not mapped. The CPU needs no map."""
    if device == CPU:
        return device_map.get(CPU, CPU)
    return device_map.get(device, device_map.get(ANY_GPU))


def objection(
    me: str,
    outgoing: Mapping[str, DeviceMap],
    incoming: Mapping[str, DeviceMap],
    devices: Iterable[int],
    count: Callable[[], int],
) -> str:
    """What is wrong with the maps from and to worker `me`, or nothing.

    `devices` are those that it may use, if it has named any. `count` says how many GPUs it has, and
    is called only if the maps or `devices` name one.
    """
    allowed = set(devices)
    uses = [
        *((d, f"its device map to {to}") for to, pairs in outgoing.items() for d in pairs),
        *((d, f"{by}'s device map") for by, pairs in incoming.items() for d in pairs.values()),
        *((d, "its option devices") for d in sorted(allowed)),
    ]
    for device, where in uses:
        if device == CPU:
            continue
        if device >= count():
            return f"{me} has {count()} visible GPUs, but {where} names {name_of(device)}"
        if allowed and device not in allowed:
            return f"{me} leaves {name_of(device)} out of its option devices, but {where} names it"
    return ""
