import gc
import os
import signal
import subprocess
import threading

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from stagewire.errors import PeerError
from stagewire.pipeline.errors import PipelineError
from stagewire.pipeline.gradients import collective, replicas
from stagewire.pipeline.gradients.backward import backward_inputs
from stagewire.pipeline.group import Group
from stagewire.transport import Streams
from tests.jobs import results
from tests.pipeline.ranks import on_ranks, outcomes
from tests.pipeline.stages import Stage, assert_same_bits, stage_of, weight
from tests.transport.test_hosts import ADDRESSES, hosts, move_to  # noqa: F401


@pytest.fixture(autouse=True)
def small_buckets_and_no_thread_left(monkeypatch):
    monkeypatch.setattr(replicas, "_BUCKET_BYTES", 100)
    before = set(threading.enumerate())
    yield
    for thread in set(threading.enumerate()) - before:
        if thread.name == "stagewire-replicas":
            thread.join(20)
            assert not thread.is_alive()


WEIGHTS = {
    "tied": (weight(5, 3), (0, 1, 2)),
    "bfloat": (weight(4, dtype=torch.bfloat16), (0,)),
    "wide": (weight(4, dtype=torch.float64), (0,)),
    "complex": (weight(2, dtype=torch.cfloat), (0,)),
    "scalar": (weight(), (1,)),
    "empty": (weight(0), (1,)),
    "large": (torch.nn.Parameter(torch.zeros(40, 30).t()), (1,)),
    "rare": (weight(3), (2,)),
    "unused": (weight(3), (2,)),
    "sparse": (weight(6, 2), (2,)),
    "mixed": (weight(6, 2), (2,)),
}
MICROBATCHES = [0, 3, 1, 2]


def added(step, replica, microbatch, chunk):
    generator = torch.Generator().manual_seed(hash((step, replica, microbatch, chunk)))
    seeds = {
        name: torch.randn(tensor.shape, dtype=tensor.dtype, generator=generator)
        for name, (tensor, chunks) in WEIGHTS.items()
        if chunk in chunks and name != "unused" and (name != "rare" or (step, replica) == (0, 2))
    }
    for name in {"sparse", "mixed" if replica == 1 else None} & set(seeds):
        seeds[name] = seeds[name].to_sparse(1)
    return seeds


def two_steps(placement, backwards):
    def body(streams):
        with stage_of(streams, placement, WEIGHTS, len(MICROBATCHES)) as stage:
            replica = stage.group.replica
            count = MICROBATCHES[replica]
            for step in range(2):
                with stage.step():
                    for microbatch in range(count):
                        for chunk in sorted(stage.chunks, reverse=replica in backwards):
                            seeds = added(step, replica, microbatch, chunk)
                            stage.backward(chunk, microbatch == count - 1, seeds)
            return stage.result()

    return on_ranks(len(MICROBATCHES) * (max(placement) + 1), body)


def test_unequal_replicas_all_get_the_same_sum_under_any_placement():
    wanted = dict.fromkeys(WEIGHTS)
    for step in range(2):
        for replica, count in enumerate(MICROBATCHES):
            for microbatch in range(count):
                for chunk in range(3):
                    for name, seed in added(step, replica, microbatch, chunk).items():
                        wanted[name] = seed.to_dense() + (
                            0 if wanted[name] is None else wanted[name]
                        )

    first, *others = two_steps((0, 0, 0), {1}) + two_steps((0, 1, 0), {2, 3})
    for other in others:
        assert_same_bits(other, {name: first[name] for name in other})
    assert first["sparse"].is_sparse
    assert first["large"].stride() == WEIGHTS["large"][0].stride()
    first["sparse"] = first["sparse"].to_dense()
    torch.testing.assert_close(first.pop("bfloat"), wanted.pop("bfloat"), rtol=0.05, atol=0.1)
    torch.testing.assert_close(first, wanted)


LAYERS = {name: (weight(8, 8), (0,)) for name in "abc"}


@pytest.mark.parametrize("split", [False, True])
def test_a_bucket_is_summed_while_the_last_pass_goes_on(split, monkeypatch):
    summed = threading.Event()
    original = collective.Peers.sum
    monkeypatch.setattr(collective.Peers, "sum", lambda *both: (original(*both), summed.set()))

    def body(streams):
        with stage_of(streams, (0,), LAYERS, 2) as stage, stage.step():
            x, overlapped = torch.ones(2, 8, requires_grad=True), []
            model, seed = stage.model, torch.ones(2, 8)
            model.a.register_post_accumulate_grad_hook(lambda _: overlapped.append(summed.wait(9)))
            output = x @ model.a @ model.b @ model.c
            if split:
                stage.gradients.before(0, False, [output])
                finish = backward_inputs([output], [seed], [x])
                stage.gradients.before(0, True, finish)
                finish()
            else:
                stage.gradients.before(0, True, [output])
                output.backward(seed)
        return overlapped

    assert on_ranks(2, body) == [[True]] * 2


def add_one(tensor):
    with torch.enable_grad():
        tensor.sum().backward()


@pytest.mark.parametrize("hidden", [False, True], ids=["reentrant checkpoint", "hook"])
def test_gradients_that_the_graph_does_not_show(hidden):
    def body(streams):
        with stage_of(streams, (0,), LAYERS, 2) as stage:
            with stage.step():
                c, x = stage.model.c, torch.ones(8, 8, requires_grad=True)
                if hidden:
                    x.register_hook(lambda _: add_one(c))
                    output = (x + 0) + c
                else:
                    output = checkpoint(lambda x: x + c, x, use_reentrant=True) + c
                stage.gradients.before(0, True, [output])
                output.backward(torch.ones(8, 8))
            return c.grad

    assert_same_bits(on_ranks(2, body), [torch.full((8, 8), 4.0)] * 2)


