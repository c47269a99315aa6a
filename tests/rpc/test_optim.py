"""DistributedOptimizer against the same optimizer in one process."""

import copy
import gc
import io
import math
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from stagewire import rpc
from stagewire.errors import PeerError, StagewireError
from stagewire.rpc import RRef, autograd
from stagewire.rpc.optim import DistributedOptimizer

OWNERS = ["w1", "w0", "w2", "w1"]  # w0 trains, so one weight is local


def drive(rank, script, *args):
    return script(*args) if rank == 0 else None


def weight(seed):
    return nn.Parameter(torch.randn(3, 3, generator=torch.Generator().manual_seed(seed)))


def layer(w, x):
    return torch.tanh(x @ (w.local_value() if isinstance(w, RRef) else w))


def batch(step):
    return torch.randn(4, 3, generator=torch.Generator().manual_seed(100 + step))


def grad_of(rref):
    return rref.local_value().grad


def set_grad(rref, value):
    rref.local_value().grad = value


def grads(rrefs):
    return [rpc.rpc_sync(rref.owner(), grad_of, (rref,)) for rref in rrefs]


class Twins:
    """A chain of layers spread over the workers, and the same chain here."""

    def __init__(self, owners=OWNERS):
        self.rrefs = [rpc.remote(owner, weight, (seed,)) for seed, owner in enumerate(owners)]
        self.plain = [weight(seed) for seed in range(len(owners))]

    def optimizers(self, kind, *args, **kwargs):
        ours = DistributedOptimizer(kind, self.rrefs, *args, **kwargs)
        return ours, kind(self.plain, *args, **kwargs)

    def backward(self, context_id, step, used=range(4), **options):
        x = y = batch(step)
        for index in used:
            x = rpc.rpc_sync(self.rrefs[index].owner(), layer, (self.rrefs[index], x))
            y = layer(self.plain[index], y)
        autograd.backward(context_id, [x.square().sum()], **options)
        y.square().sum().backward()

    def step(self, ours, theirs, step, used=range(4)):
        for w in self.plain:
            w.grad = None
        with autograd.context() as context_id:
            self.backward(context_id, step, used)
            ours.step(context_id)
        theirs.step()

    def check(self):
        assert_close([rref.to_here() for rref in self.rrefs], self.plain)


class CountsInItsGroups(optim.Optimizer):
    def __init__(self, parameters, lr):
        assert all(isinstance(parameter, nn.Parameter) for parameter in parameters)
        super().__init__(parameters, {"lr": lr, "steps": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["steps"] += 1
            for parameter in group["params"]:
                parameter -= group["lr"] / group["steps"] * parameter.grad


def every_optimizer():
    kinds = {kind for kind in vars(optim).values() if isinstance(kind, type)}
    kinds -= {optim.Optimizer, optim.LBFGS, optim.SparseAdam}
    cases = [(kind, {}) for kind in kinds] + [
        (optim.SGD, {"momentum": 0.9, "nesterov": True, "foreach": True}),
        (optim.AdamW, {"fused": True}),
        (CountsInItsGroups, {}),
    ]
    for kind, options in cases:
        twins = Twins()
        ours, theirs = twins.optimizers(kind, 0.05, **options)
        for step in range(3):
            twins.step(ours, theirs, step)
        twins.check()
        assert not torch.equal(twins.plain[0], weight(0))
        saved, expected = ours.state_dict(), theirs.state_dict()
        assert saved["param_groups"] == expected["param_groups"]
        assert_close(saved["state"], expected["state"])
    return len(cases)


def test_every_optimizer_follows_the_reference(job):
    assert job.run_rpc(drive, 3, every_optimizer)[0] >= 15


def unused_parameters():
    twins = Twins()
    ours, theirs = twins.optimizers(optim.AdamW, lr=0.1, weight_decay=0.5)
    marks = [torch.full((3, 3), 7.0), None, torch.full((3, 3), 8.0), None]
    for rref, mark in zip(twins.rrefs, marks, strict=True):
        rpc.rpc_sync(rref.owner(), set_grad, (rref, mark))
    for step, used in enumerate([[0], [1], [0, 1, 2, 3], [2], [3, 3]]):
        twins.step(ours, theirs, step, used)
        twins.check()
    assert_close(grads(twins.rrefs), marks)


def test_owners_and_parameters_that_took_no_part_are_skipped_and_grad_is_untouched(job):
    job.run_rpc(drive, 3, unused_parameters)


def look_up(table, ids):
    return nn.functional.embedding(ids, table.local_value(), sparse=True)


def sparse_gradients():
    torch.sparse.check_sparse_tensor_invariants.enable()
    rpc.rpc_sync("w1", torch.sparse.check_sparse_tensor_invariants.enable)
    for kind in optim.SGD, optim.SparseAdam, optim.Adagrad:
        twins = Twins(["w1"])
        ours, theirs = twins.optimizers(kind, lr=0.1)
        for ids in torch.tensor([[0, 2, 2], [1, 1, 1]]):
            with autograd.context() as context_id:
                rows = rpc.rpc_sync("w1", look_up, (twins.rrefs[0], ids))
                autograd.backward(context_id, [rows.square().sum()])
                norm = ours.clip_grad_norm_(context_id, 0.5)
                ours.step(context_id)
            theirs.zero_grad()
            look_up(RRef(twins.plain[0]), ids).square().sum().backward()
            assert_close(norm, twins.plain[0].grad.to_dense().norm())
            twins.plain[0].grad *= 0.5 / norm.item()
            theirs.step()
        twins.check()


def test_sparse_gradients_are_clipped_and_applied(job):
    job.run_rpc(drive, 2, sparse_gradients)


SCHEDULES = [
    lambda o: lr_scheduler.StepLR(o, 2, 0.5),
    lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (step + 1)),
    lambda o: lr_scheduler.OneCycleLR(o, 0.2, total_steps=8),  # also changes the betas
    lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.CosineAnnealingLR(o, 4)], [2]
    ),
]


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file)


