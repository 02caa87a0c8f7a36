"""`graph.to_onnx`. ONNX's checker judges each model, and ONNX Runtime must agree with `run`."""

import os
import shutil

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx_models import parse, run_in_runtime
from optional_packages import oracle

import opkit as ok
from opkit import graph
from opkit.graph import passes
from opkit.graph.onnx import files

aten = ok.ops.aten


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


def check(g, *feeds, tolerance=2e-5):
    model = graph.to_onnx(g)
    onnx.checker.check_model(model, full_check=True)
    for feed in feeds:
        results = run_in_runtime(oracle("onnxruntime"), model, feed)
        for found, wanted in zip(results, graph.run(g, feed), strict=False):
            np.testing.assert_allclose(found, wanted.numpy(), tolerance, tolerance, strict=True)
    return model


def types(model):
    return [node.op_type for node in model.graph.node]


def with_weights(text, opset=13, **weights):
    model = parse(text, opset)
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return graph.from_onnx(model)


def test_names_and_lengths_are_saved():
    g = graph.Graph()
    x = g.pull("x", "float32", ("n", 3))
    g.push("y", g.call(aten.relu, g.call(aten.cat, [x, x], name="twice"), name="y"))
    model = check(g, {"x": normal(5, 3)})
    assert [(n.op_type, *n.output) for n in model.graph.node] == [
        ("Concat", "twice"),
        ("Relu", "y"),
    ]
    assert [helper.printable_type(i.type) for i in model.graph.value_info] == ["FLOAT, 2*nx3"]
    assert g["twice"].shape is None


def test_subgraphs_functions_and_defaults_come_back():
    model = parse(
        """g (float[n] x, int64 trips, float w) => (y) <float w = {2}> {
            t = my.Scaled <by=3.0> (x)
            y = Loop (trips, "", t) <body = b (int64 i, bool c, float[n] s) => (bool c, o) {
                y = Mul(s, w)
                o = Add(y, t) }> }
        <domain: "my", opset_import: ["": 13]>
        Scaled <by> (x) => (y) { t = Constant <value_float: float = @by> ()  y = Mul(x, t) }"""
    )
    feed = {"x": normal(4), "trips": np.array(3)}
    saved = check(graph.from_onnx(model), feed, feed | {"w": np.array(5, np.float32)})
    assert saved.opset_import[0].version == 13


OLD = {
    "Softmax": (11, "y = Softmax <axis=1> (x)"),
    "Resize": (10, 'y = Resize <mode="linear"> (x, scales)'),
    "Resize nearest": (10, "y = Resize (x, scales)"),
    "Resize down": (10, "y = Resize (x, down)"),
    "Resize 11": (11, "r = Constant <value=float[0] {}> ()  y = Resize (x, r, scales)"),
    "Upsample": (9, 'y = Upsample <mode="linear"> (x, scales)'),
    "Pad": (9, "y = Pad <pads=[0, 0, 1, 0, 0, 0, 0, 2], value=2.0> (x)"),
    "Slice": (9, "y = Slice <starts=[1], ends=[3], axes=[2]> (x)"),
    "Dropout": (9, "a, m = Dropout(x)  y = Add(a, m)"),
    "Clip": (9, "y = Clip <min=0.1> (x)"),
    "Split": (11, "a, y = Split <axis=2> (x)"),
    "TopK": (9, "y, i = TopK <k=2> (x)"),
    "ReduceMean": (11, "y = ReduceMean <axes=[1, 2]> (x)"),
    "Softmax in a branch": (
        11,
        """s = ReduceSum <keepdims=0> (x)  c = Equal(s, s)
        y = If (c) <then_branch = t () => (a) { a = LogSoftmax <axis=1> (x) },
                    else_branch = e () => (b) { b = Neg(x) }>""",
    ),
}


@pytest.mark.parametrize("name", OLD)
def test_an_old_node_keeps_its_meaning_beside_an_aten_node(name):
    opset, nodes = OLD[name]
    scales = {"scales": np.float32([1, 1, 1.5, 2.5]), "down": np.float32([1, 1, 0.8, 1.7])}
    g = with_weights(f"g (float[n, 2, 4, 5] x) => (y) {{ {nodes} }}", opset, **scales)
    g.push("z", g.call(aten.gelu, g["y"]))
    assert check(g, {"x": normal(3, 2, 4, 5)}).opset_import[0].version == 21


@pytest.mark.parametrize("prepare", [lambda g: g, passes.merge_repeated_nodes, passes.lower])
def test_weights_of_four_bits_stay_so(prepare):
    codes = (np.arange(12).reshape(3, 4) - 6).astype(ml_dtypes.int4)
    g = with_weights(
        """g (float[2, 3] x) => (y) <float s = {0.5}, int8 one = {1}> {
            q = QuantizeLinear(x, s, one)
            a = DequantizeLinear(q, s, one)
            w = DequantizeLinear(codes, s, zero)
            y = MatMul(a, w) }""",
        21,
        codes=codes,
        zero=np.array(1, ml_dtypes.int4),
    )
    model = check(prepare(g), {"x": normal(2, 3) * 9})
    (saved,) = (each for each in model.graph.initializer if each.name == "codes")
    assert (saved.data_type, len(saved.raw_data)) == (onnx.TensorProto.INT4, 6)


