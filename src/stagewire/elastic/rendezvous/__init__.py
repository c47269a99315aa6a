"""How a job's agents find each other, and agree on who runs in each generation.

An agent makes `Settings` with `parse_settings`, opens a `Session`, and follows its events:

    join ──> Formed ──> start the workers ──> finish ──> Ended
     ^                     │         │           │
     │          report_failure     Regroup <─────┘
     │                     v         v
     └──────────────── stop the workers

`Ended` or `Lost` may come at any point, and is the last event. Importing this package loads no
back end, starts no thread and opens nothing.
"""

from stagewire.elastic.rendezvous.events import (
    Cause,
    Ended,
    Event,
    Failure,
    Formed,
    Lost,
    Member,
    Notice,
    Regroup,
    RendezvousError,
    Status,
    Waiting,
)
from stagewire.elastic.rendezvous.session import Session
from stagewire.elastic.rendezvous.settings import DEFAULT_PORT, Settings, parse_settings
from stagewire.elastic.rendezvous.status import read_status

__all__ = [
    "DEFAULT_PORT",
    "Cause",
    "Ended",
    "Event",
    "Failure",
    "Formed",
    "Lost",
    "Member",
    "Notice",
    "Regroup",
    "RendezvousError",
    "Session",
    "Settings",
    "Status",
    "Waiting",
    "parse_settings",
    "read_status",
]
