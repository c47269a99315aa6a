"""The manual's samples run as they are printed. One that cannot run here says why."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack

import pytest

from stagewire.elastic.agent.ports import reserve_port
from stagewire.launcher.run import parse_job
from tests.docs.pages import ROOT, blocks
from tests.docs.preludes import SCENES
from tests.launcher.launch import STAGEWIRE, Launch, clean_environment

BLOCKS = blocks()
PYTHON_NOT_RUN = {
    "gpu.md": "needs two GPUs",
    "pipe.md": "needs two GPUs",
}
SHELL_NOT_RUN = {
    r"^make ": "builds the checkout; .ci/run does that",
    r"^pip ": "needs an index; .ci/install installs in these ways",
    r"^docker ": "needs a daemon and a registry",
    r"^kubectl ": "needs a cluster",
    r"--rdzv-backend (etcd|kubernetes)": "needs a cluster, so only its flags are read",
    r"^\S*python -m benchmarks": "takes minutes",
}
# In place of each script that a command names.
WORKER = "import os; os.write(1, b'worker\\n')"


def commands():
    """Each stage of a shell pipeline counts as one, so that it runs even if the next cannot."""
    for block in BLOCKS.values():
        if block.language == "sh":
            for line in re.split(r"\n|\||&&", block.text.replace("\\\n", "")):
                if words := shlex.split(line, comments=True):
                    yield shlex.join(words)


def is_listed(command):
    return any(re.search(pattern, command) for pattern in SHELL_NOT_RUN)


COMMANDS = sorted(set(commands()))
RUNNABLE = [c for c in COMMANDS if c.startswith(("stagewire ", "python -c ")) and not is_listed(c)]


def test_every_sample_runs_or_is_listed():
    run = [sample.name for scene in SCENES.values() for sample in scene.samples]
    written = [name for name, language in BLOCKS if language == "python"]
    assert sorted(written) == sorted([*run, *PYTHON_NOT_RUN])
    assert [c for c in COMMANDS if c not in RUNNABLE and not is_listed(c)] == []
    # A block with no language is output or a diagram.
    for name, block in BLOCKS.items():
        if block.language not in ("python", "sh"):
            assert not block.language, name
            assert not re.search(r"^(stagewire [a-z]+ -|pip |import |from )", block.text, re.M), (
                name
            )


def play(rank, name, folder):
    scene = SCENES[name]
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(scene.ranks), HF_HUB_OFFLINE="1")
    os.environ["STAGEWIRE_STATE"] = str(folder / "state")
    (folder / str(rank)).mkdir()
    os.chdir(folder / str(rank))
    for sample in scene.samples:
        block = BLOCKS[sample.name, "python"]
        names = {"__name__": "__main__"}
        exec(scene.prelude, names)
        exec(sample.before, names)
        # A traceback then shows the page's own lines.
        exec(compile("\n" * block.line + block.text, block.path, "exec"), names)
        exec(compile(sample.after, f"<the check of {sample.name}>", "exec"), names)


@pytest.mark.parametrize("name", SCENES)
def test_python_samples(name, job, tmp_path):
    for shared in "run", "tuned":
        (tmp_path / shared).mkdir()
    job.run(play, SCENES[name].ranks, name, tmp_path)


def on_this_machine(command, port):
    """Hosts become loopback, and GPUs become a number."""
    command = re.sub(r"(--rdzv-endpoint) \S+", rf"\1 127.0.0.1:{port}", command)
    command = re.sub(r"--port \d+", f"--host 127.0.0.1 --port {port}", command)
    program, *words = shlex.split(command.replace("--nproc-per-node gpu", "--nproc-per-node 2"))
    return [*(STAGEWIRE if program == "stagewire" else [sys.executable]), *words]


@pytest.fixture
def scripts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").mkdir()
    for script in re.findall(r"[\w/]+\.py\b", " ".join(COMMANDS)):
        assert "/" not in script or (ROOT / script).exists()
        (tmp_path / script).write_text(WORKER)


@pytest.mark.usefixtures("scripts")
@pytest.mark.parametrize("command", RUNNABLE)
def test_shell_samples(command):
    with ExitStack() as stack:
        words = on_this_machine(command, stack.enter_context(reserve_port()))
        job = parse_job(words[4:], {}) if command.startswith("stagewire run") else None
        environment = clean_environment(PET_RDZV_CONF="last_call_timeout=0.01" * bool(job))
        nodes = []
        for _ in range(job.rendezvous.min_nodes if job else 1):
            nodes.append(Launch(words, env=environment, stdin=subprocess.DEVNULL))
            stack.callback(nodes[-1].close)
        if command.startswith("stagewire rendezvous"):
            nodes[0].await_message("listens on")
            nodes[0].process.terminate()
        for node in nodes:
            output, errors = node.process.communicate(timeout=60)
            assert node.process.returncode == 0, errors.decode()
            assert not job or output == b"worker\n" * job.workers


@pytest.mark.usefixtures("scripts")
def test_flags_of_the_commands_that_need_a_cluster():
    listed = [c for c in COMMANDS if c.startswith("stagewire run") and is_listed(c)]
    backends = {parse_job(shlex.split(c)[2:], {}).rendezvous.backend for c in listed}
    assert backends == {"etcd", "kubernetes"}
