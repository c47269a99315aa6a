"""What to run, described apart from the command line that asked for it."""

import os
from dataclasses import dataclass, field

from stagewire.errors import StagewireError


class LaunchError(StagewireError):
    """The workers could not be started or watched. A worker's own failure is not one of these."""


def _unique_id() -> str:
    return os.urandom(16).hex()


@dataclass(frozen=True)
class Job:
    command: tuple[str, ...]
    workers: int = 1
    max_restarts: int = 0
    #: Seconds between asking the workers to stop and killing them.
    grace: float = 30.0
    master_addr: str = "127.0.0.1"
    #: Zero picks a free port for each generation.
    master_port: int = 0
    role: str = "default"
    run_id: str = field(default_factory=_unique_id)
