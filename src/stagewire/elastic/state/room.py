"""Whether there is memory for the slots. A page too many does not fail, but kills a process."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from stagewire.checkpoints import CheckpointError
from stagewire.linux import memory_cgroups

# The files of each version of cgroups: the limit, the use, and the prefix of whole-tree statistics.
_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def check_room(needed: int, plan: str, root: str = "/") -> None:
    room, where = min(_rooms(root))
    if needed > room:
        raise CheckpointError(
            f"State needs {amount(needed)} more of host memory, for {plan}, but {where} has only "
            f"{amount(max(room, 0))} left. Give the job more memory, or track less"
        )


def amount(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def _rooms(root: str) -> Iterator[tuple[int, str]]:
    machine = Path(root, "proc/meminfo").read_text()
    yield 1024 * _field(machine, "MemAvailable:"), "the machine"
    for group in map(Path, memory_cgroups(root)):
        for limit_file, use_file, tree in _FILES:
            with suppress(OSError, ValueError):  # Hidden, of the other version, or "max".
                limit = int((group / limit_file).read_text())
                use, statistics = (
                    (group / use_file).read_text(),
                    (group / "memory.stat").read_text(),
                )
                # The kernel drops cached files before it kills.
                cache = sum(_field(statistics, f"{tree}{s}active_file") for s in ("", "in"))
                yield limit - int(use) + cache, f"its cgroup, which is limited to {amount(limit)},"


def _field(text: str, name: str) -> int:
    found = re.search(rf"^{name} +(\d+)", text, re.MULTILINE)
    return int(found[1]) if found else 0
