"""torch's tensors, on every channel."""

import mmap

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stagewire.transport.codec import pack, unpack
from tests.transport.dtypes import QUANTIZED, UNQUANTIZED
from tests.transport.peers import MIB, PATIENCE, pair_on

# torch warns when a tensor of a young or a retiring kind is made.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


def assert_same(got, sent):
    assert (type(got), got.dtype, got.layout) == (type(sent), sent.dtype, sent.layout)
    assert got.requires_grad == sent.requires_grad
    assert torch.equal(got.to_dense(), sent.to_dense())


def test_every_dtype(pair):
    for dtype in UNQUANTIZED:
        raw = torch.arange(6000 * dtype.itemsize) % (2 if dtype is torch.bool else 101)
        bits = raw.to(torch.uint8).view(INTEGERS[dtype.itemsize]).reshape(60, 100)
        for view in bits, bits.T, bits[1::2, ::3], bits[:0], bits[2, 3]:
            got = pair.carry(view.view(dtype))
            assert got.dtype == dtype
            assert torch.equal(got.view(view.dtype), view), dtype


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (0, 2**40), (1,) * 64])
def test_empty_and_zero_dimensional_tensors(pair, shape):
    assert_same(pair.carry(torch.ones(shape)), torch.ones(shape))


def test_only_visible_elements_travel(pair):
    base = torch.arange(1e6).reshape(1000, 1000)
    complex_base = torch.complex(base, base)
    for view in (
        *(base[5], base[:, 5], base[::10, 7:30], base.diagonal(), base[3, 3]),
        *(complex_base[5].conj(), complex_base.conj().imag[5]),
        torch.nn.Parameter(base[5]),
        base.to(torch.int32).view(torch.uint32)[5],
    ):
        assert view.nbytes <= pair.bytes_to_carry(view) < view.nbytes + 500
        assert_same(pair.carry(view), view)


def test_conjugate_and_negative_bits_are_resolved(pair):
    conjugate = torch.tensor([1 + 2j, 3 - 4j]).conj()
    assert conjugate.is_conj()
    assert conjugate.imag.is_neg()
    got, imaginary = pair.carry((conjugate, conjugate.imag))
    assert (got.is_conj(), imaginary.is_neg()) == (False, False)
    assert (got.tolist(), imaginary.tolist()) == ([1 - 2j, 3 + 4j], [-2, 4])


def test_memory_formats_are_kept(pair):
    for tensor in (
        torch.rand(2, 3, 20, 20).to(memory_format=torch.channels_last),
        torch.rand(2, 3, 1, 1).to(memory_format=torch.channels_last),
        torch.rand(2, 3, 4, 5, 6).to(memory_format=torch.channels_last_3d),
        torch.rand(3, 4, 5).permute(2, 0, 1),
    ):
        got = pair.carry(tensor)
        assert_same(got, tensor)
        assert got.stride() == tensor.stride()


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(
    axes=st.lists(
        st.tuples(st.integers(0, 9), st.sampled_from([0, 1, 2, 3, 9, 27, 81])), max_size=5
    ),
    offset=st.integers(0, 9),
    dtype=st.sampled_from([torch.uint8, torch.float16, torch.int32, torch.float64, torch.cdouble]),
)
def test_any_shape_and_strides(pair, axes, offset, dtype):
    shape, strides = [size for size, _ in axes], [stride for _, stride in axes]
    view = torch.arange(4000).to(dtype).as_strided(shape, strides, offset)
    got = pair.carry(view)
    assert_same(got, view)
    got.add_(1)  # refused, or wrong, if elements overlap
    assert_same(got, view + 1)


def test_sparse_layouts(pair):
    dense = torch.arange(16.0).reshape(4, 4).triu()
    repeated = torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (3,), check_invariants=True)
    for tensor in (
        *(dense.to_sparse(), dense.to_sparse(1), torch.zeros(3).to_sparse(), repeated),
        *(dense.to_sparse_csr(), dense.to_sparse_csc()),
        *(dense.to_sparse_bsr((2, 2)), dense.to_sparse_bsc((2, 2))),
        dense.to_sparse().requires_grad_(),
    ):
        got = pair.carry(tensor)
        assert_same(got, tensor)
        assert not tensor.is_sparse or got.is_coalesced() == tensor.is_coalesced()


def test_quantized_tensors(pair):
    values = torch.arange(24.0).reshape(3, 8) / 8
    scales, zeros = torch.tensor([0.1, 0.2, 0.3]), torch.tensor([0, 1, 2])
    for tensor in (
        *(torch.quantize_per_tensor(values, 0.25, 1, dtype) for dtype in QUANTIZED),
        torch.quantize_per_tensor(values, 0.25, 1, torch.qint8)[1:, ::2],
        torch.quantize_per_channel(values, scales, zeros, 0, torch.qint8),
        torch.quantize_per_channel(values, scales, zeros.float(), 0, torch.quint8),
    ):
        got = pair.carry(tensor)
        assert (got.dtype, got.qscheme()) == (tensor.dtype, tensor.qscheme())
        assert torch.equal(got.dequantize(), tensor.dequantize())


