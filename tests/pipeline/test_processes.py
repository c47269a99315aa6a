"""Stages in real processes, which really die. Run as a script, this file starts them."""

import copy
import gc
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.fx.experimental.symbolic_shapes  # Each rank would, in its first backward pass.
from torch import nn
from torch.nn import functional as F

from stagewire.elastic.agent.ports import reserve_port
from stagewire.errors import PeerError
from stagewire.pipeline import Pipeline

STAGES = 3
TOLD_BY_A_PEER = 7


def stage(fault):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(STAGES)))
    reference = copy.deepcopy(model)
    x, y = torch.randn(2, 301, 256)
    pipe = Pipeline(model, microbatches=4, loss_fn=F.mse_loss)

    wanted = F.mse_loss(reference(x), y)
    wanted.backward()
    torch.testing.assert_close(pipe.step(x, target=y), wanted)
    for name, parameter in pipe.named_parameters():
        torch.testing.assert_close(parameter.grad, reference.get_parameter(name).grad)

    def fail(*_):
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "raise":
            raise KeyError("the fuse blew")

    pipe.clip_grad_norm_(1.0)  # No rank gets past this until all have finished the first step.
    model[1].register_forward_hook(fail)
    try:
        pipe.step(x, target=y)
    except PeerError as error:
        print(type(error).__name__, error)
        sys.exit(TOLD_BY_A_PEER)


def run_job(fault, directory):
    """Forks the ranks, which end as programs do, and returns their exit statuses.

    There is no launcher, which would stop the survivors.
    """
    with reserve_port() as port:
        job = {"WORLD_SIZE": str(STAGES), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        children = []
        for rank in range(STAGES):
            if (pid := os.fork()) == 0:
                signal.alarm(60)
                os.environ.update(job, RANK=str(rank))
                with open(directory / f"{fault}{rank}", "w") as output:
                    os.dup2(output.fileno(), 1)
                    os.dup2(output.fileno(), 2)
                stage(fault)
                sys.exit()
            children.append(pid)
        return [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in children]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """By fault, each rank's exit status and output. One import of torch serves them all."""
    directory = tmp_path_factory.mktemp("stages")
    statuses = json.loads(subprocess.check_output([sys.executable, __file__, directory]))
    return {
        fault: (codes, [(directory / f"{fault}{rank}").read_text() for rank in range(STAGES)])
        for fault, codes in statuses.items()
    }


def test_processes_match_the_unsplit_model_and_exit_cleanly(jobs):
    assert jobs["none"] == ([0] * STAGES, [""] * STAGES)


def test_a_killed_stage_ends_the_others(jobs):
    statuses, outputs = jobs["kill"]
    assert statuses == [TOLD_BY_A_PEER, -signal.SIGKILL, TOLD_BY_A_PEER], outputs
    assert "PeerDiedError" in outputs[0] + outputs[2]


def test_a_raising_stage_shows_its_traceback_everywhere(jobs):
    statuses, outputs = jobs["raise"]
    assert statuses == [TOLD_BY_A_PEER, 1, TOLD_BY_A_PEER], outputs
    for output in outputs:
        assert "in fail" in output
        assert "KeyError: 'the fuse blew'" in output


if __name__ == "__main__":
    gc.freeze()
    print(json.dumps({f: run_job(f, Path(sys.argv[1])) for f in ("none", "kill", "raise")}))
