"""Tied weights, replicas, loss scaling and split passes together, through `Pipeline`."""

import math
import os
import signal
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
import torch.nn.functional as F
from torch import nn

from stagewire.errors import PeerError
from stagewire.pipeline import Pipeline
from stagewire.transport import Streams
from tests.pipeline.ranks import Apply, assert_matches_unsplit, mlp, on_pipeline, regression
from tests.pipeline.stages import assert_same_bits


def language_model():
    torch.manual_seed(0)
    blocks = (nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True) for _ in range(2))
    model = nn.Sequential(nn.Embedding(11, 8), *blocks, nn.Linear(8, 11, bias=False))
    model[-1].weight = model[0].weight
    return model.double()


def text(samples, seed=0):
    generator = torch.Generator().manual_seed(seed)
    tokens, labels = torch.randint(11, (2, samples, 5), generator=generator)
    labels[:-1:2, 1:] = -100
    return tokens, labels


def token_loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def weights_of(model):
    return {name: weight.detach() for name, weight in model.named_parameters()}


def trained(pipe, steps=3):
    optimizer = torch.optim.SGD(pipe.parameters(), 0.3, momentum=0.9)
    for step in range(2 * steps):
        tokens, labels = text(7, step)
        if isinstance(pipe, Pipeline):
            pipe.step(tokens, target=labels)
        else:
            token_loss(pipe(tokens), labels).backward()
        if step % 2:
            if isinstance(pipe, Pipeline):
                pipe.clip_grad_norm_(0.5)
            else:
                nn.utils.clip_grad_norm_(pipe.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad(set_to_none=step == 1)
    return weights_of(pipe)


def merged(shares):
    """The whole model's values, having checked that all copies are the same."""
    whole = {name: value for share in shares for name, value in share.items()}
    for share in shares:
        assert_same_bits(share, {name: whole[name] for name in share})
    return whole


@pytest.mark.parametrize("replicas", [1, 2])
def test_neither_schedule_nor_placement_changes_a_bit(replicas):
    options = {"loss_fn": token_loss, "split": [1, 2, 3], "microbatches": 4, "replicas": replicas}
    ways = [(4, "1f1b", False), (4, "zb-h1", True), (2, "interleaved", False), (2, "zb-v", False)]
    first, *others = (
        merged(
            on_pipeline(
                language_model(),
                stages * replicas,
                trained,
                schedule=schedule,
                checkpoint=checkpoint,
                **options,
            )
        )
        for stages, schedule, checkpoint in ways
    )
    torch.testing.assert_close(first, trained(language_model()))
    assert_same_bits(others, [first] * len(others))


def test_fewer_samples_than_replicas():
    batches = [text(1), text(2), text(10)]
    assert_matches_unsplit(language_model(), batches, token_loss, stages=6, replicas=3)


def test_each_replica_may_bring_its_own_share_even_an_empty_one():
    model, (tokens, labels) = language_model(), text(6)

    def body(pipe):
        own = [slice(0, 5), slice(5, 5), slice(5, 6)][pipe.replica]
        loss = pipe.step(tokens[own], target=labels[own])
        return {"loss": loss} | {name: weight.grad for name, weight in pipe.named_parameters()}

    got = merged(on_pipeline(model, 6, body, loss_fn=token_loss, replicas=3, batches="replica"))
    (loss := token_loss(model(tokens), labels)).backward()
    wanted = {name: weight.grad for name, weight in model.named_parameters()}
    torch.testing.assert_close(got, wanted | {"loss": loss.detach()})


def test_running_statistics_are_the_first_replicas():
    model, (x, y) = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), regression()

    def body(pipe):
        pipe.step(x, target=y)
        return pipe.eval().evaluate(x[:1].expand(2, 4))

    outputs = on_pipeline(model, 2, body, loss_fn=F.mse_loss, replicas=2, microbatches=1)
    model(x[:4])
    torch.testing.assert_close(outputs[0], model.eval()(x[:1].expand(2, 4)))


