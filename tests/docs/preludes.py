"""What the manual's Python samples leave to the reader, and what each must have done afterwards."""

import textwrap
from typing import NamedTuple


class Sample(NamedTuple):
    name: str
    before: str = ""
    after: str = ""


class Scene(NamedTuple):
    """Samples that run in turn in one job, each in a new namespace after `prelude`."""

    ranks: int
    prelude: str
    samples: list[Sample]


def code(text):
    return textwrap.dedent(text).strip()


TORCH = """
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
"""
CLASSIFIER = f"""{TORCH}
from stagewire.pipeline import Pipeline

torch.manual_seed(0)
model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
x, y = torch.randn(64, 4), torch.randint(4, (64,))
batches, dataset = [(x, y)] * 2, TensorDataset(x, y)
whole_loss = F.cross_entropy(model(x), y)
"""
PIPE = """
pipe = Pipeline(model, loss_fn=F.cross_entropy)
optimizer = torch.optim.AdamW(pipe.parameters())
"""
EXACT = "torch.testing.assert_close(loss, whole_loss)"
LEARNT = "assert pipe.steps == 2 and loss < whole_loss"

# The samples' model is a tiny one of its kind, in a folder that has its name on the Hub.
LANGUAGE_MODEL = f"""{TORCH}
import os
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoConfig, AutoModelForCausalLM, GPT2Config, GPT2Tokenizer
from stagewire.pipeline import Pipeline

torch.manual_seed(0)
config = GPT2Config(vocab_size=257, n_embd=8, n_layer=3, n_head=2, bos_token_id=0, eos_token_id=0)
model = AutoModelForCausalLM.from_config(config).eval()
directory = "distilbert/distilgpt2"
ids = labels = torch.randint(257, (4, 6))
mask = torch.ones_like(ids)
whole_loss = model(ids, labels=labels).loss
"""
# Each rank has a folder of its own for the Hub, and they share the one that they save in.
PRETRAINED = code("""
    model.save_pretrained(directory)
    vocabulary = dict(zip(["<|endoftext|>", *sorted(ByteLevel.alphabet())], range(257)))
    GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(directory)
    os.symlink("../tuned", "tuned")
    batches = [["An owl", "went to sea"]] * 2
""")

SCENES = {
    "rpc": Scene(
        2,
        f"{TORCH}from stagewire import rpc",
        [
            Sample(
                "rpc.md", after="assert rank or torch.futures.wait_all(futures) == [0, 1, 4, 9]"
            ),
            Sample(
                "rpc.md#handlers-that-answer-later",
                before="import os; rpc.init_rpc('worker' + os.environ['RANK'])",
                after="assert rpc.rpc_sync(1, forward_to, (0, torch.ones(1))) == 2; rpc.barrier()",
            ),
            Sample(
                "remote-training.md",
                before="batches = [(torch.randn(8, 20), torch.randn(8, 1))] * 2",
                after="assert len(optimizer.state_dict()['state']) == 4",
            ),
            Sample(
                "remote-training.md#interfaces",
                before=code("""
                    from typing import Protocol
                    from torch import Tensor
                    from stagewire.remote_module import RemoteModule

                    class MyEncoder(nn.Identity):
                        def nearest(self, query, *, count=5):
                            return query[:count]

                    query = torch.arange(9)
                """),
                after="assert len(future.wait()) == 3; rpc.shutdown()",
            ),
        ],
    ),
    "pipelines": Scene(
        2,
        CLASSIFIER,
        [
            Sample("pipeline.md", after=LEARNT),
            Sample(
                "README.md",
                before="steps, batch = 2, batches.__getitem__",
                after=f"{LEARNT}; state.close(keep=False)",
            ),
            Sample(
                "losses.md#ready-made-micro-batches",
                before=code("""
                    pipe = Pipeline(model, loss_fn=F.mse_loss)
                    x, y = torch.randn(5, 32, 4), torch.randn(5, 32, 4)
                    groups = [slice(3), slice(3, 5)]
                    collate = lambda rows: dict(input=x[rows], target=y[rows])
                """),
                after="torch.testing.assert_close(loss, F.mse_loss(pipe.evaluate(x), y))",
            ),
            Sample("replicas.md#replicas", after=LEARNT),
            Sample("replicas.md#loading-only-one-share", after=EXACT),
            Sample("replicas.md#mixed-precision", PIPE, "assert abs(loss - whole_loss) < 0.05"),
            Sample("replicas.md#mixed-precision 2", PIPE, "assert abs(loss - whole_loss) < 0.05"),
            Sample("replicas.md#mixed-precision 3", PIPE, "assert optimizer.param_groups[0]"),
            Sample("schedules.md#named-schedules", after="assert len(pipe.split) == 3"),
            Sample(
                "schedules.md#seeing-a-step",
                before=f"{PIPE}pipe.step(x, target=y)",
                after="import os; assert pipe.rank or os.path.getsize('step.svg')",
            ),
        ],
    ),
    # Only a process's first State can do without a path.
    "surviving": Scene(
        2,
        CLASSIFIER,
        [Sample("surviving.md", "epochs = 2", "assert state.step == 2; state.close()")],
    ),
    "transformers": Scene(
        2,
        LANGUAGE_MODEL,
        [
            Sample(
                "fine-tuning.md",
                before=PRETRAINED,
                after=code("""
                    weights = pipe.state_dict()
                    if pipe.rank == 0:
                        torch.testing.assert_close(tuned.state_dict(), weights)
                """),
            ),
            Sample(
                "checkpoints.md",
                before="os.symlink('../run', 'run')",
                after=f"loss = pipe.eval().step(ids, labels=labels); {EXACT}",
            ),
            Sample(
                "checkpoints.md#without-a-pipeline",
                before="optimizer = torch.optim.AdamW(model.parameters())",
                after="assert steps == 0",
            ),
            Sample("checkpoints.md#the-format", after="assert 'optimizer' in checkpoint.items"),
            Sample(
                "losses.md",
                # It shows two models under one name, and a model serves in one pipeline only.
                before=code("""
                    x, y = torch.randn(8, 4), torch.randint(4, (8,))
                    models = iter([model, nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))])
                    Pipeline = lambda _, make=Pipeline, **options: make(next(models), **options)
                """),
                after="torch.testing.assert_close(loss, F.cross_entropy(pipe.evaluate(x), y))",
            ),
            Sample("losses.md#normalizer", after=f"loss = pipe.step(ids, labels=labels); {EXACT}"),
            Sample(
                "workers.md#warm-starts",
                before=code("""
                    import sys, types
                    sys.modules["model"] = types.SimpleNamespace(Net=nn.Identity)
                    sys.modules["datasets"] = types.ModuleType("datasets")
                """),
            ),
        ],
    ),
    "one process": Scene(
        1,
        CLASSIFIER,
        [
            Sample(
                "pipe.md#placement",
                before="from stagewire.pipeline import Pipe; sample = x",
                after=f"loss = F.cross_entropy(pipe(x).local_value(), y); {EXACT}",
            ),
            Sample(
                "pipe.md#skip-connections", after="assert model(torch.ones(2, 8)).shape == (2, 8)"
            ),
            Sample(
                "launcher.md#several-nodes",
                before="import signal, threading",
                after="signal.raise_signal(signal.SIGTERM); assert stop_requested.is_set()",
            ),
            Sample(
                "launcher.md#from-python",
                before="train, config = len, {'lr': 0.1}",
                after="assert losses == {0: 1, 1: 1}",
            ),
            Sample("workers.md#the-progress-deadline", before="loader, train = batches, len"),
        ],
    ),
}
