"""`fuse_attention` and `fuse_norms`: what they find, what they leave alone, and their results."""

import math

import numpy as np
import onnx
import pytest

import opkit as ok
from opkit import graph
from opkit.graph import passes


def normal(*shape, dtype="float32"):
    return ok.from_numpy(np.random.default_rng(shape).standard_normal(shape).astype(dtype))


def rewritten(rewrite, function, **inputs):
    """The calls that are left, after checking that the results are the function's."""
    lowered = passes.fold_constants(passes.lower(graph.capture(function, inputs)))
    g = rewrite(passes.merge_repeated_nodes(passes.remove_dead_nodes(lowered)))
    wanted = function(*inputs.values())
    wanted = wanted if isinstance(wanted, tuple) else [wanted]
    for found, other in zip(graph.run(g, inputs), wanted, strict=True):
        assert found.descriptor == other.descriptor
        np.testing.assert_allclose(found.numpy(), other.numpy(), rtol=1e-5, atol=1e-5)
    return {node.op_name.partition("::")[2]: node for node in g.nodes if node.inputs}


def computing(calls):
    views = {"", "view", "permute", "transpose.int", "expand", "unsqueeze", "slice.Tensor"}
    return set(calls) - views


def repeat_kv(x, times):
    batch, heads, length, width = x.shape
    spread = x[:, :, None, :, :].expand(batch, heads, times, length, width)
    return spread.reshape(batch, heads * times, length, width)


def nan_to_zero(weights):
    return ok.where(weights.isnan(), 0, weights)


def scores(q, k):
    return q @ k.transpose(-1, -2)


FUTURE = ok.arange(5)[:, None] < ok.arange(7)
ROW_HIDDEN = ok.where(ok.arange(5)[:, None] == 2, -math.inf, normal(5, 7))
WEIGHTS = {
    "plain": lambda q, k, m: scores(q, k).softmax(-1),
    "divided": lambda q, k, m: (scores(q, k) / 3 + m).softmax(-1),
    "mask first": lambda q, k, m: (m + 0.3 * scores(q, k)).softmax(3),
    "scaled operands": lambda q, k, m: ((q * 0.5) @ (k.transpose(2, 3) * 0.7) + m).softmax(-1),
    "causal": lambda q, k, m: scores(q, k).masked_fill(FUTURE, -math.inf).softmax(-1),
    "not causal": lambda q, k, m: ok.where(FUTURE, scores(q, k), -math.inf).softmax(-1),
    "filled": lambda q, k, m: scores(q, k).masked_fill(m > 0, -math.inf).softmax(-1),
    "guarded": lambda q, k, m: nan_to_zero((scores(q, k) + m).softmax(-1)),
}


@pytest.mark.parametrize("name", WEIGHTS)
@pytest.mark.parametrize("batch", [1, 2])
def test_attention_is_found_with_its_transposes(name, batch):
    def function(q, k, v, mask):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        heads = WEIGHTS[name](q, repeat_kv(k, 2), mask) @ repeat_kv(v, 2)
        return heads.transpose(1, 2).reshape(batch, 5, 12)

    q, k, v = normal(batch, 5, 4, 8), normal(batch, 7, 2, 8), normal(batch, 7, 2, 3)
    calls = rewritten(passes.fuse_attention, function, q=q, k=k, v=v, mask=ROW_HIDDEN)
    assert computing(calls) - {"gt.Tensor", "gt.Scalar", "logical_not"} == {"attention"}
    assert calls["attention"].attributes.get("is_causal", False) == (name == "causal")


def test_three_axes_and_a_cache():
    def stacked(q, k):
        return scores(q, k).softmax(-1) @ k

    calls = rewritten(passes.fuse_attention, stacked, q=normal(3, 5, 8), k=normal(3, 7, 8))
    assert computing(calls) == {"attention"}
    for length in (0, 6):
        new, past = normal(1, 2, 1, 8), normal(1, 2, length, 8)
        calls = rewritten(
            passes.fuse_attention, lambda q, p: stacked(q, ok.cat([p, q], 2)), q=new, p=past
        )
        assert computing(calls) == {"attention"}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True},
        {"attn_mask": ROW_HIDDEN},
        {"attn_mask": ROW_HIDDEN > 0, "scale": 0.2},
    ],
)
def test_scaled_dot_product_attention(options):
    def function(q, k):
        heads = ok.scaled_dot_product_attention(q, k, k, enable_gqa=True, **options)
        return heads.transpose(1, 2).reshape(2, 5, 32)

    inputs = {"q": normal(2, 4, 5, 8), "k": normal(2, 2, 7, 8)}
    assert computing(rewritten(passes.fuse_attention, function, **inputs)) == {"attention"}
    with ok.trace() as eager:
        function(**inputs)
    assert "fused::attention" in str(eager)


