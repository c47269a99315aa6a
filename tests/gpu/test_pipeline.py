"""`Pipeline` on two ranks that share a card. The oracle is the unsplit model on that card."""

import copy
import gc
import os
import sys
import threading
from contextlib import closing, contextmanager
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from stagewire.errors import PeerError
from stagewire.pipeline import Pipeline, load_checkpoint
from stagewire.pipeline.gradients import collective, replicas, tied
from stagewire.pipeline.gradients.gloo_sums import GlooSums
from stagewire.pipeline.gradients.nccl_sums import NcclSums
from stagewire.pipeline.group import Group, Tag
from stagewire.pipeline.skip import pop, skippable, stash
from stagewire.transport.gpu.overlap import SMALLEST_OVERLAPPED, Overlap
from tests.gpu.kits import Stall
from tests.gpu.sessions import Session
from tests.gpu.test_faults import die
from tests.jobs import results
from tests.transport.peers import PATIENCE, eventually, join

GPU = torch.device("cuda:0")
ON_A_CARD = pytest.mark.parametrize("with_torch", ["card"], indirect=True)


@contextmanager
def as_rank(rank, size=2):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
    if "tests.gpu.stand_in.torch_cuda" in sys.modules:  # Gloo's own copies need a card.
        on_host = GlooSums.start

        def through_host(sums, tensor, then):
            on_host(sums, host := tensor.cpu(), lambda: (tensor.copy_(host), then()))

        GlooSums.start = through_host
    yield SimpleNamespace(rank=rank)


@pytest.fixture(scope="module")
def ranks(with_torch):
    with closing(Session(with_torch, as_rank, "")) as session:
        yield session


def close(got, expected, tolerance=1e-4):
    assert got.device == expected.device
    torch.testing.assert_close(got.cpu(), expected.cpu(), rtol=tolerance, atol=tolerance)


def layers(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), *middle, nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def batch():
    return torch.randn(2, 4, 4, generator=torch.Generator().manual_seed(1)).unbind()


def piped(model, **options):
    options = {"microbatches": 2, "loss_fn": F.mse_loss, "device": "cuda"} | options
    return closing(Pipeline(model, **options))


def check_step(model, x, y, tolerance=1e-4, **options):
    """The model and the batch start on the CPU."""
    whole = copy.deepcopy(model).to(GPU)
    loss_fn = options.get("loss_fn", F.mse_loss)
    loss_fn = copy.deepcopy(loss_fn).to(GPU) if isinstance(loss_fn, nn.Module) else loss_fn
    expected = loss_fn(output := whole(x.to(GPU)), y.to(GPU))
    with torch.autocast("cuda", enabled=False):
        expected.backward()
    with piped(model, **options) as pipe:
        close(pipe.step(x, target=y), expected.detach(), tolerance)
        for name, parameter in pipe.named_parameters():
            close(parameter.grad, whole.get_parameter(name).grad, tolerance)
        close(pipe.evaluate(x), output.detach(), tolerance)


def large_activations_that_cross_on_side_streams(_):
    x, y = torch.randn(2, SMALLEST_OVERLAPPED // 4, 4, generator=torch.Generator().manual_seed(1))
    spy = create_autospec(Overlap.sending, side_effect=Overlap.sending)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STAGEWIRE_CHANNELS", "staging")
        patch.setattr(Overlap, "sending", spy)
        check_step(layers(), x, y, microbatches=4)
    assert spy.call_count >= 4


def a_sequential_with_class_weights(_):
    loss_fn = nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3, 4]))
    check_step(layers(), batch()[0], torch.tensor([0, 1, 3, 3]), loss_fn=loss_fn)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        x = first = self.blocks[0](x + torch.ones(4, device=x.device))
        for block in self.blocks[1:]:
            x = x + block(x).tanh()
        return x * first


def a_model_with_its_own_forward_is_measured_and_recomputed(_):
    check_step(Residual(), *batch(), split=["blocks.2"], sample=batch()[0], checkpoint=True)


@skippable(stash=["skip"])
class Stash(nn.Module):
    def forward(self, x):
        yield stash("skip", x)
        return x.tanh()


@skippable(pop=["skip"])
class Pop(nn.Module):
    def forward(self, x):
        return x + (yield pop("skip"))


