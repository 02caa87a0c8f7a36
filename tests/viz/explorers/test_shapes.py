"""The explorer of shapes, against ONNX Runtime and against `graph.infer`."""

import re

import numpy as np
import pytest
from onnx import parser

import opkit as ok
from opkit import graph, viz
from opkit.course.networks import encoder

aten = ok.ops.aten


def model(text):
    return graph.from_onnx(parser.parse_model(f'<ir_version: 9, opset_import: ["": 19]> {text}'))


def test_a_typed_shape_gives_what_onnx_runtime_gives(onnxruntime):
    session = onnxruntime.InferenceSession(encoder().SerializeToString())
    explorer = viz.explore(graph.from_onnx(encoder()))
    for shape in [(1, 1), (3, 512)]:
        (y,) = session.run(None, {"ids": np.zeros(shape, np.int64)})
        assert f"gives  y: float32{list(y.shape)}" in repr(explorer.set(shape=shape))


def test_a_step_shows_only_what_is_known_by_then():
    explorer = viz.explore(graph.from_onnx(encoder()))
    assert "node 'x' needs seq <= 512" in repr(explorer)
    text = repr(explorer.set(step=6))
    assert "places: float32[min(seq, 512), 8], which conditions simplify to float32[seq, 8]" in text
    assert re.search(r"Add +x\n", text) and "needs" not in text
    assert "needs  seq <= 512" in repr(explorer.set(step=7))
    assert "holding [batch, seq, 2, -1]" in repr(explorer.set(step=8))


def test_it_goes_to_the_failure_and_no_further():
    explorer = viz.explore(graph.from_onnx(encoder())).set(step=1).set(shape="1, 700")
    with pytest.raises(ok.ShapeError) as caught:
        graph.infer(graph.from_onnx(encoder(), {"ids": (1, 700)}))
    assert repr(explorer).endswith(str(caught.value))
    with pytest.raises(ok.InvalidValueError, match="1 to 7"):
        explorer.set(step=8)
    assert "22 of 22 values" in repr(explorer.set(shape="1, n", step=18))


def test_each_input_keeps_its_shape_and_the_graph_is_untouched():
    g = model("""g (bool c, float[n] a, float[n] b) => (y) { y = If(c) <
        then_branch = t () => (u) { u = Add(a, b) },
        else_branch = e () => (v) { v = Sub(a, b) }> }""")
    graph.infer(g)
    graphs = [g, *(x for x in g["y"].node.attributes.values() if isinstance(x, graph.Graph))]
    before = list(map(repr, graphs))
    explorer = viz.explore(g).set(input="a", shape=5).set(input="b")
    assert explorer.settings["shape"] == "n"
    assert "y: float32[5]" in repr(explorer.set(shape=1))
    assert explorer.set(input="a").settings["shape"] == "5"
    assert len(graphs) == 3 and list(map(repr, graphs)) == before


@pytest.mark.parametrize(
    ("shape", "said"),
    [
        ("-1", "cannot be negative"),
        ("2,,3", "found ''"),
        ("", "y: float32[]"),
        ("...", "its rank is not declared"),
        ("[2, rows]", "y: float32[2, rows]"),
        ("9" * 19, "2**63"),
    ],
)
def test_any_text_is_a_shape_or_a_message(shape, said):
    explorer = viz.explore(model("g (float[n] x) => (y) { y = Relu(x) }")).set(shape=shape)
    assert said in repr(explorer)


def test_it_opens_where_a_shape_is_lost_and_takes_a_rule():
    class Rule:
        def recognize(self, dialect):
            return dialect == "mine"

        def infer(self, node):
            return graph.TensorShape((6 // graph.shape_get(node.inputs[0]).dims[0],), "float32")

    g = graph.Graph()
    x = g.pull("x", "float32", (2,))
    g.call(aten.exp, x)
    g.push("y", g.add("mine", "Share", [x]))
    explorer = viz.explore(g)
    assert "step 2 of 4" in repr(explorer) and "lost   here: no rule recognizes" in repr(explorer)
    assert "exp: float32[2] (dead)" in repr(explorer.set(step=4))
    explorer = viz.explore(g, graph.builtin_rule().bind("mine", Rule()))
    assert "y: float32[3]" in repr(explorer)
    assert "Share: fails" in repr(explorer.set(shape=0)) and "ZeroDivisionError" in repr(explorer)


def test_empty_and_huge_graphs():
    g = graph.Graph()
    assert repr(viz.explore(g)) == "an empty graph"
    value = g.pull("x", "float32", ("n",))
    for _ in range(6000):
        value = g.add("mine", "Op", [value])
    explorer = viz.explore(g).set(step=5000)
    assert "only the first 5,000 of 6,001 nodes" in repr(explorer)
    assert len(repr(explorer).splitlines()) < 30
    assert explorer.picture.png.startswith(b"\x89PNG")
