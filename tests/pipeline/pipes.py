"""Builds `Pipe`s on one thread or several, and compares them with the unsplit model."""

import copy

import torch
from torch import nn

from stagewire.pipeline import Pipe, WithDevice

MODES = ["always", "except_last", "never"]


class Call(nn.Module):
    """A function of any arguments as a layer, called with `modules` before them."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function = function
        self.inner = nn.ModuleList(modules)

    def forward(self, *args, **kwargs):
        return self.function(*self.inner, *args, **kwargs)


def spread(layers, threads):
    """The layers dealt round the threads in turn, the caller's first."""
    return nn.Sequential(
        *(WithDevice(layer, f"cpu:{i % threads}") for i, layer in enumerate(layers))
    )


def gradients(module):
    return [parameter.grad for parameter in module.parameters()]


def assert_pipe_matches(model, x, threads=1, **options):
    reference = copy.deepcopy(model)
    pipe = Pipe(spread(model, threads), **options)
    ours, theirs = (x.clone().requires_grad_() for _ in range(2))
    found, wanted = pipe(ours.clone()).local_value(), reference(theirs.clone())
    found.square().sum().backward()
    wanted.square().sum().backward()
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close([ours.grad, *gradients(model)], [theirs.grad, *gradients(reference)])
