"""Under the launcher on one node, with workers that really die."""

import os
import re
import signal
import subprocess
import sys

import pytest

from stagewire.checkpoints import Checkpoint
from stagewire.elastic import CheckpointError, State

IMPORTS = "torch, stagewire.pipeline, stagewire.elastic.state.api"

KILLED = """
    import hashlib, random
    from torch import nn
    from stagewire import elastic
    from stagewire.elastic.state.slots import Slot

    # SIGALRM kills wherever the process is, in the middle of a copy too.
    fate, kills = random.Random(GENERATION), int(sys.argv[1])
    doomed = GENERATION < kills and fate.randrange(2) == RANK
    moment = ["step", "unsealed", "step", "copy", "restore"][GENERATION % 5]
    def die_within(seconds):
        signal.setitimer(signal.ITIMER_REAL, fate.uniform(1e-6, seconds))

    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(256, 256), nn.Dropout(0.2), nn.Tanh()) for _ in range(4)]
    pipe = stagewire.pipeline.Pipeline(nn.Sequential(*blocks), microbatches=2, loss_fn=nn.MSELoss())
    optimizer = torch.optim.AdamW(pipe.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    if doomed and moment == "restore":
        die_within(0.02)
    state = elastic.State(model=pipe, optimizer=optimizer, schedule=schedule, step=0)
    tell(generation=GENERATION, resumed=state.step, source=state.status.resumed_from)
    last = state.step + fate.randint(1, 5)
    while state.step < 110:
        x, y = torch.randn(2, 4, 256)
        pipe.step(x, target=y)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        state.step += 1
        if doomed and state.step == last and moment != "restore":
            if moment == "unsealed":
                Slot.seal = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
            else:
                die_within(0.005 if moment == "step" else 0.0003)
        state.commit()
        tell(generation=GENERATION, committed=state.step)
        if doomed and state.step > last + 1:
            forever()
    if doomed:
        forever()
    weights = b"".join(value.numpy().tobytes() for value in pipe.state_dict().values())
    tell(generation=GENERATION, digest=hashlib.sha256(weights).hexdigest())
"""


def test_twenty_kills_change_no_bit_and_two_jobs_at_once_stay_apart(launch, tmp_path):
    flags = "--nproc-per-node 2 --max-restarts 20"
    jobs = [launch(flags, KILLED, kills, imports=IMPORTS) for kills in ("20", "0")]
    assert [job.finish() for job in jobs] == [0, 0], [job.errors for job in jobs]
    killed, calm = ([(t["generation"], t["digest"]) for t in j.told if "digest" in t] for j in jobs)
    assert killed == [(20, calm[0][1])] * 2
    assert [told["resumed"] for told in jobs[1].told if "resumed" in told] == [0, 0]
    assert len(os.listdir(tmp_path / "stagewire-state")) == 2

    for start in (told for told in jobs[0].told if "resumed" in told and told["generation"]):
        before = [t for t in jobs[0].told if t["generation"] < start["generation"]]
        reached = [[t.get("committed", 0) for t in before if t["rank"] == r] for r in (0, 1)]
        assert start["resumed"] >= max(map(max, reached)) - 1
        assert start["source"] == "memory" or not start["resumed"]


COUNTING = """
    from stagewire import elastic
    from stagewire.elastic.data import ElasticDataLoader

    loader = ElasticDataLoader(range(1000), 1, shuffle=False, num_workers=1)
    state = elastic.State(loader=loader, seen=[], write_every=1e6)
    tell(seen=state.seen, source=state.status.resumed_from)
    for batch in loader:
        state.seen.append(batch.item())
        if len(state.seen) % 3 == 0:
            tell(seen=state.seen)
            order = os.read(0, 1)
            if order == b"!":
                raise ValueError("a bad batch")
        state.commit()
"""


def test_a_preemption_loses_nothing_and_the_announced_command_resumes(launch):
    job = launch("--nproc-per-node 2", COUNTING, imports=IMPORTS)
    assert [told["seen"] for told in job.hear(4)] == [[], [0, 1, 2]] * 2
    job.await_message("to resume from it:")
    command = job.process.stderr.readline().decode().strip()
    job.send(signal.SIGTERM)
    job.await_message("received SIGTERM")
    job.open_gate(2)
    assert job.finish() == 1
    commit = int(re.search(r"commit (\d+) is in", job.errors)[1])
    assert commit in (3, 4)
    assert "Traceback" not in job.errors

    again = launch("", launcher=["sh", "-c", f"exec env {command}"])
    first = again.hear(4)[0]
    assert (first["seen"], first["source"]) == (list(range(commit)), "disk")


def test_a_failure_waits_for_no_commit_and_the_directory_stays_locked(launch, tmp_path):
    flags = "--nproc-per-node 2 --max-restarts 1 --shutdown-timeout 1e9"
    job = launch(flags, COUNTING, imports=IMPORTS, env={"STAGEWIRE_STATE": "run"})
    os.kill(job.hear(4)[0]["pid"], signal.SIGKILL)
    resumed = job.hear(4)[0]
    assert (resumed["seen"], resumed["source"]) == ([0, 1], "memory")

    with pytest.raises(CheckpointError, match="in use by another job"):
        State(path=tmp_path / "run")

    # With no restart left, an error on one rank writes the last commit, though the other is stuck.
    job.open_gate(2)
    assert [told["seen"][-1] for told in job.hear(2)] == [5, 5]
    job.process.stdin.write(b"!")
    assert job.finish() == 1
    assert Checkpoint(tmp_path / "run").items["state.seen"]["entries"]["value"] == [0, 1, 2, 3, 4]


def test_a_script_with_no_launcher_writes_as_it_exits_and_says_how_to_resume(tmp_path):
    (tmp_path / "train.py").write_text(
        "from stagewire import elastic\n"
        "state = elastic.State(runs=0)\n"
        "state.runs += 1\n"
        "state.commit()\n"
        "print(state.runs)\n"
    )

    def run(command):
        options = {"cwd": tmp_path, "capture_output": True, "text": True, "check": True}
        return subprocess.run(command, shell=True, **options)

    first = run(f"{sys.executable} train.py")
    assert (first.stdout, run(first.stderr.splitlines()[1]).stdout) == ("1\n", "2\n")