def test_an_overflow_in_one_stage_of_one_replica_skips_the_update_everywhere():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    batches = [regression() for _ in range(3)]

    def body(pipe):
        scaler = pipe.grad_scaler(init_scale=1024.0)
        optimizer = torch.optim.SGD([{"params": pipe.parameters()}], 0.1)
        losses = []
        for step, (x, y) in enumerate(batches):
            faulty = pipe.parameters() if (step, pipe.rank) == (1, 3) else ()
            hooks = [weight.register_hook(lambda g: g * math.inf) for weight in faulty]
            losses.append(pipe.step(x, target=y))
            for hook in hooks:
                hook.remove()
            scaler.unscale_(optimizer)
            pipe.clip_grad_norm_(0.1)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert scaler.get_scale() == 512
        return weights_of(pipe) | {"losses": torch.stack(losses)}

    got = merged(on_pipeline(model, 6, body, loss_fn=F.mse_loss, replicas=2, split=[1, 2]))
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    for step, (x, y) in enumerate(batches):
        losses.append(F.mse_loss(model(x), y))
        if step != 1:
            losses[-1].backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(got, weights_of(model) | {"losses": torch.stack(losses).detach()})


def test_scaling_saves_gradients_that_float16_would_lose():
    model, (x, y) = mlp(), regression()

    def tiny_loss(output, target):
        return F.mse_loss(output.float(), target) * 1e-8

    def body(pipe):
        scaler = pipe.grad_scaler(init_scale=2.0**28)
        with torch.autocast("cpu", torch.float16):
            pipe.step(x, target=y)
        scaler.unscale_(torch.optim.SGD(pipe.parameters()))
        return {name: weight.grad for name, weight in pipe.named_parameters()}

    got = merged(on_pipeline(model, 2, body, loss_fn=tiny_loss, schedule="zb-h1", microbatches=4))
    tiny_loss(model(x), y).backward()
    wanted = {name: weight.grad for name, weight in model.named_parameters()}
    torch.testing.assert_close(got, wanted, rtol=0.01, atol=1e-11)


def join(rank, size):
    return Streams.join("pipeline", rank=rank, world_size=size)


def train_replicas(rank):
    options = {"loss_fn": token_loss, "replicas": 2, "microbatches": 3}
    return trained(Pipeline(language_model(), streams=join(rank, 4), **options))


def test_replicas_in_processes(job):
    torch.testing.assert_close(merged(job.run(train_replicas, 4)), trained(language_model()))


def lose_a_replica(rank):
    pipe = Pipeline(mlp(), loss_fn=F.mse_loss, replicas=2, streams=join(rank, 4))
    x, y = torch.ones(2, 8, 4)
    pipe.step(x, target=y)
    if rank == 2:
        next(pipe.parameters()).register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(PeerError, match="rank 2"):  # noqa: PT012
        pipe.step(x, target=y)
        pipe.step(x, target=y)


def test_a_killed_replica_ends_the_others(job):
    ranks = [job.start(lose_a_replica, rank) for rank in range(4)]
    assert ranks.pop(2).exit_code() == -signal.SIGKILL
    for process in ranks:
        process.result()


def sharded_model(reduce, part):
    """Each layer's hidden units are divided between two ranks, as in tensor parallelism."""
    torch.manual_seed(0)

    def block(x, up, down):
        return x + reduce(F.linear(up(x).tanh()[:, part], down.weight[:, part]))

    return nn.Sequential(*(Apply(block, nn.Linear(4, 6), nn.Linear(6, 4, False)) for _ in range(2)))


def collectives_in_stages(rank, place, x, y):
    warnings.filterwarnings("ignore", "torch.distributed.nn.functional", FutureWarning)
    dist.init_process_group("gloo", f"file://{place}/torch", rank=rank, world_size=4)
    shard, stage = divmod(rank, 2)
    pair = [dist.new_group([each, each + 2]) for each in range(2)][stage]
    part = slice(3 * shard, 3 * shard + 3)
    model = sharded_model(lambda value: differentiable.all_reduce(value, group=pair), part)
    streams = Streams.join(
        "pipeline", rank=stage, world_size=2, init_method=f"file://{place}/{shard}"
    )
    pipe = Pipeline(model, loss_fn=F.mse_loss, schedule="zb-h1", microbatches=4, streams=streams)
    pipe.step(x, target=y)
    dist.destroy_process_group()
    return {name: weight.grad for name, weight in pipe.named_parameters()}


def test_differentiable_collectives_inside_a_stage(job, tmp_path):
    model, (x, y) = sharded_model(lambda value: value, slice(None)), regression()
    shares = job.run(collectives_in_stages, 4, tmp_path, x, y, env={"GLOO_SOCKET_IFNAME": "lo"})
    one, other = shares[0] | shares[1], shares[2] | shares[3]
    F.mse_loss(model(x), y).backward()
    # Both pipelines take the same loss, so together they have differentiated it twice.
    got = {name: (one[name] + other[name]) / 2 for name in one}
    torch.testing.assert_close(got, {name: w.grad for name, w in model.named_parameters()})