def test_a_sequence_is_declared_as_one():
    text = """g (float[n, 3] x, int64 i) => (y) {
        s = SplitToSequence <axis=1> (x)  y = SequenceAt(s, i) }"""
    model = check(graph.from_onnx(parse(text)), {"x": normal(2, 3), "i": np.array(1)})
    assert model.graph.value_info[0].type.HasField("sequence_type")


CALLS = {
    "promotion": lambda c, x: c(aten.add, c(aten._to_copy, x, dtype="int8"), 2.5),
    "floor": lambda c, x: c(aten.floor_divide, c(aten.remainder, x, -0.7), 0.3),
    "atan2": lambda c, x: c(aten.atan2, c(aten.erf, x), c(aten.expm1, x)),
    "flatten": lambda c, x: c(aten.flatten, c(aten.transpose, x, 0, 2), 1),
    "index": lambda c, x: c(aten.index, x, [None, c(aten.gt, c(aten.select, x, 0, -1), 0)]),
    "put": lambda c, x: c(aten.index_put, x, [c(aten.lt, x, 0)], c(aten.max, x), True),
    "scatter": lambda c, x: c(aten.slice_scatter, x, c(aten.slice, x, 0, 0, 1), 0, -1),
    "sort": lambda c, x: c(aten.sort, c(aten.sqrt, x), 2, True)[1],
    "argmax": lambda c, x: c(aten.argmin, c(aten.sqrt, x), 2),
    "scan": lambda c, x: c(aten.cumprod, x, 0),
    "var": lambda c, x: c(aten.std, x, [0, 3]),
    "attention": lambda c, x: c(aten.scaled_dot_product_attention, x, x, x, None, 0.0, True),
    "pool": lambda c, x: c(aten.max_pool2d, c(aten.log, x), [2, 2], [2, 2], [1, 1]),
    "ceil": lambda c, x: c(aten.avg_pool2d, x, [3, 2], [2, 2], [1, 0], True, False),
    "conv": lambda c, x: c(aten.conv_transpose2d, x, c(aten.transpose, x, 0, 1), None, [2, 1]),
    "resize": lambda c, x: c(aten.upsample_bicubic2d.vec, x, None, False, [1.5, 2.0]),
    "linear": lambda c, x: c(aten.upsample_bilinear2d.vec, x, None, False, [2.0, 2.0]),
    "nearest": lambda c, x: c(aten.upsample_nearest2d.vec, x, None, [2.0, 4.0]),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float64", 1e-10)])
def test_an_aten_call_holds_at_every_size(name, dtype, tolerance):
    g = graph.Graph()
    g.push("y", CALLS[name](g.call, g.pull("x", dtype, ("n", 2, "h", 4))))
    feeds = [{"x": normal(n, 2, h, 4).astype(dtype)} for n, h in ((1, 3), (3, 6))]
    check(g, *feeds, tolerance=tolerance)


def test_canonical_nodes_are_traced():
    g = graph.Graph()
    x = g.pull("x", "float32", ("n", 4, 4, 3))
    feature = g.add("canonical", "FeatureEncode", [x], attributes={"layout": "NHWC"})
    g.push("y", g.add("canonical", "MaxPool2D", [feature], attributes={"window": (2, 2)}))
    check(g, {"x": normal(2, 4, 4, 3)})


def network():
    return with_weights(
        """g (float[n, 16, 4, 8] x) => (y) {
            c = Conv <pads=[1, 1, 1, 1]> (x, k)
            r = Relu(c)
            f = Flatten <axis=2> (r)
            h = MatMul(f, w)
            t = Tanh(h)
            q, s, z = DynamicQuantizeLinear(t)
            y = MatMulInteger(q, b, z) }""",
        k=normal(16, 16, 3, 3) / 9,
        w=normal(32, 20) / 9,
        b=(normal(20, 3) * 9).astype(np.int8),
    )


@pytest.mark.parametrize("bits", [None, 4, 8])
def test_the_results_of_passes_are_saved_without_their_packing(bits):
    g, feed = network(), {"x": normal(2, 16, 4, 8)}
    g = g if bits is None else passes.quantize_weights(g, bits)
    lowered = passes.fold_constants(passes.lower(g, {"x": (2, 16, 4, 8)}))
    fused = passes.fuse_linear(passes.fuse_convolution(passes.fuse_quantized_linear(lowered)))
    for each in (g, passes.fuse_pointwise(fused), passes.fold_constants(fused)):
        model = check(graph.extract(each, outputs=["t"]), feed)
        assert ("MatMulNBits" in types(model)) == bool(bits)
        check(graph.extract(each, ["t"]), {"t": normal(32, 20)})


@pytest.mark.slow
def test_an_exported_program_keeps_its_branches_guards_and_state():
    torch, runtime = oracle("torch"), oracle("onnxruntime")

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.ones(4))

        def forward(self, x):
            self.total.add_(x.sum(0))
            y = torch.cond(x.sum() > 0, lambda x: x * 2, lambda x: x - x.shape[0], (x,))
            return (y * self.total / x.shape[0] ** 0.5).view(x.shape[0] // 2, 8)

    shapes = [{0: 2 * torch.export.Dim("k", max=4)}]
    g = graph.from_torch(torch.export.export(Model(), (torch.ones(4, 4),), dynamic_shapes=shapes))
    model, state = check(g), {}
    for x in (abs(normal(6, 4)), -abs(normal(8, 4))):
        y, state["total"] = run_in_runtime(runtime, model, {"x": x, **state})
        np.testing.assert_allclose(y, graph.run(g, {"x": x})[0].numpy(), 1e-5, 1e-5)
    with pytest.raises(Exception, match="the program was exported for"):
        run_in_runtime(runtime, model, {"x": normal(10, 4)})


def test_a_captured_branch_is_checked_by_the_runtime():
    x = abs(normal(3))
    g = graph.capture(lambda x: x + 1 if x.sum() > 0 else x - 1, {"x": ok.tensor(x)})
    model = check(g, {"x": x})
    with pytest.raises(Exception, match="out of data bounds"):
        run_in_runtime(oracle("onnxruntime"), model, {"x": -x})
    with pytest.raises(ok.OpkitError):
        graph.run(graph.from_onnx(model), {"x": -x})


def test_what_cannot_be_expressed_is_refused_by_node():
    g = graph.Graph()
    x = g.pull("x", "float32", (2,))
    with pytest.raises(ok.GraphError, match="no output"):
        graph.to_onnx(g)
    g.push("y", g.call(aten.view.dtype, x, "int32", name="bits"))
    with pytest.raises(ok.UnsupportedError, match=r"node 'bits'.*float32 as int32"):
        graph.to_onnx(g)
    g.push("z", g.add("mine", "Magic", [x], name="spell"))
    with pytest.raises(ok.UnsupportedError, match=r"node 'spell'.*dialect 'mine'"):
        graph.to_onnx(graph.extract(g, outputs=["z"]))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_model_replaces_the_files_that_its_weights_come_from(tmp_path):
    path, feed = tmp_path / "m.onnx", {"x": normal(1, 16, 4, 8)}
    wanted = graph.run(network(), feed)[0].numpy()
    graph.to_onnx(network(), path, external_above=0)
    g = graph.from_onnx(path)
    for _ in range(2):
        graph.to_onnx(g, path, external_above=0)
        assert contents(tmp_path).keys() == {"m.onnx", "m.onnx.data"}
        onnx.checker.check_model(path, full_check=True)
    for each in (g, graph.from_onnx(path)):
        np.testing.assert_array_equal(graph.run(each, feed)[0].numpy(), wanted)
    graph.to_onnx(g, path)
    assert contents(tmp_path).keys() == {"m.onnx"}


def test_weights_that_another_model_uses_stay(tmp_path):
    graph.to_onnx(network(), tmp_path / "m.onnx", external_above=0)
    shutil.copy(tmp_path / "m.onnx", tmp_path / "backup")
    before = contents(tmp_path)
    graph.to_onnx(passes.quantize_weights(network()), tmp_path / "m.onnx", external_above=0)
    assert contents(tmp_path)["m.onnx.data"] == before["m.onnx.data"]
    check(graph.from_onnx(tmp_path / "m.onnx"), {"x": np.zeros((1, 16, 4, 8), np.float32)})


@pytest.mark.parametrize("succeeding", [0, 1])
def test_a_full_disk_changes_nothing(tmp_path, monkeypatch, succeeding):
    graph.to_onnx(network(), tmp_path / "m.onnx", external_above=0)
    before, left = contents(tmp_path), iter(range(succeeding))

    def sync(_):
        if next(left, None) is None:
            raise OSError(28, os.strerror(28))

    monkeypatch.setattr(files.os, "fsync", sync)
    with pytest.raises(ok.GraphError, match="cannot write"):
        graph.to_onnx(passes.quantize_weights(network()), tmp_path / "m.onnx", external_above=0)
    assert contents(tmp_path) == before


def test_past_protobufs_limit_the_weights_need_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx.checker, "MAXIMUM_PROTOBUF", 8000)
    with pytest.raises(ok.GraphError, match="Give to_onnx a path"):
        graph.to_onnx(network())
    graph.to_onnx(network(), tmp_path / "m.onnx")
    assert contents(tmp_path).keys() == {"m.onnx", "m.onnx.data"}
