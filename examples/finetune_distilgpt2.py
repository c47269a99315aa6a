"""Fine-tune the pretrained distilgpt2 on your own text, split across processes.

    stagewire run --nproc-per-node 2 examples/finetune_distilgpt2.py book.txt

The model is built without memory, and each process reads only its own layers from the download.
The result is an ordinary Hugging Face model.
"""

import argparse
import logging
import sys
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from stagewire.pipeline import Pipeline

CONTEXT, BATCH = 64, 8


def train(pipe: Pipeline, ids: Tensor, steps: int) -> None:
    optimizer = torch.optim.AdamW(pipe.parameters(), lr=1e-4, fused=True)
    windows = ids.unfold(0, CONTEXT, 1)
    rng = torch.Generator().manual_seed(0)  # Every process draws the same batches.
    for step in range(1, steps + 1):
        batch = windows[torch.randint(len(windows), (BATCH,), generator=rng)]

        loss = pipe.step(input_ids=batch, labels=batch, use_cache=False)
        pipe.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()

        if pipe.rank == 0 and (step in (1, steps) or step % 10 == 0):
            print(f"step {step}/{steps}  loss {loss:.3f}", flush=True)


def write(directory: Path, prompt: str) -> None:
    """From here on, Stagewire has no part."""
    generate = transformers.pipeline(
        "text-generation",
        model=AutoModelForCausalLM.from_pretrained(directory),
        tokenizer=AutoTokenizer.from_pretrained(directory),
    )
    sample = generate(prompt, max_new_tokens=48)[0]["generated_text"]
    # The text is anyone's, so keep it from sending commands to the terminal.
    sample = "".join(c if c.isprintable() or c == "\n" else " " for c in sample)
    print(f"\n{sample}".encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding))


def text_file(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise argparse.ArgumentTypeError(f"{path} is not UTF-8 text") from None


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Fine-tune distilgpt2, split across processes.")
    parser.add_argument("text", type=text_file, help="a UTF-8 file to learn from")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hub name or directory")
    parser.add_argument("--output", type=Path, default="finetuned", help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=30, help="default: %(default)s")
    args = parser.parse_args(arguments)
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    transformers.logging.set_verbosity(logging.ERROR)
    source = args.model
    if not Path(source).is_dir():
        source = snapshot_download(source, allow_patterns=["*.json", "*.txt", "model*.safetensors"])
    tokenizer = AutoTokenizer.from_pretrained(source)
    ids = torch.tensor(tokenizer.encode(args.text))
    if len(ids) < CONTEXT:
        parser.error(f"the text has only {len(ids)} tokens; training needs {CONTEXT} or more")

    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(source)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    pipe = Pipeline(model, weights=source, microbatches=4)
    train(pipe, ids, args.steps)
    pipe.save(args.output)

    if pipe.rank == 0:
        tokenizer.save_pretrained(args.output)
        print(f"Saved to {args.output}")
        write(args.output, prompt=str(tokenizer.decode(ids[:8])))


if __name__ == "__main__":
    main()
