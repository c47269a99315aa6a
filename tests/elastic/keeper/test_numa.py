"""Binding workers to CPUs, on a made-up machine."""

import os

import pytest

from stagewire.elastic.keeper.numa import Topology
from stagewire.elastic.messages import Started, StartFailed
from tests.elastic.keeping import keeping as keeping

GPUS = ["0000:01:00.0", "0000:02:00.0", "0000:03:00.0"]


@pytest.fixture
def sysfs(keeping):
    """A socket of two nodes, each of two complexes of two cores. CPUs n and n + 8 share one."""
    for gpu, node in zip(GPUS, (-1, 1, 1), strict=True):
        keeping.write(f"bus/pci/devices/{gpu}/numa_node", f"{node}\n")
    for node, cpus in enumerate(("0-3,8-11\n", "4-7,12-15\n")):
        keeping.write(f"devices/system/node/node{node}/cpulist", cpus)
    for cpu in range(16):
        core, first = cpu % 8, cpu % 8 // 2 * 2
        for name, text in {
            "topology/core_siblings_list": "0-15",
            "topology/thread_siblings_list": f"{core},{core + 8}",
            "cache/index0/level": "1",
            "cache/index3/level": "3",
            "cache/index3/shared_cpu_list": f"{first}-{first + 1},{first + 8}-{first + 9}",
        }.items():
            keeping.write(f"devices/system/cpu/cpu{cpu}/{name}", text + "\n")
    return keeping.directory


def test_each_mode_picks_among_the_allowed_cpus(sysfs):
    def near(mode, allowed=range(1, 15)):
        return [Topology(sysfs, allowed).cpus_near(GPUS, index, mode) for index in range(3)]

    first, second = [1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14]
    assert near("node") == [first, second, second]
    assert near("socket") == [list(range(1, 15))] * 3
    assert near("exclusive") == [first, [4, 5, 12, 13], [6, 7, 14]]
    assert near("core-complex") == [[1, 8, 9], [4, 5, 12, 13], [6, 7, 14]]
    with pytest.raises(ValueError, match="1 cores for 2 GPUs"):
        near("exclusive", [0, 4, 12])
    with pytest.raises(ValueError, match="no CPU on NUMA node 1"):
        near("node", [0])


@pytest.mark.parametrize("warm", [True, False])
def test_workers_are_bound_and_each_needs_a_gpu(keeping, warm):
    allowed = sorted(os.sched_getaffinity(0))
    near = [allowed[-1:], allowed[:1]]
    keeping.open(f"""
        from stagewire.elastic.keeper import numa
        numa.gpu_addresses = lambda: {GPUS[:2]}
        numa.Topology.cpus_near = lambda _, gpus, index, mode: {near}[index]
    """)
    program = keeping.script("import kit, os\nkit.tell(cpus=[*os.sched_getaffinity(0)])", warm=warm)
    assert [facts["cpus"] for facts in keeping.ask(program, 2, numa_binding="node")] == near
    assert {started.warm for started in keeping.seen(Started)} == {warm}
    keeping.start(program, 3, numa_binding="node")
    assert "a GPU for each worker, and found 2" in keeping.next(StartFailed).reason
