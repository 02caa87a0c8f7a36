"""The operators of com.microsoft against ONNX Runtime: run, inferred on names, and compiled."""

import platform

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx_models import assert_sound, run_in_runtime

import opkit as ok
from opkit import graph
from opkit.graph.onnx.table import FUNCTIONS

B, S, PAST = 3, 5, 7  # any input's axis of one of these lengths is named
NAMES = {B: "B", S: "S", PAST: "P", S + PAST: "T"}
draw = np.random.default_rng(0)


def f(*shape):
    return draw.standard_normal(shape).astype("f")


def ints(high, *shape, dtype="int32", low=0):
    return draw.integers(low, high, shape).astype(dtype)


def i32(values):
    return np.array(values, "int32")


def codes(*shape, dtype="uint8", scale=0.02, per=()):
    """Integers, their scale and their zero point. Weights of 7 bits suit every processor."""
    low, high = (0, 256) if dtype == "uint8" else (-64, 64)
    scales = (scale * draw.uniform(1, 2, per)).astype("f")
    middle = np.full(per, (low + high) // 2 - 3, dtype)
    return ints(high, *shape, dtype=dtype, low=low), scales, middle


def weights(*shape, per=()):
    return codes(*shape, dtype="int8", scale=0.005, per=per)


def result(dtype="uint8", scale=0.031):
    return codes(dtype=dtype, scale=scale)[1:]


def case(op, *inputs, outputs=1, **attributes):
    given = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    pattern = [1] * outputs if isinstance(outputs, int) else outputs
    made = [f"y{i}" if is_kept else "" for i, is_kept in enumerate(pattern)]
    node = helper.make_node(op, given, made, domain="com.microsoft", **attributes)
    body = helper.make_graph([node], "g", [], [onnx.ValueInfoProto(name=n) for n in made if n])
    if op == "MultiHeadAttention" and len(made) == 4:  # the runtime cannot infer its dtype
        body.output[3].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    feed = {}
    for name, x in ((name, np.asarray(x)) for name, x in zip(given, inputs, strict=True) if name):
        if x.dtype.name.endswith("int4") or not {*x.shape} & NAMES.keys():
            body.initializer.append(numpy_helper.from_array(x, name))
            continue
        kind, dims = helper.np_dtype_to_tensor_dtype(x.dtype), [NAMES.get(n, n) for n in x.shape]
        body.input.append(helper.make_tensor_value_info(name, kind, dims))
        feed[name] = x
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(body, opset_imports=opsets, ir_version=10)
    return pytest.param(model, feed, id="-".join([op, *attributes]))


def fusions():
    x = f(B, S, 8)
    yield case("Gelu", x)
    yield case("BiasGelu", x, f(8))
    yield case("FastGelu", x)
    yield case("FastGelu", x, f(8))
    yield case("QuickGelu", x, alpha=1.0)
    yield case("TransposeMatMul", x, x, transA=1)
    yield case("FusedMatMul", x, f(4, 8), transB=1, alpha=0.3)
    yield case("FusedMatMul", f(8), f(B, 8, 4), transA=1)
    yield case("FusedMatMul", f(S, B, 2, 8), f(4, B, 2, 8), transBatchA=1, transBatchB=1, transB=1)
    yield case("FusedMatMul", f(8, B, S), f(B, 8, 4), transBatchA=1, transA=1)
    gemm = f(B, 8), f(4, 8), f(4)
    for name, parameters in {
        "Relu": {},
        "LeakyRelu": {"activation_alpha": 0.2},
        "HardSigmoid": {"activation_alpha": 0.3, "activation_beta": 0.4},
        "Selu": {"activation_alpha": 1.3, "activation_gamma": 0.7},
    }.items():
        yield case("FusedGemm", *gemm, transB=1, beta=0.5, activation=name, **parameters)
    conv = f(B, 4, S, S), f(6, 2, 2, 2), f(6)
    yield case("FusedConv", *conv, f(B, 6, S, S), group=2, pads=[1, 0, 0, 1], activation="Tanh")
    yield case("FusedConv", *conv, group=2, activation="Clip", activation_params=[0.0, 2.0])


def norms():
    x = f(B, S, 8)
    yield case("SkipLayerNormalization", x, f(B, S, 8), f(8), f(8), f(8), outputs=4)
    yield case("SkipLayerNormalization", x, f(1, S, 8), f(8), epsilon=0.1)
    yield case("SkipSimplifiedLayerNormalization", x, f(S, 8), f(8), f(8), outputs=4, epsilon=0.1)
    yield case("SkipSimplifiedLayerNormalization", x[0], x[1], f(8), outputs=(1, 0, 0, 1))
    ids, kinds, mask = ints(9, B, S), ints(2, B, S), i32(np.arange(S) < [[2], [5], [0]])
    tables, norm = (f(9, 8), f(6, 8)), (f(8), f(8))
    yield case("EmbedLayerNormalization", ids, kinds, *tables, f(2, 8), *norm, mask, outputs=3)
    yield case(
        "EmbedLayerNormalization", ids, None, *tables, None, *norm, None, ints(6, 1, S), outputs=2
    )
    held, scales, zeros = zip(*(codes(*s) for s in [(9, 8), (6, 8), (2, 8), [8], [8]]), strict=True)
    yield case("QEmbedLayerNormalization", ids, kinds, *held, mask, *scales, *zeros, outputs=2)


def attention():
    x, w, bias, past = f(B, S, 8), f(8, 48) / 4, f(48), f(2, B, 2, PAST, 8)
    raw = i32(np.arange(S) >= [[0], [1], [3]])
    for mask in (
        None,
        raw,
        i32([5, 2, 1]),
        i32([5, 4, 3, 0, 2, 1]),
        ints(2, B, S, S) | np.eye(S, dtype="i"),
    ):
        yield case("Attention", x, w, bias, mask, num_heads=2)
    yield case("Attention", x, w, bias, raw, num_heads=2, unidirectional=1, mask_filter_value=-3.0)
    yield case(
        "Attention",
        x,
        w,
        bias,
        None,
        None,
        f(1, 2, S, S),
        num_heads=2,
        scale=0.2,
        qkv_hidden_sizes=[20, 20, 8],
    )
    long = ints(2, B, S + PAST) | i32(np.arange(S + PAST) == 0)
    yield case("Attention", x, w, bias, long, past, num_heads=2, unidirectional=1, outputs=2)
    for per in ((), (48,)):
        (a, a_scale, a_zero), (b, b_scale, b_zero) = codes(B, S, 8), weights(8, 48, per=per)
        operands = a, b, bias, a_scale, b_scale, long, a_zero, b_zero, past
        yield case("QAttention", *operands, num_heads=2, unidirectional=1, outputs=2)
    q, k, v, name = f(B, S, 16), f(B, S, 16), f(B, S, 16), "MultiHeadAttention"
    yield case(name, q, k, v, bias, raw, f(B, 1, S, S), num_heads=2, scale=0.2)
    yield case(name, q, k, v, bias, long, None, *past, num_heads=2, unidirectional=1, outputs=3)
    yield case(name, q, f(B, PAST, 16), f(B, PAST, 4), None, i32([7, 1, 4]), num_heads=2)
    yield case(name, q, f(B, PAST, 16), f(B, PAST, 4), num_heads=2, unidirectional=1)
    yield case(name, q, *past, bias, num_heads=2)
    yield case(name, q, k, v, None, None, f(1, 1, S, S), num_heads=2, outputs=4)
    at, name = ints(16, B, S, dtype="int64"), "RotaryEmbedding"
    yield case(name, q, at, f(16, 4), f(16, 4))
    yield case(name, q, np.array([2]), f(16, 4), f(16, 4), interleaved=1)
    yield case(name, q, at, f(16, 2), f(16, 2), num_heads=2, rotary_embedding_dim=4)
    yield case(name, f(B, 2, S, 8), at, f(16, 4), f(16, 4), interleaved=1)


def gqa(lengths, new, held, *others, is_packed=False, outputs=3, **attributes):
    """A step of `new` tokens, after which the sequences have these lengths."""
    batch = len(lengths)
    qkv = [f(batch, new, 32 * heads) for heads in (4, 2, 2)]
    qkv = [np.concatenate(qkv, 2), None, None] if is_packed else qkv
    past = [None, None] if held is None else f(2, batch, 2, held, 32)
    counts = i32(lengths) - 1, i32(max(lengths))
    heads = {"num_heads": 4, "kv_num_heads": 2, "outputs": outputs}
    return case("GroupQueryAttention", *qkv, *past, *counts, *others, **heads, **attributes)


def group_query_attention():
    caches = f(20, 16), f(20, 16)
    for step in [  # a prompt, a padded one, a token in a growing and in a long cache, more tokens
        ([S] * B, S, None),
        ([S, 2, 4], S, 0),
        ([8, 2, 6], 1, PAST),
        ([4, 2, 6], 1, 16),
        ([S + PAST], S, PAST),
    ]:
        batch, total, new = len(step[0]), max(step[0]), step[1]
        yield gqa(*step)
        yield gqa(*step, *caches, is_packed=True, do_rotary=1, local_window_size=4, scale=0.1)
        positions = ints(9, batch, new, dtype="int64")
        yield gqa(*step, f(20, 8), f(20, 8), positions, do_rotary=1, rotary_interleaved=1)
        yield gqa(*step, None, None, None, f(batch, 1, new, total), f(4), softcap=2.0)
    yield gqa([S, 2, 4], S, 0, causal=0)
    yield gqa([8, 2, 6], 1, PAST, smooth_softmax=1)
    yield gqa([8, 2, 6], 1, PAST, None, None, None, f(1, 4, 1, 8))
    for kind in (1, 2):
        yield gqa([S + PAST], S, PAST, outputs=4, qk_output=kind, softcap=2.0, local_window_size=9)


def quantized():
    for dtype in ("uint8", "int8"):
        x, y, out = codes(B, S, 8, dtype=dtype), codes(S, 1, dtype=dtype), result(dtype)
        yield case("QLinearAdd", *x, *y, *out)
        yield case("QLinearMul", *x, *y, *out)
        yield case("QLinearSigmoid", *x, *result(dtype, 0.004))
        yield case("QLinearLeakyRelu", *x, *out, alpha=0.3)
        for opset in (11, 13):
            yield case("QLinearSoftmax", *x, *result(dtype, 0.004), axis=1, opset=opset)
        yield case("QLinearWhere", f(B, 1, 8) > 0, *x, *y, *out)
        yield case("QLinearConcat", *out, *x, *codes(B, 2, 8, dtype=dtype), axis=-2)
        yield case("QuantizeLinear", f(B, 8), *codes(dtype=dtype, per=(8,))[1:], axis=1)
        yield case("DequantizeLinear", *x)
    image, out = codes(B, 4, S, 4), result()
    window = {"kernel_shape": [2, 3], "pads": [1, 0, 0, 1], "strides": [2, 2]}
    for last in (0, 1):
        yield case("QLinearGlobalAveragePool", *image, *out, channels_last=last)
        yield case(
            "QLinearAveragePool", *image, *out, channels_last=last, count_include_pad=last, **window
        )
        yield case(
            "QLinearConv",
            *image,
            *weights(6, 4, 2, 2, per=(6,)),
            *out,
            ints(99, 6),
            channels_last=last,
        )
    yield case("QLinearAveragePool", *image, *out, ceil_mode=1, **window)
    yield case("QLinearAveragePool", *image, *out, ceil_mode=1, count_include_pad=1, **window)
    yield case("NhwcMaxPool", image[0], **window)
    yield case("QuantizeLinear", f(B, 8), *codes(dtype="int8")[1:2], np.int16(9))
    yield case("DequantizeLinear", ints(8, 4, 8, dtype="int4", low=-8), np.float32(0.3))
    for per in ((), (4,)):
        (a, a_scale, a_zero), (b, b_scale, b_zero) = codes(B, S, 8), weights(8, 4, per=per)
        yield case("MatMulIntegerToFloat", a, b, a_scale, b_scale, a_zero, b_zero, f(4))
        yield case("DynamicQuantizeMatMul", f(B, S, 8), b, b_scale, b_zero, f(4))
        yield case(
            "QGemm", a[0], a_scale, a_zero, b, b_scale, b_zero, ints(999, 4), *out, alpha=0.5
        )
        yield case("QGemm", a[0].T, a_scale, a_zero, b.T, b_scale, b_zero, transA=1, transB=1)
    for ways, per, direction in ((1, (1,), "reverse"), (2, (2, 16), "bidirectional")):
        (w, *of_w), (r, *of_r) = weights(ways, 8, 16, per=per), weights(ways, 4, 16, per=per)
        of_w[1], of_r[1] = of_w[1] * 0, of_r[1] * 0
        states = None, f(ways, B, 4), f(ways, B, 4), f(ways, 12)
        operands = f(S, B, 8), w, r, f(ways, 32), *states, *of_w, *of_r
        yield case("DynamicQuantizeLSTM", *operands, hidden_size=4, direction=direction, outputs=3)


def blocks():
    x, sizes = f(B, S, 32), {"K": 32, "N": 6, "block_size": 16}
    order = i32(draw.permutation(32) // 16)
    for zeros in (None, f(6, 2)):  # beside 'g_idx', the runtime ignores packed ones
        yield case("MatMulNBits", x, codes(6, 2, 8)[0], f(6, 2) / 9, zeros, order, f(6), **sizes)
    for kind in (0, 1):
        yield case(
            "MatMulBnb4", x, codes(96)[0], f(6), quant_type=kind, **sizes | {"block_size": 32}
        )
    at, name = ints(11, B, S, dtype="int64", low=-11), "GatherBlockQuantized"
    for bits in (2, 4, 8):
        data = codes(9, 240 * bits // 8)[0]
        yield case(
            name, data, at, f(9, 15), codes(9, -(-15 * bits // 8))[0], bits=bits, block_size=16
        )
    yield case(name, data, at, f(9, 30), block_size=16)
    for dtype, low in (("int4", -8), ("uint4", 0)):
        data, zeros = (ints(low + 16, 9, n, dtype=dtype, low=low) for n in (20, 2))
        yield case(name, data, at, f(9, 2), zeros, block_size=16)
        yield case(name, data, at * 2, f(9, 2), block_size=16, gather_axis=1)


FAMILIES = fusions, norms, attention, group_query_attention, quantized, blocks
CASES = [each for family in FAMILIES for each in family()]


def assert_like(found, wanted):
    """An integer may be one step away where a float lies next to a tie, so only a few may be."""
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
    if wanted.dtype.itemsize == 1:
        gaps = abs(found.astype(int) - wanted)
        assert gaps.max() <= 1 and gaps.sum() <= 1 + gaps.size // 100
    else:
        np.testing.assert_allclose(found, wanted, 1e-4, 2e-5)


@pytest.mark.parametrize(("model", "feed"), CASES)
def test_against_the_runtime(model, feed, onnxruntime):
    wanted, g = run_in_runtime(onnxruntime, model, feed), graph.from_onnx(model)
    report = graph.infer(g)
    assert not report.unknowns
    outputs = {info.name: each for info, each in zip(model.graph.output, wanted, strict=True)}
    assert_sound(report.to_dict(), {name: n for n, name in NAMES.items()}, outputs)
    with ok.kernel_library("portable"):
        for found, expected in zip(graph.run(g, feed), wanted, strict=True):
            assert_like(found.numpy(), expected)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "feed"), CASES)
def test_compiled_with_no_fallback(model, feed, onnxruntime):
    """But for an LSTM, whose loop over a named length cannot be unrolled."""
    wanted = run_in_runtime(onnxruntime, model, feed)
    with ok.kernel_library("portable"):
        compiled = graph.compile(graph.from_onnx(model))
        for found, expected in zip(compiled(feed), wanted, strict=True):
            assert_like(found.numpy(), expected)
        assert not compiled.program(feed).kept or "LSTM" in model.graph.node[0].op_type


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="x86's order of steps")
@pytest.mark.parametrize("op", ["QLinearAdd", "QLinearMul"])
def test_ties_round_as_in_the_runtime(op, onnxruntime):
    a, scale, zero_point = codes(64, 256)
    first = a, scale, zero_point
    for shape in ((64, 256), (), (64, 1)):
        second = codes(*shape)[0], scale * np.float32(1.5), np.uint8(77)
        out = scale * (2 if op == "QLinearAdd" else 96 * scale), np.uint8(101)
        for operands in ((*first, *second), (*second, *first)):
            model, feed = case(op, *operands, *out).values
            (found,) = graph.run(graph.from_onnx(model), feed)
            np.testing.assert_array_equal(
                found.numpy(), run_in_runtime(onnxruntime, model, feed)[0]
            )


def test_every_operator_has_a_case():
    tested = {f"com.microsoft.{each.values[0].graph.node[0].op_type}" for each in CASES}
    assert tested == {name for name in FUNCTIONS if "." in name}


def test_packed_inputs_give_what_separate_ones_do():
    """The runtime takes these on a GPU only."""
    packed = f(B, S, 2, 3, 8)
    q, k, v = (packed[:, :, :, i].reshape(B, S, 16) for i in range(3))
    results = []
    for inputs in ([q, k, v], [packed], [q, packed[:, :, :, 1:]]):
        model, feed = case("MultiHeadAttention", *inputs, num_heads=2).values
        shapes = {name: x.shape for name, x in feed.items()}
        results.append(graph.run(graph.from_onnx(model, shapes), feed)[0].numpy())
    np.testing.assert_allclose(results[1:], [results[0]] * 2, 1e-6, 1e-6)


X = f(B, S, 8)


@pytest.mark.parametrize(
    ("refused", "error", "words"),
    [
        (case("BiasGelu", X), ok.GraphError, "input 1, 'bias', must be given"),
        (case("Gelu", X, X), ok.UnsupportedError, "first 1 inputs"),
        (case("Gelu", X, beta=1), ok.UnsupportedError, "no attribute 'beta'"),
        (case("QuickGelu", X, alpha="1"), ok.GraphError, "'alpha' cannot be '1'"),
        (case("BiasGelu", X, ints(2, 8)), ok.DTypeError, "'bias' must be float32"),
        (case("Gelu", ints(2, 8, dtype="int4")), ok.UnsupportedError, "4 or 2 bits"),
        (case("Attention", X, f(8, 24)), ok.GraphError, "needs the attribute 'num_heads'"),
        (case("Attention", X, f(8, 24), num_heads=2, do_rotary=1), ok.UnsupportedError, "rotary"),
        (case("FusedGemm", X[0], X[0].T, activation="Mish"), ok.UnsupportedError, "'Mish'"),
        (gqa([S], S, 0, sliding_window_cache=1), ok.UnsupportedError, "'sliding_window_cache'"),
        (gqa([20], 1, PAST), ok.IndexingError, "seqlens_k|holds 19"),
    ],
)
def test_what_is_refused(refused, error, words):
    model, feed = refused.values
    for call in (graph.run, lambda g, feed: graph.compile(g)(feed)):
        with pytest.raises(error, match=words):
            call(graph.from_onnx(model), feed)
