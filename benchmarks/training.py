"""Remote modules, training steps and a batching server: one program, run on both libraries."""

import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.cases import Case, Operation
from benchmarks.handlers import TORCH, libraries
from stagewire import rpc

WIDTH, BATCH = 32, 8
CLIENTS, UPDATES = 4, 50


def layer(api: Any, width: int = WIDTH) -> Any:
    return api.Module("w1/cpu", nn.Linear, (width, width))


def forward(api: Any) -> Operation:
    return partial(layer(api), torch.randn(BATCH, WIDTH))


def forward_async(api: Any) -> Operation:
    remote, x = layer(api), torch.randn(BATCH, WIDTH)
    return lambda: remote.forward_async(x).wait()


def optimizer_of(api: Any, local: nn.Module, remote: Any) -> Any:
    parameters = [*map(api.RRef, local.parameters()), *remote.remote_parameters()]
    return api.Optimizer(torch.optim.SGD, parameters, lr=0.01)


def training_step(api: Any, width: int = WIDTH, clip: bool = False) -> Operation:
    """One layer here and one on the other worker."""
    local, remote = nn.Linear(width, width), layer(api, width)
    optimizer = optimizer_of(api, local, remote)
    x, y = torch.randn(2, BATCH, width)

    def step() -> None:
        with api.autograd.context() as context_id:
            api.autograd.backward(context_id, [nn.functional.mse_loss(remote(local(x)), y)])
            if clip:
                optimizer.clip_grad_norm_(context_id, 1.0)
            optimizer.step(context_id)

    return step


def gradients(api: Any) -> Operation:
    x = torch.randn(BATCH, WIDTH, requires_grad=True)

    def operation() -> None:
        with api.autograd.context() as context_id:
            api.autograd.backward(context_id, [api.rpc_sync("w1", torch.sum, (x,))])
            api.autograd.get_gradients(context_id)

    return operation


def new_optimizer(api: Any) -> Operation:
    return partial(optimizer_of, api, nn.Linear(WIDTH, WIDTH), layer(api))


def save_and_load(api: Any) -> Operation:
    remote = layer(api)
    owners = remote, optimizer_of(api, nn.Linear(WIDTH, WIDTH), remote)
    return lambda: [owner.load_state_dict(owner.state_dict()) for owner in owners]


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
    call, gradient = libraries[library].rpc_sync, torch.randn(WIDTH, WIDTH)
    for _ in range(UPDATES):
        call("w0", update, (gradient,))


def batching(api: Any) -> Operation:
    clients = [f"w{n + 1}" for n in range(CLIENTS)]
    return lambda: api.wait_all([api.rpc_async(name, client, (api.name,)) for name in clients])


def cases() -> Iterator[Case]:
    case = partial(Case, peers=(TORCH,))
    # torch's constructor does not wait for the module, and its handle's first use does.
    yield case("make a RemoteModule", lambda api: lambda: layer(api).remote_parameters())
    yield case("remote_parameters", lambda api: layer(api).remote_parameters)
    yield case("forward", forward)
    yield case("forward_async, wait", forward_async)
    yield case("backward, get_gradients", gradients, trips=2)
    yield case("make a DistributedOptimizer", new_optimizer)
    yield case("training step", training_step, trips=3)
    yield case("training step, ten times as wide", partial(training_step, width=10 * WIDTH))
    yield case("training step with clipping", partial(training_step, clip=True), peers=())
    yield case("state_dict, load_state_dict", save_and_load, peers=())
    yield case(f"batching server, {CLIENTS} clients", batching, count=UPDATES, workers=1 + CLIENTS)
