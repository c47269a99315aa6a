"""The oracle is the fused pass, and gradients must equal it to the last bit."""

import copy
import gc
import weakref
from collections import Counter
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from stagewire.pipeline.errors import PipelineError
from stagewire.pipeline.gradients.backward import backward_inputs, weights_ahead
from stagewire.pipeline.recomputation.checkpoint import Region


def train(model, forward, inputs, split, modes=nullcontext):
    """All forward passes, all input passes, then all weight passes: the widest reordering."""
    generator = torch.Generator().manual_seed(1)
    leaves = [[each.clone().requires_grad_() for each in microbatch] for microbatch in inputs]
    torch.manual_seed(2)
    with modes():
        outputs = [forward(model, index, *each) for index, each in enumerate(leaves)]
    waiting = []
    for roots, own in zip(outputs, leaves, strict=True):
        roots = [roots] if isinstance(roots, torch.Tensor) else roots
        seeds = [torch.randn(root.shape, dtype=root.dtype, generator=generator) for root in roots]
        if split:
            waiting.append(backward_inputs(roots, seeds, own, waiting))
        else:
            torch.autograd.backward(roots, seeds)
    for_inputs = [[copy.deepcopy(leaf.grad) for leaf in own] for own in leaves]
    owed = {id(weight) for each in waiting for weight in weights_ahead(each)}
    for finish in waiting:
        finish()
    named = dict(model.named_parameters())
    gradients = for_inputs, {name: weight.grad for name, weight in named.items()}
    return gradients, {name for name, weight in named.items() if id(weight) in owed}


def put_off(model, forward=lambda model, _, x: model(x), shape=(3, 5, 8), inputs=None, **options):
    """Check the split pass against the fused one, and return the weights that it put off."""
    inputs = inputs or [[torch.randn(shape)] for _ in range(3)]
    wanted, _ = train(copy.deepcopy(model), forward, inputs, False, **options)
    got, names = train(copy.deepcopy(model), forward, inputs, True, **options)
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True, check_stride=True)
    return names


def autocast():
    return torch.autocast("cpu", torch.bfloat16)


def two_layers():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))


class Scale(torch.autograd.Function):
    calls = 0

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        Scale.calls += 1
        x, weight = ctx.saved_tensors
        return gradient * weight, (gradient * x).sum_to_size(weight.shape)


class Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return None


