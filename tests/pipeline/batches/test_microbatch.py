import numpy as np
import pytest
import torch

from stagewire.pipeline import NoChunk
from stagewire.pipeline.batches.microbatch import Batch


@pytest.mark.parametrize(
    ("samples", "microbatches", "sizes"), [(8, 3, [3, 3, 2]), (9, 4, [3, 2, 2, 2]), (2, 8, [1, 1])]
)
def test_sizes_are_even_and_never_empty(samples, microbatches, sizes):
    assert Batch((torch.zeros(samples),), {}, None, microbatches).sizes == sizes


def test_tensors_are_cut_and_everything_else_is_repeated():
    x = torch.arange(4)
    first, second = Batch((x, None), {"b": (x, "same", torch.tensor(7))}, None, 2).calls()
    assert (first.args[0].tolist(), second.args[0].tolist()) == ([0, 1], [2, 3])
    assert second.keywords["b"][0] is second.args[0]
    assert second.keywords["b"][1:] == ("same", 7)
    assert second.args[1] is None


def test_a_marked_tensor_is_not_cut():
    first, second = Batch((NoChunk(torch.arange(3)),), {"x": torch.arange(4)}, None, 2).calls()
    assert first.args[0].tolist() == second.args[0].tolist() == [0, 1, 2]
    assert second.keywords["x"].tolist() == [2, 3]


def test_calls_are_fresh_copies_each_time():
    x = torch.zeros(4)
    batch = Batch((x,), {}, None, 2)
    for call in batch.calls():
        call.args[0].add_(1)
    assert not x.any()
    assert not any(call.args[0].any() for call in batch.calls())


@pytest.mark.parametrize(("samples", "sizes"), [(7, [[2, 1], [1, 1], [1, 1]]), (2, [[1], [1], []])])
def test_replicas_share_out_every_row_once(samples, sizes):
    x = torch.arange(samples)
    batches = [Batch((), {"x": x}, -x, 2, (replica, 3)) for replica in range(3)]
    assert [batch.sizes for batch in batches] == sizes
    assert torch.cat([call.keywords["x"] for b in batches for call in b.calls()]).equal(x)
    assert torch.cat([target for batch in batches for target in batch.targets()]).equal(-x)
    assert len({batch.fingerprint() for batch in batches}) == 1


@pytest.mark.parametrize(
    ("inputs", "target", "error", "message"),
    [
        (torch.zeros(4), torch.zeros(8), ValueError, r"\[4\] in the input and \[8\] in the target"),
        (torch.zeros(0, 3), None, ValueError, "empty"),
        ([1, 2], None, TypeError, "input holds no tensor"),
        (torch.zeros(2), [0, 1], TypeError, "target holds no tensor"),
        ((torch.zeros(2), np.zeros(2)), None, TypeError, "found a ndarray"),
    ],
)
def test_batches_that_cannot_be_cut_are_refused(inputs, target, error, message):
    with pytest.raises(error, match=message):
        Batch((inputs,), {}, target, 2)


@pytest.mark.parametrize("shape", [(2, 1), (6, 5), (4096, 64)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_fingerprint_follows_values_and_order_but_not_strides(shape, dtype):
    x = (100 * torch.randn(shape)).to(dtype)
    x[:, :-1] *= torch.arange(shape[1] - 1) > 0  # A padded first column must not hide the rest.

    def fingerprint(inputs, target=x):
        return Batch((inputs,), {}, target, 2).fingerprint()

    assert fingerprint(x) == fingerprint(x.T.contiguous().T)
    assert fingerprint(x) != fingerprint(x.flip(0))
    assert fingerprint(x) != fingerprint(x, target=-x)
    assert fingerprint((x, True)) != fingerprint((x, False))
