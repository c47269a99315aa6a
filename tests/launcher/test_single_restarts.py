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


def test_a_pipeline_is_refused(launch):
    source = """
        from stagewire.transport.plan import make_plan
        make_plan("pipeline", "env://", None, None)
    """
    job = launch("--restart worker --max-restarts 1", source)
    assert job.finish() == 1
    assert "cannot rejoin a pipeline" in job.errors


@pytest.mark.parametrize("victim", [0, 2])
def test_a_stock_program_waits_for_everyone_and_for_replacements(launch, victim):
    source = """
        from stagewire import rpc
        rpc.init_rpc(f"w{RANK}", rank=RANK, world_size=3)
        tell(present=len(rpc.get_worker_infos()))
        if RANK == 0:
            gate()
            tell(pids=[rpc.rpc_sync(rank, os.getpid) for rank in range(3)])
        rpc.shutdown()
    """
    job = launch("--nproc-per-node 3 --restart worker --max-restarts 1", source)
    told = job.hear(3)
    os.kill(told[victim]["pid"], signal.SIGKILL)
    (told[victim],) = job.hear()
    assert [facts["present"] for facts in told] == [3] * 3
    job.open_gate()
    assert job.finish() == 0, job.errors
    assert job.told[0]["pids"] == [facts["pid"] for facts in told]


# The victim's first process dies as it is about to send its nth word of the final exchange.
DIE_IN_SHUTDOWN = """
    from stagewire import rpc
    from stagewire.rpc.replacements import Ending
    victim, left = map(int, sys.argv[1:])
    is_victim = RANK == victim and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    def send(*arguments, original=Ending._tell):
        global left
        if is_victim and (left := left - 1) == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        original(*arguments)
    Ending._tell = send
    rpc.init_rpc(f"w{RANK}")
    rpc.shutdown()
    if is_victim:
        os.kill(os.getpid(), signal.SIGKILL)
    if RANK == 0 and left > 4:
        forever()
"""


@pytest.mark.parametrize(
    ("victim", "word", "recovers"),
    [(1, 2, True), (0, 2, True), (0, 4, True), (1, 3, False), (1, 9, False), (0, 9, False)],
)
def test_a_death_in_or_after_shutdown_hangs_nobody(launch, victim, word, recovers):
    flags = "--nproc-per-node 3 --restart worker --max-restarts 1"
    job = launch(flags, DIE_IN_SHUTDOWN, str(victim), str(word))
    assert job.finish() == (0 if recovers else 1), job.errors
    assert "restarting it alone" in job.errors
    assert ("no group to rejoin" in job.errors) != recovers


def test_a_worker_that_exits_without_shutdown_is_given_up(launch):
    source = """
        from stagewire import rpc
        rpc.init_rpc(f"w{RANK}")
        rpc.barrier()
        if RANK == 0:
            rpc.current.active.options.peer_timeout = 0.1
            try:
                rpc.shutdown()
            except RuntimeError as error:
                tell(error=str(error))
    """
    job = launch("--nproc-per-node 2 --restart worker --max-restarts 1", source)
    assert job.finish() == 0, job.errors
    assert "was not restarted" in job.told[0]["error"]


def test_a_program_can_start_a_second_group(launch):
    source = """
        from stagewire import rpc
        for _ in range(3):
            rpc.init_rpc(f"w{RANK}")
            assert rpc.rpc_sync((RANK + 1) % 3, os.getpid) != os.getpid()
            rpc.shutdown()
    """
    job = launch("--nproc-per-node 3 --restart worker --max-restarts 1", source)
    assert (job.finish(), job.errors) == (0, "")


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
