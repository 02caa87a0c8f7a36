"""`passes.fuse_linear` takes in what follows a product, and leaves alone what it cannot do."""

import math

import numpy as np
import pytest
from onnx import numpy_helper
from onnx_models import parse

import opkit as ok
from opkit import graph
from opkit.graph import passes
from opkit.graph.ir.nodes import ATEN, short_name

NUMBERS = {"zero": 0, "half": 0.5, "one": 1, "three": 3, "six": 6, "root2": math.sqrt(2)}
NUMBERS |= {"cubic": 0.044715, "steep": math.sqrt(2 / math.pi), "near": 1.4143, "nan": math.nan}
WEIGHTS = {"w": (8, 20), "v": (8, 20), "wt": (20, 8), "b": (20,), "column": (5, 1)}
INPUTS = {"x": (2, 5, 8), "r": (2, 5, 20), "m": (5, 8), "s": (5, 20), "t": (2, 20, 5)}


def model(body, dtype="float32"):
    rng, kind = (
        np.random.default_rng(0),
        {"float32": "float", "float64": "double"}.get(dtype, dtype),
    )
    inputs = ", ".join(f"{kind}{list(lens)} {name}" for name, lens in INPUTS.items())
    proto = parse(f"g ({inputs}) => (y) {{ {body.replace(';', ' ')} }}", 20)
    arrays = NUMBERS | {name: rng.standard_normal(lens) for name, lens in WEIGHTS.items()}
    for name, array in arrays.items():
        proto.graph.initializer.append(numpy_helper.from_array(np.asarray(array, dtype), name))
    feed = {name: rng.standard_normal(lens).astype(dtype) for name, lens in INPUTS.items()}
    feed["x"][0, 0, 0], feed["x"][0, 1, 0] = np.nan, np.inf
    return graph.from_onnx(proto), feed


def fused_calls(body, dtype="float32"):
    """The calls after the pass, less views, once the results have been compared."""
    g, feed = model(body, dtype)
    after = passes.fuse_linear(passes.fold_constants(passes.lower(g)))
    with ok.kernel_library("portable"):
        (found,), (wanted,) = graph.run(after, feed), graph.run(g, feed)
    np.testing.assert_allclose(found.numpy(), wanted.numpy(), 1e-5, 2e-6, strict=True)
    calls = [node for node in passes.fold_constants(after).nodes if node.dialect == ATEN]
    return [described(node) for node in calls if short_name(node.op) != "view"]


def described(node):
    if short_name(node.op) != "linear":
        return short_name(node.op)
    *operands, activation = node.arguments[3:7]
    parts = [name for name, x in zip(("bias", "residual", "gate"), operands, strict=True) if x]
    return " ".join(["linear", *parts, *[activation] * (activation != "none")])


ERF = "d = Div(h, root2); e = Erf(d); f = Add(e, one);"
TANH = "k = Mul(cubic, c); d = Add(h, k); u = Mul(d, steep); e = Tanh(u); f = Add(one, e);"
ACTIVATIONS = [
    ("clamp", "y = Relu(h)"),
    ("clamp", "y = Clip(h, zero, six)"),
    ("clamp", "y = Clip(h, one, half)"),
    ("clamp", "c = Relu(h); y = Clip(c, , one)"),
    ("leaky_relu", "y = LeakyRelu<alpha=0.3>(h)"),
    ("sigmoid", "y = Sigmoid(h)"),
    ("tanh", "y = Tanh(h)"),
    ("gelu", "y = Gelu(h)"),
    ("gelu", f"{ERF} g = Mul(h, f); y = Mul(g, half)"),
    ("gelu", f"{ERF} g = Mul(half, h); y = Mul(f, g)"),
    ("gelu_tanh", 'y = Gelu<approximate="tanh">(h)'),
    ("gelu_tanh", f"c = Pow(h, three); {TANH} g = Mul(h, half); y = Mul(g, f)"),
    ("gelu_tanh", f"q = Mul(h, h); c = Mul(q, h); {TANH} g = Mul(half, f); y = Mul(h, g)"),
    ("silu", "g = Sigmoid(h); y = Mul(h, g)"),
    ("hardswish", "y = HardSwish(h)"),
    ("hardswish", "g = HardSigmoid<alpha=0.16666667>(h); y = Mul(h, g)"),
]


@pytest.mark.parametrize(("name", "body"), ACTIVATIONS)
def test_an_activation(name, body):
    assert fused_calls(f"p = MatMul(x, w); h = Add(b, p); {body}") == [f"linear bias {name}"]


