"""The soak's calls and RRefs. Each exercise checks what comes back against what it sent."""

import asyncio
import time
from contextlib import suppress

import numpy as np
import pytest
import torch

from stagewire import rpc
from stagewire.errors import CallTimeoutError
from tests.rpc.scenes import echo, on, throw


def draw(random, most_bits=19):
    """Up to 4 MiB, with sizes spread over every path that a tensor can take."""
    start = random.getrandbits(40)
    return torch.arange(start, start + int(2 ** random.uniform(0, most_bits)))


def check(got, wanted):
    assert torch.equal(got, wanted), f"wanted {wanted}, got {got}"


def one_tensor(random, peer, _):
    x = draw(random)[:: random.choice([1, 1, 3])]
    check(on(peer, torch.add, x, 5), x + 5)


def pickled_tree(random, peer, _):
    x, text = draw(random, 14), "é" * random.randrange(100_000)
    got = on(peer, echo, {"array": x.numpy(), "set": {text}, "tensors": [x, -x]})
    assert np.array_equal(got["array"], x.numpy())
    assert got["set"] == {text}
    check(torch.stack(got["tensors"]), torch.stack([x, -x]))


def many_at_once(random, peer, _):
    sent = [draw(random, 15) for _ in range(random.randrange(1, 24))]
    futures = [rpc.rpc_async(peer, torch.neg, (x,)).then(lambda f: f.value() * 2) for x in sent]
    for x, future in zip(sent, futures, strict=True):
        check(future.wait(), -2 * x)


async def forward_later(to, x):
    await asyncio.sleep(0)
    return await rpc.rpc_async(to, torch.neg, (x,))


def nested(random, peer, third):
    x = draw(random, 16)
    check(on(peer, on, third, torch.neg, x), -x)
    check(on(peer, forward_later, third, x), -x)


def raising(random, peer, _):
    key = random.random()
    with pytest.raises(KeyError) as caught:
        on(peer, throw, KeyError(key))
    assert caught.value.args == (key,)


def echo_slowly(x):
    time.sleep(0.002)
    return x


def impatient(random, peer, _):
    """The late reply lends an RRef, which nobody will read."""
    x = draw(random)
    with suppress(CallTimeoutError):
        lent, got = rpc.rpc_sync(peer, echo_slowly, ((rpc.RRef(x), x),), timeout=0.002)
        check(got, x)
        check(lent.to_here(), x)


def fetch(rref):
    return rref.to_here()


def passed_on(random, peer, third):
    x = draw(random, 17)
    rref = rpc.remote(peer, torch.neg, (x,))
    check(on(third, fetch, rref), -x)
    check(on(third, echo, rref).rpc_sync().neg(), x)


def lent_out(random, peer, third):
    x = draw(random, 17)
    check(on(peer, on, third, fetch, rpc.RRef(x)), x)


EXERCISES = one_tensor, pickled_tree, many_at_once, nested, raising, impatient, passed_on, lent_out
WITH_A_THIRD = nested, passed_on, lent_out


class Keepsakes:
    """Received tensors and RRefs that are held through later calls and faults."""

    def __init__(self):
        self._held = []

    def add(self, random, peer):
        x = draw(random, 13)
        rref = rpc.remote(peer, torch.neg, (x,))
        self._held.append((x, rref.to_here(), rref))

    def check_one(self, random):
        if self._held:
            x, received, rref = self._held[place := random.randrange(len(self._held))]
            check(received, -x)
            check(rref.to_here(), -x)
            if len(self._held) > 16:
                del self._held[place]

    def check_and_drop_all(self):
        """After a loss: an RRef keeps the descriptors of its link, even if that has failed."""
        while self._held:
            x, received, _ = self._held.pop()
            check(received, -x)
