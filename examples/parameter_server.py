"""A parameter server that waits for every trainer's gradients, and answers them all at once.

    stagewire run --nproc-per-node 3 examples/parameter_server.py

Rank 0 serves and the others train. `async_execution` lets a call return a future, so the trainers
that are waiting hold none of the server's threads.
"""

import os
import threading

import torch
from torch import Tensor, nn
from torch.futures import Future
from torch.nn import functional as F

from stagewire import rpc

STEPS = 200

Weights = dict[str, Tensor]


def make_model() -> nn.Module:
    return nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1))


def loss_on_new_points(model: nn.Module) -> Tensor:
    """The task is to multiply two numbers."""
    points = torch.rand(64, 2) * 2 - 1
    return F.mse_loss(model(points), points.prod(dim=1, keepdim=True))


class Server:
    def __init__(self, trainers: int) -> None:
        self.model = make_model()
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.03)
        self.trainers = trainers
        self.lock = threading.Lock()  # calls run concurrently
        self.batch: list[list[Tensor]] = []
        self.next_weights: Future[Weights] = Future()

    def weights(self) -> Weights:
        return {name: tensor.clone() for name, tensor in self.model.state_dict().items()}

    @rpc.functions.async_execution
    def update(self, gradients: list[Tensor]) -> Future[Weights]:
        with self.lock:
            answer = self.next_weights
            self.batch.append(gradients)
            if len(self.batch) == self.trainers:
                for parameter, *parts in zip(self.model.parameters(), *self.batch, strict=True):
                    parameter.grad = torch.stack(parts).mean(dim=0)
                self.optimizer.step()
                self.batch, self.next_weights = [], Future()
                answer.set_result(self.weights())
        return answer


def train(server: rpc.RRef[Server]) -> None:
    model = make_model()
    model.load_state_dict(server.rpc_sync().weights())
    for _ in range(STEPS):
        gradients = torch.autograd.grad(loss_on_new_points(model), list(model.parameters()))
        model.load_state_dict(server.rpc_sync().update(gradients))


def serve(trainers: list[str]) -> None:
    server = Server(len(trainers))
    print(f"loss {loss_on_new_points(server.model):.4f} at the start")
    runs = [rpc.rpc_async(name, train, (rpc.RRef(server),), timeout=0) for name in trainers]
    for run in runs:
        run.wait()
    print(
        f"loss {loss_on_new_points(server.model):.4f} after {STEPS} steps of {len(runs)} trainers"
    )


def main() -> None:
    rank, size = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))
    if size < 2:
        raise SystemExit(f"Start 2 or more processes: stagewire run --nproc-per-node 3 {__file__}")
    names = ["server", *(f"trainer{number}" for number in range(1, size))]
    torch.manual_seed(rank)
    rpc.init_rpc(names[rank])
    if rank == 0:
        serve(names[1:])
    rpc.shutdown()  # serves calls until every worker has got here


if __name__ == "__main__":
    main()