@pytest.mark.parametrize(
    ("body", "calls"),
    [
        ("y = MatMul(x, w)", ["linear"]),
        ("y = Gemm<transB=1>(m, wt, b)", ["linear bias"]),
        ("p = Gemm(m, w, s); y = Relu(p)", ["linear residual clamp"]),
        ("p = MatMul(x, w); h = Add(p, b); y = Add(h, r)", ["linear bias residual"]),
        ("p = MatMul(x, w); q = MatMul(x, v); y = Add(q, p)", ["linear", "linear residual"]),
        (
            "p = MatMul(x, w); g = Sigmoid(p); h = Mul(p, g); q = MatMul(x, v); y = Mul(h, q)",
            ["linear", "linear gate silu"],
        ),
        ("p = MatMul(x, w); y = MatMul(p, wt)", ["linear", "linear"]),
        ("p = MatMul(x, w); h = Add(p, b); y = MatMul(h, wt)", ["linear bias", "linear"]),
        # What is left alone:
        ("y = MatMul(r, t)", ["expand", "expand", "bmm"]),
        ("y = Gemm<alpha=2.0>(m, w, b)", ["addmm"]),
        ("y = Gemm(m, w, column)", ["addmm"]),
        ("p = MatMul(x, w); y = Add(p, s)", ["linear", "add"]),
        ("p = MatMul(m, w); y = Add(p, r)", ["linear", "add"]),
        ("p = MatMul(x, w); y = Add(p, p)", ["linear", "add"]),
        ("p = MatMul(x, w); h = Relu(p); y = Sub(h, p)", ["linear", "relu", "sub"]),
        ("p = MatMul(x, w); y = Max(p, nan)", ["linear", "maximum"]),
        ("p = MatMul(x, w); g = Sigmoid(p); y = Add(p, g)", ["linear", "sigmoid", "add"]),
        (
            f"h = MatMul(x, w); {ERF.replace('root2', 'near')} g = Mul(h, f); y = Mul(g, half)",
            ["linear", "div", "erf", "add", "mul", "mul"],
        ),
        (  # The sum has the strides of `u`, which the view at the end needs.
            "p = MatMul(x, w); u = Transpose<perm=[0, 2, 1]>(t); h = Add(u, p);"
            "z = Transpose<perm=[0, 2, 1]>(h); y = Flatten(z)",
            ["linear", "permute", "add", "permute"],
        ),
    ],
)
def test_a_pattern(body, calls):
    assert sorted(fused_calls(body)) == sorted(calls)


def test_a_product_with_no_columns_may_be_viewed_with_any_number_of_rows():
    x, weight = ok.ones(3, 8), ok.ones(8, 0)
    g = graph.capture(lambda x: (x @ weight).view(5, 0).relu(), {"x": x})
    assert graph.run(passes.fuse_linear(passes.lower(g)), {"x": x})[0].shape == (5, 0)


def test_dtypes():
    assert fused_calls("y = Gemm(m, w, b)", "float64") == ["linear bias"]
    assert fused_calls("y = Gemm(m, w, b)", "float16") == ["addmm"]


def test_a_compiled_program_packs_its_weights_once():
    g, feed = model(f"p = MatMul(x, w); h = Add(p, b); {ERF} g = Mul(h, f); y = Mul(g, half)")
    with ok.kernel_library("optimized"):
        compiled = graph.compile(g)
        (found,), program = compiled(feed), compiled.program(feed)
    assert [described(n) for n in program.graph.nodes if n.dialect == ATEN] == ["linear bias gelu"]
    np.testing.assert_allclose(found.numpy(), graph.run(g, feed)[0].numpy(), 1e-5, 2e-6)


def test_a_transposed_weight_needs_no_folding_first():
    after = passes.fuse_linear(passes.lower(model("y = Gemm<transB=1>(m, wt, b)")[0]))
    calls = [short_name(node.op) for node in after.nodes if node.dialect == ATEN]
    assert calls == ["t", "pack_matrix", "linear"]


def test_one_program_serves_every_number_of_rows():
    proto = parse(
        "g (float[2, n, 8] x, float[2, n, 20] r) => (y) "
        "{ p = MatMul(x, w) h = Add(p, r) y = Relu(h) }"
    )
    rng = np.random.default_rng(0)
    weight = rng.integers(-9, 10, (8, 20)).astype("f")
    proto.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    compiled = graph.compile(graph.from_onnx(proto))
    for n in (9, 2, 3, 48, 49, 301):
        x, r = (rng.integers(-9, 10, (2, n, width)).astype("f") for width in (8, 20))
        with ok.kernel_library("optimized"):
            (found,), program = compiled({"x": x, "r": r}), compiled.program({"x": x, "r": r})
        np.testing.assert_array_equal(found.numpy(), np.maximum(x @ weight + r, 0))
    assert repr(compiled).startswith("compiled graph, with one program")
    calls = [described(node) for node in program.graph.nodes if node.dialect == ATEN]
    assert calls == ["linear residual clamp"]
