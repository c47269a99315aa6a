"""Works out, from arguments and the environment, which group a process is to join."""

import os
from dataclasses import dataclass
from urllib.parse import SplitResult, parse_qs, urlsplit

from stagewire.addresses import is_loopback
from stagewire.errors import SettingError


@dataclass(frozen=True)
class Plan:
    rank: int
    world_size: int | None  # None: workers come and go
    job: str
    # Where rank 0 is found: a file's path, or a host and a port.
    place: str | tuple[str, int]
    advertise: str | None = None
    # The launcher restarts single workers, so a newcomer may be ahead of the news of a death.
    replaceable: bool = False
    # Such a group is open, but this many ranks start and shut down together.
    ranks: int | None = None
    # A file of this rank's that outlasts its process, and says that it has shut down.
    mark: str | None = None


def make_plan(
    purpose: str,
    init_method: str,
    rank: int | None,
    world_size: int | None,
    advertise: str | None = None,
) -> Plan:
    url = urlsplit(init_method.strip())
    if url.scheme not in ("env", "tcp", "file"):
        raise SettingError(
            f"init_method must be env://, tcp://HOST:PORT or file:///PATH, not {init_method!r}"
        )
    if rank is None:
        rank = _setting(url, "rank")
    replaceable = _variable("STAGEWIRE_RESTART") == "worker"
    if world_size is None:
        world_size = _setting(url, "world_size")
    if replaceable and purpose != "rpc":
        raise SettingError(
            "--restart=worker is for RPC jobs, since a restarted worker cannot rejoin a pipeline; "
            "drop the flag, and a failure restarts every worker"
        )
    if rank is None:
        raise SettingError("this process has no rank: pass rank=, or start it with `stagewire run`")
    if world_size is not None and not 0 <= rank < world_size:
        raise SettingError(f"rank {rank} is outside a world of size {world_size}")
    if rank < 0:
        raise SettingError(f"rank must not be negative, but is {rank}")

    # A launcher's job is this group only if it has the same size.
    launched = world_size is not None and _variable("WORLD_SIZE") == str(world_size)
    launched |= replaceable and url.scheme == "env"
    job = purpose
    if launched and (run := _variable("TORCHELASTIC_RUN_ID")):
        job += f" of run {run}, generation {_variable('STAGEWIRE_GENERATION') or 0}"

    place: str | tuple[str, int]
    if url.scheme == "file":
        if not (place := url.path) or url.netloc:
            raise SettingError(f"init_method must be file:///ABSOLUTE/PATH, not {init_method!r}")
    else:
        host, port = _address(url)
        on_one_machine = launched and _variable("LOCAL_WORLD_SIZE") == _variable("WORLD_SIZE")
        place = "127.0.0.1" if on_one_machine and not is_loopback(host) else host, port
    advertise = advertise or _variable("STAGEWIRE_ADVERTISE") or None
    if not replaceable or world_size in (None, 1):
        return Plan(rank, world_size, job, place, advertise, replaceable)
    # The launcher's directory, which is private to this job and node.
    directory = os.path.dirname(_variable("TORCHELASTIC_ERROR_FILE"))
    name = f"shutdown-{_variable('STAGEWIRE_GENERATION')}-{_variable('RANK')}-{rank}"
    mark = os.path.join(directory, name) if directory else None
    return Plan(rank, None, job, place, advertise, True, world_size, mark)


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _number(text: str, name: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise SettingError(f"{name} must be a whole number, not {text!r}") from None


def _setting(url: SplitResult, name: str) -> int | None:
    if values := parse_qs(url.query).get(name):
        return _number(values[-1], f"{name} in init_method")
    if url.scheme == "env" and (text := _variable(name.upper())):
        return _number(text, name.upper())
    return None


def _address(url: SplitResult) -> tuple[str, int]:
    if url.scheme == "tcp":
        if not url.hostname or not url.port:
            raise SettingError(f"init_method must be tcp://HOST:PORT, not {url.geturl()!r}")
        return url.hostname, url.port
    for name in "MASTER_ADDR", "MASTER_PORT":
        if not _variable(name):
            raise SettingError(
                f"{name} is not set: set it, pass an init_method, or use `stagewire run`"
            )
    port = _number(_variable("MASTER_PORT"), "MASTER_PORT")
    if not 0 < port < 65536:
        raise SettingError(f"MASTER_PORT must be from 1 to 65535, not {port}")
    return _variable("MASTER_ADDR").strip("[]"), port
