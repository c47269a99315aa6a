"""The soak's pipeline, which trains beside the unsplit model and must match it at every step."""

import copy
import itertools
from contextlib import closing

import torch
from torch import nn
from torch.nn import functional as F

from stagewire.pipeline import Pipeline
from stagewire.transport import Streams
from tests.soak.board import FINISH, PEER_TIMEOUT, RANKS

WIDTH = 32
SCHEDULES = "auto", "gpipe", "1f1b", "interleaved", "zb-h1", "zb-v"


def train(board, rank, address, random):
    """Forms a pipeline, and yields after each step until the run ends or a stage is lost."""
    streams = Streams.join(
        "soak", rank=rank, world_size=len(RANKS), init_method=address, peer_timeout=PEER_TIMEOUT
    )

    def from_rank_0(value):
        if rank:
            return streams.recv(0, tag=1000)
        for peer in RANKS[1:]:
            streams.send(peer, value, tag=1000)
        return value

    with closing(streams):
        seed, schedule = from_rank_0((random.getrandbits(60), random.choice(SCHEDULES)))
        generator = torch.Generator().manual_seed(seed)
        blocks = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(2 * len(RANKS)))
        model = nn.Sequential(*blocks).double()
        for parameter in model.parameters():
            nn.init.normal_(parameter, std=WIDTH**-0.5, generator=generator)
        unsplit = copy.deepcopy(model)
        pipe = Pipeline(model, loss_fn=F.mse_loss, schedule=schedule, streams=streams)
        optimizer = torch.optim.SGD([*pipe.parameters(), *unsplit.parameters()], lr=0.01)
        for step in itertools.count():
            if from_rank_0(board.pace.value == FINISH):
                return
            x, y = torch.randn(2, 1 + 37 * step % 300, WIDTH, generator=generator).double()
            wanted = F.mse_loss(unsplit(x), y)
            wanted.backward()
            torch.testing.assert_close(pipe.step(x, target=y), wanted)
            for name, parameter in pipe.named_parameters():
                torch.testing.assert_close(parameter.grad, unsplit.get_parameter(name).grad)
            optimizer.step()
            optimizer.zero_grad()
            yield
