"""One large embedding table on a server, under small dense layers that DDP replicates.

    stagewire run --nproc-per-node 3 examples/remote_embedding.py

The last rank holds the table and the others train. One backward pass sends sparse gradients to the
table and averages the dense ones, so the trainers' replicas stay identical.
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from stagewire import rpc
from stagewire.remote_module import RemoteModule, parameter_rrefs
from stagewire.rpc import autograd
from stagewire.rpc.optim import DistributedOptimizer

WORDS, WIDTH, TOPICS = 1000, 16, 8
STEPS = 150


def documents(count: int = 64, length: int = 8) -> tuple[Tensor, Tensor]:
    """Each is a bag of words on one topic. A word's topic is its number modulo TOPICS."""
    topics = torch.randint(TOPICS, (count,))
    return torch.randint(WORDS // TOPICS, (count, length)) * TOPICS + topics[:, None], topics


def train(table: RemoteModule) -> tuple[float, Tensor]:
    """Returns the accuracy on new documents, and this trainer's dense weights."""
    dense = nn.Sequential(nn.Linear(WIDTH, 32), nn.ReLU(), nn.Linear(32, TOPICS))
    model = nn.Sequential(table, DistributedDataParallel(dense))
    optimizer = DistributedOptimizer(
        torch.optim.SGD,
        [{"params": table.remote_parameters(), "lr": 30}, {"params": parameter_rrefs(dense)}],
        lr=0.3,
    )
    for _ in range(STEPS):
        words, topics = documents()
        with autograd.context() as context_id:
            autograd.backward(context_id, [F.cross_entropy(model(words), topics)])
            optimizer.step(context_id)

    words, topics = documents(1000)
    with torch.no_grad():
        accuracy = (model(words).argmax(dim=1) == topics).float().mean().item()
        return accuracy, nn.utils.parameters_to_vector(dense.parameters())


def coordinate(trainers: list[str]) -> None:
    table = RemoteModule("server/cpu", nn.EmbeddingBag, (WORDS, WIDTH), {"sparse": True})
    runs = [rpc.rpc_async(name, train, (table,), timeout=0) for name in trainers]
    accuracies, replicas = zip(*(run.wait() for run in runs), strict=True)
    print(f"accuracy {min(accuracies):.1%} after {STEPS} steps")
    spread = max((replica - replicas[0]).abs().max().item() for replica in replicas)
    print(f"the {len(replicas)} replicas differ by {spread:g}")


def main() -> None:
    rank, size = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))
    if size < 2:
        raise SystemExit(f"Start 2 or more processes: stagewire run --nproc-per-node 3 {__file__}")
    trainers = [f"trainer{number}" for number in range(size - 1)]
    torch.manual_seed(rank)
    if rank < len(trainers):
        rpc.init_rpc(trainers[rank])
        dist.init_process_group("gloo", rank=rank, world_size=len(trainers))
        rpc.barrier()
        rpc.shutdown()  # serves calls until every worker has got here
        dist.destroy_process_group()
    else:
        rpc.init_rpc("server")
        rpc.barrier()  # the trainers have formed their group
        coordinate(trainers)
        rpc.shutdown()


if __name__ == "__main__":
    main()