# Each takes two earlier values and two weights, all square.
OPERATIONS = {
    "linear": lambda x, y, v, w: F.linear(x, v),
    "biased": lambda x, y, v, w: F.linear(x, v, w[0]),
    "mm": lambda x, y, v, w: x @ v,
    "left": lambda x, y, v, w: v @ x,
    "values": lambda x, y, v, w: x @ y,
    "residual": lambda x, y, v, w: torch.addmm(y, x, v),
    "alpha": lambda x, y, v, w: torch.addmm(y, x, v, alpha=0.3, beta=0.7),
    "merged": lambda x, y, v, w: F.linear(x, v + w @ v),
    "weights": lambda x, y, v, w: v @ w,
    "transposed": lambda x, y, v, w: v.t(),
    "cast": lambda x, y, v, w: (x.double() @ v.double()).float(),
    "halves": lambda x, y, v, w: torch.cat([F.linear(x, half) for half in v.chunk(2)], 1),
    "conv": lambda x, y, v, w: F.conv1d(x[None], v[..., None], w[1])[0],
    "scaled": lambda x, y, v, w: x * v,
    "sum": lambda x, y, v, w: x + y,
    "tanh": lambda x, y, v, w: x.tanh(),
    "in place": lambda x, y, v, w: F.linear(x, v).relu_(),
    "custom": lambda x, y, v, w: Scale.apply(x, v),
    "blocked": lambda x, y, v, w: Block.apply(x @ v) + y,
    "detached": lambda x, y, v, w: F.linear(x.detach(), v),
    "checkpoint": lambda x, y, v, w: checkpoint(F.linear, x, v, use_reentrant=False),
}
places = st.integers(0, 7)
steps = st.tuples(st.sampled_from(sorted(OPERATIONS)), places, places, places, places)
graphs = st.tuples(st.lists(steps, min_size=1, max_size=9), st.lists(places, max_size=2))


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(graphs, min_size=1, max_size=3), st.sets(places, max_size=2), st.booleans())
def test_any_graph_even_one_that_differs_between_microbatches(programs, frozen, mixed):
    torch.manual_seed(0)
    weights = nn.ParameterList(torch.randn(6, 6) / 2 for _ in range(8))
    for index in frozen:
        weights[index].requires_grad_(False)

    def forward(weights, microbatch, *values):
        program, extra_roots = programs[microbatch % len(programs)]
        values = list(values)
        for name, x, y, v, w in program:
            x, y = (values[-1 - place % len(values)] for place in (x // 2, y))
            values.append(OPERATIONS[name](x, y, weights[v], weights[w]))
        roots = [values[-1], *(values[place % len(values)] for place in extra_roots)]
        return [root for root in roots if root.requires_grad] or values[0]

    inputs = [[torch.randn(6, 6), torch.randn(6, 6)] for _ in range(3)]
    put_off(weights, forward, inputs=inputs, modes=autocast if mixed else nullcontext)


@pytest.mark.parametrize("modes", [nullcontext, autocast])
def test_a_transformer_layer_puts_off_every_matrix(modes):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    matrices = {name for name, weight in layer.named_parameters() if weight.ndim == 2}
    assert put_off(layer, modes=modes) == matrices


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(4, 6, 3, padding=1),
        nn.Conv2d(4, 4, 3, stride=2, groups=4, bias=False),
        nn.Conv2d(4, 6, 3, dilation=2).to(memory_format=torch.channels_last),
        nn.ConvTranspose2d(4, 2, 3, stride=2, output_padding=1),
    ],
    ids=["plain", "depthwise", "channels last", "transposed"],
)
@pytest.mark.parametrize("samples", [1, 20])
def test_convolutions(layer, samples):
    assert put_off(layer, shape=(samples, 4, 9, 9)) == set(dict(layer.named_parameters()))


def test_complex_weights():
    layer = nn.Linear(8, 8, dtype=torch.cfloat)
    inputs = [[torch.randn(5, 8, dtype=torch.cfloat)]]
    assert put_off(layer, lambda m, _, x: m(x.conj()), inputs=inputs) == {"weight"}


@pytest.mark.parametrize("modes", [nullcontext, autocast])
@pytest.mark.parametrize(("uses", "wanted"), [(5, {"weight"}), (20, set())])
def test_a_weight_used_many_times(uses, wanted, modes):
    layer = nn.Linear(8, 8)
    assert put_off(layer, lambda m, _, x: nn.Sequential(*[m] * uses)(x), modes=modes) == wanted


def test_low_rank_adapters_on_a_frozen_layer():
    model = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 2, False), nn.Linear(2, 8, False)])
    model[0].requires_grad_(False)
    assert put_off(model, lambda m, _, x: m[0](x) + m[2](m[1](x))) == {"1.weight", "2.weight"}


def test_parametrizations():
    layer = parametrizations.weight_norm(nn.Linear(8, 8))
    assert put_off(layer) == {f"parametrizations.weight.original{i}" for i in (0, 1)}


def test_sparse_gradients_and_sparse_operands():
    model = nn.ModuleList([nn.Embedding(9, 8, sparse=True), nn.Linear(8, 8), nn.Linear(8, 8)])
    mixing = torch.eye(8)[:5].to_sparse()

    def forward(model, microbatch, x):
        rows = model[0](torch.tensor([1, 1, microbatch, 4, 5]))
        return model[1](x + rows + torch.mm(mixing, model[2].weight.t()))

    assert put_off(model, forward) == {"1.weight", "2.weight"}


def test_roots_that_are_leaves_or_have_no_seed():
    model = two_layers()
    x, passed, unused = (torch.randn(4, 8, requires_grad=True) for _ in range(3))
    seed = torch.randn(4, 8)
    roots = [model[0](x), model[2](x), passed]
    backward_inputs(roots, [seed, None, seed], [x, passed, unused])()
    assert torch.equal(passed.grad, seed)
    assert torch.equal(model[0].weight.grad, seed.t() @ x)
    assert unused.grad is None
    assert model[2].weight.grad is None
    backward_inputs([model[2](x)], [None], [x])()
    assert model[2].weight.grad is None


