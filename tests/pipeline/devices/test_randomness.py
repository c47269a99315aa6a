"""A private generator gives what the process's would with its seed, and leaves that one alone."""

from contextlib import nullcontext

import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from stagewire.pipeline.devices.randomness import drawing_from

DRAWS = [
    F.dropout,
    F.gumbel_softmax,
    torch.bernoulli,
    torch.poisson,
    torch.rand_like,
    torch.randn_like,
    lambda x: torch.rand(3),
    lambda x: torch.randn(3, dtype=torch.float64),
    lambda x: torch.randint(9, (3,)),
    lambda x: torch.randperm(9),
    lambda x: torch.normal(x, 1.0),
    lambda x: torch.multinomial(x, 2),
    lambda x: torch.native_dropout(x, 0.5, True),
    lambda x: torch.rand(3, generator=torch.Generator().manual_seed(1)),
    lambda x: torch.distributions.Gamma(x, x).sample(),
    lambda x: F.rrelu(-x, training=True),
    lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, dropout_p=0.5),
]


class Watching(TorchDispatchMode):
    """Such as the one that a compiled layer makes its first call under."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("context", [nullcontext, torch.inference_mode, Watching])
def test_every_kind_of_draw_is_private(context):
    x = torch.rand(4, 4)
    torch.manual_seed(7)
    wanted = [draw(x) for draw in DRAWS]
    before = torch.get_rng_state()
    with context(), drawing_from(torch.Generator().manual_seed(7)):
        found = [draw(x) for draw in DRAWS]
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), before)
