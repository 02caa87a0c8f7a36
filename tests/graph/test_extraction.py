import numpy as np
import pytest
from onnx_models import parse

import opkit as ok
from opkit import graph

aten = ok.ops.aten
X = np.arange(24, dtype=np.float32).reshape(6, 4) - 9

MODEL = """g (float[n, 4] x, float[4] z) => (y) <float[4] w = {1, 2, 3, 4}> {
    twice = Concat <axis=0> (x, x)
    a = Mul(twice, w)
    left, right = Split <axis=1> (a)
    b = Sub(left, right)
    shifted = Add(twice, z)
    y = Concat <axis=1> (b, shifted) }"""


def value(g, name, feed):
    return graph.run(graph.extract(g, [*feed], [name]), feed)[0].numpy()


def test_two_halves_give_the_whole_and_lengths_keep_their_expressions():
    g = graph.from_onnx(parse(MODEL))
    before, part = repr(g), graph.extract(g, inputs=["a"], outputs=["b"])
    assert repr(g) == before
    assert str(graph.infer(part).values["b"]) == "float32[2*n, 2]"
    assert [*part.values] == ["a", "left", "right", "b"]
    whole = graph.run(g, {"x": X, "z": X[0]})[0].numpy()
    (found,) = graph.run(part, {"a": value(g, "a", {"x": X})})
    np.testing.assert_array_equal(found.numpy(), whole[:, :2])


def test_left_out_the_ends_are_the_graphs_own():
    g = graph.from_onnx(parse(MODEL))
    assert [pull.name for pull in graph.extract(g, outputs=["b"]).pulls] == ["x"]
    assert [push.name for push in graph.extract(g, ["twice", "z"]).pushes] == ["y"]


def test_one_output_of_a_node_may_be_an_input_while_another_is_computed():
    g, left = graph.from_onnx(parse(MODEL)), np.ones((6, 2), np.float32)
    np.testing.assert_array_equal(value(g, "b", {"a": X, "left": left}), left - X[:, 2:])


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        (["b"], ["y"], "incomplete.*'x', 'z'.\nAdd 'x', 'z' to 'inputs', or else 'shifted'"),
        (["twise"], ["y"], "no value 'twise'.*twice"),
        (["a", "a"], ["b"], "names 'a' twice"),
        ("a", ["b"], "must be a list of names"),
        (["a"], [], "at least one"),
    ],
)
def test_a_bad_cut_is_refused(inputs, outputs, message):
    with pytest.raises(ok.OpkitError, match=f"(?s){message}"):
        graph.extract(graph.from_onnx(parse(MODEL)), inputs, outputs)


def test_a_feature_map_and_a_number_can_be_inputs():
    g = graph.Graph()
    x = g.pull("x", "float32", ("n", 2, 2, 1))
    feature = g.add("canonical", "FeatureEncode", [x], attributes={"layout": "NHWC"}, outputs=["f"])
    decoded = g.add("canonical", "FeatureDecode", [feature])
    count = g.add("aten", "sym_size", [x, 0], outputs=["count"])
    g.push("y", g.add("aten", aten.view.default, [decoded, [count, -1]]))
    found = value(g, "y", {"f": X.reshape(6, 1, 2, 2), "count": np.array(6)})
    np.testing.assert_array_equal(found, X)


def test_a_check_stays_where_the_inputs_suffice_for_it():
    g = graph.capture(lambda x: x + 1 if x.sum() > 0 else x - 1, {"x": ok.tensor(X)})
    (pull,), (push,) = g.pulls, g.pushes
    with pytest.raises(ok.InvalidValueError):
        value(g, push.name, {pull.name: -X})
