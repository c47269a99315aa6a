"""The RPC examples, run as a newcomer runs them."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name):
    result = subprocess.run(
        [sys.executable, "-m", "stagewire", "run", "--nproc-per-node", "3", EXAMPLES / name],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONWARNINGS": "error"},
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def figures(pattern, output):
    return [float(figure) for figure in re.findall(pattern, output)]


def test_the_parameter_server_learns():
    first, last = figures(r"loss (\S+)", run("parameter_server.py"))
    assert last < first / 10


def test_the_remote_table_learns_and_the_replicas_stay_identical():
    output = run("remote_embedding.py")
    assert figures(r"accuracy (\S+)%", output)[0] > 90
    assert figures(r"the 2 replicas differ by (\S+)", output) == [0]


def test_the_learner_improves_the_actors():
    first, *_, last = figures(r"up for (\d+)", run("actor_learner.py"))
    assert first < 30 < 80 < last


@pytest.mark.parametrize("name", ["parameter_server", "remote_embedding", "actor_learner"])
def test_a_lone_process_is_told_how_to_start_the_rest(name, monkeypatch):
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    with pytest.raises(SystemExit, match="stagewire run --nproc-per-node 3"):
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
