import numpy as np
import pytest
import torch

from stagewire.pipeline import NoChunk, PipelineError
from stagewire.pipeline.microbatch import Batch, join


@pytest.mark.parametrize(
    ("samples", "microbatches", "sizes"), [(8, 3, [3, 3, 2]), (9, 4, [3, 2, 2, 2]), (2, 8, [1, 1])]
)
def test_sizes_are_even_and_never_empty(samples, microbatches, sizes):
    assert Batch(torch.zeros(samples), None, microbatches).sizes == sizes


def test_tensors_are_cut_and_everything_else_is_repeated():
    x = torch.arange(4)
    first, second = Batch({"a": x, "b": (x, "same", torch.tensor(7))}, None, 2).inputs()
    assert (first["a"].tolist(), second["a"].tolist()) == ([0, 1], [2, 3])
    assert second["b"][0] is second["a"]
    assert second["b"][1:] == ("same", 7)


def test_a_marked_tensor_is_not_cut():
    first, second = Batch(
        {"x": torch.arange(4), "table": NoChunk(torch.arange(3))}, None, 2
    ).inputs()
    assert first["table"].tolist() == second["table"].tolist() == [0, 1, 2]
    assert second["x"].tolist() == [2, 3]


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
        Batch(inputs, target, 2)


@pytest.mark.parametrize("shape", [(2, 1), (6, 5), (4096, 64)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_fingerprint_follows_values_and_order_but_not_strides(shape, dtype):
    x = (100 * torch.randn(shape)).to(dtype)
    x[:, :-1] *= torch.arange(shape[1] - 1) > 0  # A padded first column must not hide the rest.

    def fingerprint(inputs, target=x):
        return Batch(inputs, target, 2).fingerprint()

    assert fingerprint(x) == fingerprint(x.T.contiguous().T)
    assert fingerprint(x) != fingerprint(x.flip(0))
    assert fingerprint(x) != fingerprint(x, target=-x)
    assert fingerprint((x, True)) != fingerprint((x, False))


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ([torch.zeros(()), torch.zeros(())], "batch on dimension 0"),
        ([torch.zeros(5, 2), torch.zeros(5, 2)], "batch on dimension 0"),
        ([torch.zeros(2, 3), torch.zeros(2, 4)], "pad the output"),
        ([(torch.zeros(2), 1), (torch.zeros(2), 2)], "other than their tensors"),
    ],
)
def test_outputs_that_cannot_be_joined_are_refused(outputs, message):
    with pytest.raises(PipelineError, match=message):
        join(outputs, [2, 2])