def a_skip_crosses_a_v(_):
    model = layers(Stash()).append(Pop())
    check_step(model, *batch(), schedule="zb-v", split=[2, 3, 4])


def tied_weights_are_summed_whole_and_in_pieces(_):
    for piece in 16, tied._PIECE_BYTES:
        model = layers()
        model[3].weight = model[0].weight
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(tied, "_PIECE_BYTES", piece)
            patch.setattr(tied, "_GPU_PIECE_BYTES", piece)
            check_step(model, *batch(), split=[2], schedule="1f1b")


def recomputation_draws_the_same_masks(_):
    def gradients(rate, checkpoint):
        model = layers(nn.Dropout(rate)).append(nn.Dropout(rate))
        with piped(model, split=[2], checkpoint=checkpoint) as pipe:
            before = torch.cuda.default_generators[0].get_state()
            pipe.step(batch()[0], target=batch()[1])
            assert torch.equal(torch.cuda.default_generators[0].get_state(), before)
            return torch.cat([p.grad.cpu().flatten() for p in pipe.parameters()])

    close(kept := gradients(0.5, False), gradients(0.5, True), 1e-6)
    assert not torch.equal(kept, gradients(0, False))


def autocast_to_bf16(_):
    with torch.autocast("cuda", torch.bfloat16):
        check_step(layers(), *batch(), tolerance=3e-2, checkpoint="except_last")


def replicas_sum_their_gradients_and_share_buffers(_, backend=NcclSums):
    used, original = set(), collective.Peers.sum

    def noting(peers, *arguments):
        used.add(type(peers.sums))
        original(peers, *arguments)

    for bucket in 64, replicas._BUCKET_BYTES:
        model = layers()
        model[0].register_buffer("count", torch.ones(2))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(collective.Peers, "sum", noting)
            patch.setattr(replicas, "_BUCKET_BYTES", bucket)
            check_step(model, *batch(), replicas=2)
    assert used == {backend}


def replicas_fall_back_together_if_one_lacks_nccl(me):
    with pytest.MonkeyPatch.context() as patch:
        if me.rank:
            patch.setitem(sys.modules, "nccl.core", None)
        replicas_sum_their_gradients_and_share_buffers(me, GlooSums)


def memory_is_flat_and_is_reported(_, steps):
    x, y = (tensor.to(GPU) for tensor in batch())
    with piped(layers().to(GPU), device=None, schedule="1f1b") as pipe:
        used = []
        for count in 2, steps:
            for _ in range(count):
                pipe.step(x, target=y)
            gc.collect(0)
            used.append(torch.cuda.memory_allocated())
        assert used[1] <= used[0]
        assert pipe.clip_grad_norm_(1.0).device == GPU
        assert "1f1b" in str(pipe.report()).lower()


def saving_and_loading(_, path):
    x, y = batch()

    def train(pipe, optimizer):
        pipe.step(x, target=y)
        optimizer.step()
        optimizer.zero_grad()
        return pipe.state_dict()

    with piped(layers(), split=[1]) as pipe:
        saved = train(pipe, optimizer := torch.optim.SGD(pipe.parameters(), 0.1, 0.9))
        pipe.save(path, optimizer)
        expected = train(pipe, optimizer)
    with piped(layers(), split=[3]) as pipe:
        pipe.load(path, optimizer := torch.optim.SGD(pipe.parameters(), 0.1, 0.9))
        torch.testing.assert_close(train(pipe, optimizer), expected)
    load_checkpoint(path, plain := layers())
    torch.testing.assert_close(plain.state_dict(), saved)


@pytest.mark.parametrize(
    "scenario",
    [
        large_activations_that_cross_on_side_streams,
        a_sequential_with_class_weights,
        a_model_with_its_own_forward_is_measured_and_recomputed,
        a_skip_crosses_a_v,
        tied_weights_are_summed_whole_and_in_pieces,
        recomputation_draws_the_same_masks,
        autocast_to_bf16,
        replicas_fall_back_together_if_one_lacks_nccl,
    ],
)
def test_that(ranks, scenario):
    ranks.run(scenario)


@pytest.fixture
def with_nccl(with_torch):
    if not with_torch.library:
        pytest.importorskip("nccl")
    return with_torch