def test_a_causal_mask_of_named_lengths_is_not_stored():
    def function(q):
        return ok.scaled_dot_product_attention(q, q, q, is_causal=True)

    g = graph.capture(function, {"q": ok.empty((1, 2, "n", 8), "float32", "meta")})
    with ok.kernel_library("optimized"):
        assert graph.compile(g).program({"q": normal(1, 2, 9, 8)}).plan.steps == (
            "fused::attention",
        )


def test_the_attention_operator_of_onnx():
    text = """<ir_version: 10, opset_import: ["": 23]>
        g (float[2, 5, 32] q, float[2, 7, 16] k, bool[5, 7] mask) => (y) {
            y = Attention <q_num_heads=4, kv_num_heads=2, is_causal=1> (q, k, k, mask) }"""
    g = graph.from_onnx(onnx.parser.parse_model(text))
    feed = {"q": normal(2, 5, 32), "k": normal(2, 7, 16), "mask": ROW_HIDDEN > -1}
    with ok.kernel_library("optimized"):
        program = graph.compile(g).program(feed)
    assert program.plan.steps[-1] == "fused::attention" and "aten::clone" not in program.plan.steps
    found, wanted = (graph.run(each, feed)[0].numpy() for each in (program.graph, g))
    np.testing.assert_allclose(found, wanted, atol=1e-5)


def with_weights(q, k):
    weights = scores(q, k).softmax(-1)
    return weights @ k, weights


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (with_weights, "float32"),
        (lambda q, k: scores(q, k).softmax(-1) @ k, "float64"),
        (lambda q, k: scores(q, k).softmax(2) @ k, "float32"),
        (lambda q, k: scores(q, k).tanh().softmax(-1) @ k, "float32"),
        (lambda q, k: (2 / scores(q, k)).softmax(-1) @ k, "float32"),
        (lambda q, k: scores(q, k).add(ROW_HIDDEN, alpha=2).softmax(-1) @ k, "float32"),
        (lambda q, k: scores(q, k).masked_fill(FUTURE, -5).softmax(-1) @ k, "float32"),
        (lambda q, k: (scores(q, k) + normal(3, 1, 1, 1)).softmax(-1) @ k, "float32"),
    ],
)
def test_what_is_not_attention_stays(function, dtype):
    q, k = normal(1, 2, 5, 8, dtype=dtype), normal(1, 2, 7, 8, dtype=dtype)
    assert "attention" not in rewritten(passes.fuse_attention, function, q=q, k=k)


def mean(x):
    return x.mean(-1, keepdim=True)


def layer_norm(x):
    centred = x - mean(x)
    return centred / (mean(centred * centred) + 1e-3).sqrt()


def rms_norm(x):
    return x * (mean(x.pow(2)) + 1e-3).rsqrt()


def centred_too(x):
    centred = x - mean(x)
    return rms_norm(centred), centred


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (lambda x, w: layer_norm(x) * w + w, {"native_layer_norm"}),
        (lambda x, w: layer_norm(x), {"native_layer_norm"}),
        (lambda x, w: layer_norm(x) * x, {"native_layer_norm", "mul.Tensor"}),
        (lambda x, w: layer_norm(x).add(w, alpha=2), {"native_layer_norm", "add.Tensor"}),
        (lambda x, w: w * rms_norm(x), {"rms_norm"}),
        (lambda x, w: rms_norm(x) * w + w, {"rms_norm", "add.Tensor"}),
        (lambda x, w: rms_norm(x) * w[:, None], {"rms_norm", "mul.Tensor"}),
        (lambda x, w: x * (mean(x * x) + 1e-3).sqrt().reciprocal(), {"rms_norm"}),
        (lambda x, w: centred_too(x), {"rms_norm", "mean.dim", "sub.Tensor"}),
    ],
)
def test_norms_are_found(function, left):
    assert computing(rewritten(passes.fuse_norms, function, x=normal(2, 9, 9), w=normal(9))) == left


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * ((x * x).mean(0, keepdim=True) + 1e-3).rsqrt(),
        lambda x: x * ((x * x).mean(-1) + 1e-3).rsqrt(),
        lambda x: x * (mean(x.pow(4)) + 1e-3).rsqrt(),
        lambda x: x.exp() * (mean(x * x) + 1e-3).rsqrt(),
        lambda x: (mean(x * x) + 1e-3).sqrt() / x,
        lambda x: rms_norm(x.to("float64")),
        lambda x: rms_norm(x.t()),
    ],
)
def test_what_is_not_a_norm_stays(function):
    assert "mean.dim" in rewritten(passes.fuse_norms, function, x=normal(9, 9))
