"""A peer is killed at a random instant, while several threads on each side are in mid-send."""

import itertools
import time
from contextlib import closing, suppress
from random import Random

import numpy as np

from stagewire.errors import PeerDiedError
from tests.transport.peers import (
    KIB,
    MIB,
    PATIENCE,
    ROUTES,
    address_of,
    eventually,
    in_thread,
    join,
)

# By tag: within the ring, through the arena, and over many fragments.
SIZES = [3], [5 * KIB, 1, 70 * KIB], [2 * MIB, 600] * 2


def check(number, arrays):
    assert all((array == number % 256).all() for array in arrays)


def trade(streams, tag, latest):
    """Both sides send at once. It ends only by raising."""
    peer = 1 - streams.rank
    for turn in itertools.count():
        with suppress(PeerDiedError):  # what had come before must still be whole
            streams.send(peer, (turn, [np.full(n, turn % 256, np.uint8) for n in SIZES[tag]]), tag)
        number, arrays = latest[tag] = streams.recv(peer, tag)
        assert (number, [len(array) for array in arrays]) == (turn, SIZES[tag])
        check(number, arrays)


def start_trading(streams, latest):
    return [in_thread(trade, streams, tag, latest) for tag in range(len(SIZES))]


def trade_until_killed():
    start_trading(join(1), {})[0].result()


def test_the_survivor_gets_whole_messages_and_then_one_error_on_every_thread(job, route):
    random = Random(route)
    for _ in range(4):
        victim, latest = job.start(trade_until_killed, env=ROUTES[route][1]), {}
        with closing(join(0, 2, address_of(job))) as streams:
            threads = start_trading(streams, latest)
            eventually(lambda: len(latest) == len(SIZES))  # noqa: B023
            time.sleep(random.uniform(0, 0.01))
            victim.kill()
            errors = [thread.exception(PATIENCE) for thread in threads]
            assert {type(error) for error in errors} == {PeerDiedError}, errors
        for number, arrays in latest.values():
            check(number, arrays)