@pytest.mark.usefixtures("with_nccl")
def test_replicas_sum_through_nccl(ranks):
    ranks.run(replicas_sum_their_gradients_and_share_buffers)


def be_refused_by_nccl(rank):
    with as_rank(rank):
        replicas_sum_their_gradients_and_share_buffers(None, GlooSums)


def test_replicas_that_share_a_card_sum_through_gloo(job, with_nccl):
    refusing = {"NCCL_HOSTID": "one", "STAND_IN_FAIL": "ncclCommInit"}
    results(with_nccl.start_both(job, be_refused_by_nccl, env=refusing))


def lose_a_replica_in_a_sum(rank):
    x, y = batch()
    with as_rank(rank), piped(layers(), replicas=2) as pipe:
        pipe.step(x, target=y)
        if rank:
            NcclSums.start = lambda *_: die()
        with pytest.raises(PeerError, match="rank 1"):
            pipe.step(x, target=y)
    torch.cuda.synchronize()
    eventually(lambda: not any(t.name == "stagewire-replicas" for t in threading.enumerate()))


def lose_a_replica_while_busy_elsewhere(rank):
    group = Group(join(rank), replicas=2)
    sums, launched = collective.Collectives(group, GPU), threading.Event()
    if rank:
        group.streams.recv(0, Tag.RESULTS)
        die()
    # The trial's size: at another, NCCL might first connect a new algorithm, which takes both.
    sums.start(lambda peers: (peers.sum(torch.ones(1024).to(GPU)), launched.set()))
    assert launched.wait(PATIENCE)
    group.streams.send(1, None, Tag.RESULTS)
    eventually(lambda: not any(t.name == "stagewire-replicas" for t in threading.enumerate()))
    torch.cuda.synchronize()
    with pytest.raises(PeerError, match="rank 1"):
        sums.wait()


@pytest.mark.parametrize("scenario", [lose_a_replica_in_a_sum, lose_a_replica_while_busy_elsewhere])
def test_a_replica_that_dies_leaves_no_kernel_running(job, with_nccl, scenario):
    with_nccl.start_both(job, scenario)[0].result()


def test_memory_is_flat_and_is_reported(ranks, with_torch):
    ranks.run(memory_is_flat_and_is_reported, 3 if with_torch.library else 200)


def test_a_checkpoint_resumes_under_another_split_and_opens_on_the_cpu(ranks, tmp_path):
    ranks.run(saving_and_loading, tmp_path / "checkpoint")


class Slow(nn.Module):
    def forward(self, x):
        torch.cuda._sleep(20_000_000)
        return x * 2


def on_a_busy_side_stream(_, count):
    with torch.cuda.stream(torch.cuda.Stream()):
        check_step(layers(Slow()).append(Slow()), *batch(), replicas=count)


@ON_A_CARD
@pytest.mark.parametrize("count", [1, 2])
def test_the_callers_stream_is_followed(ranks, count):
    ranks.run(on_a_busy_side_stream, count)


@ON_A_CARD
@pytest.mark.parametrize("channels", ["nccl,staging", "tcp,staging"])
def test_the_channels_between_hosts(with_torch, channels):
    with closing(Session(with_torch, as_rank, channels)) as session:
        session.run(a_skip_crosses_a_v)


class Fatal(nn.Module):
    """Once armed, its process dies with its output announced, and not yet produced."""

    armed = False

    def forward(self, x):
        if self.armed:
            Stall(0)
        return x


def outlive_the_first_stage(rank):
    model = nn.Sequential(nn.Linear(4, 4), Fatal(), nn.Identity(), nn.Identity())
    streams, x = join(rank, 3), batch()[0]
    with piped(model, microbatches=1, split=[2, 3], streams=streams) as pipe:
        pipe.evaluate(x)
        Fatal.armed = True
        if rank == 0:  # The last stage has its result, and has passed it round.
            streams.confirm = die
        with pytest.raises(PeerError):
            pipe.evaluate(x)


def test_no_rank_returns_what_was_made_from_an_unfilled_tensor(job, with_torch):
    for survivor in [with_torch.start(job, outlive_the_first_stage, r) for r in range(3)][1:]:
        survivor.result()
