"""Quantized ONNX models compile into native launches, and agree with ONNX Runtime."""

import itertools

import numpy as np
import pytest
from onnx import helper, numpy_helper
from onnx_models import check_named, one_node, parse, run_in_runtime

import opkit as ok
from opkit import graph
from opkit.backends.launch import PythonLaunch

MIXES = list(itertools.product(["uint8", "int8"], repeat=2))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def drawn(rng, dtype, *shape):
    limits = np.iinfo(dtype)
    return np.asarray(rng.integers(limits.min, limits.max, shape, dtype, endpoint=True))


def floats(rng, *shape):
    return np.asarray(rng.standard_normal(shape), "float32")


def scales(rng, *shape):
    return np.asarray(rng.uniform(0.005, 0.02, shape), "float32")


def model_of(text, opset=21, **weights):
    model = parse(text, opset)
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in weights.items())
    return model


def compiled_run(model, feed):
    """The first result, and the program, which must have no step in Python."""
    with ok.kernel_library("optimized"):
        compiled = graph.compile(graph.from_onnx(model))
        program, found = compiled.program(feed), compiled(feed)[0].numpy()
    assert not program.kept
    assert not [each for each in program.launches if isinstance(each, PythonLaunch)]
    return found, program


def both_runs(model, feed):
    with ok.kernel_library("portable"):
        return graph.run(graph.from_onnx(model), feed)[0].numpy(), compiled_run(model, feed)[0]


@pytest.mark.parametrize(("left", "right"), MIXES)
@pytest.mark.parametrize(
    "shapes",
    [
        [(2, 5, 37), (37, 19), (), (19,)],
        [(5, 37), (37, 19), (5,), (1,)],
        [(2, 1, 5, 37), (3, 37, 19), (2, 1, 5, 1), (3, 1, 19)],
        [(2, 5, 37), (37, 19), (2, 5, 1), ()],
        [(37,), (3, 37, 19), (), ()],
        [(5, 37), (37,), (), ()],
        [(37,), (37,), (), ()],
    ],
    ids=str,
)
def test_matmul_integer(rng, left, right, shapes):
    a, b, p, q = (drawn(rng, t, *s) for t, s in zip([left, right] * 2, shapes, strict=True))
    wanted = (a.astype("int32") - (p[:, None] if p.ndim == 1 else p)) @ (b.astype("int32") - q)
    for model, feed in (
        one_node("MatMulInteger", [a], 13, [b, p, q]),
        one_node("MatMulInteger", [a, b, p, q], 13),
    ):
        for found in both_runs(model, feed):
            np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize(("left", "right"), MIXES[1:3])
@pytest.mark.parametrize(
    ("image", "filters", "options"),
    [
        ((2, 5, 9, 8), (19, 5, 3, 2), {"pads": [1, 0, 2, 1], "strides": [2, 1]}),
        ((1, 6, 9, 8), (10, 3, 3, 3), {"group": 2, "dilations": [2, 1], "pads": [2, 1, 2, 1]}),
        ((1, 6, 9, 8), (6, 1, 3, 3), {"group": 6, "pads": [1, 1, 1, 1]}),
        ((2, 300, 7), (2, 300, 1), {}),
        ((1, 16, 40, 40), (2, 16, 3, 3), {}),  # as floats, it would take Winograd's rounding
        ((1, 2, 4, 5, 6), (7, 2, 2, 1, 2), {"strides": [3, 3, 3], "auto_pad": "SAME_LOWER"}),
    ],
)
def test_conv_integer(onnxruntime, rng, left, right, image, filters, options):
    x, w = drawn(rng, left, *image), drawn(rng, right, *filters)
    p, q = drawn(rng, left), drawn(rng, right, filters[0])
    centred = x.astype("float32") - p, w.astype("float32") - q.reshape(-1, *[1] * (w.ndim - 1))
    wanted = run_in_runtime(onnxruntime, *one_node("Conv", centred, 13, **options))[0]
    assert abs(wanted).max() < 2**24
    for found in both_runs(*one_node("ConvInteger", [x], 13, [w, p, q], **options)):
        np.testing.assert_array_equal(found, wanted.astype("int32"), strict=True)


