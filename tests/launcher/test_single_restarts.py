"""`--restart=worker`: one process of an RPC job comes back, and the others run on."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.launcher.launch import heard

EXAMPLE = Path(__file__).parents[2] / "examples" / "actor_learner.py"

# Each worker tells the process id of the other, whenever it is given a question mark.
ASK = """
    from stagewire import errors, rpc
    rpc.init_rpc(f"worker{RANK}")
    tell(restarts=int(os.environ["TORCHELASTIC_RESTART_COUNT"]))
    while os.read(0, 1) == b"?":
        while True:
            try:
                tell(other=rpc.rpc_sync(f"worker{1 - RANK}", os.getpid))
                break
            except (errors.PeerError, errors.UnknownWorkerError):
                select.select([], [], [], 0.01)
    rpc.shutdown()
"""


def test_either_worker_rejoins_under_its_name_until_its_nodes_limit(launch, free_port):
    flags = f"--nnodes 2 --master-port {free_port()} --restart worker --max-restarts 1"
    nodes = [launch(f"{flags} --node-rank {rank}", ASK) for rank in range(2)]
    pids = [pid for (pid,) in heard(nodes, "pid")]
    for victim in 1, 0:
        os.kill(pids[victim], signal.SIGKILL)
        [(pids[victim], restarts)] = heard([nodes[victim]], "pid", "restarts")
        assert restarts == 1
        for node in nodes:
            node.process.stdin.write(b"?")
        assert heard(nodes, "pid", "other") == [tuple(pids), tuple(pids[::-1])]
    os.kill(pids[1], signal.SIGKILL)
    for node in nodes:
        assert (node.finish(), node.told) == (1, [])
        assert f"rank 1 (pid {pids[1]})" in node.errors
        assert "no restart left" in node.errors


def test_a_group_that_could_not_be_rejoined_is_refused(launch):
    source = "from stagewire import rpc; rpc.init_rpc(f'w{RANK}', rank=RANK, world_size=2)"
    job = launch("--nproc-per-node 2 --restart worker --max-restarts 1", source)
    assert job.finish() == 1
    assert "call init_rpc with no world_size" in job.errors


def test_the_learner_survives_a_killed_actor(launch, tmp_path):
    pytest.importorskip("torch")
    flags = "--nproc-per-node 3 --restart worker --max-restarts 1 --events events"
    job = launch(flags, None, EXAMPLE, stderr=subprocess.STDOUT, env={"PYTHONWARNINGS": "error"})
    assert job.process.stdout.readline().startswith(b"round  1")
    events = map(json.loads, (tmp_path / "events").read_text().splitlines())
    os.kill(next(e["pid"] for e in events if e.get("rank") == 2), signal.SIGKILL)
    output = job.process.stdout.read().decode()
    assert job.process.wait(60) == 0, output
    assert "lost actor2" in output
    assert "round  1" not in output
    assert int(output.rpartition("up for ")[2].split()[0]) > 80
