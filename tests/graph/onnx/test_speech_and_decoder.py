"""Small models with the telling patterns of Kokoro, and of a decoder built for ONNX Runtime."""

import numpy as np
from onnx import helper, numpy_helper
from onnx_models import assert_sound, parse, runtime_session

import opkit as ok
from opkit import graph

# Predicted durations decide the number of frames. The source is analysed by STFT, and rebuilt by a
# transposed convolution.
SPEECH = """g (float[T, 1, 8] text, float[1] speed) => (wave) {
    h = com.microsoft.DynamicQuantizeLSTM <hidden_size = 4>
        (text, w, r, "", "", "", "", "", s, z, s, z)
    gates = Sigmoid(h)
    sums = ReduceSum <keepdims = 0> (gates, rest)
    slowed = Div(sums, speed)
    durations = Ceil(slowed)
    total = ReduceSum <keepdims = 0> (durations)
    samples = Mul(total, hop)
    times = Range(zero, samples, one)
    sine = Sin(times)
    source = Unsqueeze(sine, first)
    spectrum = STFT(source, step, window, size)
    parts = Transpose <perm = [0, 2, 1, 3]> (spectrum)
    magnitude = ReduceL2 <axes = [3], keepdims = 0> (parts)
    wave = ConvTranspose <strides = [5]> (magnitude, basis)
}"""

DECODER = """g (float[B, S, 64] x, int64[B, T] mask, float[B, 1, P, 16] k, float[B, 1, P, 16] v)
        => (y, new_k, new_v) {
    counts = ReduceSum <keepdims = 0> (mask, second)
    last = Sub(counts, one)
    seqlens = Cast <to = 6> (last)
    shape = Shape(mask)
    length = Gather(shape, one)
    total = Cast <to = 6> (length)
    normal = SimplifiedLayerNormalization(x, gamma)
    qkv = com.microsoft.MatMulNBits <K = 64, N = 96, block_size = 32> (normal, codes, scales)
    seen, new_k, new_v = com.microsoft.GroupQueryAttention
        <num_heads = 4, kv_num_heads = 1, do_rotary = 1>
        (qkv, "", "", k, v, seqlens, total, cos, sin)
    y = com.microsoft.SkipSimplifiedLayerNormalization(seen, x, gamma)
}"""


def model_of(text, **weights):
    model = parse(text, 17)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    for name, value in weights.items():
        array = np.asarray(value)
        array = array.astype("f") if array.dtype == float else array
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def test_a_speech_model_whose_length_depends_on_data(onnxruntime):
    rng = np.random.default_rng(0)
    w, r = (rng.integers(-60, 60, (1, n, 16), "int8") for n in (8, 4))
    numbers = {"s": [0.01], "hop": 30.0, "zero": 0.0, "one": 1.0, "step": 5, "size": 20}
    arrays = {"window": np.hanning(20), "basis": rng.random((11, 1, 20)), "z": np.zeros(1, "int8")}
    model = model_of(SPEECH, w=w, r=r, rest=[1, 2, 3], first=[0], **numbers, **arrays)
    g, session = graph.from_onnx(model), runtime_session(onnxruntime, model)
    report, compiled = graph.infer(g), graph.compile(g)
    assert all(shape.dims is not None for shape in report.values.values())
    assert [each.node for each in report.unknowns] == ["times"]
    for count in (2, 3):
        feed = {"text": rng.standard_normal((count, 1, 8), "f"), "speed": np.ones(1, "f")}
        (wanted,) = session.run(None, feed)
        with ok.kernel_library("portable"):
            for (found,) in (graph.run(g, feed), compiled(feed)):
                np.testing.assert_allclose(found.numpy(), wanted, 1e-4, strict=True)


def test_a_decoder_generates_for_a_padded_batch(onnxruntime):
    rng = np.random.default_rng(0)
    codes, angles = rng.integers(0, 256, (96, 2, 16), "uint8"), rng.random((32, 8)) * 6
    weights = {"codes": codes, "scales": rng.random((96, 2)) / 20, "gamma": rng.random(64)}
    model = model_of(DECODER, one=1, second=[1], cos=np.cos(angles), sin=np.sin(angles), **weights)
    g, session = graph.from_onnx(model), runtime_session(onnxruntime, model)
    report, compiled = graph.infer(g), graph.compile(g)
    assert not report.unknowns
    mask, (k, v) = np.array([[1, 1, 1], [1, 1, 0]]), np.zeros((2, 2, 1, 0, 16), "f")
    for new in (3, 1, 1, 1, 1):
        feed = {"x": rng.standard_normal((2, new, 64), "f"), "mask": mask, "k": k, "v": v}
        wanted = session.run(None, feed)
        sizes = {"B": 2, "S": new, "T": mask.shape[1], "P": k.shape[2]}
        assert_sound(report.to_dict(), sizes, dict(zip(["y", "new_k"], wanted, strict=False)))
        with ok.kernel_library("portable"):
            for results in (graph.run(g, feed), compiled(feed)):
                for found, expected in zip(results, wanted, strict=True):
                    np.testing.assert_allclose(found.numpy(), expected, 1e-4, 1e-5, strict=True)
        (_, k, v), mask = wanted, np.pad(mask, [(0, 0), (0, 1)], constant_values=1)
    assert "with 2 programs" in repr(compiled), "one for the prompt, and one for every token"
