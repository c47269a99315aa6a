"""The worker that `survival` kills: the example's model, trained for ever in one of three ways.

Each rank keeps its process id, its step and the time of its first step in a shared file.
"""

import mmap
import os
import sys
import time
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import torch
import torch.distributed as dist

from examples.train_gpt import BATCH, CONTEXT, gpt, next_token_loss
from stagewire import elastic
from stagewire.pipeline import Pipeline

VOCABULARY, MICROBATCHES = 96, 4
PID, STEP, FIRST_STEP, FIELDS = range(4)


def board(folder: Path) -> "memoryview[float]":
    with (folder / "board").open("r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("d")


def batch(step: int) -> tuple[torch.Tensor, torch.Tensor]:
    rng = torch.Generator().manual_seed(step)
    ids = torch.randint(VOCABULARY, (BATCH, CONTEXT + 1), generator=rng)
    return ids[:, :-1], ids[:, 1:]


def with_stagewire(folder: Path, commits: int) -> Iterator[int]:
    pipe = Pipeline(gpt(VOCABULARY), microbatches=MICROBATCHES, loss_fn=next_token_loss)
    optimizer = torch.optim.AdamW(pipe.parameters(), fused=True)
    state = (
        elastic.State(path=folder / "state", model=pipe, optimizer=optimizer) if commits else None
    )
    while True:
        x, y = batch(pipe.steps)
        pipe.step(x, target=y)
        optimizer.step()
        optimizer.zero_grad()
        if state:
            state.commit()
        yield pipe.steps


def with_torch(folder: Path, interval: int) -> Iterator[int]:
    """Each rank saves its own stage, unsynced, which is as cheap as torch's checkpoints get."""
    from torch.distributed import pipelining

    dist.init_process_group("gloo")
    rank, whole = dist.get_rank(), gpt(VOCABULARY)
    model = whole[3:] if rank else whole[:3]
    stage = pipelining.PipelineStage(model, rank, 2, torch.device("cpu"))
    schedule = pipelining.Schedule1F1B(stage, MICROBATCHES, loss_fn=next_token_loss)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    newest = torch.tensor(max((int(p.stem) for p in folder.glob(f"*.{rank}")), default=0))
    dist.all_reduce(newest, dist.ReduceOp.MIN)
    if start := int(newest):
        weights, moments = torch.load(folder / f"{start}.{rank}")
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    for step in count(start + 1):
        x, y = batch(step - 1)
        schedule.step(target=y, return_outputs=False) if rank else schedule.step(x)
        optimizer.step()
        optimizer.zero_grad()
        if step % interval == 0:
            torch.save(
                (model.state_dict(), optimizer.state_dict()), draft := folder / f"draft{rank}"
            )
            draft.replace(folder / f"{step}.{rank}")
            (folder / f"{step - 2 * interval}.{rank}").unlink(missing_ok=True)
        yield step


def main(way: str, folder: Path, interval: int) -> None:
    torch.manual_seed(0)
    own = board(folder)[FIELDS * int(os.environ["RANK"]) :]
    train = with_torch if way == "torchrun" else with_stagewire
    for step in train(folder, interval):
        own[STEP] = step
        if own[PID] != os.getpid():
            own[FIRST_STEP], own[PID] = time.monotonic(), os.getpid()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
