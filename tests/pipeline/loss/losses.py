"""Drives a `Loss` over an unsplit model as the executor would, with replicas as threads."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from stagewire.pipeline.batches.microbatch import Batch
from stagewire.pipeline.loss import Loss


class Driver:
    """One replica. It runs each backward pass as early as the loss allows."""

    def __init__(self, model, microbatches=3, loss_fn=None, normalizer=None, **replica):
        self.model = model
        self.microbatches = microbatches
        self.share = replica.get("share", (0, 1))
        self.gather = replica.get("gather")
        self.loss = Loss(loss_fn, normalizer, self.gather)
        self.joined = None

    def step(self, *args, target=None, scale=None, **keywords):
        batch = self._begin(args, keywords, target)
        loss = self.loss.training(batch, scale)
        for microbatch, call in enumerate(batch.calls()):
            self._forward(loss, microbatch, call)
            if not loss.joined:
                torch.autograd.backward(*loss.seeds(microbatch))
        if loss.joined:
            for microbatch in range(len(batch.sizes)):
                torch.autograd.backward(*loss.seeds(microbatch))
        self.joined = loss.joined
        return loss.finish()

    @torch.no_grad()
    def evaluate(self, *args, target=None, **keywords):
        batch = self._begin(args, keywords, target)
        return self._collect(self.loss.evaluating(batch), batch.calls())

    def _begin(self, args, keywords, target):
        batch = Batch(args, keywords, target, self.microbatches, self.share, may_be_empty=True)
        if calls := self.loss.probe(batch):
            training = self.model.training
            self.model.eval()
            with torch.no_grad():
                self._collect(self.loss.checking(batch), calls)
            self.model.train(training)
        return batch

    def _collect(self, collector, calls):
        for microbatch, call in enumerate(calls):
            self._forward(collector, microbatch, call)
        return collector.finish()

    def _forward(self, collector, microbatch, call):
        with collector.watching(microbatch, call):
            output = self.model(*call.args, **(call.keywords or {}))
        collector.forward(microbatch, output)


def on_replicas(replicas, model, body, *, own_batches=False, **options):
    """What `body(driver, replica)` returned on each replica, and the sum of their gradients."""
    barrier, slots = threading.Barrier(replicas, timeout=30), [None] * replicas
    models = [copy.deepcopy(model) for _ in range(replicas)]

    def run(replica):
        def gather(value):
            slots[replica] = value
            barrier.wait()
            values = [value if i == replica else copy.deepcopy(v) for i, v in enumerate(slots)]
            barrier.wait()
            return values

        share = (0, 1) if own_batches else (replica, replicas)
        try:
            return body(Driver(models[replica], share=share, gather=gather, **options), replica)
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(replicas) as pool:
        futures = [pool.submit(run, replica) for replica in range(replicas)]
    for future in futures:
        if not isinstance(future.exception(), threading.BrokenBarrierError):
            future.result()
    total = {}
    for found in map(gradients, models):
        total.update({name: total.get(name, 0) + gradient for name, gradient in found.items()})
    return [future.result() for future in futures], total


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def unsplit(model, batches, loss_of):
    """The loss of each batch, a dict of `step`'s keywords, and the gradients of them all."""
    model, losses = copy.deepcopy(model), []
    for batch in copy.deepcopy(batches):
        target = batch.pop("target", None)
        loss = loss_of(model(**batch), target)
        loss.backward()
        losses.append(loss.detach().reshape(()))
    return losses, gradients(model)


def assert_exact(model, batches, *, replicas=1, loss_of=None, tolerance=None, **options):
    """Compare losses and gradients with the whole batches'. Returns whether any step was joined."""
    loss_of = loss_of or options.get("loss_fn") or (lambda output, _: output["loss"])
    losses, wanted = unsplit(model, batches, loss_of)

    def train(driver, replica=0):
        steps = [(driver.step(**batch), driver.joined) for batch in copy.deepcopy(batches)]
        return [loss for loss, _ in steps], any(joined for _, joined in steps)

    if replicas == 1:
        driver = Driver(copy.deepcopy(model), **options)
        results, found = [train(driver)], gradients(driver.model)
    else:
        results, found = on_replicas(replicas, model, train, **options)
    bounds = {} if tolerance is None else {"atol": tolerance, "rtol": tolerance}
    for found_losses, _ in results:
        torch.testing.assert_close(found_losses, losses, equal_nan=True, **bounds)
    torch.testing.assert_close(found, wanted, equal_nan=True, **bounds)
    return results[0][1]


class Fused(torch.autograd.Function):
    """A fused loss: its backward pass knows nothing of what happened to the forward's result."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square().mean()

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return gradient * 2 * x / x.numel()
