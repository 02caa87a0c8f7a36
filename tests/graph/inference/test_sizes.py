"""`graph.at`, and the names that `Graph.call` gives."""

import operator

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import opkit as ok
from opkit import graph, kernels

aten = ok.ops.aten
A, B = ok.empty(("A", "B"), device="meta").shape
STEPS = [operator.add, operator.sub, operator.mul, kernels.minimum, kernels.maximum]
STEPS += [lambda a, b: a // 3 - b, lambda a, b: a - b // 2, lambda a, b: -(a // 2) - b % 4]
STEPS += [lambda a, b: kernels.select(a > b, a, 2 * b)]
trees = st.recursive(
    st.sampled_from(["A", "B", -3, 1, 5]),
    lambda inner: st.tuples(st.sampled_from(STEPS), inner, inner),
    max_leaves=5,
)


def computed(tree, **sizes):
    if isinstance(tree, tuple):
        return tree[0](*(computed(part, **sizes) for part in tree[1:]))
    return sizes.get(tree, tree)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(trees, st.integers(0, 9), st.integers(0, 9))
def test_an_expression_and_its_text_give_what_the_numbers_do(tree, a, b):
    length, wanted = computed(tree, A=A, B=B), computed(tree, A=a, B=b)
    assume(not isinstance(length, int))
    assert graph.at([length, str(length)], A=a, B=b) == (wanted, wanted)
    condition = (length >= 2) & (B != 1) | (A == 4)
    truth = (wanted >= 2 and b != 1) or a == 4
    assert graph.at([condition, str(condition)], A=a, B=b) == (truth, truth)


def test_a_quotient_has_brackets_only_where_it_needs_them():
    found = [(A + 1) // 2 - 1, B - A // 2, -(A // 2), 3 * (A // 2)]
    assert list(map(str, found)) == ["(A + 1) // 2 - 1", "B - A // 2", "-(A // 2)", "3*(A // 2)"]


def test_it_takes_all_that_a_report_holds():
    g = graph.Graph()
    x, y = g.pull("x", "float32", ("min", 2)), g.pull("y", "float32", ("item", 2))
    g.push("z", g.call(aten.add, x, g.call(aten.slice, y, 0, 0, 3), name="sum"))
    report, sizes = graph.infer(g), {"min": 1, "item": np.int64(7), "spare": 0}
    assert graph.at(report.values["sum"], **sizes) == (3, 2)
    assert graph.at(report.to_dict()["values"]["sum"]["shape"], **sizes) == (3, 2)
    assert graph.at(report.conditions, **sizes) == (True,)
    assert graph.at(report.conditions[0], min=2, item=7) is False


@pytest.mark.parametrize(
    ("item", "sizes", "kind", "complaint"),
    [
        (A + B, {"A": 1, "b": 2}, ok.ArgumentError, "size for 'B'.*Did you mean 'b'"),
        ("A + B", {"A": 1}, ok.ArgumentError, "size for 'B'"),
        (A, {"A": 1.0}, ok.ArgumentError, "must be an int"),
        (A, {"A": -1}, ok.InvalidValueError, "negative"),
        (A // B, {"A": 1, "B": 0}, ok.ZeroDivisorError, "divides by 0"),
        (graph.TensorShape((None, 2)), {}, ok.UndecidedError, "unknown"),
        (graph.TensorShape(None), {}, ok.UndecidedError, "unknown"),
        (1.5, {}, ok.ArgumentError, "found float"),
        *[
            (text, {"A": 2}, ok.InvalidValueError, "not a length")
            for text in ("", "A +", "A / 2", "A.real", "print(A)", "min()", "'a'")
        ],
    ],
)
def test_what_has_no_value_is_refused(item, sizes, kind, complaint):
    with pytest.raises(kind, match=complaint):
        graph.at(item, **sizes)


def test_a_call_can_name_its_values():
    g = graph.Graph()
    x = g.pull("x", "float32", (4,))
    assert g.call(aten.exp, x, name="grown") is g["grown"].node
    assert g.call(aten.max, x, 0, name="top") == (g["top.0"], g["top.1"])
    with pytest.raises(ok.GraphError, match="'grown' already"):
        g.call(aten.exp, x, name="grown")
    with pytest.raises(ok.ArgumentError, match="a name must be"):
        g.call(aten.max, x, 0, name=3)
    assert len(g.nodes) == 3


def test_an_operators_own_argument_called_name_is_passed_on():
    with ok.Library("demo") as lib:
        op = lib.op("pick(Tensor x, str name) -> Tensor", lambda x, name: getattr(aten, name)(x))
        for target in (op, ok.ops.demo.pick):
            g = graph.Graph()
            g.push("y", g.call(target, g.pull("x", "float32", (1,)), name="neg"))
            assert graph.run(g, {"x": [2.0]})[0].tolist() == [-2]
