"""Runs the ranks of a pipeline as threads, and compares them with the unsplit model."""

import copy
import tempfile
import threading
from functools import partial

import torch

from stagewire.errors import PeerError
from stagewire.pipeline import Pipeline
from stagewire.transport import Streams


def outcomes(stages, body):
    """What `body(streams)` returned or raised on each rank."""
    results = [None] * stages
    everyone_done = threading.Barrier(stages)

    def run(rank, address):
        streams = Streams.join("pipeline", rank=rank, world_size=stages, init_method=address)
        try:
            results[rank] = body(streams)
        except BaseException as error:
            results[rank] = error
        # Closing any sooner would wake a rank that the pipeline itself had left hanging.
        everyone_done.wait()
        streams.close()

    with tempfile.TemporaryDirectory() as directory:
        threads = [
            threading.Thread(target=run, args=(rank, f"file://{directory}/job"), daemon=True)
            for rank in range(stages)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(timeout=30)
            assert not thread.is_alive(), f"a rank hangs; the others ended with {results}"
    return results


def on_ranks(stages, body):
    """What `body(streams)` returned on each rank. Raises the first cause of a failure."""
    results = outcomes(stages, body)
    errors = [result for result in results if isinstance(result, BaseException)]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, PeerError))
    return results


def on_pipeline(model, stages, body, **options):
    """What `body(pipe)` returned on each rank, each with its own copy of `model`."""
    return on_ranks(
        stages, lambda streams: body(Pipeline(copy.deepcopy(model), streams=streams, **options))
    )


def assert_matches_unsplit(model, batches, loss_fn, *, stages=2, tolerance=None, **options):
    """Step through `batches` without zeroing, and compare every loss and every gradient.

    A batch is an input and a target or, with no `loss_fn`, a dict of keyword arguments.
    """
    reference = copy.deepcopy(model)
    wanted_losses = []
    for batch in copy.deepcopy(batches):
        if loss_fn is None:
            loss = reference(**batch)["loss"]
        else:
            loss = loss_fn(reference(batch[0]), batch[1])
        loss.backward()
        wanted_losses.append(loss.detach())
    wanted = {name: parameter.grad for name, parameter in reference.named_parameters()}

    def train(pipe):
        losses = [
            pipe.step(**batch) if loss_fn is None else pipe.step(batch[0], target=batch[1])
            for batch in copy.deepcopy(batches)
        ]
        return losses, {name: parameter.grad for name, parameter in pipe.named_parameters()}

    close = partial(torch.testing.assert_close, rtol=tolerance, atol=tolerance)
    results = on_pipeline(model, stages, train, loss_fn=loss_fn, **options)
    for losses, gradients in results:
        close(losses, wanted_losses, equal_nan=True)
        close(gradients, {name: wanted[name] for name in gradients})
    assert {name for _, gradients in results for name in gradients} == set(wanted)


class Apply(torch.nn.Module):
    """A function as a layer, called with `modules` after its input."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function = function
        self.inner = torch.nn.ModuleList(modules)

    def forward(self, value):
        return self.function(value, *self.inner)


def mlp(layers=3, width=4):
    return torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers)))


def regression(samples=8, width=4):
    return torch.randn(samples, width), torch.randn(samples, width)