def schedules_and_checkpoints():
    cases = [(schedule, lambda: 0.1) for schedule in SCHEDULES]
    for schedule, rate in [*cases, (SCHEDULES[0], lambda: torch.tensor(0.1))]:
        twins = Twins()
        ours = DistributedOptimizer(optim.Adam, twins.rrefs, lr=rate())
        theirs = optim.Adam(twins.plain, lr=rate())
        our_schedule, their_schedule = schedule(ours), schedule(theirs)
        for step in range(6):
            if step == 3:  # start afresh from a checkpoint, with every weight somewhere else
                saved = through_a_file([ours.state_dict(), our_schedule.state_dict()])
                twins.rrefs = [
                    rpc.remote(owner, nn.Parameter, (rref.to_here().detach(),))
                    for owner, rref in zip(["w2", "w1", "w0", "w0"], twins.rrefs, strict=True)
                ]
                ours = DistributedOptimizer(optim.Adam, twins.rrefs, lr=rate())
                our_schedule = schedule(ours)
                ours.load_state_dict(saved[0])
                our_schedule.load_state_dict(saved[1])
            twins.step(ours, theirs, step)
            our_schedule.step()
            their_schedule.step()
            assert our_schedule.get_last_lr() == their_schedule.get_last_lr()
            twins.check()


def test_schedules_survive_a_checkpoint_and_a_new_placement(job):
    job.run_rpc(drive, 3, schedules_and_checkpoints)


def groups_and_plain_state():
    def make(kind, weights):
        optimizer = kind([{"params": weights[:2], "lr": 0.3}, {"params": []}], lr=0.1)
        optimizer.add_param_group({"params": weights[2:], "betas": (0.5, 0.6)})
        return optimizer

    def distributed(*args, **kwargs):
        return DistributedOptimizer(optim.Adam, *args, **kwargs)

    twins = Twins()
    ours, theirs = make(distributed, twins.rrefs), make(optim.Adam, twins.plain)
    twins.step(ours, theirs, 0, [0, 2])
    ours.param_groups[2]["lr"] = theirs.param_groups[2]["lr"] = 0.02
    saved = ours.state_dict()
    snapshot = copy.deepcopy(saved)
    swapped = make(distributed, twins.rrefs), make(optim.Adam, twins.plain)
    swapped[0].load_state_dict(theirs.state_dict())
    swapped[1].load_state_dict(copy.deepcopy(saved))
    twins.step(*swapped, 1)
    twins.check()
    twins.step(ours, theirs, 2)
    twins.check()
    assert_close(saved["state"], snapshot["state"])

    # One owner refuses the group, so the other must forget it too.
    extra = rpc.remote("w2", weight, (9,))
    with pytest.raises(ValueError, match="more than one parameter group"):
        ours.add_param_group({"params": [extra, twins.rrefs[0]]})
    ours.add_param_group({"params": extra})
    assert [group["params"] for group in ours.state_dict()["param_groups"]][2:] == [[2, 3], [4]]
    twins.step(ours, theirs, 3)
    twins.check()


def test_groups_and_state_are_those_of_an_ordinary_optimizer(job):
    job.run_rpc(drive, 3, groups_and_plain_state)


def hooks():
    twins, seen = Twins(["w1"]), []
    ours, theirs = twins.optimizers(optim.SGD, lr=0.1)
    for when in "pre", "post":
        for event in "step", "state_dict", "load_state_dict":
            name = f"{event}_{when}"
            getattr(ours, f"register_{name}_hook")(lambda *_, name=name: seen.append(name))
    twins.step(ours, theirs, 0, [0])
    ours.load_state_dict(ours.state_dict())
    twins.check()
    return seen


