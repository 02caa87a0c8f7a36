"""Graphs of every origin, and what goes with them, survive pickle and deepcopy."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx_models import parse

import opkit as ok
from opkit import graph
from opkit.graph import passes

X = {"x": np.arange(-6, 6, dtype="f").reshape(1, 2, 2, 3)}
MODEL = """g (float[N, 2, H, 3] x) => (y) <float[3] w = {1, 2, 3}, float[4] s = {1, 1, 2, 1}> {
    m = ReduceMax <keepdims=0> (x)
    zero = Constant <value_float=0.0> ()
    c = Greater(m, zero)
    i = If <then_branch = t () => (a) { a = Mul(x, w) },
        else_branch = e () => (b) { b = Neg(x) }> (c)
    shape = Shape(i)
    ones = ConstantOfShape <value = float[1] {1}> (shape)
    f = my.F(i, ones)
    y = Resize(f, , s) }
<domain: "my", opset_import: ["": 13]> F (p, q) => (r) { e = Elu(p)\n r = Add(e, q) }"""


def canonical():
    g = graph.Graph()
    x = g.pull("x", "float32", ("N", 2, 2, 3))
    feature = g.add("canonical", "FeatureEncode", [x], attributes={"layout": "NHWC"})
    g.push(
        "y",
        g.add("canonical", "MaxPool2D", [feature], attributes={"window": (2, 2), "stride": (2, 2)}),
    )
    return g


def captured():
    weight = ok.tensor([1.0, 2.0, 3.0], "bfloat16")
    return graph.capture(lambda x: (x * weight).exp() + x.sum().item(), {"x": ok.tensor(X["x"])})


def all_graphs():
    for make in (lambda: graph.from_onnx(parse(MODEL)), canonical, captured):
        yield make()
        graph.infer(g := make())
        yield g
        yield passes.fuse_pointwise(passes.fold_constants(passes.lower(g, {"x": (1, 2, 2, 3)})))


def outcome(g):
    return repr(g), graph.run(g, X)[0].tolist(), graph.infer(g).to_dict()


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda item: pickle.loads(pickle.dumps(item))])
def test_a_copy_is_the_same_graph(copier):
    for g in all_graphs():
        assert outcome(copier(g)) == outcome(g)
        report, compiled = graph.infer(g), graph.compile(g)
        assert (copier(report).values, copier(report).summary()) == (
            report.values,
            report.summary(),
        )
        assert compiled(X)[0].tolist() == copier(compiled)(X)[0].tolist()


def test_a_fresh_process_runs_them():
    script = """
import pickle, sys
graphs, x = pickle.load(sys.stdin.buffer)
from opkit import graph
found = [(repr(g), graph.run(g, x)[0].tolist(), graph.infer(g).to_dict()) for g in graphs]
pickle.dump(found, sys.stdout.buffer)"""
    graphs = list(all_graphs())
    given = pickle.dumps((graphs, X))
    done = subprocess.run(
        [sys.executable, "-c", script], input=given, stdout=subprocess.PIPE, check=True
    )
    assert pickle.loads(done.stdout) == list(map(outcome, graphs))


def test_a_pickle_holds_external_weights(tmp_path):
    model = parse("g (float[3] x) => (y) { y = Add(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.arange(3, dtype="f"), "w"))
    onnx.save(
        model, tmp_path / "m.onnx", save_as_external_data=True, location="w", size_threshold=0
    )
    saved = pickle.dumps(graph.from_onnx(tmp_path / "m.onnx"))
    (tmp_path / "w").unlink()
    assert graph.run(pickle.loads(saved), {"x": [1.0, 1, 1]})[0].tolist() == [1, 2, 3]


def test_a_long_chain_does_not_exhaust_the_stack():
    g = graph.Graph()
    value = g.pull("x", "int64", ())
    for _ in range(2000):
        value = g.add("aten", ok.ops.aten.neg.default, [value])
    g.push("y", value)
    for other in (copy.deepcopy(g), pickle.loads(pickle.dumps(g))):
        assert graph.run(other, {"x": 3})[0].item() == 3


def test_an_operator_that_is_not_defined_is_named():
    with ok.Library("demo") as lib:
        saved = pickle.dumps(lib.op("double(Tensor x) -> Tensor", lambda x: x * 2))
    with pytest.raises(ok.RegistrationError, match="holds the operator demo::double"):
        pickle.loads(saved)
