"""ONNX's operators of several steps against its formulas in float64, on values that hurt."""

import itertools

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx_formulas import FORMULAS, attention, wave
from onnx_models import check_named, named, one_node, parse, run_in_runtime

import opkit as ok
from opkit import graph
from opkit.graph.onnx.table import FUNCTIONS

pytestmark = pytest.mark.slow

DTYPES = {"float16": "float16", "bfloat16": ml_dtypes.bfloat16, "float": "f4", "double": "f8"}
OUTPUTS = {"BatchNormalization": 3, "CausalConvWithState": 2, "LinearAttention": 2}
NORMAL = np.random.default_rng(0).standard_normal((2, 4, 3, 8))


def run(op_type, inputs, opset, **attributes):
    model, feed = one_node(op_type, inputs, opset, **attributes)
    return graph.run(graph.from_onnx(model), feed)[0].numpy()


def samples(dtype):
    limits = ml_dtypes.finfo(dtype)
    large = min(float(limits.max), 1e38) ** 0.66  # its square overflows
    broken = NORMAL.copy()
    broken[0, 0, 0, 0], broken[1, 1, 1, 1], broken[1, 2, 2, 2] = np.inf, -np.inf, np.nan
    return {
        "plain": 2 * NORMAL,
        "a large mean": 300 + NORMAL * (3 if limits.bits == 16 else 0.1),
        "tiny": NORMAL * 1e-4,
        "squares that underflow": NORMAL * 1e-25,
        "squares that overflow": NORMAL * large,
        "not finite": broken,
        "lengths of 1": NORMAL[:1, :, :1, :1],
    }


def assert_rounded(found, exact, dtype, is_pointwise, why):
    """To one unit in the last place in 16 bits, where float32 has digits to spare."""
    limits, rounded = ml_dtypes.finfo(dtype), exact.astype(dtype).astype(float)
    tolerance = {16: float(limits.eps), 32: 5e-5, 64: 1e-11}[limits.bits]
    scale = 0 if is_pointwise else abs(rounded[np.isfinite(rounded)]).max(initial=0)
    least = float(limits.smallest_subnormal) + tolerance * scale
    assert (found.shape, found.dtype) == (exact.shape, dtype), why
    np.testing.assert_allclose(found.astype(float), rounded, tolerance, least, err_msg=why)


def call_of(formula, x, dtype):
    if formula.opset > onnx.defs.onnx_opset_version():
        pytest.skip(f"needs an onnx that has opset {formula.opset}")
    with np.errstate(all="ignore"):
        inputs = [a if a.dtype.kind == "i" else a.astype(dtype) for a in formula.operands(x)]
        exact = [a if a.dtype.kind == "i" else a.astype(float) for a in inputs]
        wanted = np.asarray(formula.function(*exact, **formula.attributes))
    outputs = OUTPUTS.get(formula.op_type, 1)
    return *one_node(
        formula.op_type, inputs, formula.opset, (), outputs, **formula.attributes
    ), wanted


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
@pytest.mark.parametrize("formula", FORMULAS, ids=str)
def test_every_dtype_on_values_that_hurt(formula):
    call_of(formula, NORMAL, "f4")
    allowed = onnx.defs.get_schema(formula.op_type, formula.opset).type_constraints[0]
    for spelled, dtype in DTYPES.items():
        for name, x in samples(dtype).items():
            if f"tensor({spelled})" not in allowed.allowed_type_strs:
                continue
            x = np.clip(x, -3, None) if formula.op_type in ("Gelu", "GeGLU") else x  # 1 + erf is 0
            model, feed, wanted = call_of(formula, x, dtype)
            with ok.kernel_library("portable"):
                found = graph.run(graph.from_onnx(model), feed)[0].numpy()
            assert_rounded(found, wanted, dtype, formula.is_pointwise, f"{spelled}, {name}")


@pytest.mark.parametrize("formula", FORMULAS, ids=str)
def test_an_empty_batch_and_a_named_one(formula):
    model, feed, wanted = call_of(formula, NORMAL[:0], "f4")
    with ok.kernel_library("portable"):
        assert graph.run(graph.from_onnx(model), feed)[0].shape == wanted.shape
    batched = {name: ("N", *x.shape[1:]) for name, x in feed.items() if not len(x)}
    report = graph.infer(graph.from_onnx(named(model, **batched))).to_dict()
    assert report["values"]["y0"]["shape"] == [length or "N" for length in wanted.shape]


def test_only_bodies_that_were_examined_are_run():
    """A new one may be naive: give it a formula, or a function of its own."""
    schemas = onnx.defs.get_all_schemas_with_history()
    with_body = {
        each.name
        for each in schemas
        if (each.has_function or each.has_context_dependent_function)
        and not each.domain
        and each.since_version <= 29
    }
    without_floats = {"CenterCropPad", "SequenceMap", "Unpack"}
    assert with_body - set(FUNCTIONS) <= without_floats | {each.op_type for each in FORMULAS}


