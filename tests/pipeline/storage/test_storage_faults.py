"""Saves that are killed or run out of disk, and memory, in real processes."""

import contextlib
import ctypes
import itertools
import multiprocessing
import os
import resource
import signal
import sys

import pytest
import torch
from torch import nn

from stagewire.errors import PeerError
from stagewire.pipeline import Pipeline, Refusal, load_checkpoint
from stagewire.transport import Streams
from tests.pipeline.ranks import mlp


def join(rank, meeting, model, size=2, **options):
    address = f"file://{meeting}"
    streams = Streams.join("pipeline", rank=rank, world_size=size, init_method=address)
    return Pipeline(model, streams=streams, **options)


def stamped(pipe, stamp):
    """An optimizer whose every number, like the model's, tells which save it is from."""
    optimizer = torch.optim.SGD(pipe.parameters(), lr=stamp, momentum=0.9)
    for parameter in pipe.parameters():
        nn.init.constant_(parameter, stamp)
        optimizer.state[parameter]["momentum_buffer"] = parameter.detach().clone()
    return optimizer


def stamp_in(directory, width=4):
    model = mlp(2, width)
    load_checkpoint(directory, model, optimizer := torch.optim.SGD(model.parameters()))
    momenta = [optimizer.state[parameter]["momentum_buffer"] for parameter in model.parameters()]
    numbers = {x for tensor in (*model.parameters(), *momenta) for x in tensor.unique().tolist()}
    [stamp] = numbers | {optimizer.param_groups[0]["lr"]}
    return stamp


def die_at(moment):
    """Kill this process just before its `moment`th change to the disk."""
    count = itertools.count(1)

    def tick():
        if next(count) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    def after_tick(call):
        return lambda *args: tick() or call(*args)

    changes = ("os.mkdir", "os.rename", "os.remove", "os.rmdir")
    sys.addaudithook(lambda event, _: tick() if event in changes else None)
    os.pwrite, os.fsync = after_tick(os.pwrite), after_tick(os.fsync)


def save_until_killed(rank, meeting, directory, victim, moment):
    pipe = join(rank, meeting, mlp(2))
    pipe.save(directory, stamped(pipe, 1))
    if rank == victim:
        die_at(moment)
    with contextlib.suppress(PeerError):
        pipe.save(directory, stamped(pipe, 2))


def kill_at_each_moment(directory, victim):
    """The save that each kill left. Ranks are forked from here, where all is imported and warm."""
    pipe, found = Pipeline(mlp(2)), []
    pipe.save(directory, stamped(pipe, 1))
    fork = multiprocessing.get_context("fork").Process
    for moment in itertools.count(1):
        arguments = directory.parent / f"meeting{moment}", directory, victim, moment
        ranks = [fork(target=save_until_killed, args=(rank, *arguments)) for rank in range(2)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        found.append(stamp_in(directory))
        assert len(list(directory.glob("stagewire-*"))) <= 2
        assert ranks[1 - victim].exitcode == 0
        if ranks[victim].exitcode != -signal.SIGKILL:
            break
    return found


@pytest.mark.parametrize("victim", [0, 1])
def test_a_kill_at_any_moment_leaves_one_whole_save(job, tmp_path, victim):
    directory = tmp_path / "checkpoint"
    directory.mkdir()
    (directory / "notes.txt").write_text("mine")
    found = job.start(kill_at_each_moment, directory, victim).result(timeout=110)
    assert found == sorted(found)
    assert found.count(1) >= 8
    assert found.count(2) >= (5 if victim == 0 else 1)
    assert len(list(directory.glob("stagewire-*"))) == 1
    assert (directory / "notes.txt").read_text() == "mine"


def save_without_room(rank, directory, full, room):
    pipe = join(rank, directory / "meeting", mlp(2, room[1]))
    pipe.save(directory, stamped(pipe, 1))
    before = sorted(directory.glob("stagewire*"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if rank == full:
        resource.setrlimit(resource.RLIMIT_FSIZE, (room[0], limits[1]))
    with pytest.raises(Refusal, match=f"rank {full}: cannot {room[2]} .*: File too large"):
        pipe.save(directory, stamped(pipe, 2))
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert stamp_in(directory, room[1]) == 1
    assert rank or sorted(directory.glob("stagewire*")) == before
    pipe.save(directory, stamped(pipe, 3))


@pytest.mark.parametrize(
    ("full", "room"),
    [(1, (10_000, 64, "write")), (0, (600, 4, "save in"))],
    ids=["in a tensor", "in the manifest"],
)
def test_a_full_disk_leaves_the_last_save_whole_and_the_pipeline_usable(job, tmp_path, full, room):
    job.run(save_without_room, 2, tmp_path, full, room)
    assert stamp_in(tmp_path, room[1]) == 3


class Wide(nn.Sequential):
    """Its one initialiser reaches every stage's weights."""

    def __init__(self, width):
        super().__init__(*(nn.Linear(width, width, bias=False) for _ in range(12)))

    def init_weights(self):
        for layer in self:
            layer.weight.data.fill_(0.5)


def peak_growths(rank, directory):
    def peak():
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if "VmHWM" in line) / 1024

    def build(name, width, **options):
        with torch.device("meta"):
            model = Wide(width)
        return join(rank, directory / name, model, 3, split=[4, 8], **options)

    # Fixing M_MMAP_THRESHOLD makes malloc return these small weights as it does real ones.
    ctypes.CDLL(None).mallopt(-3, 1 << 17)
    build("warm", 2).save(directory / "saved")
    start = peak()
    pipe = build("first", 1024)
    pipe.save(directory / "saved")
    pipe.load(directory / "saved")
    first = peak()
    other = build("second", 1024, weights=directory / "saved")
    assert all(parameter.min() == 0.5 == parameter.max() for parameter in other.parameters())
    return first - start, peak() - start


def test_no_rank_holds_more_than_its_share_and_a_weight_or_two(job, tmp_path):
    share, weight = 16, 4  # MiB
    for one, two in job.run(peak_growths, 3, tmp_path):
        assert share / 2 < one < share + 3.5 * weight
        assert two < 2 * share + 3.5 * weight