def test_qlinear_operators(onnxruntime, rng):
    one, zero, bias = scales(rng), np.uint8(120), rng.integers(-999, 999, 19, "int32")
    for op_type, x, w, more in [
        ("QLinearMatMul", (2, 5, 37), (37, 19), []),
        ("QLinearConv", (2, 5, 6, 7), (19, 5, 3, 3), [bias]),
    ]:
        weight = drawn(rng, "uint8", *w), scales(rng, 19), np.full(19, 131, "uint8")
        constants = [one, zero, *weight, one * 9, zero, *more]
        model, feed = one_node(op_type, [drawn(rng, "uint8", *x)], 13, constants)
        wanted = run_in_runtime(onnxruntime, model, feed)[0]
        for found in both_runs(model, feed):
            np.testing.assert_array_equal(found, wanted, strict=True)


def test_a_dynamically_quantized_layer_is_one_product(onnxruntime, rng):
    model = model_of(
        """g (float[2, S, 37] x) => (y) {
            a, a_scale, a_zero = DynamicQuantizeLinear(x)
            sums = MatMulInteger(a, w, a_zero, w_zero)
            wide = Cast <to = 1> (sums)
            scale = Mul(a_scale, w_scale)
            scaled = Mul(wide, scale)
            shifted = Add(bias, scaled)
            both = Add(shifted, x)
            y = Relu(both) }""",
        w=drawn(rng, "uint8", 37, 37),
        w_zero=drawn(rng, "uint8", 37),
        w_scale=scales(rng, 37),
        bias=floats(rng, 37),
    )
    for x in floats(rng, 2, 5, 37), abs(floats(rng, 2, 1, 37)), np.zeros((2, 3, 37), "float32"):
        found, program = compiled_run(model, {"x": x})
        np.testing.assert_array_equal(found, run_in_runtime(onnxruntime, model, {"x": x})[0])
        assert program.plan.steps[-1] == "fused::linear_integers"


@pytest.mark.parametrize(
    "body",
    [
        "a, s, z = DynamicQuantizeLinear(x) y = MatMulInteger(a, w, z)",
        "a, s, z = DynamicQuantizeLinear(x) t = Transpose <perm = [0, 2, 1]> (a) "
        "y = MatMulInteger(a, t, z, z)",
        "a, s, z = DynamicQuantizeLinear(x) t = Transpose <perm = [0, 2, 1]> (a) "
        "y = ConvInteger <pads = [1, 1]> (t, filters, z)",
        "b = DequantizeLinear(w, scale) y = MatMul(x, b)",
    ],
)
def test_one_program_serves_all_lengths(onnxruntime, rng, body):
    weights = {"w": drawn(rng, "uint8", 37, 19), "filters": drawn(rng, "uint8", 5, 37, 3)}
    model = model_of(f"g (float[2, S, 37] x) => (y) {{ {body} }}", **weights, scale=scales(rng))
    compiled = graph.compile(graph.from_onnx(model))
    for length in (17, 24, 101):
        feed = {"x": floats(rng, 2, length, 37)}
        wanted = run_in_runtime(onnxruntime, model, feed)[0]
        with ok.kernel_library("optimized"):
            np.testing.assert_allclose(compiled(feed)[0].numpy(), wanted, atol=1e-4, rtol=0)
    assert "one program" in repr(compiled)


def test_saturation_in_a_loop():
    x = np.array([0.5, 1.5, -2.5, 1e30, -1e30, np.inf, -np.inf, np.nan] * 9, "float32")
    for found in both_runs(*one_node("QuantizeLinear", [x], 13, [np.float32(1), np.int8(3)])):
        assert found.tolist() == [3, 5, 1, 127, -128, 127, -128, -128] * 9


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("is_input_quantized", [False, True])
@pytest.mark.parametrize(
    ("product", "lens", "each", "options", "kind"),
    [
        ("MatMul(a, b)", (70, 33), (), "", "integers"),
        ("MatMul(a, b)", (70, 33), (33,), "<axis = 1>", "integers"),
        ("Gemm <transB = 1, alpha = 2.0> (a, b, bias)", (33, 70), (33,), "<axis = 0>", "integers"),
        ("MatMul(a, b)", (70, 33), (3, 33), "<axis = 0, block_size = 32>", "nbits"),
        ("MatMul(a, b)", (70, 33), (70,), "<axis = 0>", "floats"),
    ],
)
def test_dequantized_weights_stay_bytes(
    onnxruntime, rng, dtype, is_input_quantized, product, lens, each, options, kind
):
    there_and_back = "q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z)"
    shape = (2, 5, 70) if product.startswith("MatMul") else (5, 70)
    model = model_of(
        f"""g (float{list(shape)} x) => (y) {{
            {there_and_back if is_input_quantized else "a = Identity(x)"}
            b = DequantizeLinear {options} (w, w_scale, w_zero)
            c = {product}
            y = Relu(c) }}""",
        w=drawn(rng, dtype, *lens),
        w_scale=scales(rng, *each),
        w_zero=drawn(rng, dtype, *each),
        bias=floats(rng, 33),
        s=scales(rng),
        z=drawn(rng, dtype),
    )
    feed = {"x": floats(rng, *shape)}
    found, program = compiled_run(model, feed)
    np.testing.assert_allclose(found, run_in_runtime(onnxruntime, model, feed)[0], 1e-5, 1e-4)
    kind = "nbits" if kind == "integers" and not is_input_quantized else kind
    assert ("fused::linear" if kind == "floats" else f"fused::linear_{kind}") in program.plan.steps