def test_hooks_run_at_the_caller(job):
    events = "step", "state_dict", "load_state_dict"
    expected = [f"{event}_{when}" for event in events for when in ("pre", "post")]
    assert job.run_rpc(drive, 2, hooks)[0] == expected


def clipping():
    twins = Twins()
    ours, theirs = twins.optimizers(optim.SGD, lr=0.1)
    for step, limits in enumerate([(0.1, 2), (0.1, math.inf), (0.1, 1), (1e6, 2)]):
        theirs.zero_grad()
        with autograd.context() as context_id:
            assert ours.clip_grad_norm_(context_id, *limits) == 0
            twins.backward(context_id, step, [0, 1, 3] if step else range(4))
            norm = ours.clip_grad_norm_(context_id, *limits)
            assert_close(norm, nn.utils.clip_grad_norm_(twins.plain, *limits))
            ours.step(context_id)
        theirs.step()
        twins.check()
    with autograd.context() as context_id:
        autograd.backward(context_id, [twins.rrefs[0].to_here().sum() * math.inf])
        with pytest.raises(RuntimeError, match="norm is inf"):
            ours.clip_grad_norm_(context_id, 1, error_if_nonfinite=True)


def test_clipping_uses_the_whole_models_norm(job):
    job.run_rpc(drive, 3, clipping)


def accumulation():
    twins = Twins()
    ours, theirs = twins.optimizers(optim.SGD, lr=0.1)
    for step, used in enumerate([[0, 1], [1, 2]]):
        with autograd.context() as context_id:
            twins.backward(context_id, step, used, fill_grad=True)
    assert_close(ours.clip_grad_norm_(None, 0.1), nn.utils.clip_grad_norm_(twins.plain, 0.1))
    ours.step(None)
    theirs.step()
    twins.check()
    ours.zero_grad()
    assert grads(twins.rrefs) == [None] * 4


def test_gradients_accumulate_in_grad_over_several_contexts(job):
    job.run_rpc(drive, 3, accumulation)


def checkpointed_layer(w, x, reentrant):
    return checkpoint(lambda x: layer(w, x), x, use_reentrant=reentrant)


def recomputation():
    twins = Twins(["w1"])
    ours, theirs = twins.optimizers(optim.SGD, lr=0.1)
    for reentrant in False, True:
        x = batch(0).requires_grad_()
        with autograd.context() as context_id:
            y = rpc.rpc_sync("w1", checkpointed_layer, (twins.rrefs[0], x, reentrant))
            autograd.backward(context_id, [y.sum()], fill_grad=reentrant)
            ours.step(context_id)
        theirs.zero_grad()
        layer(twins.plain[0], x).sum().backward()
        theirs.step()
        twins.check()


def test_parameters_inside_a_checkpoint_are_trained(job):
    job.run_rpc(drive, 2, recomputation)


class YieldingSGD(optim.SGD):
    """Invites another step to come between the lending of `.grad` and its use."""

    def step(self):
        time.sleep(0)
        super().step()


def push(shared, slope):
    if not isinstance(shared, DistributedOptimizer):
        shared = DistributedOptimizer(YieldingSGD, shared, lr=1)
    for _ in range(20):
        with autograd.context() as context_id:
            weights = [rref.to_here() for rref in shared.param_groups[0]["params"]]
            autograd.backward(context_id, [slope * sum(weights).sum()])
            shared.step(context_id)


def concurrent_trainers():
    rrefs = [rpc.remote(owner, nn.Parameter, (torch.zeros(2),)) for owner in ("w0", "w1")]
    shared = DistributedOptimizer(YieldingSGD, rrefs, lr=1)
    trainers = [("w1", rrefs, 1), ("w2", rrefs, 30), ("w2", shared, 900)]
    futures = [rpc.rpc_async(worker, push, args) for worker, *args in trainers]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(push, [shared, rrefs], [27000, -7]))
    torch.futures.wait_all(futures)
    assert [rref.to_here().tolist() for rref in rrefs] == [[-20 * 27924] * 2] * 2
    assert grads(rrefs) == [None, None]


def test_concurrent_trainers_lose_no_update(job):
    job.run_rpc(drive, 3, concurrent_trainers)


def train_once(rref):
    with autograd.context() as context_id:
        autograd.backward(context_id, [rref.to_here().sum()])
        DistributedOptimizer(optim.SGD, [rref], lr=1).step(context_id)


