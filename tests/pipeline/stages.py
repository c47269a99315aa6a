"""Drives `Gradients` as an executor would, with weights whose gradients the test chooses."""

from contextlib import closing, contextmanager

import torch
from torch import nn

from stagewire.pipeline.gradients.gradients import Gradients
from stagewire.pipeline.group import Group
from stagewire.pipeline.model.weight import Weight


class Stage:
    def __init__(self, group, placement, weights):
        """`weights` maps a name to a tensor and the chunks that use it."""
        self.group = group
        self.chunks = [chunk for chunk, stage in enumerate(placement) if stage == group.stage]
        self.model = nn.Module()
        self.held = {}
        parameters, buffers = [], []
        for name, (tensor, chunks) in weights.items():
            stages = tuple(sorted({placement[chunk] for chunk in chunks}))
            if isinstance(tensor, nn.Parameter):
                tensor = nn.Parameter(tensor.detach().clone())
                self.model.register_parameter(name, tensor)
                parameters.append(Weight((name,), tensor, chunks, stages))
                if group.stage in stages:
                    self.held[name] = tensor
            else:
                self.model.register_buffer(name, tensor := tensor.clone())
                buffers.append(Weight((name,), tensor, chunks, stages))
        self.gradients = Gradients(self.model, parameters, buffers, group, placement)

    @contextmanager
    def step(self):
        with self.group.operation("step"), self.gradients.collecting():
            yield

    def backward(self, chunk, last, seeds):
        """A pass that adds each of `seeds` to the gradient of the weight that it names."""
        seeds = {name: seed for name, seed in seeds.items() if self.held[name].requires_grad}
        roots = [self.held[name] for name in seeds]
        self.gradients.before(chunk, last, roots)
        if roots:
            torch.autograd.backward(roots, [seed.clone() for seed in seeds.values()])

    def result(self):
        return {name: weight.grad for name, weight in self.held.items()}


@contextmanager
def stage_of(streams, placement, weights, replicas=1):
    stage = Stage(Group(streams, replicas), placement, weights)
    with closing(stage.gradients):
        yield stage


def weight(*shape, **options):
    return nn.Parameter(torch.zeros(shape, **options))


def assert_same_bits(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0, equal_nan=True)
