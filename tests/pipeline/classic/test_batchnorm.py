import copy

import pytest
import torch
from torch import nn

from stagewire.pipeline import Pipe
from tests.pipeline.pipes import MODES, Call, gradients, spread


@pytest.mark.parametrize("checkpoint", MODES)
@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("threads", [1, 2])
def test_statistics_are_the_whole_batchs_and_gradients_are_unchanged(checkpoint, momentum, threads):
    model = nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3, momentum=momentum)).double()
    whole, pieces = copy.deepcopy(model), copy.deepcopy(model)
    pipe = Pipe(spread(model, threads), 3, checkpoint, deferred_batch_norm=True)
    loss = 0
    for samples in 8, 1, 4:
        x = torch.randn(samples, 2, 3, 3).double() + 100 * torch.arange(samples).view(-1, 1, 1, 1)
        loss += pipe(x).local_value().sin().sum()
        whole(x)
        sum(pieces(piece).sin().sum() for piece in x.chunk(3)).backward()
    loss.backward()
    torch.testing.assert_close(model.state_dict(), whole.state_dict())
    torch.testing.assert_close(gradients(model), gradients(pieces))
    torch.testing.assert_close(pipe.eval()(x).local_value(), whole.eval()(x))
    assert model[1].num_batches_tracked == 3


def test_a_layer_used_twice_is_updated_twice():
    twice = Call(lambda norm, x: norm(x) + norm(2 * x + 1), nn.BatchNorm1d(2))
    whole, x = copy.deepcopy(twice), torch.randn(9, 2)
    Pipe(nn.Sequential(twice), 3, deferred_batch_norm=True)(x)
    whole(x)
    torch.testing.assert_close(twice.state_dict(), whole.state_dict())


def test_a_failed_batch_leaves_the_layer_as_it_was():
    norm = nn.BatchNorm1d(2)
    with pytest.raises(ValueError, match="more than 1 value"):
        Pipe(nn.Sequential(norm), 2, deferred_batch_norm=True)(torch.randn(3, 2))
    torch.testing.assert_close(norm.state_dict(), nn.BatchNorm1d(2).state_dict())
    assert (norm.momentum, len(norm._forward_hooks)) == (0.1, 0)


def test_a_lazy_layer_is_refused():
    with pytest.raises(ValueError, match="lazy"):
        Pipe(nn.Sequential(nn.LazyBatchNorm1d()), deferred_batch_norm=True)