def test_freezing_between_steps_must_be_done_everywhere():
    totals = []

    def body(streams):
        with stage_of(streams, (0,), LAYERS, 2) as stage:
            for trainable in False, True, False, streams.rank == 0:
                stage.model.b.requires_grad_(trainable)
                with stage.step():
                    stage.backward(0, True, dict.fromkeys("ab", torch.ones(8, 8)))
                if streams.rank == 1:
                    totals.append(
                        [w.grad.mean() for w in stage.held.values() if w.grad is not None]
                    )

    for error in outcomes(2, body):
        assert isinstance(error, PipelineError | PeerError)
        assert "b is frozen in only some replicas" in str(error)
    assert totals == [[2], [4, 2], [6, 2]]


def test_buffers_follow_the_first_replica():
    buffers = {name: (torch.zeros(2), (0,)) for name in ("written", "replaced", "grown", "theirs")}

    def body(streams):
        with stage_of(streams, (0,), buffers, 2) as stage:
            model, rank = stage.model, streams.rank
            with stage.step():
                model.written += rank + 1
                model.replaced = model.replaced + rank + 1
                model.grown = torch.ones(rank + 3)
                model.theirs += rank
            return [tensor.tolist() for tensor in model.buffers()]

    assert on_ranks(2, body) == [[[1, 1], [1, 1], [1, 1, 1], [0, 0]]] * 2


@pytest.mark.parametrize("when", ["before the passes", "after them", "in a collective"])
def test_an_exception_ends_every_wait_even_beside_a_slow_replica(when, monkeypatch):
    told = threading.Event()
    original = collective.Peers.sum

    def failing_sum(peers, tensor):
        if peers._streams.rank == 2:
            raise ValueError("out of luck")
        original(peers, tensor)

    if when == "in a collective":
        monkeypatch.setattr(collective.Peers, "sum", failing_sum)

    def body(streams):
        try:
            with stage_of(streams, (0,), LAYERS, 3) as stage, stage.step():
                if streams.rank == 0 and when != "in a collective":
                    assert told.wait(20)
                if streams.rank == 2 and when == "before the passes":
                    raise ValueError("out of luck")
                stage.backward(0, True, dict.fromkeys("abc", torch.ones(8, 8)))
                if streams.rank == 2 and when == "after them":
                    raise ValueError("out of luck")
        finally:
            if streams.rank == 1:
                told.set()

    *others, culprit = outcomes(3, body)
    assert isinstance(culprit, ValueError)
    for error in others:
        assert isinstance(error, PeerError)
        assert "out of luck" in str(error)


def test_dropping_the_gradients_ends_their_thread():
    on_ranks(2, lambda streams: Stage(Group(streams, 2), (0,), LAYERS) and None)
    gc.collect()


def one_step(stage):
    with stage.step():
        stage.backward(0, True, {"a": torch.ones(8, 8)})
    return stage.model.a.grad.mean().item()


def beside_other_groups(rank):
    dist.init_process_group("gloo", rank=rank, world_size=2)
    os.environ["GLOO_SOCKET_IFNAME"] = "no such interface"
    one, two = (
        Stage(Group(Streams.join(name, rank=rank, world_size=2), 2), (0,), LAYERS) for name in "12"
    )
    if (child := os.fork()) == 0:  # As a DataLoader's worker would.
        gc.collect()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    totals = [one_step(one), one_step(two), one_step(one)]
    dist.all_reduce(count := torch.ones(()))
    dist.destroy_process_group()
    return [*totals, count.item(), one_step(two)]


def test_beside_the_users_group_and_another_pipeline(job):
    totals = job.run(beside_other_groups, 2, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert totals == [[2, 2, 4, 2, 4]] * 2


def on_host(host, rank, size, place):
    move_to(host)
    streams = Streams.join("pipeline", rank=rank, world_size=size, init_method=place)
    stage = Stage(Group(streams, size), (0,), LAYERS)
    sockets = subprocess.run(["ss", "-Hltnp"], check=True, capture_output=True, text=True).stdout
    own = [line.split()[3] for line in sockets.splitlines() if f"pid={os.getpid()}," in line]
    return one_step(stage), {address.rpartition(":")[0] for address in own}


@pytest.mark.parametrize("count", [1, 2])
def test_replicas_listen_where_their_peers_reach_them(job, hosts, count):  # noqa: F811
    addresses = ADDRESSES if count == 2 else ["127.0.0.1"]
    place = f"tcp://{addresses[0]}:29500"
    ranks = [job.start(on_host, hosts[rank % count], rank, 3, place) for rank in range(3)]
    assert results(ranks) == [(3, {addresses[rank % count]}) for rank in range(3)]


def test_a_replica_that_fails_before_it_connects():
    def body(streams):
        group = Group(streams, 2)
        with group.operation("Pipeline()"):
            if streams.rank:
                raise ValueError("out of luck")
            Stage(group, (0,), LAYERS)

    error, _ = outcomes(2, body)
    assert isinstance(error, PeerError)
    assert "out of luck" in str(error)


def stop_in_a_collective(rank, number):
    streams = Streams.join("pipeline", rank=rank, world_size=3, peer_timeout=1)
    stage = Stage(Group(streams, 3), (0,), LAYERS)
    assert one_step(stage) == 3
    if rank == 1:
        collective.Peers.sum = lambda *_: os.kill(os.getpid(), number)
    with pytest.raises(PeerError, match="rank 1"):
        one_step(stage)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_replica_that_stops_in_a_collective(job, number):
    first, _, last = (job.start(stop_in_a_collective, rank, number) for rank in range(3))
    first.result()
    last.result()
