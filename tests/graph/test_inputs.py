"""Generated inputs: a model must run on them."""

import numpy as np
import pytest
from onnx import parser

import opkit as ok
from opkit import graph
from opkit.core.errors import ArgumentError
from opkit.graph.inputs import complete_inputs


def model(text):
    return graph.from_onnx(parser.parse_model('<ir_version: 9, opset_import: ["": 19]>' + text))


def test_ids_stay_inside_the_smallest_table_that_they_reach():
    g = model("""g (int32[batch, seq] ids, float[50, 4] big, float[4, 3] small) => (y, z) {
        wide = Cast <to=7> (ids)
        y = Gather(big, ids)
        z = Gather <axis=1> (small, wide) }""")
    made = complete_inputs(g)
    assert set(made["ids"].numpy().flat) == {0, 1, 2}
    graph.run(g, made)


def test_aten_tables_bound_ids_too():
    g = graph.Graph()
    ids = g.pull("ids", "int64", (40,))
    g.push("y", g.call(ok.ops.aten.embedding, g.constant(np.ones((5, 2), np.float32)), ids))
    assert set(complete_inputs(g)["ids"].tolist()) == set(range(5))


def test_sizes_meet_the_conditions_without_broadcasting():
    g = model("""g (float[2, past] cache, float[2, seq] x, float[2, total] mask, float[2, W] wide,
                    float[5000, 3] w, float[N] odd) => (y, z, a) <int64[2] thirds = {3, -1}> {
        both = Concat <axis=1> (cache, x)
        y = Mul(both, mask)
        z = MatMul(wide, w)
        a = Reshape(odd, thirds) }""")
    made = complete_inputs(g, {"x": np.ones((2, 3), np.float32)})
    assert made["mask"].shape[1] == made["cache"].shape[1] + 3 > 4
    assert set(made["mask"].numpy().flat) == {0, 1}
    assert made["wide"].shape == (2, 5000)
    graph.run(g, made)


def test_the_same_inputs_come_each_time_and_suit_a_logarithm():
    g = model("g (float[N, 9] x) => (y) { y = Log(x) }")
    assert complete_inputs(g)["x"].tolist() == complete_inputs(g)["x"].tolist()
    assert np.isfinite(graph.run(g, complete_inputs(g))[0].numpy()).all()


def test_an_input_that_cannot_be_made_is_asked_for():
    g = graph.Graph()
    g.push("y", g.pull("x", "float32", None))
    with pytest.raises(ArgumentError, match=r"input 'x' .* Give it"):
        complete_inputs(g)
