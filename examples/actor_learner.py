"""Actors balance poles with the latest policy, and a learner improves it from their episodes.

    stagewire run --nproc-per-node 3 examples/actor_learner.py

Rank 0 learns, by REINFORCE. Each other rank hosts an `Actor`, which the learner holds by an RRef.
With `--restart worker --max-restarts 3`, kill an actor: it comes back, and the learner carries on.
"""

import os
import time

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stagewire import rpc
from stagewire.errors import PeerError

ROUNDS, POLES, HORIZON = 30, 32, 100


def make_policy() -> nn.Module:
    """From a pole's angle and angular speed to the log-odds of pushing right."""
    return nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1), nn.Flatten(-2))


class Actor:
    def __init__(self) -> None:
        self.policy = make_policy().requires_grad_(False)

    def play(self, weights: dict[str, Tensor]) -> list[Tensor]:
        """By pole and time: what was seen, what was done, and whether the pole was still up."""
        self.policy.load_state_dict(weights)
        angle, speed = torch.randn(2, POLES) * 0.1
        up = torch.ones(POLES)
        steps = []
        for _ in range(HORIZON):
            seen = torch.stack([angle, speed], dim=1)
            push = self.policy(seen).sigmoid().bernoulli()
            steps.append((seen, push, up))
            speed = speed + 0.05 * (10 * angle.sin() + 8 * (2 * push - 1))
            angle = angle + 0.05 * speed
            up = up * (angle.abs() < 0.6)
        return [torch.stack(column, dim=1) for column in zip(*steps, strict=True)]


def hire(name: str) -> rpc.RRef[Actor]:
    """Tries until that worker is there. If it is gone for good, the launcher stops us."""
    while True:
        try:
            actor: rpc.RRef[Actor] = rpc.rpc_sync(name, lambda: rpc.RRef(Actor()))
            return actor
        except PeerError:
            time.sleep(0.05)


def play(actors: dict[str, rpc.RRef[Actor]], weights: dict[str, Tensor]) -> list[list[Tensor]]:
    """A game from each actor. One that has died is hired anew, and plays again."""
    games = {name: actor.rpc_async().play(weights) for name, actor in actors.items()}
    played = []
    while games:
        name, game = games.popitem()
        try:
            played.append(game.wait())
        except PeerError:
            print(f"lost {name}; waiting for its return")
            actors[name] = hire(name)
            games[name] = actors[name].rpc_async().play(weights)
    return played


def learn(names: list[str]) -> None:
    actors = {name: hire(name) for name in names}
    policy = make_policy()
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.03)
    for number in range(1, ROUNDS + 1):
        seen, push, up = map(torch.cat, zip(*play(actors, policy.state_dict()), strict=True))

        lifetime = up.sum(dim=1, keepdim=True)
        surprise = F.binary_cross_entropy_with_logits(policy(seen), push, reduction="none")
        optimizer.zero_grad()
        torch.autograd.backward((surprise * up * (lifetime - lifetime.mean())).mean())
        optimizer.step()
        if number == 1 or number % 5 == 0:
            print(f"round {number:2}: a pole stays up for {lifetime.mean():.0f} of {HORIZON} steps")


def main() -> None:
    rank, size = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))
    if size < 2:
        raise SystemExit(f"Start 2 or more processes: stagewire run --nproc-per-node 3 {__file__}")
    names = ["learner", *(f"actor{number}" for number in range(1, size))]
    torch.manual_seed(rank)
    rpc.init_rpc(names[rank], rank=rank, world_size=size)
    if rank == 0:
        learn(names[1:])
    rpc.shutdown()


if __name__ == "__main__":
    main()
