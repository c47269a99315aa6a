"""Seeded damage to bytes and to trees of values, and how many times to try it."""

import itertools
import os
import time
from random import Random

EDGES = [
    0,
    1,
    2,
    7,
    8,
    64,
    65,
    127,
    255,
    4096,
    *(2**n + d for n in (31, 32, 40, 63) for d in (-1, 0)),
]
ODDITIES = [
    *EDGES,
    *(-1, 2**64 - 1, 0.5, float("nan"), None, True, False),
    *("", "x", "..", "a/b", "\0", "é", "x" * 5000, "F32", "nn", "float32", "sparse_csr"),
    *([], [[]], [0], [0, 0], [2**62, 2**62, 0], [1] * 70, {}, {"": 0}, {"tensor": "x"}),
]


def fuzz(trial, quick):
    """Calls `trial(random)` for seeds 0 to `quick`, or for new ones during FUZZ_SECONDS."""
    seeds = range(quick)
    if seconds := os.environ.get("FUZZ_SECONDS"):
        end = time.monotonic() + float(seconds)
        fresh = itertools.count(int(os.environ.get("FUZZ_SEED") or Random().getrandbits(48)))
        seeds = itertools.takewhile(lambda _: time.monotonic() < end, fresh)
    outcomes = set()
    for count, seed in enumerate(seeds, 1):  # noqa: B007
        try:
            outcomes.add(trial(Random(seed)))
        except BaseException as error:
            error.add_note(f"to repeat this: FUZZ_SEED={seed} make fuzz")
            raise
    print(f"{count} trials")
    return outcomes


def mutate(data, random):
    data = bytearray(data)
    for _ in range(random.choice([1, 1, 2, 4])):
        at, other = random.randint(0, len(data)), random.randint(0, len(data))
        width = random.choice([1, 1, 2, 4, 8])
        match random.randrange(8):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + width]
            case 2:
                data[at:at] = data[other : other + random.randrange(64)]
            case 3 | 4:
                data[at : at + width] = random.randbytes(width)
            case _:
                data[at : at + width] = random.choice(EDGES).to_bytes(8, "little")[:width]
    return bytes(data)


def mutate_tree(tree, random):
    """A copy in which one member, at any depth, is dropped, renamed or replaced."""
    places = list(_places(tree))
    path, _ = random.choice(places)
    new = random.choice(ODDITIES) if random.random() < 0.7 else random.choice(places)[1]

    def rebuild(node, path):
        if not path:
            return new
        node, key = node.copy(), path[0]
        if len(path) > 1 or random.random() < 0.7:
            node[key] = rebuild(node[key], path[1:])
        elif isinstance(node, dict) and isinstance(new, str):
            node[new] = node.pop(key)
        else:
            del node[key]
        return node

    return rebuild(tree, path)


def _places(node, path=()):
    yield path, node
    if isinstance(node, dict | list):
        for key, member in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _places(member, (*path, key))
