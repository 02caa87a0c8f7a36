"""Exported models with named lengths: how much resolves, and that it is what ONNX Runtime finds."""

import numpy as np
import onnx
import pytest
from onnx_models import assert_sound, named, runtime_session, with_every_value_an_output
from optional_packages import oracle

from opkit import graph
from opkit.course.networks import network


def downloaded(repository, path):
    return onnx.load(oracle("huggingface_hub").hf_hub_download(repository, path))


def unresolved(g, report):
    """The values with a length that is not an expression over the inputs' symbols."""
    names = g.symbols()
    return [
        name
        for name, shape in report.values.items()
        if not all(isinstance(dim, int) or dim.symbols <= names for dim in shape.dims)
    ]


def checker(onnxruntime, model, report):
    """A function that runs the model, and holds every value's shape to the report."""
    shown, plain = with_every_value_an_output(model), report.to_dict()
    session, names = runtime_session(onnxruntime, shown), [i.name for i in shown.graph.output]

    def check(sizes, feed):
        arrays = dict(zip(names, session.run(None, feed), strict=True))
        assert_sound(plain, sizes, arrays)
        return arrays

    return check


def test_minilm(onnxruntime):
    model = downloaded("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    g = graph.from_onnx(model)
    report = graph.infer(g)
    assert unresolved(g, report) == report.unknowns == []
    assert report.conditions == [("sequence_length <= 512", "/embeddings/Add_1")]
    check = checker(onnxruntime, model, report)

    def run_at(batch, length):
        ids = np.random.default_rng(0).integers(0, 30000, (batch, length))
        feed = {"input_ids": ids, "attention_mask": ids % 5 // 3 ^ 1, "token_type_ids": ids % 2}
        return feed, check({"batch_size": batch, "sequence_length": length}, feed)

    run_at(1, 512)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run_at(1, 513)
    for feed, arrays in (run_at(1, 1), run_at(3, 17)):
        found = graph.run(g, feed)[0].numpy()
        np.testing.assert_allclose(found, arrays["last_hidden_state"], 1e-4, 1e-4, strict=True)


def test_piper(onnxruntime):
    path = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    model = downloaded("rhasspy/piper-voices", path)
    g = graph.from_onnx(model)
    report = graph.infer(g)
    lost = set(unresolved(g, report)) - {"output"}
    assert len(lost) <= 917
    assert all(report.why(name) for name in lost)
    check = checker(onnxruntime, model, report)
    for batch, length in [(1, 1), (1, 4), (2, 7)]:
        feed = {
            "input": np.random.default_rng(0).integers(0, 100, (batch, length)),
            "input_lengths": np.full(batch, length),
            "scales": np.array([0.6, 1, 0.8], np.float32),
        }
        check({"batch_size": batch, "phonemes": length}, feed)


def test_squeezenet_takes_just_the_images_that_its_conditions_allow(onnxruntime):
    model = named(network("squeezenet"), data_0=("N", 3, "H", "W"))
    g = graph.from_onnx(model)
    report = graph.infer(g)
    assert unresolved(g, report) == report.unknowns == []
    assert len(report.conditions) == 2
    check = checker(onnxruntime, model, report)
    for n, h, w in [(2, 50, 97), *((1, h, 40) for h in range(1, 36)), (1, 33, 1), (1, 33, 30)]:
        sizes, feed = {"N": n, "H": h, "W": w}, {"data_0": np.zeros((n, 3, h, w), np.float32)}
        if all(eval(holds, dict(sizes)) for holds, _ in report.conditions):
            check(sizes, feed)
        else:
            with pytest.raises(Exception, match="ONNXRuntimeError"):
                check(sizes, feed)
