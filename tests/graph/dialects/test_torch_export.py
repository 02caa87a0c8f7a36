"""Programs from torch.export: shapes at any size, and PyTorch's own results."""

import warnings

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


def test_a_length_that_depends_on_data(torch):
    def function(x):
        kept = x[x > 0]
        return kept + torch.arange(kept.shape[0])

    g = graph.from_torch(exported(torch, function, (torch.ones(4),)))
    graph.infer(g)
    assert graph.shape_get(g.pushes[0]).dims == ("u0",)
    assert graph.run(g, {"x": [-1.0, 2, -3, 4]})[0].tolist() == [2, 5]


def test_an_operator_with_no_decomposition_is_named(torch):
    g = graph.from_torch(exported(torch, lambda x: (x.erfinv(), -x), (torch.ones(4),)))
    assert graph.infer(g).unknowns == [("erfinv", "opkit has no operator aten::erfinv.")]
    assert [graph.shape_known(push) for push in g.pushes] == [False, True]


def test_refusals(torch):
    with pytest.raises(ok.ArgumentError, match=r"torch\.export\.export"):
        graph.from_torch(torch.nn.ReLU())
    with pytest.raises(ok.UnsupportedError, match=r"model\.eval"):
        graph.from_torch(exported(torch, torch.nn.BatchNorm1d(2), (torch.ones(3, 2),)))