SPREAD = np.float32(300 + 0.1 * (-1) ** np.arange(1000)).reshape(1, 1, 10, 100)
ONE = np.ones(1, "f")
KNOWN = [
    ("MeanVarianceNormalization", [SPREAD], 13, {}, np.sign(SPREAD - 300)),
    ("Celu", [np.float32([-1, 2])], 12, {"alpha": -2.0}, [-1.2974, 2]),
    ("Elu", [np.float16([-1e-4])], 22, {}, [-1e-4]),
    ("LpNormalization", [np.float32([3e25, -4e25])], 22, {}, [0.6, -0.8]),
    ("LayerNormalization", [np.float32([3e25, -3e25]), ONE], 17, {}, [1, -1]),
    ("AffineGrid", [np.eye(2, 3, dtype="f")[None]], 20, {}, [[[[-0.5, 0], [0.5, 0]]]]),
]


@pytest.mark.parametrize(("op_type", "inputs", "opset", "attributes", "wanted"), KNOWN)
def test_run_and_compiled(library, op_type, inputs, opset, attributes, wanted):
    constants = [np.int64([1, 1, 1, 2])] if op_type == "AffineGrid" else []
    model, feed = one_node(op_type, inputs, opset, constants, **attributes)
    g = graph.from_onnx(model)
    for (found,) in (graph.run(g, feed), graph.compile(g)(feed)):
        np.testing.assert_allclose(found.numpy(), wanted, 1e-3)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "wanted"),
    [
        ("LpNormalization", [np.float64([3e300, -4e300])], {}, [0.6, -0.8]),
        ("LpNormalization", [np.float64([3e-300, -4e-300])], {}, [0.6, -0.8]),
        ("LpNormalization", [np.float32([3e38, -3e38])], {"p": 1}, [0.5, -0.5]),
        ("GlobalLpPool", [np.float64([[[3e200, 4e200]]])], {}, [[[5e200]]]),
        (
            "LpPool",
            [np.float32([[[1e-30, 0, 1e30]]])],
            {"kernel_shape": [2], "p": 40},
            [[[1e-30, 1e30]]],
        ),
        ("ReduceL2", [np.int32([5, 12])], {}, [13]),
        ("ReduceProd", [np.float32([1e30, 1e30, 1e-30])], {}, [1e30]),
        ("ReduceLogSumExp", [np.float32([0, -20])], {}, [2.061e-9]),
        ("Sum", list(np.float16([[6e4], [6e4], [-6e4]])), {}, [6e4]),
        ("Mean", list(np.float32([[3e38], [3e38]])), {}, [3e38]),
        ("ConvTranspose", [np.float16(a) for a in ([[[6e4]]], [[[2]]], [-6e4])], {}, [[[6e4]]]),
        (
            "ScatterND",
            [np.float16([2048]), np.zeros((4, 1), "i8"), np.ones(4, "f2")],
            {"reduction": "add"},
            [2052],
        ),
        (
            "ScatterND",
            [np.float16([2**-10]), np.zeros((2, 1), "i8"), np.float16([1024, 1024])],
            {"reduction": "mul"},
            [1024],
        ),
        ("NegativeLogLikelihoodLoss", [np.full((9000, 1), -9, "f2"), np.zeros(9000, "i8")], {}, 9),
    ],
)
def test_nothing_overflows_on_the_way(op_type, inputs, attributes, wanted):
    with ok.kernel_library("portable"):
        np.testing.assert_allclose(run(op_type, inputs, 22, **attributes), wanted, 1e-3)


def test_a_wide_uniform_range_in_float16():
    with ok.kernel_library("portable"):
        found = run("RandomUniformLike", [np.zeros(200, "f2")], 22, low=-6e4, high=6e4)
    assert -6e4 <= found.min() < -3e4 < 3e4 < found.max() <= 6e4


@pytest.mark.parametrize(
    ("op_type", "name"), [("LogSoftmax", "_log_softmax"), ("Softmax", "_softmax")]
)
@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_a_softmax_is_one_call(op_type, name, dtype):
    model, feed = one_node(op_type, [NORMAL.astype(dtype)], 13)
    g = graph.from_onnx(model)
    with ok.kernel_library("portable"):
        captured = graph.capture(lambda x: graph.run(g, {"x0": x})[0], {"x": ok.tensor(feed["x0"])})
    assert [n.op_name for n in captured.nodes if n.dialect == "aten"] == [f"aten::{name}"]


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("size", [(1, 3, 4, 5), (2, 1, 1, 3), (1, 1, 1, 1, 1), (2, 1, 3, 2, 4)])
def test_affine_grid(onnxruntime, size, align_corners):
    inputs = [wave(size[0], len(size) - 2, len(size) - 1), np.int64(size)]
    model, feed = one_node("AffineGrid", inputs, 20, align_corners=align_corners)
    with ok.kernel_library("portable"):
        (found,) = graph.run(graph.from_onnx(model), feed)
    (wanted,) = run_in_runtime(onnxruntime, model, feed)
    np.testing.assert_allclose(found.numpy(), wanted, 1e-6, 1e-6, strict=True)


