"""`--numa-binding`: the CPUs near each worker's GPU, as the kernel describes the machine."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from stagewire.elastic.system.devices import gpu_addresses
from stagewire.errors import SettingError


def cpus_of(local_rank: int, mode: str) -> list[int]:
    """Where the worker that uses the GPU of this index should run."""
    if local_rank >= len(gpus := gpu_addresses()):
        raise SettingError(f"--numa-binding needs a GPU for each worker, and found {len(gpus)}")
    try:
        return Topology(Path("/sys"), os.sched_getaffinity(0)).cpus_near(gpus, local_rank, mode)
    except (OSError, ValueError) as error:
        raise SettingError(f"--numa-binding={mode} cannot apply: {error}") from None


class Topology:
    """The machine, less the CPUs that a scheduler has kept from this job."""

    def __init__(self, sysfs: Path, allowed: Iterable[int]) -> None:
        self._devices, self._system = sysfs / "bus/pci/devices", sysfs / "devices/system"
        self._allowed = set(allowed)

    def cpus_near(self, gpus: Sequence[str], index: int, mode: str) -> list[int]:
        # A machine with a single node says -1.
        nodes = [max(int((self._devices / gpu / "numa_node").read_text()), 0) for gpu in gpus]
        node = nodes[index]
        turn, sharers = nodes[:index].count(node), nodes.count(node)
        if not (cpus := self._read(f"node/node{node}/cpulist")):
            raise ValueError(f"this job has no CPU on NUMA node {node}, where GPU {index} is")
        match mode:
            case "node":
                chosen = [cpus]
            case "socket":
                chosen = self._groups(cpus, "topology/core_siblings_list")
            case "exclusive":
                cores = self._groups(cpus, "topology/thread_siblings_list")
                if len(cores) < sharers:
                    raise ValueError(f"NUMA node {node} has {len(cores)} cores for {sharers} GPUs")
                chosen = cores[len(cores) * turn // sharers : len(cores) * (turn + 1) // sharers]
            case _:
                caches = (self._system / f"cpu/cpu{cpus[0]}/cache").glob("index*")
                last = max(caches, key=lambda cache: int((cache / "level").read_text()))
                complexes = self._groups(cpus, f"cache/{last.name}/shared_cpu_list")
                chosen = [tuple(c for c in complexes[turn % len(complexes)] if c in cpus)]
        return sorted(cpu for group in chosen for cpu in group)

    def _groups(self, cpus: Iterable[int], relation: str) -> list[tuple[int, ...]]:
        return sorted({self._read(f"cpu/cpu{cpu}/{relation}") for cpu in cpus})

    def _read(self, path: str) -> tuple[int, ...]:
        """The allowed CPUs in a file that reads like "0-3,8"."""
        spans = re.findall(r"(\d+)(?:-(\d+))?", (self._system / path).read_text())
        listed = (cpu for low, high in spans for cpu in range(int(low), int(high or low) + 1))
        return tuple(cpu for cpu in listed if cpu in self._allowed)
