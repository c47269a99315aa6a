"""Copies the same many stretches of host memory into a slot, again and again.

One core cannot keep the memory bus busy, so threads share a large copy. They draw bundles from one
iterator, so a thread that gets no core in time delays nobody.
"""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor

import torch
from torch import Tensor

MOST_THREADS = 4
# In bytes. A smaller copy is not worth waking a thread for, nor a smaller stretch a call of torch.
_SHARED_COPY = 4 << 20
_SHARED_STRETCH = 16 << 10
_BUNDLES_PER_THREAD = 4

_Bundle = tuple[list[Tensor], list[Tensor]]


class HostCopy:
    def __init__(self, memory: memoryview, stretches: Sequence[tuple[int, memoryview]]) -> None:
        """Each stretch is an offset in `memory`, and the bytes that go there."""
        total = sum(len(source) for _, source in stretches)
        # With threads of its own, torch spreads each stretch over them.
        cores = len(os.sched_getaffinity(0)) if torch.get_num_threads() == 1 else 1
        self._threads = min(cores, MOST_THREADS)
        self._put = memory.__setitem__
        self._places: list[slice] = []
        self._sources: list[memoryview] = []
        self._bundles: list[_Bundle] = []
        size, room = total // (_BUNDLES_PER_THREAD * self._threads) + 1, 0
        for offset, source in stretches:
            place = slice(offset, offset + len(source))
            if total < _SHARED_COPY or len(source) < _SHARED_STRETCH:
                self._places.append(place)
                self._sources.append(source)
                continue
            pair = (torch.frombuffer(each, dtype=torch.uint8) for each in (memory[place], source))
            for target, piece in zip(*(torch.split(each, size) for each in pair), strict=True):
                if room <= 0:
                    self._bundles.append(([], []))
                    room = size
                self._bundles[-1][0].append(target)
                self._bundles[-1][1].append(piece)
                room -= len(piece)

    def run(self, helpers: Executor) -> None:
        bundles = iter(self._bundles)
        others = range(self._threads - 1 if self._bundles else 0)
        shares = [helpers.submit(_copy, bundles) for _ in others]
        try:
            if self._bundles:
                _copy(bundles)
            any(map(self._put, self._places, self._sources))
        finally:
            for share in shares:
                if not share.cancel():
                    share.result()


def _copy(bundles: Iterator[_Bundle]) -> None:
    with torch.inference_mode():  # The views may have been made in that mode.
        for targets, sources in bundles:
            torch._foreach_copy_(targets, sources)