def from_the_quantizer(weight, bits, block_size, is_symmetric):
    module = pytest.importorskip("onnxruntime.quantization.matmul_nbits_quantizer")
    model = model_of(f"g (float[B, S, {len(weight)}] x) => (y) {{ y = MatMul(x, w) }}", w=weight)
    config = module.DefaultWeightOnlyQuantConfig(block_size, is_symmetric, bits=bits)
    quantizer = module.MatMulNBitsQuantizer(model, bits, algo_config=config)
    quantizer.process()
    assert [node.op_type for node in quantizer.model.model.graph.node] == ["MatMulNBits"]
    return quantizer.model.model


@pytest.mark.parametrize("bits", [8, 4, 2])
@pytest.mark.parametrize("is_symmetric", [True, False])
@pytest.mark.parametrize(("inner", "block_size"), [(70, 16), (96, 32), (300, 128)])
def test_matmul_nbits(onnxruntime, rng, bits, is_symmetric, inner, block_size):
    model = from_the_quantizer(floats(rng, inner, 19) / 9, bits, block_size, is_symmetric)
    report = check_named(onnxruntime, model, sizes=(0, 1, 3))
    assert str(report.values["y"]) == "float32[B, S, 19]"
    feed = {"x": floats(rng, 2, 5, inner)}
    found, program = compiled_run(model, feed)
    np.testing.assert_allclose(found, run_in_runtime(onnxruntime, model, feed)[0], 1e-4, 1e-5)
    assert program.plan.steps == ("fused::linear_nbits",)


def nbits_model(rng, dtype="float32", g_idx=None, **changed):
    operands = {
        "B": drawn(rng, "uint8", 19, 3, 8),
        "scales": scales(rng, 19 * 3).astype(dtype),
        "zero_points": rng.uniform(0, 15, 19 * 3).astype(dtype),
        "g_idx": g_idx,
        "bias": floats(rng, 19).astype(dtype),
    }
    attributes = {"K": 40, "N": 19, "bits": 4, "block_size": 16} | changed
    given = [each for each in operands.values() if each is not None]
    model, feed = one_node(
        "MatMulNBits", [floats(rng, 5, 40).astype(dtype)], 21, given, **attributes
    )
    if g_idx is None:
        model.graph.node[0].input.insert(4, "")
    model.graph.node[0].domain = "com.microsoft"
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model, feed


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 3e-3)])
def test_matmul_nbits_with_float_zero_points_and_a_bias(onnxruntime, rng, dtype, tolerance):
    model, feed = nbits_model(rng, dtype)
    wanted = run_in_runtime(onnxruntime, model, feed)[0]
    for found in both_runs(model, feed):
        np.testing.assert_allclose(found, wanted, tolerance, tolerance, strict=True)


@pytest.mark.parametrize(
    ("changed", "error", "words"),
    [
        ({"g_idx": np.zeros(39, "int32")}, ok.ShapeError, "g_idx"),
        ({"bits": 3}, ok.UnsupportedError, "'bits', found 3"),
        ({"block_size": 24}, ok.InvalidValueError, "power of 2"),
        ({"K": None}, ok.GraphError, "needs the attribute 'K'"),
        ({"K": 41}, ok.ShapeError, "last length"),
        ({"N": 18}, ok.ShapeError, "elements of 'B'"),
    ],
)
def test_what_matmul_nbits_refuses(rng, changed, error, words):
    model, feed = nbits_model(rng, **changed)
    with pytest.raises(error, match=words):
        graph.run(graph.from_onnx(model), feed)
