"""What an ONNX file declares: its versions, its inputs' defaults, and the shapes of its values."""

import json
from functools import partial

import numpy as np
import onnx
import pytest
from onnx_models import parse, run_in_runtime

import opkit as ok
from opkit import graph
from opkit.cli import main
from opkit.graph import passes


def disagreements(text, shapes=None):
    report = graph.infer(graph.from_onnx(parse(text), shapes))
    return [tuple(row.values()) for row in report.to_dict().get("disagreements", [])]


@pytest.mark.parametrize(
    ("declared", "disagrees"),
    [
        ("float[N, 10]", False),
        ("float[?, ?]", False),
        ("float[rows, columns]", False),
        ("float[None, None]", False),
        ("float[N, 12]", True),
        ("float[1, 10]", True),
        ("float[M, 10]", True),
        ("float[N, N]", True),
        ("float[K, K]", True),
        ("float[N]", True),
        ("double[N, 10]", True),
    ],
)
def test_a_declared_output_is_compared_with_what_is_computed(declared, disagrees):
    text = f"g (float[N, 5] x, float[M] z) => ({declared} y) {{ y = Concat <axis=1> (x, x) }}"
    assert [(name, found) for name, _, found in disagreements(text)] == [
        ("y", "float32[N, 10]")
    ] * disagrees


def test_lengths_that_conditions_or_data_may_make_equal_do_not_disagree():
    assert not disagreements("g (float[A] x, float[B] z) => (float[B] y) { y = Add(x, z) }")
    assert not disagreements("g (float[N] x) => (int64[1, 3] y) { y = NonZero(x) }")


def test_declared_shapes_go_with_the_input_shapes_that_they_were_for():
    text = "g (float[N, 5] x) => (float[N, 5] y) <int64[N, 5] h> { h = Relu(x)\n y = Neg(h) }"
    for shapes in (None, {"x": (3, 5)}, {"x": (3, 7)}, {"x": ("W", "N")}):
        assert [name for name, _, _ in disagreements(text, shapes)] == ["h"]
    assert disagreements("g (float[N] x) => (float[2] y) { y = Neg(x) }", {"x": (3,)})


def test_the_command_names_a_disagreement(tmp_path, capsys):
    model = parse("g (float[N, 5] x) => (float[N, 12] y) { y = Concat <axis=1> (x, x) }")
    onnx.save(model, path := tmp_path / "m.onnx")
    main(["shapes", str(path)])
    assert "declares 'y' as float32[N, 12], but computes float32[N, 10]" in capsys.readouterr().out
    main(["shapes", str(path), "--json"])
    wanted = {"value": "y", "declared": "float32[N, 12]", "computed": "float32[N, 10]"}
    assert json.loads(capsys.readouterr().out)["disagreements"] == [wanted]


@pytest.mark.parametrize("label", ["None", "none", "?", "-1", " ", "*"])
def test_lengths_that_have_no_real_name_are_not_taken_as_equal(label):
    model = parse("g (float[A, B] x) => (y) { y = Neg(x) }")
    for dim in model.graph.input[0].type.tensor_type.shape.dim:
        dim.dim_param = label
    assert graph.run(graph.from_onnx(model), {"x": np.ones((2, 3), "f")})[0].shape == (2, 3)


def test_versions_that_are_too_new_are_refused():
    text = "g (float[2] x) => (y) { y = my.F(x) }\n"
    text += '<domain: "my", opset_import: ["": 13]> F (a) => (b) { b = Neg(a) }'
    changes = {
        r"opset 99 of ai\.onnx, but the newest known is 2\d": lambda m: m.opset_import[0],
        r"opset 99 of ai\.onnx,": lambda m: m.functions[0].opset_import[0],
        r"opset 99 of ai\.onnx\.ml": lambda m: m.opset_import.add(domain="ai.onnx.ml"),
    }
    for complaint, entry in changes.items():
        entry(model := parse(text)).version = 99
        with pytest.raises(ok.UnsupportedError, match=complaint):
            graph.from_onnx(model)
    (model := parse(text)).ir_version = 99
    with pytest.raises(ok.UnsupportedError, match="IR version 99"):
        graph.from_onnx(model)


