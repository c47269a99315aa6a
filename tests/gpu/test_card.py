"""What only a real card can run: `Pipe`'s side streams, warm restarts, commits, and the example."""

import copy

import pytest
import torch
from torch import nn

from stagewire.pipeline import Pipe, WithDevice
from tests.examples.test_train_gpt import losses, run
from tests.gpu.test_pipeline import GPU, Slow, close
from tests.launcher.launch import launch  # noqa: F401


def pipe_through_the_host(_):
    """Neighbours on one card would be one partition. Busy streams expose a copy that is early."""
    for checkpoint in "never", "always":
        first, last = (nn.Sequential(nn.Linear(64, 64), Slow()).to(GPU) for _ in range(2))
        model = nn.Sequential(first, nn.Linear(64, 64), WithDevice(Slow(), GPU), last)
        whole = copy.deepcopy(nn.Sequential(first, model[1], Slow(), last)).to(GPU)
        pipe, x = Pipe(model, 4, checkpoint), torch.randn(16, 64).to(GPU)
        (expected := whole(x)).square().mean().backward()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            (output := pipe(Slow()(x) / 2).local_value()).square().mean().backward()
            close(output.detach(), expected.detach())
            for ours, theirs in zip(pipe.parameters(), whole.parameters(), strict=True):
                close(ours.grad.to(GPU), theirs.grad)


def test_a_pipe_orders_its_side_streams(job, card):
    card.start(job, pipe_through_the_host, 0).result()


TRAIN = """
    warm = "torch._dynamo" in sys.modules  # which only the template imports so early
    from stagewire import elastic
    from stagewire.pipeline import Pipeline

    def build():
        torch.manual_seed(0)
        return torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))

    def batch(step):
        return torch.randn(2, 8, 256, generator=torch.Generator().manual_seed(step))

    loss_fn = torch.nn.functional.mse_loss
    pipe = Pipeline(build(), microbatches=2, loss_fn=loss_fn, device="auto")
    optimizer = torch.optim.SGD(pipe.parameters(), 0.5, 0.9)
    state = elastic.State(model=pipe, optimizer=optimizer)
    start = pipe.steps
    for step in range(start, 10):
        if (step, RANK, start) == (6, 1, 0):
            os.kill(os.getpid(), signal.SIGKILL)
        x, y = batch(step)
        pipe.step(x, target=y)
        optimizer.step()
        optimizer.zero_grad()
        state.commit()
    state.close(keep=False)

    whole = build().to(pipe.device)
    optimizer = torch.optim.SGD(whole.parameters(), 0.5, 0.9)
    for step in range(10):
        x, y = batch(step).to(pipe.device)
        loss_fn(whole(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    for name, parameter in pipe.named_parameters():
        torch.testing.assert_close(parameter, whole.get_parameter(name), rtol=1e-4, atol=1e-4)
    tell(start=start, device=pipe.device.type, warm=warm)
"""


@pytest.mark.usefixtures("card")
def test_a_warm_restart_starts_cuda_and_resumes_from_the_cards_state(launch):  # noqa: F811
    job = launch("--nproc-per-node 2 --max-restarts 1", TRAIN, imports="torch")
    told = job.hear(2)
    assert job.finish() == 0, job.errors
    # A commit's copy from the card ends during the next step.
    assert [(t["device"], t["warm"], 4 <= t["start"] <= 6) for t in told] == [
        ("cuda", True, True)
    ] * 2


@pytest.mark.usefixtures("card")
def test_the_example_learns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, last = losses(run("--steps", 30, processes=2))
    assert last < first - 1.5
