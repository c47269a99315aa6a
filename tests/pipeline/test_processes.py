"""Stages in real processes, which really die. Run as a script, this file is one of them."""

import copy
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack

import torch
from torch import nn
from torch.nn import functional as F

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


def run_job(fault):
    """Each rank's exit status and output. There is no launcher, which would stop the survivors."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    job = {"WORLD_SIZE": str(STAGES), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    with ExitStack() as stack:
        processes = []
        for rank in range(STAGES):
            process = subprocess.Popen(
                [sys.executable, __file__, fault],
                env={**os.environ, **job, "RANK": str(rank), "OMP_NUM_THREADS": "1"},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        outputs = [process.communicate(timeout=60)[0] for process in processes]
        return [process.returncode for process in processes], outputs


def test_processes_match_the_unsplit_model_and_exit_cleanly():
    assert run_job("none") == ([0] * STAGES, [""] * STAGES)


def test_a_killed_stage_ends_the_others():
    statuses, outputs = run_job("kill")
    assert statuses == [TOLD_BY_A_PEER, -signal.SIGKILL, TOLD_BY_A_PEER], outputs
    assert "PeerDiedError" in outputs[0] + outputs[2]


def test_a_raising_stage_shows_its_traceback_everywhere():
    statuses, outputs = run_job("raise")
    assert statuses == [TOLD_BY_A_PEER, 1, TOLD_BY_A_PEER], outputs
    for output in outputs:
        assert "in fail" in output
        assert "KeyError: 'the fuse blew'" in output


if __name__ == "__main__":
    stage(sys.argv[1])
