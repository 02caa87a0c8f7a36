"""The report: few conditions, each unknown traced to its node, and mismatches to their sources."""

import numpy as np
import pytest
from onnx_models import check_named, parse

import opkit as ok
from opkit import graph

aten = ok.ops.aten
CONSTANTS = """<int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] free = {-1},
    int64 first = {0}, int64 step = {1}, float half = {0.5}, float third = {0.3}>"""


def model(inputs, body, outputs="y"):
    return parse(f"g ({inputs}) => ({outputs}) {CONSTANTS} {{ {body} }}", 19)


def report_of(*args):
    return graph.infer(graph.from_onnx(model(*args)))


def error_of(*args):
    with pytest.raises(ok.ShapeError) as caught:
        report_of(*args)
    return str(caught.value)


def test_only_the_strictest_condition_is_reported():
    body = "a = Gather(x, one) b = Gather(x, two) c = Gather(x, zero) y = Sum(a, b, c)"
    assert report_of("float[N] x", body).conditions == [("N >= 3", "b")]


def test_a_later_condition_simplifies_earlier_ones_and_earlier_lengths():
    body = "s = Add(a, b) t = Gather(a, one) u = Gather(b, one) y = Sum(s, t, u)"
    report = report_of("float[A] a, float[B] b", body)
    assert report.conditions == [("A == B", "s"), ("A >= 2", "t"), ("B >= 2", "u")]
    assert report.values["s"].dims in [("A",), ("B",)]


@pytest.mark.parametrize(("shift", "most"), [("Add(r, first)", 6), ("Sub(r, step)", 7)])
def test_positions_that_index_a_table_limit_the_sequence(onnxruntime, shift, most):
    body = f"""n = Size(x) r = Range(first, n, step) p = {shift} u = Unsqueeze(p, zero)
        y = Gather(table, u)"""
    report = check_named(
        onnxruntime, model("float[S] x, float[6] table", body), range(9), exact=True
    )
    assert report.conditions == [(f"S <= {most}", "y")]


def test_a_dead_node_has_a_shape_but_rules_nothing_out():
    report = report_of("float[N] x", "dead = Squeeze(x, zero) y = Slice(x, zero, two)")
    assert report.conditions == []
    assert [str(report.values[name]) for name in ("dead", "y")] == [
        "float32[]",
        "float32[min(N, 2)]",
    ]


def test_a_condition_can_be_evaluated_where_its_divisor_is_0():
    body = "s = Shape(z) t = Concat <axis=0> (s, free) y = Reshape(x, t)"
    conditions = report_of("float[A] x, float[B] z", body).conditions
    assert not all([eval(holds, {"A": 0, "B": 0}) for holds, _ in conditions])  # noqa: C419


def test_a_length_that_depends_on_data_leads_back_to_its_node():
    body = "n = NonZero(x) again = NonZero(x) both = Add(n, again) y = Transpose(both)"
    report = report_of("float[N, 3] x", body)
    assert str(report.values["y"]) == "int64[u0, 2]"
    assert report.why("y") == report.unknowns == [("n", "a length depends on the data.")]
    assert report.why("x") == report.conditions == []
    with pytest.raises(ok.GraphError, match="Did you mean 'both'"):
        report.why("bth")


def test_a_fresh_symbol_that_a_condition_fixes_is_not_unknown():
    body = "n = NonZero(x) f = Cast <to=1> (n) y = MatMul(f, x)"
    report = report_of("float[N] x", body)
    assert (str(report.values["n"]), report.unknowns) == ("int64[1, N]", [])


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("m = ReduceMax <keepdims=0> (x)", "depend on the data of input 'x'"),
        (
            "s = Size(x) f = Cast <to=1> (s) m = Mul(f, third)",
            "Data propagation stops at node 'm' (Mul)",
        ),
    ],
)
def test_unknown_elements_lead_back_to_where_they_were_lost(body, cause):
    report = report_of("float[N] x", f"{body} k = Cast <to=7> (m) y = Range(first, k, step)")
    ((node, why),) = report.why("y")
    assert node == "y"
    assert "'limit'" in why
    assert cause in why


def test_exact_float_arithmetic_on_lengths_is_followed(onnxruntime):
    body = """s = Shape(x) f = Cast <to=1> (s) h = Mul(f, half) c = Ceil(h) k = Cast <to=7> (c)
        y = ConstantOfShape(k)"""
    report = check_named(onnxruntime, model("float[N] x", body), range(6))
    assert str(report.values["y"]) == "float32[(N + 1) // 2]"


def test_float_arithmetic_that_may_round_is_not_followed():
    text = """g (float[N] x) => (y) <float rate = {22051.0}> {
        s = Shape(x) f = Cast <to=1> (s) h = Mul(f, rate) k = Cast <to=7> (h)
        y = ConstantOfShape(k) }"""
    assert int(np.float32(1001) * np.float32(22051)) != 1001 * 22051
    assert graph.infer(graph.from_onnx(parse(text))).values["y"].dims == ("u0",)