def step_between_forward_and_backward():
    def gradient_of_input(**options):
        rref, x = rpc.remote("w1", weight, (0,)), batch(0).requires_grad_()
        with autograd.context(**options) as context_id:
            loss = rpc.rpc_sync("w1", layer, (rref, x)).sum()
            rpc.rpc_sync("w2", train_once, (rref,))
            assert_close(rref.to_here(), weight(0) - 1)
            autograd.backward(context_id, [loss])
            return autograd.get_gradients(context_id)[x]

    x = batch(0).requires_grad_()
    layer(weight(0), x).sum().backward()
    assert_close(gradient_of_input(snapshot_weights=True), x.grad)
    with pytest.raises(RuntimeError, match=r"(?s)another trainer's optimizer step.*snapshot"):
        gradient_of_input()


def test_another_trainers_step_is_survived_with_snapshots_and_explained_without(job):
    job.run_rpc(drive, 3, step_between_forward_and_backward)


gate = threading.Event()


class FailsOnW2(optim.SGD):
    def step(self):
        if rpc.get_worker_info().name == "w2":
            rpc.rpc_sync("w1", open_gate)
            raise ZeroDivisionError("in step")
        assert gate.wait(30)
        super().step()


def open_gate():
    gate.set()


def failures():
    twins = Twins(["w1", "w2"])
    ours = DistributedOptimizer(FailsOnW2, twins.rrefs, lr=1)
    with autograd.context() as context_id:
        twins.backward(context_id, 0, [0, 1])
        with pytest.raises(ZeroDivisionError, match="in step"):
            ours.step(context_id)
    assert_close(twins.rrefs[0].to_here(), twins.plain[0] - twins.plain[0].grad)
    assert grads(twins.rrefs) == [None, None]

    os.kill(rpc.rpc_sync("w2", os.getpid), signal.SIGKILL)
    with autograd.context() as context_id, pytest.raises(PeerError, match="w2"):
        ours.step(context_id)
    rpc.shutdown(graceful=False)
    return "done"


def start_and_drive(rank, script):
    rpc.init_rpc(f"w{rank}", rank=rank, world_size=3)
    return script() if rank == 0 else rpc.shutdown()


def test_an_owner_that_raises_or_dies_fails_the_step_after_the_others_finish(job):
    driver, *_ = [job.start(start_and_drive, rank, failures) for rank in range(3)]
    assert driver.result() == "done"


def mistakes():
    rref = rpc.remote("w1", weight, (0,))
    for error, message, arguments in [
        (TypeError, "must be an RRef, not Parameter", (optim.SGD, [weight(0)])),
        (TypeError, r"write \[rref\]", (optim.SGD, rref)),
        (TypeError, "must be a class", (optim.SGD([weight(0)]), [rref])),
        (TypeError, "the key 'params'", (optim.SGD, [{"lr": 1}])),
        (TypeError, "a set's order", (optim.SGD, [{"params": {rref}}])),
        (TypeError, "LBFGS needs a closure", (optim.LBFGS, [rref])),
        (ValueError, "learning rate", (optim.SGD, [rref], -1)),
        (TypeError, "only optimize Tensors", (optim.SGD, [rpc.remote("w1", int)])),
        (ZeroDivisionError, "by zero", (optim.SGD, [rpc.remote("w1", divmod, (1, 0))])),
    ]:
        with pytest.raises(error, match=message):
            DistributedOptimizer(*arguments)

    ours = DistributedOptimizer(optim.SGD, iter([rref]), lr=1)
    with autograd.context() as context_id:
        DistributedOptimizer(optim.SGD, [], lr=1).step(context_id)
        with pytest.raises(ValueError, match="max_norm"):
            ours.clip_grad_norm_(context_id, -1)
    with pytest.raises(StagewireError, match="no autograd context"):
        ours.step(context_id)
    with pytest.raises(TypeError, match="context's id"):
        ours.step(lambda: 0)
    with pytest.raises(ValueError, match=r"sizes \[2\].*\[1\]"):
        ours.load_state_dict(optim.SGD([weight(0), weight(1)]).state_dict())
    with pytest.raises(ValueError, match="'param_groups'"):
        ours.load_state_dict(nn.Linear(1, 1).state_dict())
    with pytest.raises(TypeError, match="state_dict"):
        copy.deepcopy(ours)


def test_mistakes_are_named(job):
    job.run_rpc(drive, 2, mistakes)


def leftovers():
    gc.disable()
    twins = Twins()
    twins.step(*twins.optimizers(optim.Adam), 0)
    del twins
    deadline = time.monotonic() + 30
    for worker in "w0", "w1", "w2":
        while (stats := rpc.rpc_sync(worker, rpc.stats))["autograd_contexts"] or any(
            stats["rrefs"].values()
        ):
            assert time.monotonic() < deadline, stats


def test_a_dropped_optimizer_leaves_nothing_on_its_owners(job):
    job.run_rpc(drive, 3, leftovers)