def test_affine_grid_has_the_lengths_of_an_image():
    text = "g (float[N,2,3] t, float[N,C,H,W] x) => (z) { s = Shape(x) z = AffineGrid(t, s) }"
    report = graph.infer(graph.from_onnx(parse(text, 20)))
    assert (str(report.values["z"]), list(report.conditions)) == ("float32[N, H, W, 2]", [])


@pytest.mark.parametrize("name", ["hann", "blackman", "hamming"])
def test_windows_in_float64(torch, name):
    weights = {"alpha": 25 / 46, "beta": 21 / 46} if name == "hamming" else {}
    for length, periodic in [(0, 0), (0, 1), (1, 0), (2, 0), (401, 0), (400, 1)]:
        make = getattr(torch, f"{name}_window")
        wanted = make(length, bool(periodic), **weights, dtype=torch.float64).numpy()
        with ok.kernel_library("portable"):
            size = [np.array(length)]
            found = run(f"{name.title()}Window", size, 17, periodic=periodic, output_datatype=11)
        np.testing.assert_allclose(found, wanted, 0, 1e-14, strict=True)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32", "int64"])
def test_shrink_of_integers(onnxruntime, dtype):
    x = np.arange(0 if dtype == "uint8" else -4, 5).astype(dtype)
    for lambd, bias in [(1.5, 1.5), (2.0, -1.0), (300.0, 0.0)]:
        model, feed = one_node("Shrink", [x], 9, lambd=lambd, bias=bias)
        with ok.kernel_library("portable"):
            (found,) = graph.run(graph.from_onnx(model), feed)
        np.testing.assert_array_equal(found.numpy(), run_in_runtime(onnxruntime, model, feed)[0])


def test_shrink_keeps_every_digit_of_an_int64():
    assert run("Shrink", [np.int64([2**60 + 3])], 9, bias=1.0).tolist() == [2**60 + 2]


def test_attention_at_lengths_of_0_and_1():
    for batch, queries, keys in itertools.product((0, 1, 2), repeat=3):
        q, k = wave(batch, 4, queries, 2), wave(batch, 2, keys, 2)
        packed = [x.swapaxes(1, 2).reshape(batch, x.shape[2], 2 * x.shape[1]) for x in (q, k, k)]
        with ok.kernel_library("portable"):
            found = run("Attention", packed, 23, q_num_heads=4, kv_num_heads=2, is_causal=1)
        wanted = attention(q, k, k, is_causal=1).swapaxes(1, 2).reshape(batch, queries, 8)
        np.testing.assert_allclose(found, wanted, 1e-13, strict=True)


def test_attention_with_a_cache_and_named_lengths(onnxruntime):
    text = """g (float[B,S,8] q, float[B,S,4] k, float[B,2,P,2] past) => (z) {
        z, ks, vs = Attention<q_num_heads=4, kv_num_heads=2, is_causal=1>(q, k, k, , past, past)
    }"""
    with ok.kernel_library("portable"):
        report = check_named(onnxruntime, parse(text, 23), sizes=(1, 3))
    assert (str(report.values["z"]), list(report.conditions)) == ("float32[B, S, 8]", [])


X = np.ones((1, 4, 2, 2), "f")


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("AffineGrid", [np.ones((2, 2, 3), "f"), np.int64([1, 1, 2, 2])], {}),
        ("AffineGrid", [np.ones((1, 2, 3), "f"), np.int64([1, 2, 2])], {}),
        ("Attention", [X[0], X[0], X[0]], {}),
        ("Attention", [X, X[:, :3], X[:, :3]], {}),
        ("Attention", [X, X, X, np.ones((3, 2), bool)], {}),
        ("Gelu", [X], {"approximate": "fast"}),
        ("GroupNormalization", [X, X[0, :, 0, 0], X[0, :, 0, 0]], {"num_groups": 3}),
        ("HannWindow", [np.array(-1)], {}),
        ("MeanVarianceNormalization", [X], {"axes": [4]}),
        ("NegativeLogLikelihoodLoss", [X[0, 0], np.int64([0, -1])], {}),
        ("NegativeLogLikelihoodLoss", [X[0, 0], np.int64([0])], {}),
        ("RotaryEmbedding", [X, X[0, :1], X[0, :1]], {"rotary_embedding_dim": 4}),
    ],
)
def test_bad_operands_get_an_error_that_names_the_node(op_type, inputs, attributes):
    with pytest.raises(ok.OpkitError, match=rf"^node 'y0' \({op_type}\)"):
        run(op_type, inputs, 23, **attributes)
