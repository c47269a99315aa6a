"""Train a small GPT, split across processes, and let it write.

    stagewire run --nproc-per-node 2 --max-restarts 3 examples/train_gpt.py

Every process runs this whole script: each builds the same model and draws the same batches, and
`Pipeline` gives each its own share of the layers. Kill one while it trains, and the job carries on
from its last step.
"""

import argparse
import os
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from rich.console import Console
from rich.progress import BarColumn, Progress, TimeRemainingColumn
from torch import Tensor, nn
from torch.nn import functional as F

from stagewire import elastic
from stagewire.pipeline import Pipeline

WIDTH, HEADS, BLOCKS = 64, 4, 4
CONTEXT, BATCH = 48, 32


class Embed(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH))

    def forward(self, ids: Tensor) -> Tensor:
        x: Tensor = self.tokens(ids)
        return x + self.positions[: ids.shape[1]]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        out: Tensor = x + self.mlp(x)
        return out


def gpt(vocabulary: int) -> nn.Sequential:
    blocks = (Block() for _ in range(BLOCKS))
    head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, vocabulary)
    return nn.Sequential(Embed(vocabulary), *blocks, *head)


def next_token_loss(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), target.flatten())


def train(pipe: Pipeline, ids: Tensor, steps: int, console: Console) -> elastic.State:
    optimizer = torch.optim.AdamW(pipe.parameters(), lr=1e-2, betas=(0.9, 0.99), fused=True)
    warm_up_then_decay = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 20, 2 * (1 - step / steps), 1)
    )
    windows = ids.unfold(0, CONTEXT + 1, 1)
    rng = torch.Generator().manual_seed(0)
    # After a restart, this puts them all back as they were at the last commit.
    state = elastic.State(
        model=pipe, optimizer=optimizer, schedule=warm_up_then_decay, rng=rng, step=0
    )
    if int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) and not state.step:
        console.out(f"To see it survive, run this in another terminal: kill -9 {os.getpid()}")

    columns = BarColumn(), "{task.description}", TimeRemainingColumn(elapsed_when_finished=True)
    with Progress(*columns, console=console, disable=not console.is_interactive) as progress:
        bar = progress.add_task("", total=steps, completed=state.step)
        start, first = time.perf_counter(), state.step + 1
        for step in range(first, steps + 1):
            batch = windows[torch.randint(len(windows), (BATCH,), generator=rng)]

            loss = pipe.step(batch[:, :-1], target=batch[:, 1:])
            pipe.clip_grad_norm_(1.0)
            optimizer.step()
            optimizer.zero_grad()
            warm_up_then_decay.step()
            state.step = step
            state.commit()

            speed = (step - first + 1) * BATCH * CONTEXT / (time.perf_counter() - start)
            status = f"step {step}/{steps}  loss {loss:.3f}  {speed:,.0f} tokens/s"
            progress.update(bar, advance=1, description=status)
            if step == first or (not console.is_interactive and (step % 50 == 0 or step == steps)):
                console.out(status)
    return state


def write(pipe: Pipeline, prompt: Tensor, length: int = 240) -> list[int]:
    """Every process gets the logits and has the same seed, so all choose the same tokens."""
    pipe.eval()
    rng = torch.Generator().manual_seed(0)
    ids: list[int] = prompt.tolist()
    while len(ids) < length:
        logits = pipe.evaluate(torch.tensor([ids[-CONTEXT:]]))[0, -1].cpu()
        ids.append(int(torch.multinomial(F.softmax(logits / 0.6, dim=0), 1, generator=rng)))
    return ids


def text_file(path: str) -> str:
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise argparse.ArgumentTypeError(f"{path} is not UTF-8 text") from None
    if len(text) <= CONTEXT:
        problem = f"has only {len(text)} characters" if text else "is empty"
        raise argparse.ArgumentTypeError(f"{path} {problem}; training needs {CONTEXT + 1} or more")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small GPT, split across processes.")
    parser.add_argument(
        "--text", type=text_file, metavar="FILE", help="what to learn (default: Python's manual)"
    )
    parser.add_argument("--steps", type=int, default=400, help="default: %(default)s")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    text = args.text or " ".join("\n".join(topics.values()).split())
    alphabet = sorted(set(text))
    code = {character: number for number, character in enumerate(alphabet)}
    ids = torch.tensor([code[character] for character in text])

    torch.manual_seed(0)
    pipe = Pipeline(gpt(len(alphabet)), microbatches=4, loss_fn=next_token_loss, device="auto")

    console = Console(quiet=pipe.rank != 0, highlight=False)
    console.out(f"Learning {len(text):,} characters on a {pipe.stages}-stage pipeline")
    state = train(pipe, ids, args.steps, console)

    sample = "".join(alphabet[number] for number in write(pipe, prompt=ids[:12]))
    # The text is anyone's, so keep it from sending commands to the terminal.
    sample = "".join(c if c.isprintable() or c == "\n" else " " for c in sample)
    console.out(f"\n{sample}".encode(console.encoding, "replace").decode(console.encoding))
    state.close(keep=False)  # Otherwise the last commit stays on the disk.


if __name__ == "__main__":
    main()
