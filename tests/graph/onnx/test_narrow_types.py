"""Integers of 4 and 2 bits, which are held in bytes."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx_models import parse, run_in_runtime

import opkit as ok
from opkit import graph
from opkit.cli import main


def with_weight(nodes, dtype, shape=(3, 5), opset=25):
    """A model in which `w` holds every value of the dtype, and `zero` is a 1 of it."""
    info = ml_dtypes.iinfo(dtype)
    values = np.resize(np.arange(info.min, info.max + 1), shape)
    model = parse(f"g (float[N] x) => (y) <float s = {{0.5}}> {{ {nodes} }}", opset)
    for name, array in (("w", values), ("zero", np.array(1))):
        model.graph.initializer.append(numpy_helper.from_array(array.astype(dtype), name))
    model.ir_version = 13 if opset > 21 else 10
    return model, values


@pytest.mark.parametrize("dtype", ["int4", "uint4", "int2", "uint2"])
@pytest.mark.parametrize("shape", [(3, 5), (301, 257)])
@pytest.mark.parametrize("is_external", [False, True])
def test_a_weight_is_read_from_any_place(dtype, shape, is_external, tmp_path):
    model, values = with_weight("t = Transpose(w) y = DequantizeLinear(t, s, zero)", dtype, shape)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=is_external, size_threshold=0)
    g, feed = graph.from_onnx(tmp_path / "m.onnx"), {"x": [0.0]}
    assert g._signature.narrow == dict.fromkeys(["w", "zero", "t"], np.dtype(dtype))
    with ok.kernel_library("portable"):
        for (y,) in (graph.run(g, feed), graph.compile(g)(feed)):
            np.testing.assert_array_equal(y.numpy(), (values.T - 1) / 2)


def test_a_report_shows_the_narrow_type():
    model, _ = with_weight("t = Transpose(w) b = Cast <to=3> (t) y = Transpose(b)", "int4")
    report = graph.infer(graph.from_onnx(model))
    assert [str(report.values[name]) for name in "wtb"] == [
        "int4[3, 5]",
        "int4[5, 3]",
        "int8[5, 3]",
    ]
    assert report.to_dict()["values"]["t"]["dtype"] == "int4"


@pytest.mark.parametrize("dtype", ["int4", "uint4"])
def test_quantizing_saturates_at_the_narrow_range_in_a_subgraph_too(dtype, onnxruntime):
    branch = """b () => (float[N] r) {
        q = QuantizeLinear(x, s, zero) r = DequantizeLinear(q, s, zero) }"""
    nodes = f"""c = Constant <value = bool {{1}}> ()
        y = If(c) <then_branch = {branch}, else_branch = {branch}>"""
    model, feed = with_weight(nodes, dtype, opset=21)[0], {"x": np.linspace(-20, 20, 99, dtype="f")}
    (wanted,) = run_in_runtime(onnxruntime, model, feed)
    np.testing.assert_array_equal(graph.run(graph.from_onnx(model), feed)[0].numpy(), wanted)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [("y = Identity(w)", "an output of type int4"), ("y = CastLike(x, w)", "CastLike on int4")],
)
def test_the_bytes_are_never_taken_for_int8(nodes, message):
    with pytest.raises(ok.UnsupportedError, match=message):
        graph.run(graph.from_onnx(with_weight(nodes, "int4")[0]), {"x": [0.0]})


def test_saved_shapes_keep_the_true_types(tmp_path):
    nodes = (
        "t = Transpose(w) f = DequantizeLinear(t, s) l = SplitToSequence(f) y = SequenceLength(l)"
    )
    onnx.save(with_weight(nodes, "int4")[0], tmp_path / "m.onnx")
    assert not main(["shapes", str(tmp_path / "m.onnx"), "--write", str(tmp_path / "out.onnx")])
    stored = onnx.load(tmp_path / "out.onnx").graph.value_info
    assert {info.name for info in stored} & {"t", "f", "l"} == {"f"}
