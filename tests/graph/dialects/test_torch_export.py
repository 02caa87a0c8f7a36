"""Programs from torch.export: shapes at any size, and PyTorch's own results."""

import math
import warnings
from functools import partial

import numpy as np
import pytest

import opkit as ok
from opkit import graph


def exported(torch, function, examples, dynamic=None):
    """`dynamic` lists the dynamic axes of each example."""

    class Wrapper(torch.nn.Module):
        def forward(self, x):
            return function(x)

    module = function if isinstance(function, torch.nn.Module) else Wrapper()
    shapes = dynamic and [dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in dynamic]
    with warnings.catch_warnings(action="ignore"):
        return torch.export.export(module, examples, dynamic_shapes=shapes)


def check(torch, function, shapes, dynamic):
    torch.manual_seed(0)
    g = graph.from_torch(exported(torch, function, (torch.randn(shapes[0]),), [dynamic]))
    report = graph.infer(g)
    assert report.unknowns == []
    for shape in shapes:
        x = torch.randn(shape)
        sizes = dict(zip(map(str, graph.shape_get(g.pulls[0]).dims), shape, strict=True))
        assert all(eval(holds, sizes) for holds, _ in report.conditions)
        with torch.no_grad():
            wanted = function(x)
        wanted = wanted if isinstance(wanted, tuple) else (wanted,)
        found = graph.run(g, {g.pulls[0].name: x})
        for push, ours, theirs in zip(g.pushes, found, wanted, strict=True):
            np.testing.assert_allclose(ours.numpy(), theirs.numpy(), 1e-4, 1e-5, strict=True)
            assert tuple(eval(str(d), sizes) for d in graph.shape_get(push).dims) == theirs.shape
    return g


def test_a_cnn(torch):
    nn = torch.nn
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 8, 3, padding="same", groups=4), nn.GroupNorm(2, 8), nn.Hardswish()),
        *(nn.Upsample(scale_factor=2), nn.AvgPool2d(2), nn.SiLU(), nn.AdaptiveAvgPool2d(1)),
        *(nn.Flatten(), nn.Dropout(), nn.Linear(8, 5), nn.LogSoftmax(1)),
    ).eval()
    g = check(torch, model, [(2, 3, 32, 40), (1, 3, 17, 64), (5, 3, 23, 21)], (0, 2, 3))
    assert str(graph.shape_get(g.pushes[0])) == "float32[input_0, 5]"


@pytest.mark.parametrize("batch_first", [True, False])
def test_a_transformer_encoder(torch, batch_first):
    layer = torch.nn.TransformerEncoderLayer(16, 4, 32, batch_first=batch_first, activation="gelu")
    model = torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).eval()
    check(torch, model, [(2, 7, 16), (1, 1, 16), (3, 20, 16)], (0, 1))


def test_arithmetic_on_sizes(torch):
    def function(x):
        n = x.shape[0]
        first, second = x.chunk(2, 1)
        ramp = torch.arange(2 * n + 1)[1:].view(n, -1)
        causal = torch.nn.functional.scaled_dot_product_attention(*[x[None]] * 3, is_causal=True)
        return first * ramp / n**0.5, second[: n // 2], x.new_ones(n, n).triu(1), causal

    check(torch, function, [(6, 4), (9, 4), (4, 4)], (0,))


def test_operators_that_opkit_lacks_are_decomposed(torch):
    functional = torch.nn.functional

    def function(x):
        return functional.softplus(x), x.std(0), torch.lerp(x, -x, 0.3), functional.normalize(x)

    check(torch, function, [(3, 4), (5, 4), (2, 4)], (0,))


def test_a_recurrent_layer_is_unrolled(torch):
    lstm = torch.nn.LSTM(3, 2, batch_first=True).requires_grad_(False)
    check(torch, lambda x: lstm(x)[0], [(2, 2, 3), (1, 2, 3), (5, 2, 3)], (0,))


def test_a_length_that_depends_on_data(torch):
    def function(x):
        kept = x[x > 0]
        return kept + torch.arange(kept.shape[0])

    g = graph.from_torch(exported(torch, function, (torch.ones(4),)))
    graph.infer(g)
    assert graph.shape_get(g.pushes[0]).dims == ("u0",)
    assert graph.run(g, {"x": [-1.0, 2, -3, 4]})[0].tolist() == [2, 5]


def test_an_operator_with_no_decomposition_is_named(torch):
    g = graph.from_torch(exported(torch, lambda x: (x.i0(), -x), (torch.ones(4),)))
    assert graph.infer(g).unknowns == [("i0", "opkit has no operator aten::i0.")]
    assert [graph.shape_known(push) for push in g.pushes] == [False, True]


def test_refusals(torch):
    with pytest.raises(ok.ArgumentError, match=r"torch\.export\.export"):
        graph.from_torch(torch.nn.ReLU())


def test_operators_that_opkit_has_stay_whole(torch):
    def function(x):
        heads = torch.nn.functional.linear(x, torch.ones(4, 4)).unflatten(1, (2, 2)).transpose(0, 1)
        mixed = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)
        return torch.nn.functional.layer_norm(mixed.transpose(0, 1).flatten(1), [4]).double()

    g = check(torch, function, [(3, 4), (5, 4)], (0,))
    names = {node.op_name.removeprefix("aten::") for node in g.nodes}
    assert {"linear", "scaled_dot_product_attention", "layer_norm", "to.dtype"} <= names


