"""A stored shape bridges an unknown operator, and whatever rests on it is marked."""

import onnx
import pytest
from onnx_models import parse

import opkit as ok
from opkit import graph
from opkit.cli import main


def model(stored, after="y = Concat <axis = 0> (t, a)"):
    return parse(f"g (float[N, 4] x) => (y) <{stored} t> {{ a = Relu(x) t = my.Op(a) {after} }}")


def test_what_follows_is_marked_and_what_came_before_is_not():
    g = graph.from_onnx(model("float[N, 4]"))
    report = graph.infer(g)
    assert str(report.values["a"]) == "float32[N, 4]"
    assert str(report.values["y"]) == "float32[2*N, 4] (on trust)"
    assert (
        [each.node for each in report.why("y")] == [each.node for each in report.unknowns] == ["t"]
    )
    plain = report.to_dict()
    assert [name for name, value in plain["values"].items() if value.get("on_trust")] == ["t", "y"]
    assert plain["taken_on_trust"] == [{"value": "t", "node": "t"}]
    assert "4 of 4 values have a shape, 2 of them on trust" in repr(report)
    assert "taken on trust" in repr(graph.profile(g))
    for call in (graph.compile, lambda g: graph.run(g, {"x": [[0.0] * 4]})):
        with pytest.raises(ok.UnsupportedError, match=r"my\.Op"):
            call(g)


def test_a_stale_shape_narrows_nothing_that_was_computed():
    report = graph.infer(graph.from_onnx(model("float[1, 4]", "y = Concat <axis = 1> (t, a)")))
    assert str(report.values["a"]) == "float32[N, 4]" and not report.conditions
    assert report.to_dict()["conditions_on_trust"] == [{"holds": "N == 1", "node": "y"}]


def test_a_shape_that_does_not_fit_is_no_error_of_the_model():
    report = graph.infer(graph.from_onnx(model("float[N, 5]")))
    assert report.values["y"] is None
    assert report.unknowns[-1].why.startswith("a shape on trust does not fit it")


def test_names_mean_the_same_length_throughout_the_file():
    nodes = "a = Concat <axis = 0> (x, x) t = my.Op(a) s = my.Op(t) y = Add(s, t)"
    stored = "float[M, 4] a, float[M, K] t, float[M, K] s"
    report = graph.infer(
        graph.from_onnx(parse(f"g (float[N, 4] x) => (y) <{stored}> {{ {nodes} }}"))
    )
    assert str(report.values["y"]) == "float32[2*N, u0] (on trust)"


def test_a_shape_stored_for_other_input_lengths_is_not_used():
    assert graph.infer(graph.from_onnx(model("float[N, 4]"), {"x": (2, 9)})).values["t"] is None


def test_a_function_for_the_operator_ends_the_trust():
    g = graph.from_onnx(model("float[N, 4]"))
    graph.infer(g)
    with ok.Library("demo", "trust") as library:
        graph.register_onnx(library, "my.Op", lambda x: x[:0])
        assert str(graph.infer(g).values["y"]) == "float32[N, 4]"


def test_saving_does_not_turn_trust_into_fact(tmp_path):
    onnx.save(model("float[N, 4]", "u = Neg(t) y = Abs(u)"), path := tmp_path / "m.onnx")
    assert not main(["shapes", str(path), "--write", str(path)])
    assert {info.name for info in onnx.load(path).graph.value_info} == {"a", "t"}