def test_without_leaves_nothing_is_put_off():
    model = two_layers()
    finish = backward_inputs([model(torch.randn(4, 8))], [torch.ones(4, 8)], [])
    assert not weights_ahead(finish)
    assert all(weight.grad is not None for weight in model.parameters())


def test_every_hook_fires_once_and_has_its_effect():
    calls = Counter()

    def counted(name, effect=lambda *_: None):
        return lambda *arguments: (calls.update([name]), effect(*arguments))[1]

    def forward(model, _, x):
        model[0].register_full_backward_hook(counted("module"))
        model[0].register_full_backward_pre_hook(counted("module, before"))
        model[0].weight.register_post_accumulate_grad_hook(counted("accumulated"))
        model[1].weight.register_hook(counted("weight", lambda gradient: gradient * 3))
        hidden = model[1](model[0](x))
        view = model[2].weight.t()
        view.register_hook(counted("view", lambda gradient: gradient * 5))
        hidden = hidden @ view
        hidden.register_hook(counted("value", lambda gradient: gradient * 7))
        hidden.grad_fn.register_prehook(counted("node, before", lambda seeds: (seeds[0] * 9,)))
        output = model[3](hidden)
        output.grad_fn.register_hook(counted("node", lambda made, _: tuple(g * 2 for g in made)))
        return output

    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))
    assert put_off(model, forward, inputs=[[torch.randn(4, 8)]]) == {"0.weight", "2.weight"}
    assert list(calls.values()) == [2] * 8  # Once in the fused pass, and once in the split one.


def test_a_custom_function_runs_once():
    model = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)])
    Scale.calls = 0
    assert put_off(model, lambda m, _, x: m[1](Scale.apply(x, m[0].bias))) == {"1.weight"}
    assert Scale.calls == 2 * 3


def recomputed(layers, x):
    return Region(list(layers.modules()), torch.device("cpu")).run(layers, x)[0]


@pytest.mark.parametrize(
    ("wrap", "wanted"),
    [
        (lambda layers, x: checkpoint(layers, x, use_reentrant=True), set()),
        (lambda layers, x: checkpoint(layers, x, use_reentrant=False), {"1.weight"}),
        (recomputed, {"0.0.weight", "0.2.weight", "1.weight"}),
    ],
    ids=["reentrant", "torch", "ours"],
)
def test_checkpointed_layers_are_recomputed_once(wrap, wanted):
    calls = []
    model = nn.Sequential(two_layers(), nn.Linear(8, 8))
    model[0][0].register_forward_pre_hook(lambda *_: calls.append(None))
    assert put_off(model, lambda m, _, x: m[1](wrap(m[0], x))) == wanted
    assert len(calls) == 2 * 3 * 2


def test_a_pass_that_cannot_be_split_does_not_overtake_those_that_were():
    def forward(model, microbatch, x):
        return checkpoint(model, x, use_reentrant=True) if microbatch == 2 else model(x)

    put_off(two_layers(), forward)


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
def test_compiled_layers():
    def forward(model, _, x):
        return model[1](torch.compile(model[0], backend="aot_eager")(x))

    assert put_off(nn.Sequential(two_layers(), nn.Linear(8, 8)), forward) == {"1.weight"}


def test_each_pass_frees_what_it_can():
    gc.disable()
    try:
        model = two_layers()
        x = torch.randn(4, 8, requires_grad=True)
        only_for_inputs = model[0](x) + 1
        for_weights = only_for_inputs.sin()
        output = model[2](for_weights)
        first, second = (weakref.ref(t.untyped_storage()) for t in (only_for_inputs, for_weights))
        del only_for_inputs, for_weights
        finish = backward_inputs([output], [torch.ones(4, 8)], [x])
        assert first() is None
        assert second() is not None
        finish()
        assert second() is None
    finally:
        gc.enable()


def test_a_write_between_the_passes_is_refused():
    x = torch.randn(4, 8, requires_grad=True)
    hidden = x + 1
    finish = backward_inputs([nn.Linear(8, 8)(hidden)], [torch.ones(4, 8)], [x])
    hidden.detach().zero_()
    with pytest.raises(PipelineError, match="changed in place"):
        finish()
