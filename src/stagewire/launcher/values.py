"""The values that flags take. Each function raises `ValueError` with what it expected."""

import math
import os
import re
import signal
from collections.abc import Callable
from contextlib import suppress

from stagewire.elastic.system.devices import cpu_count, gpu_addresses
from stagewire.elastic.system.signals import STOP_SIGNALS

# No process can catch the first two, and the agent has its own use for the others.
_NOT_FOR_STOPPING = (signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD, signal.SIGTSTP, signal.SIGCONT)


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


def deadline(text: str) -> float:
    with suppress(ValueError):
        if number := seconds(text):
            return number
    raise ValueError("expected a number of seconds above 0")


def word(text: str) -> str:
    return text.strip().lower()


def switch(text: str) -> bool:
    if (number := _whole(text)) is None:
        raise ValueError("expected 1 or 0")
    return number != 0


def name(text: str) -> str:
    if not text.strip():
        raise ValueError("expected a name that is not blank")
    return text


def path(text: str) -> str:
    """A shell leaves the tilde of --flag=~/x as it is."""
    return os.path.expanduser(text)


def file(text: str) -> str:
    return path(name(text))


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
            return len(gpu_addresses()) or cpu_count()
        case "gpu":
            if number := len(gpu_addresses()):
                return number
            raise ValueError("no CUDA device is visible; see nvidia-smi and CUDA_VISIBLE_DEVICES")
        case "xpu":
            raise ValueError("only CUDA devices can be counted; give the number instead")
    if (tidy := text.strip().lower()) in ("cpu", "gpu", "auto"):
        raise ValueError(f"did you mean {tidy!r}?")
    raise ValueError("expected a number above 0, or cpu, gpu or auto")


def nodes(text: str) -> tuple[int, int]:
    bounds = [_whole(part) or 0 for part in text.split(":")]
    if len(bounds) > 2 or not 0 < bounds[0] <= bounds[-1]:
        raise ValueError("expected a number of nodes above 0, or MIN:MAX")
    return bounds[0], bounds[-1]


def exit_code(text: str) -> int:
    if not 0 < (number := _whole(text) or 0) < 256:
        raise ValueError("expected an exit code from 1 to 255")
    return number


def signals(text: str) -> tuple[int, ...]:
    """The named signals, after those that always stop a job."""
    numbers = list(STOP_SIGNALS)
    for each in text.upper().replace(",", " ").split():
        number = signal.Signals.__members__.get("SIG" + each.removeprefix("SIG"))
        if number is None:
            raise ValueError(f"{each} is no signal; expected names such as SIGTERM,SIGUSR1")
        if number in _NOT_FOR_STOPPING:
            raise ValueError(f"{number.name} cannot serve to stop a job")
        numbers.append(number)
    return tuple(dict.fromkeys(numbers))


def one_of(*choices: str, why: str = "") -> Callable[[str], str]:
    def choose(text: str) -> str:
        if word(text) not in choices:
            raise ValueError(f"expected {' or '.join(choices)}" + (f"; {why}" if why else ""))
        return word(text)

    return choose


def refused(why: str) -> Callable[[str], str]:
    def refuse(_: str) -> str:
        raise ValueError(why)

    return refuse
