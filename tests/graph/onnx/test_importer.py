"""ONNX files as they come."""

import random

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx_models import parse

import opkit as ok
from opkit import graph
from opkit.course.networks import network_files

CHAIN = "g (float[N, 2] x) => (float[7] y) { a = Exp(x) b = Neg(a) y = Add(a, b) }"


def shapes(model):
    return {name: str(shape) for name, shape in graph.infer(graph.from_onnx(model)).values.items()}


def test_unsorted_nodes_and_stale_shapes():
    model = parse(CHAIN)
    model.graph.node.reverse()
    assert shapes(model) == dict.fromkeys("xaby", "float32[N, 2]")


def test_constants_reach_a_reshape_through_other_nodes():
    model = parse("""g (float[2, 3, 4] x) => (y) <int64[1] rest = {-1}> {
        two = Constant<value_ints = [2]>() four = Add(two, two)
        shape = Concat<axis = 0>(four, rest) y = Reshape(x, shape) }""")
    assert shapes(model)["y"] == "float32[4, 6]"


def test_a_shape_that_depends_on_an_input_is_unknown_but_runs():
    g = graph.from_onnx(parse("g (float[6] x, int64[2] s) => (y) { y = Reshape(x, s) }"))
    reason = "the elements of 'shape' are not known until the graph runs."
    assert graph.infer(g).unknowns == [("y", f"{reason} They depend on the data of input 's'.")]
    assert graph.run(g, {"x": np.ones(6, "f"), "s": [3, 2]})[0].shape == (3, 2)


def test_odd_names_of_lengths_become_distinct_identifiers():
    model = parse("g (float[a, a, a, a, a, a, a] x) => (y) { y = Exp(x) }")
    dims = model.graph.input[0].type.tensor_type.shape.dim
    for dim, name in zip(dims, ["batch size", "batch_size", "if", "2 + 2", "x_5"], strict=False):
        dim.dim_param = name
    dims[5].dim_value = -1
    dims[6].Clear()
    assert shapes(model)["y"] == "float32[batch_size_1, batch_size, _if, _2_2, x_5, x_5_1, x_6]"


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("(float[2] x) => (y, z) { a = my.Exp(x)", "no rule for the ONNX operator my.Exp"),
        ("(float[2] x, string[2] a) => (y, z) {", "an input of type string"),
        ("(float[2] x) => (y, z) <uint16[1] a = {1}> {", "a constant of type uint16"),
    ],
)
def test_what_opkit_lacks_makes_only_its_dependants_unknown(text, why):
    g = graph.from_onnx(parse(f"g {text} y = Identity(a) z = Exp(x) }}"))
    report = graph.infer(g)
    assert [(node, why in reason) for node, reason in report.unknowns] == [("a", True)]
    assert report.values["y"] is None and report.values["z"].dims == (2,)
    with pytest.raises(ok.UnsupportedError, match=why):
        graph.run(g, {"x": [1.0, 2.0]})


def test_a_subgraph_brings_what_it_reads_as_inputs():
    model = parse("""g (bool c, float[2] x) => (y) {
        y = If(c) <then_branch = t () => (float[2] r) { r = Neg(late) },
                   else_branch = e () => (float[2] s) { s = Identity(x) }>
        late = Exp(x) }""")
    node = graph.from_onnx(model)["y"].node
    assert [value.name for value in node.inputs] == ["c", "late", "x"]
    assert [pull.name for pull in node.attributes["then_branch"].pulls] == ["late"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Exp(y) y = Exp(a)", "a cycle through node 'a'"),
        ("a = Exp(gone) y = Exp(a)", "node 'a' reads 'gone', which nothing makes"),
        ("a = Exp(x)", "nothing makes the output 'y'"),
        ("y = Exp(x) y = Neg(x)", "a value named 'y' already"),
        ("y = Add(x)", r"node 'y' \(Add\).*input size 1"),
        ("y = Concat(x)", "Required attribute 'axis'"),
        ("y = Softmax<axis = 1.5>(x)", "attribute type"),
    ],
)
def test_a_malformed_graph_is_refused_with_the_cause(body, message):
    with pytest.raises(ok.GraphError, match=message):
        graph.from_onnx(parse(f"g (float[2] x) => (y) {{ {body} }}"))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "it is empty"),
        (b"version https://git-lfs.example/spec/v1\n", "Git LFS pointer"),
        (b"PK\x03\x04rest", "PyTorch checkpoints"),
        (parse(CHAIN).SerializeToString()[:30], "cut short"),
    ],
)
def test_a_file_that_is_no_model(tmp_path, data, message):
    (tmp_path / "m.onnx").write_bytes(data)
    with pytest.raises(ok.GraphError, match=message):
        graph.from_onnx(tmp_path / "m.onnx")


def test_damaged_files_raise_only_opkit_errors(tmp_path):
    whole, draw = network_files()["bvlc_alexnet"].read_bytes(), random.Random(0)
    refused = 0
    for _ in range(400):
        data = bytearray(whole)
        data[draw.randrange(len(data))] = draw.choice([0, 1, 2, 7, 255, draw.randrange(256)])
        (tmp_path / "m.onnx").write_bytes(data)
        try:
            graph.infer(graph.from_onnx(tmp_path / "m.onnx")).to_dict()
        except ok.OpkitError:
            refused += 1
    assert 100 < refused < 400


def test_external_weights_are_needed_only_to_run(tmp_path):
    model = parse("g (float[2] x) => (y) { y = Add(x, w) }")
    model.graph.initializer.append(numpy_helper.from_array(np.array([1, 2], "f"), "w"))
    file = tmp_path / "m.onnx"
    onnx.save(model, file, save_as_external_data=True, location="w.bin", size_threshold=0)
    assert graph.run(graph.from_onnx(file), {"x": [1.0, 1.0]})[0].tolist() == [2, 3]
    (tmp_path / "w.bin").unlink()
    assert shapes(file)["y"] == "float32[2]"
    with pytest.raises(ok.GraphError, match=r"node 'w'.*w\.bin"):
        graph.run(graph.from_onnx(file), {"x": [1.0, 1.0]})


def test_the_graph_does_not_change_with_the_model():
    model = parse("g () => (y) <float[1] w = {1.0}> { y = Neg(w) }")
    g = graph.from_onnx(model)
    model.graph.initializer[0].float_data[0] = 5
    assert graph.run(g, {})[0].tolist() == [-1]
