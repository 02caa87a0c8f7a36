"""A model's local functions, and the operators that ONNX defines by a body."""

import numpy as np
import onnx
import pytest
from onnx_models import check_named, parse

import opkit as ok
from opkit import graph
from opkit.cli import main


def model_of(body, *functions, outputs="z", opset=18):
    header = '<domain: "my", opset_import: ["": {}, "my": 1]>\n'
    text = f"g (float[A,B] x, float[C] y) => ({outputs}) {{ {body} }}\n"
    return parse(text + "\n".join(header.format(opset) + each for each in functions), 18)


def run(model):
    feed = {"x": np.float32([[-1, 2], [3, -4]]), "y": np.float32([1, 10])}
    return graph.run(graph.from_onnx(model), feed)[0].numpy().tolist()


LEAK = "Leak <slope: float = 0.5> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }"
OUTER = "Outer <k> (a, c) => (z) { x = my.Leak<slope: float = @k>(a) z = Add(x, c) }"
LIMIT = "Limit (a, low, high) => (b) { b = Clip(a, low, high) }"
BRANCH = """Branch <k> (a) => (b) { t = Constant<value=bool {1}>() b = If(t) <
    then_branch = t () => (float[] p) { p = LeakyRelu<alpha: float = @k>(a) },
    else_branch = e () => (float[] q) { q = Neg(a) }> }"""


@pytest.mark.parametrize(
    ("body", "functions"),
    [
        ("z = my.Leak(x)", [LEAK]),
        ("w = my.Leak<slope=2.0>(x) z = my.Leak<slope=3.0>(w)", [LEAK]),
        ("z = my.Outer<k=0.25>(x, y)", [OUTER, LEAK]),
        ("top = Constant<value_float=0.5>() z = my.Limit(x, , top)", [LIMIT]),
        ("z = my.Elu(x)", ["Elu <k> (a) => (b) { b = Elu<alpha: float = @k>(a) }"]),
        (
            "s = my.Lens(x) z = ConstantOfShape(s)",
            ["Lens (a) => (b) { s = Shape(a) b = Add(s, s) }"],
        ),
    ],
)
def test_local_functions_agree_with_the_runtime(onnxruntime, body, functions):
    report = check_named(onnxruntime, model_of(body, *functions), sizes=(0, 1, 3))
    assert not report.unknowns


def test_an_attribute_that_the_outer_call_omits_takes_the_inner_default():
    assert run(model_of("z = my.Outer(x, y)", OUTER, LEAK)) == [[0.5, 12], [4, 8]]


def test_attributes_reach_subgraphs():
    assert run(model_of("z = my.Branch<k=2.0>(x)", BRANCH)) == [[-2, 2], [3, -8]]


def test_a_function_has_its_own_opset():
    old = "Rows (a) => (b) { b = ReduceSum<axes=[1], keepdims=0>(a) }"
    assert run(model_of("z = my.Rows(x)", old, opset=11)) == [1, -1]


def test_overloads_are_told_apart():
    model = model_of("z = my.F(y)", "F (a) => (b) { b = Neg(a) }", "F (a) => (b) { b = Add(a, a) }")
    assert run(model_of("z = my.F(y)", "F (a) => (b) { b = Neg(a) }")) == [-1, -10]
    model.functions[0].overload = model.graph.node[0].overload = "negative"
    assert run(model) == [-1, -10]


def test_only_the_models_values_and_nodes_are_reported(tmp_path):
    model = model_of("w = Mish(x) [call] z = my.Outer(w, y)", OUTER, LEAK)
    report = graph.infer(graph.from_onnx(model))
    assert set(report.values) == {"x", "y", "w", "z"}
    assert {condition.node for condition in report.conditions} == {"call"}
    onnx.save(model, source := tmp_path / "model.onnx")
    assert main(["shapes", str(source), "--write", str(tmp_path / "copy.onnx")]) == 0
    copy = onnx.load(tmp_path / "copy.onnx")
    assert [info.name for info in copy.graph.value_info] == ["w"]
    assert copy.functions == model.functions


def test_an_error_names_the_models_node_and_then_the_inner_one():
    g = graph.from_onnx(model_of("[call] z = my.Outer(x, y)", OUTER, LEAK))
    with pytest.raises(ok.ShapeError, match=r"^node 'call' \(my.Outer\): node 'z' \(Add\)"):
        graph.run(g, {"x": np.ones((2, 2), "f"), "y": np.ones(3, "f")})


def test_an_operator_with_no_rule_loses_only_the_output_that_needs_it():
    both = "Both (a) => (b, c) { b = Neg(a) c = my.Mystery(a) }"
    report = graph.infer(graph.from_onnx(model_of("z, w = my.Both(x)", both, outputs="z, w")))
    assert report.to_dict()["values"]["z"]["shape"] == ["A", "B"]
    assert report.to_dict()["values"]["w"]["shape"] is None
    assert [(node, "my.Mystery" in why) for node, why in report.unknowns] == [("z", True)]


@pytest.mark.parametrize("calls", ["z = my.F(x) w = my.F(y)", "z = my.F(x) w = my.F(x)"])
def test_two_calls_share_no_length_that_depends_on_data(calls):
    function = "F (a) => (b) { r = RandomUniformLike(a) n = Round(r) b = NonZero(n) }"
    values = graph.infer(graph.from_onnx(model_of(calls, function, outputs="z, w"))).values
    assert str(values["z"].dims[1]) != str(values["w"].dims[1])


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        (["F (a) => (b) { b = my.F(a) }"], "my.F calls itself"),
        (["F (a) => (b) { b = my.G(a) }", "G (a) => (b) { b = my.F(a) }"], "my.F calls itself"),
        (["F () => (b) { b = Constant<value_int=1>() }"], "1 inputs, but its function has 0"),
        (["F (a) => (b) { b = Add(a, y) }"], "'y', which nothing makes"),
        (["F (a, c) => (b) { b = Add(a, c) }"], "Add"),
    ],
)
def test_malformed_functions_are_refused(functions, message):
    with pytest.raises(ok.GraphError, match=rf"^node 'z' \(F\): .*{message}"):
        graph.from_onnx(model_of("z = my.F(x)", *functions))


def test_very_deep_nesting_is_refused_before_the_stack_runs_out():
    chain = [f"F{n} (a) => (b) {{ b = my.F{n + 1}(a) }}" for n in range(400)]
    model = model_of("z = my.F0(x)", *chain)
    assert "nested" in graph.infer(graph.from_onnx(model)).unknowns[0].why
    with pytest.raises(ok.UnsupportedError, match="nested"):
        run(model)
