"""The rules of device maps, and the arithmetic of buffers. Nothing here needs a driver."""

import random

import numpy as np
import pytest
import torch

from stagewire._native import Pieces
from stagewire.cuda import OutOfMemoryError
from stagewire.transport.channels import allowed_channels
from stagewire.transport.gpu.maps import ANY_GPU, CPU, destination, inverse, objection, ordinal
from stagewire.transport.gpu.pool import GRAIN, Pool, slot_size


def test_devices_may_be_named_in_every_usual_way():
    names = 1, "1", "cuda:1", " CUDA:1\n", torch.device("cuda", 1), "cpu", torch.device("cpu")
    assert list(map(ordinal, names)) == [1] * 5 + [CPU] * 2


@pytest.mark.parametrize("name", ["cuda", "gpu:0", "meta", -1, 1.0, None, True, ""])
def test_other_names_are_refused(name):
    with pytest.raises(ValueError, match="'cpu', 'cuda:INDEX' or an index"):
        ordinal(name)


def test_a_reply_takes_the_map_backwards_and_only_the_cpu_needs_none():
    forth = {0: 1, 1: CPU}
    assert [destination(forth, device) for device in (0, 1, 2, CPU)] == [1, CPU, None, CPU]
    assert [destination(inverse(forth), device) for device in (1, CPU, 0)] == [0, 1, None]
    assert [destination({ANY_GPU: 3, 0: 1}, device) for device in (0, 5, CPU)] == [1, 3, CPU]


@pytest.mark.parametrize(
    ("outgoing", "incoming", "devices", "expected"),
    [
        ({"b": {1: 7}}, {"b": {7: 0}}, [], ""),
        ({"b": {1: 7}}, {"b": {7: 0}}, [0, 1], ""),
        ({"b": {2: 0}}, {}, [], "a has 2 visible GPUs, but its device map to b names cuda:2"),
        ({}, {"b": {0: 2}}, [], "a has 2 visible GPUs, but b's device map names cuda:2"),
        ({}, {}, [3], "a has 2 visible GPUs, but its option devices names cuda:3"),
        ({}, {"b": {0: 1}}, [0], "a leaves cuda:1 out of its option devices, but b's device map"),
        ({"b": {1: 0}}, {}, [0], "a leaves cuda:1 out of its option devices, but its device map"),
    ],
)
def test_maps_are_checked_against_both_sides(outgoing, incoming, devices, expected):
    why = objection("a", outgoing, incoming, devices, lambda: 2)
    assert why.startswith(expected)
    assert bool(why) == bool(expected)


def test_a_side_that_stays_on_the_cpu_does_not_count_its_gpus():
    assert not objection("a", {"b": {CPU: 0}}, {"c": {0: CPU}}, [CPU], pytest.fail)


def test_naming_a_channel_restricts_only_its_own_family(monkeypatch):
    monkeypatch.setenv("STAGEWIRE_CHANNELS", "tcp")
    assert allowed_channels() == {"tcp", "ipc", "nccl", "staging"}
    monkeypatch.setenv("STAGEWIRE_CHANNELS", "NCCL, staging")
    assert allowed_channels() == {"shm", "tcp", "nccl", "staging"}


def test_a_slot_holds_its_bytes_with_little_waste_and_fills_whole_segments():
    for size in (random.Random(bits).getrandbits(bits) + 1 for bits in range(1, 40)):
        slot = slot_size(size)
        assert size <= slot <= max(2 * size, 64 << 10)
        assert GRAIN % slot == 0 or slot % GRAIN == 0


def test_a_pool_reuses_only_drained_slots_and_keeps_to_its_limit():
    freed, drained = [], []
    pool = Pool(lambda id, size: id << 40, freed.append, 2 * GRAIN)
    first, second = pool.take(GRAIN), pool.take(GRAIN)
    pool.give_back(first, lambda: bool(drained))
    assert pool.take(GRAIN) is None
    drained.append(True)
    assert pool.take(GRAIN) is first
    pool.give_back(first)
    pool.give_back(second)
    assert not freed
    assert pool.take(5 * GRAIN).segment.size == pool.size == 5 * GRAIN
    assert freed == [first.segment, second.segment]


def test_a_pool_gives_up_what_has_lain_idle_and_survives_a_lack_of_memory():
    def grow(id, size):
        if size > GRAIN:
            raise OutOfMemoryError
        return id << 40

    pool = Pool(grow, lambda segment: None, 100 * GRAIN)
    assert pool.take(2 * GRAIN) is None
    slots = [pool.take(10) for _ in range(40)]
    assert len({slot.address for slot in slots}) == len({slot.number for slot in slots}) == 40
    for slot in slots:
        pool.give_back(slot)
    pool.give_back(pool.take(10))
    pool.trim(slots[0].segment.used)
    assert pool.size == GRAIN


@pytest.mark.parametrize("length", [16, 24, 64, 1024])
def test_chunks_fill_every_piece_and_nothing_else(length):
    generator = np.random.default_rng(length)
    for _ in range(50):
        sizes = generator.choice([0, 1, 15, 16, 17, 64, 200], generator.integers(0, 8)).tolist()
        rows = np.zeros((len(sizes), 256), np.uint8)
        pieces = Pieces([(row.ctypes.data, size) for row, size in zip(rows, sizes, strict=True)])
        buffer = generator.integers(1, 256, pieces.size, dtype=np.uint8)
        chunks = pieces.chunks(length)
        assert sum(chunk.size for chunk in chunks) == pieces.size
        for number, chunk in enumerate(chunks):
            chunk.fill_from(buffer.ctypes.data + number * length)
        offset = 0
        for row, size in zip(rows, sizes, strict=True):
            assert np.array_equal(row[:size], buffer[offset : offset + size])
            assert not row[size:].any()
            offset += -(-size // 16) * 16