def test_a_decomposition_leaves_the_program_alone_and_checks_its_own_branches(torch):
    with torch.library._scoped_library("opkit_test", "FRAGMENT") as library:
        library.define("scaled(Tensor x) -> Tensor")
        library.impl("scaled", lambda x: x * 2 if len(x) > 4 else x * 3, "CPU")
        library.impl("scaled", torch.empty_like, "Meta")
        op, rules = torch.ops.opkit_test.scaled.default, torch._decomp.decomposition_table
        program = exported(torch, op, (torch.ones(6),), [(0,)])
        shape_env = next(iter(program.graph.nodes)).meta["val"].fake_mode.shape_env
        guards = len(shape_env.guards)
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(rules, op, lambda x: x * 2 if x.shape[0] > 4 else x * 3)
            g = graph.from_torch(program)
    assert len(shape_env.guards) == guards
    assert [holds for holds, _ in graph.infer(g).conditions] == ["x_0 >= 5"]
    assert graph.run(g, {"x": torch.ones(5)})[0].tolist() == [2] * 5
    with pytest.raises(ok.InvalidValueError, match="in another way at these sizes"):
        graph.run(g, {"x": torch.ones(4)})


def test_lengths_that_pass_through_floats(torch):
    def function(x):
        resize = partial(torch.nn.functional.interpolate, x, mode="bicubic")
        part = x[:, :, : math.ceil(x.shape[2] / 3)], x.new_ones(math.floor(x.shape[3] * 0.75))
        return resize(scale_factor=2.0), resize(scale_factor=(0.5, 1.5)), *part

    check(torch, function, [(1, 2, 8, 10), (1, 2, 13, 9)], (2, 3))
    g = graph.from_torch(
        exported(
            torch,
            lambda x: x.new_ones(torch.sym_int(0.29 * x.shape[0]), 2),
            (torch.ones(20),),
            [(0,)],
        )
    )
    assert "no integer formula" in str(graph.infer(g))
    assert graph.shape_get(g.pushes[0]).dims == ("u0", 2)
    assert graph.run(g, {"x": torch.ones(100)})[0].shape == (28, 2)


@pytest.mark.filterwarnings("ignore:stft with return_complex=False")
def test_layers_that_pytorch_cannot_decompose(torch):
    F, weight = torch.nn.functional, torch.randn(4, 4, 4)

    def function(x):
        return (
            F.bilinear(x, x + 1, weight),
            F.avg_pool3d(x[None], 2, 1, 1, count_include_pad=False),
            F.embedding_bag(x.argmax(-1), weight[0], padding_idx=1),
            x.flatten(1).stft(4, window=weight[0, 0], center=False, return_complex=False),
        )

    check(torch, function, [(3, 5, 4), (2, 5, 4)], (0,))


def test_splitting_a_dynamic_axis(torch):
    check(torch, lambda x: (*x.chunk(2), *x.split(x.shape[0] - 2)), [(6, 2), (9, 2), (8, 2)], (0,))


def test_a_squeezed_dynamic_axis_is_assumed_to_stay(torch):
    g = check(torch, lambda x: (x.squeeze(0) + 1, x.squeeze()), [(3, 1, 4), (5, 1, 4)], (0,))
    assert [y.shape for y in graph.run(g, {"x": torch.ones(1, 1, 4)})] == [(1, 4), (4,)]
    with pytest.raises(ok.ShapeError, match="needs x_0 != 1"):
        graph.at(graph.shape_get(g.pushes[0]), x_0=1)


@pytest.mark.parametrize("how", ["index", "embedding", "index_select", "offset"])
def test_positions_in_a_table_bound_a_length(torch, how):
    table = torch.ones(32, 4)
    look_up = {
        "index": lambda n: table[torch.arange(n)],
        "embedding": lambda n: torch.nn.functional.embedding(torch.arange(n)[None], table),
        "index_select": lambda n: table.index_select(0, torch.arange(0, n).long()),
        "offset": lambda n: table.t()[:, torch.arange(-32, n - 32) + 32],
    }[how]
    g = graph.from_torch(exported(torch, lambda x: look_up(x.shape[0]), (torch.ones(5),), [(0,)]))
    assert [holds for holds, _ in graph.infer(g).conditions] == ["x_0 <= 32"]


def test_an_unknown_number_lends_no_elements_to_a_shape(torch):
    def function(x):
        length = (torch.full((), 3) * x.sum().long().item()).item()
        torch._check(length >= 0)
        return torch.zeros(length)

    g = graph.from_torch(exported(torch, function, (torch.ones(2),)))
    graph.infer(g)
    assert str(graph.shape_get(g.pushes[0])) == "float32[u0]"
    assert graph.run(g, {"x": [1.0, 3.0]})[0].shape == (12,)


def test_a_model_without_weights_has_shapes(torch):
    with torch.device("meta"):
        g = graph.from_torch(exported(torch, torch.nn.Linear(4, 2), (torch.ones(3, 4),), [(0,)]))
    assert str(graph.infer(g).values["linear"]) == "float32[input_0, 2]"
    with pytest.raises(ok.UnsupportedError, match="exported without its weights"):
        graph.run(g, {"input": torch.ones(3, 4)})
