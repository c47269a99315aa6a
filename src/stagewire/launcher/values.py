"""The values that flags take. Each function raises `ValueError` with what it expected."""

import math
import re
from collections.abc import Callable
from contextlib import suppress

from stagewire.elastic.devices import cpu_count, gpu_count

_ONE_NODE = "this version of stagewire runs a job on one node"


def _whole(text: str) -> int | None:
    return int(text) if re.fullmatch(r"\s*[0-9]{1,18}\s*", text, re.ASCII) else None


def count(text: str) -> int:
    if (number := _whole(text)) is None:
        raise ValueError("expected a whole number, 0 or more")
    return number


def port(text: str) -> int:
    if (number := _whole(text)) is None or number > 65535:
        raise ValueError("expected a port from 1 to 65535, or 0 for a free one")
    return number


def seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (number := float(text)) < math.inf:
            return number
    raise ValueError("expected a number of seconds, 0 or more")


def switch(text: str) -> bool:
    if (number := _whole(text)) is None:
        raise ValueError("expected 1 or 0")
    return number != 0


def name(text: str) -> str:
    if not text.strip():
        raise ValueError("expected a name that is not blank")
    return text


def host(text: str) -> str:
    """A name or an address. Brackets around IPv6 are dropped, as resolvers do not take them."""
    if re.fullmatch(r"[\w.-]+", text):
        return text
    bare = text[1:-1] if text.startswith("[") and text.endswith("]") else text

    from ipaddress import IPv6Address

    try:
        IPv6Address(bare)
    except ValueError:
        raise ValueError("expected a host name or an IP address, with no port or spaces") from None
    return bare


def workers(text: str) -> int:
    if number := _whole(text):
        return number
    match text:
        case "cpu":
            return cpu_count()
        case "auto":
            return gpu_count() or cpu_count()
        case "gpu":
            if number := gpu_count():
                return number
            raise ValueError("no CUDA device is visible; see nvidia-smi and CUDA_VISIBLE_DEVICES")
        case "xpu":
            raise ValueError("only CUDA devices can be counted; give the number instead")
    if (tidy := text.strip().lower()) in ("cpu", "gpu", "auto"):
        raise ValueError(f"did you mean {tidy!r}?")
    raise ValueError("expected a number above 0, or cpu, gpu or auto")


def one_node(text: str) -> int:
    bounds = [_whole(part) for part in text.split(":")]
    if len(bounds) > 2 or not all(bounds):
        raise ValueError("expected a number of nodes above 0, or MIN:MAX")
    if set(bounds) != {1}:
        raise ValueError(f"{_ONE_NODE}, so only 1 is possible")
    return 1


def first_node(text: str) -> int:
    if count(text) != 0:
        raise ValueError(f"{_ONE_NODE}, so only 0 is possible")
    return 0


def refused(reason: str) -> Callable[[str], None]:
    """For a flag of torchrun's that has no effect here, and so must not pass in silence."""

    def refuse(_: str) -> None:
        raise ValueError(f"not supported: {reason}")

    return refuse


def refused_switch(reason: str) -> Callable[[str], None]:
    """Like `refused`, but its variable may turn it off."""
    return lambda text: refused(reason)(text) if switch(text) else None
