"""Which environment variables may differ between a template and the workers forked from it.

What Python code reads at import can be watched, but what native code reads cannot. So only
variables that are known not to configure a native library as it loads may differ.
"""

from . import PULSE_VARIABLE

#: Every worker has these, and a template has none of them.
ALWAYS_SET = {
    *(f"{s}{name}" for s in ("", "LOCAL_", "GROUP_", "ROLE_") for name in ("RANK", "WORLD_SIZE")),
    *("ROLE_NAME", "MASTER_ADDR", "MASTER_PORT", "STAGEWIRE_GENERATION"),
    *(f"TORCHELASTIC_{name}" for name in ("RUN_ID", "RESTART_COUNT", "MAX_RESTARTS")),
    *(f"TORCHELASTIC_{name}" for name in ("USE_AGENT_STORE", "ERROR_FILE", "SIGNALS_TO_HANDLE")),
}
# Read when a device or a process group is first used.
_LATE = {"CUDA_VISIBLE_DEVICES", *(f"{s}_SOCKET_IFNAME" for s in ("GLOO", "NCCL", "TP"))}


def is_identity(name: str) -> bool:
    """Whether it gives a worker's place in the job. A template has none of these."""
    return name in ALWAYS_SET or name == PULSE_VARIABLE or name.startswith("TORCHELASTIC_")


def may_differ(name: str) -> bool:
    """Whether a worker may have its own value, provided that no import has read the template's."""
    return is_identity(name) or name in _LATE or name.startswith("STAGEWIRE_")