def test_what_survives_an_operator_without_a_rule():
    body = """a = my.First(x) b = Relu(a) c = my.Second(b) t = Concat <axis=0> (two, free)
        r = Reshape(c, t) y = Add(r, x)"""
    report = report_of("float[2, 4] x", body)
    assert [node for node, _ in report.unknowns] == ["a", "c"]
    assert [report.values["b"], str(report.values["y"])] == [None, "float32[2, 4]"]
    assert [[node for node, _ in report.why(name)] for name in "br"] == [["a"], ["a"]]


def test_a_lost_rank_keeps_the_dtype():
    report = report_of("float[N, 1] x", "a = Squeeze(x) b = Relu(a) y = Shape(b)")
    assert [str(report.values[name]) for name in "by"] == ["float32[...]", "int64[u0]"]
    assert report.why("y") == report.why("b") == report.unknowns
    assert report.unknowns == [("a", "with no 'axes', its rank depends on whether N is 1.")]


class Vague:
    def recognize(self, dialect):
        return dialect == "mine"

    def infer(self, node):
        return graph.TensorShape((None, 4))


def test_an_unknown_length_and_dtype_leave_users_the_rest():
    g = graph.Graph()
    vague = g.add("mine", "Vague", [g.pull("x", "float32", (2,))])
    g.call(aten.mm, g.call(aten.add, vague, g.call(aten.neg, vague)), np.ones((4, 3), "f"))
    g.call(aten.isnan, vague)
    report = graph.infer(g, graph.builtin_rule().bind("mine", Vague()))
    shapes = [str(report.values[name]) for name in ("Vague", "add", "mm", "isnan")]
    assert shapes == ["tensor[?, 4]", "tensor[u0, 4]", "float32[u0, 3]", "bool[u0, 4]"]
    assert report.why("mm") == report.unknowns == [("Vague", "one of its lengths is not known.")]


def test_an_expression_that_keeps_doubling_is_given_up():
    g = graph.Graph()
    x = g.pull("x", "float32", ("A",))
    for place in range(40):
        x = g.call(aten.slice, g.call(aten.add, x, g.pull(f"y{place}", "float32", (None,))), 0, 1)
    report = graph.infer(g)
    assert max(len(str(shape)) for shape in report.values.values()) < 3000
    assert all("too long" in why for _, why in report.why(x.name))
    assert report.why(x.name)


def test_a_mismatch_says_where_both_lengths_came_from():
    body = "t = Transpose(a) r = Relu(t) c = Concat <axis=1> (b, b) y = Add(r, c)"
    message = error_of("float[3, N] a, float[N, 2] b", body)
    assert message.startswith("node 'y' (Add)")
    assert message.splitlines()[-2:] == [
        "'r' is float32[N, 3]: the 3 on axis 1 comes from axis 0 of input 'a'.",
        "'c' is float32[N, 4]: the 4 on axis 1 is made by node 'c' (Concat).",
    ]


def test_a_mismatch_of_channels_leads_to_the_weights():
    g = graph.Graph()
    x = g.pull("x", "float32", ("N", 3, "H", "W"))
    for name, shape in (("first", (8, 3, 3, 3)), ("second", (4, 6, 3, 3))):
        weight = g.constant(np.zeros(shape, "f"), name)
        x = g.call(aten.relu, g.call(aten.convolution, x, weight, None, [1], [1], [1], 0, [0], 1))
    with pytest.raises(ok.ShapeError) as caught:
        graph.infer(g)
    assert "the 8 on axis 1 comes from axis 0 of constant 'first'" in str(caught.value)
    assert "the 6 on axis 1 comes from axis 1 of constant 'second'" in str(caught.value)


def test_a_mismatch_with_an_earlier_condition_names_its_node():
    inputs = "float[2, K] x, float[3, 5] v, float[4, 5] w"
    message = error_of(inputs, "a = MatMul(x, v) b = MatMul(x, w) y = Add(a, b)")
    assert "the K on axis 1 comes from axis 1 of input 'x', and node 'a' needs K == 3" in message


def test_a_mismatch_in_a_join_leaves_out_the_lengths_that_agree():
    message = error_of("float[N, 3, 5] a, float[N, 4, 6] b", "y = Concat <axis=1> (a, b)")
    assert "the 5 on axis 2 comes from axis 2 of input 'a'" in message
    assert "the N on" not in message


def test_a_reshape_that_cannot_fit_shows_its_operand():
    message = error_of("float[3, 5] x", "t = Concat <axis=0> (two, free) y = Reshape(x, t)")
    assert "'t' holds [2, -1], from node 't' (Concat)." in message


def test_elements_are_followed_whatever_keys_are_masked():
    with ok.exclude_keys("Autograd"):
        report = report_of("float[N] x", "s = Shape(x) t = Reshape(s, one) y = ConstantOfShape(t)")
    assert report.values["y"].dims == ("N",)


def test_writing_to_a_tensor_forgets_its_elements(lib):
    def bumped(x: ok.Tensor) -> ok.Tensor:
        copy = x.clone()
        aten.select(copy, 0, 0).add_(1)
        return copy

    g = graph.Graph()
    node = g.call(lib.op("bumped", bumped), g.constant([1, 2]))
    graph.infer(g)
    assert graph.shape_get(node).contents is None
