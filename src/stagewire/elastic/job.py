"""What to run, described apart from the command line that asked for it."""

from dataclasses import dataclass, field
from typing import Literal

from stagewire.elastic.options import Program, WorkerOptions
from stagewire.elastic.rendezvous import Settings
from stagewire.elastic.system.signals import STOP_SIGNALS
from stagewire.errors import StagewireError


class LaunchError(StagewireError):
    """The workers could not be started or watched. A worker's own failure is not one of these."""


@dataclass(frozen=True)
class Job:
    program: Program
    rendezvous: Settings = field(default_factory=Settings)
    workers: int = 1
    role: str = "default"
    #: What a failure restarts. The rendezvous counts restarts of the job, and each node its own
    #: restarts of single workers.
    restart: Literal["job", "worker"] = "job"
    max_restarts: int = 0
    #: Seconds between asking the workers to stop and killing them.
    grace: float = 30.0
    stop_signals: tuple[int, ...] = STOP_SIGNALS
    #: Where other workers reach this node's. Empty leaves it to the rendezvous.
    address: str = ""
    #: Zero picks a free port for each generation.
    master_port: int = 0
    virtual_local_rank: bool = False
    options: WorkerOptions = field(default_factory=WorkerOptions)
    log_dir: str = ""
    #: A file to append JSON events to.
    events: str = ""
    events_to_console: bool = False
    #: Where health and metrics are served, if anywhere.
    metrics: tuple[str, int] | None = None
    #: The exit code if this node goes before the job is over, so that a scheduler can replace it.
    departure_code: int = 1

    @property
    def one_node(self) -> bool:
        return self.rendezvous.max_nodes == 1