def test_nested_meta_and_mkldnn_tensors(pair):
    for layout in torch.strided, torch.jagged:
        got = pair.carry(torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=layout))
        assert got.layout == layout
        assert [part.tolist() for part in got.unbind()] == [[1, 1], [1, 1, 1]]
    for shape in (2, 3), (0, 3):
        meta = pair.carry(torch.empty(shape, device="meta").T)
        assert (meta.is_meta, meta.shape) == (True, shape[::-1])
    if torch.backends.mkldnn.is_available():
        assert_same(pair.carry(torch.ones(2, 3).to_mkldnn()), torch.ones(2, 3).to_mkldnn())


class Labelled(torch.Tensor):
    pass


class Weight(torch.nn.Parameter):
    pass


@pytest.mark.parametrize(
    "make",
    [
        torch.clone,
        torch.nn.Parameter,
        Weight,
        lambda data: torch.nn.Parameter(data, requires_grad=False),
        lambda data: data.as_subclass(Labelled),
    ],
)
def test_classes_and_attributes_are_kept(pair, make):
    tensor = make(torch.rand(2000))
    assert_same(pair.carry(tensor), tensor)
    tensor.label, tensor.itself, tensor.mask = "a", tensor, torch.ones(2)
    got, again = pair.carry([tensor, tensor])
    assert_same(got, tensor)
    assert got is again is got.itself
    assert (got.label, got.mask.tolist()) == ("a", [1, 1])


def test_a_result_arrives_as_a_leaf_that_requires_a_gradient(pair):
    got = pair.carry(torch.ones(3, requires_grad=True) * 2)
    (got * got).sum().backward()
    assert got.grad.tolist() == [4, 4, 4]


def test_both_sides_list_the_same_tensors_as_requiring_gradients(pair):
    plain, labelled, conjugate = (torch.full((2,), 1j * i, requires_grad=True) for i in (1, 2, 3))
    labelled.label = "a"
    value = [labelled, plain, torch.ones(2), conjugate.conj(), torch.nn.Parameter(torch.ones(2))]
    sent, got = [], []
    pair.sender._link(1).put(0, pack(value, sent), PATIENCE)
    unpack(pair.receiver._link(0).get(0, PATIENCE), graded=got)
    assert len(sent) == 4
    assert [tensor.tolist() for tensor in got] == [tensor.tolist() for tensor in sent]


def test_a_module_keeps_its_tied_weights(pair):
    model = torch.nn.Sequential(torch.nn.Linear(40, 40), torch.nn.Linear(40, 40))
    model[1].weight = model[0].weight
    got, x = pair.carry(model), torch.rand(40)
    assert got[0].weight is got[1].weight
    assert torch.equal(got(x), model(x))


def test_a_tensor_that_appears_twice_travels_once_and_arrives_as_one(pair):
    tensor = torch.rand(10_000)
    for value in [tensor, {"again": tensor}], [tensor, {"again": tensor}, {"forces pickling"}]:
        got = pair.carry(value)
        assert got[0] is got[1]["again"]
        assert pair.bytes_to_carry(value) < tensor.nbytes + 500


def test_a_tensor_without_memory_is_refused(pair):
    freed = torch.ones(5000)
    part = freed[100:]
    freed.untyped_storage().resize_(0)
    for tensor in freed, part:
        with pytest.raises(ValueError, match="no memory of its own"):
            pair.sender.send(1, tensor)
    with pytest.raises(ValueError, match="no memory of its own"):
        torch.vmap(pair.carry)(torch.ones(2, 2))
    assert pair.carry(1) == 1


@pytest.mark.parametrize("route", ["shm", "tcp4"])
@pytest.mark.unsanitized
def test_a_tensor_over_four_gibibytes(route):
    size = 4096 * MIB + 4099
    with open("/proc/meminfo") as info:
        if int(info.read().split("MemAvailable:")[1].split()[0]) * 1024 < 2 * size:
            pytest.skip("needs 8 GiB of free memory")
    # Pages that are never written take no memory.
    tensor = torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=torch.uint8)
    marks = [0, 2**31 - 1, 2**31, 2**32 - 1, 2**32, size - 1]
    tensor[marks] = torch.arange(1, 7, dtype=torch.uint8)
    with pair_on(route) as pair:
        pair.sender.send(1, tensor)
        got = pair.receiver.recv(0)
    assert got.shape == (size,)
    assert got[marks].tolist() == [1, 2, 3, 4, 5, 6]
    assert not got[1 :: 4099 * 7].any()