@pytest.mark.parametrize(
    "node",
    [
        "LayerNormalization <axis=-1, epsilon=0.001> (x, w, w)",
        "SimplifiedLayerNormalization <axis=-1, epsilon=0.001> (x, w)",
        "ThresholdedRelu <alpha=0.5> (x)",
    ],
)
def test_operators_that_the_runtime_has_before_their_opset(onnxruntime, node):
    model = parse(f"g (float[N, 3] x) => (y) <float[3] w = {{1, 2, 3}}> {{ y = {node} }}", 9)
    g, feed = graph.from_onnx(model), {"x": np.array([[0.2, 1, 4], [3, -1, 0]], "f")}
    assert str(graph.infer(g).values["y"]) == "float32[N, 3]"
    (wanted,) = run_in_runtime(onnxruntime, model, feed)
    for run in (partial(graph.run, g), graph.compile(g)):
        np.testing.assert_allclose(run(feed)[0].numpy(), wanted, rtol=1e-5)


def test_any_other_operator_before_its_opset_is_unknown_alone():
    g = graph.from_onnx(parse("g (float[2, 2] x) => (y, z) { y = Trilu(x)\n z = Neg(x) }", 11))
    assert graph.infer(g).unknowns == [("y", "ONNX has no operator Trilu in opset 11.")]


DEFAULTS = """g (float[6] x, int64[K] shape, float[1] w, float[1] b) => (y)
    <int64[2] shape = {2, 3}, float[1] w = {2}, float[1] b = {2}> {
    r = Reshape(x, shape)
    s = Mul(w, w)
    t = Mul(r, s)
    y = Add(t, b) }"""
X = {"x": np.arange(6, dtype="f")}


def test_an_initializer_that_is_an_input_can_be_overridden(onnxruntime):
    g = rewritten = graph.from_onnx(model := parse(DEFAULTS))
    for step in (passes.fold_constants, passes.merge_repeated_nodes, passes.remove_dead_nodes):
        rewritten = step(rewritten)
    runs = [partial(graph.run, g), graph.compile(g), partial(graph.run, rewritten)]
    for more in ({}, {"w": np.array([3], "f")}, {"shape": np.array([3, 1, 2])}, {}):
        (wanted,) = run_in_runtime(onnxruntime, model, X | more)
        for run in runs:
            np.testing.assert_array_equal(run(X | more)[0].numpy(), wanted, strict=True)
    with pytest.raises(ok.ShapeError, match=r"input 'w': it must be float32\[1\]"):
        graph.run(g, X | {"w": [1.0, 2.0]})
    assert "assume that input 'shape' keeps its default" in graph.infer(g).summary()


def test_where_a_default_cannot_be_overridden_the_message_says_how():
    feed, old = X | {"w": [3.0]}, parse(DEFAULTS)
    with pytest.raises(ok.ArgumentError, match="lowering has built its default into the graph"):
        graph.run(passes.lower(graph.from_onnx(old)), feed)
    assert graph.run(passes.lower(graph.from_onnx(old), {"w": (1,)}), feed)[0].tolist()[0][1] == 11
    old.ir_version = 3
    with pytest.raises(ok.ArgumentError, match=r"(?s)it is an initializer.*input_shapes"):
        graph.run(graph.from_onnx(old), feed)
    assert graph.run(graph.from_onnx(old, {"w": (1,)}), feed)[0].tolist()[0][1] == 11


@pytest.mark.parametrize(
    ("label", "length", "conditions"),
    [
        ("past length + seq", "past_length + seq", 0),
        ("seq + 2*past length + 1", "2*past_length + seq + 1", 1),
        ("past length + 1", "past_length_1", 1),  # which exporters write for any longer length
        ("past length + other", "past_length_other", 1),
    ],
)
def test_a_length_may_be_named_as_a_sum_of_others(label, length, conditions):
    model = parse("""g (float[a] mask, float[b] past, float[seq] x) => (y) {
        all = Concat <axis=0> (past, x)
        y = Add(all, mask) }""")
    for info, name in zip(model.graph.input, (label, "past length"), strict=False):
        info.type.tensor_type.shape.dim[0].dim_param = name
    g = graph.from_onnx(model)
    report = graph.infer(g)
    assert (str(report.values["mask"].dims[0]), len(report.conditions)) == (length, conditions)
    compiled = graph.compile(g)
    for past, seq in ((2, 3), (4, 2), (0, 1)):
        feed = {"mask": [1.0] * (past + seq), "past": [1.0] * past, "x": [1.0] * seq}
        assert compiled(feed)[0].tolist() == [2] * (past + seq)
