"""Running a job's worker processes on many nodes, and restarting them when one fails.

The agent imports this package, so nothing here may load torch or the native module on import.
Each public name is therefore loaded when it is first asked for.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stagewire.checkpoints import CheckpointError
    from stagewire.elastic import data as data
    from stagewire.elastic.call import JobFailedError, launch
    from stagewire.elastic.heartbeat import progress
    from stagewire.elastic.job import LaunchError
    from stagewire.elastic.state.api import State

__all__ = ["CheckpointError", "JobFailedError", "LaunchError", "State", "launch", "progress"]

_MODULES = {
    "CheckpointError": "..checkpoints",
    "JobFailedError": ".call",
    "LaunchError": ".job",
    "State": ".state.api",
    "launch": ".call",
    "progress": ".heartbeat",
}


def __getattr__(name: str) -> Any:
    if name == "data":
        return import_module(f"{__name__}.data")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_MODULES[name], __name__), name)
    return value
