"""Remote modules, training steps and a batching server: one program, run on both libraries."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed.autograd
import torch.distributed.nn
import torch.distributed.optim
import torch.distributed.rpc
from torch import Tensor, nn

from benchmarks.harness import (
    CHANNELS,
    compare,
    duration,
    mean_seconds,
    run_ranks,
    running,
    show,
    verdict,
)
from stagewire import rpc
from stagewire.remote_module import RemoteModule
from stagewire.rpc import autograd
from stagewire.rpc.optim import DistributedOptimizer

# All that differs between the two programs.
LIBRARIES = {
    "torch": SimpleNamespace(
        rpc=torch.distributed.rpc,
        autograd=torch.distributed.autograd,
        Module=torch.distributed.nn.RemoteModule,
        Optimizer=torch.distributed.optim.DistributedOptimizer,
    ),
    "stagewire": SimpleNamespace(
        rpc=rpc, autograd=autograd, Module=RemoteModule, Optimizer=DistributedOptimizer
    ),
}
WIDTH, BATCH = 32, 8
CLIENTS, UPDATES = 4, 50
Timer = Callable[[], float]


def forward(library: str) -> Timer:
    remote = LIBRARIES[library].Module("w1/cpu", nn.Linear, (WIDTH, WIDTH))
    return partial(mean_seconds, partial(remote, torch.randn(BATCH, WIDTH)))


def training_step(library: str) -> Timer:
    """One layer here and one on the other worker."""
    api = LIBRARIES[library]
    local, remote = nn.Linear(WIDTH, WIDTH), api.Module("w1/cpu", nn.Linear, (WIDTH, WIDTH))
    parameters = [*map(api.rpc.RRef, local.parameters()), *remote.remote_parameters()]
    optimizer = api.Optimizer(torch.optim.SGD, parameters, lr=0.01)
    x, y = torch.randn(2, BATCH, WIDTH)

    def step() -> None:
        with api.autograd.context() as context_id:
            api.autograd.backward(context_id, [nn.functional.mse_loss(remote(local(x)), y)])
            optimizer.step(context_id)

    return partial(mean_seconds, step)


class Server:
    """Answers all the clients with the new weights, once each has sent a gradient."""

    def __init__(self) -> None:
        self.weights = torch.zeros(WIDTH, WIDTH)
        self.lock = threading.Lock()
        self.batch: list[Tensor] = []
        self.answer: torch.futures.Future[Tensor] = torch.futures.Future()

    def update(self, gradient: Tensor) -> torch.futures.Future[Tensor]:
        with self.lock:
            answer = self.answer
            self.batch.append(gradient)
            if len(self.batch) < CLIENTS:
                return answer
            self.weights = self.weights - 0.01 * torch.stack(self.batch).mean(dim=0)
            self.batch, self.answer = [], torch.futures.Future()
        answer.set_result(self.weights)
        return answer


server = Server()


@rpc.functions.async_execution
@torch.distributed.rpc.functions.async_execution
def update(gradient: Tensor) -> torch.futures.Future[Tensor]:
    return server.update(gradient)


def client(library: str) -> None:
    call, gradient = LIBRARIES[library].rpc.rpc_sync, torch.randn(WIDTH, WIDTH)
    for _ in range(UPDATES):
        call("w0", update, (gradient,))


def batching(library: str) -> Timer:
    def seconds_per_batch() -> float:
        call, start = LIBRARIES[library].rpc.rpc_async, time.perf_counter()
        torch.futures.wait_all([call(f"w{n + 1}", client, (library,)) for n in range(CLIENTS)])
        return (time.perf_counter() - start) / UPDATES

    return seconds_per_batch


# By the number of workers: each case's name, and how many times faster than torch it should be.
CASES = {
    2: [
        (f"RemoteModule forward, {WIDTH} x {WIDTH}", forward, 5),
        ("forward, backward and step", training_step, 3),
    ],
    1 + CLIENTS: [(f"batching server, {CLIENTS} clients", batching, 3)],
}


def measure(name: str, prepare: Callable[[str], Timer], target: float) -> list[str]:
    theirs, ours = compare({library: prepare(library) for library in LIBRARIES}).values()
    return [name, duration(theirs), duration(ours), *verdict(theirs / ours, target)]


def worker(rank: int, size: int) -> list[list[str]]:
    logging.captureWarnings(True)  # torch's optimizer warns of TorchScript, whatever the filters
    with running("torch", rank), running("stagewire", rank):
        return [measure(*case) for case in CASES[size] if rank == 0]


def main() -> None:
    for channel, title in CHANNELS.items():
        rows = [row for size in CASES for row in run_ranks(worker, size, channel, size)[0]]
        show(title, ["training", "torch", "Stagewire", "times faster", "target"], rows)


if __name__ == "__main__":
    main()
