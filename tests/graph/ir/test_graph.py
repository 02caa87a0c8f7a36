"""Building, inferring and running graphs of aten calls."""

import weakref

import numpy as np
import pytest

import opkit as ok
from opkit import graph

aten = ok.ops.aten
ONES = np.ones((2, 4), np.float32)


@pytest.fixture
def g():
    return graph.Graph()


def test_a_named_length_passes_through(g):
    push = g.push("y", g.call(aten.isinf.default, g.pull("x", "float32", ("batch", 4))))
    report = graph.infer(g)
    assert graph.shape_get(push).dims == ("batch", 4)
    assert report.to_dict()["values"]["isinf"] == {"dtype": "bool", "shape": ["batch", 4]}
    assert graph.run(g, {"x": ONES})[0].tolist() == [[False] * 4] * 2


def test_lists_keywords_numbers_and_constants_are_arguments(g):
    x = g.pull("x", "float32", (None, 4))
    weight = np.eye(4, dtype=np.float32)
    joined = g.call(aten.cat, [x, g.call(aten.mm, x, weight)], dim=0)
    push = g.push("y", g.call(aten.add, joined, other=2, alpha=3))
    weight[:] = 0  # the graph has its own copy
    graph.infer(g)
    assert repr(graph.shape_get(push)) == "float32[2*x_0, 4]"
    assert graph.run(g, {"x": ONES})[0].tolist() == [[7] * 4] * 4


def test_an_operator_that_returns_a_list_gives_a_tuple(g):
    x = g.pull("x", "float32", ("n", 4))
    left, right = g.call(aten.split_copy, g.call(aten.neg, x), 3, 1)
    assert not graph.shape_known(x)
    g.push("y", right)
    graph.infer(g)
    assert graph.shape_get(left).dims == ("n", 3)
    assert graph.run(g, {"x": ONES})[0].tolist() == [[-1], [-1]]
    with pytest.raises(ok.UndecidedError, match="outputs=n"):
        g.call(aten.unbind_copy, x)


def test_a_factory_needs_no_input_and_no_memory_to_infer(g):
    huge = g.call(aten.zeros, [2**20, 2**20])
    g.push("y", g.call(aten.ones, [2], dtype="int8"))
    graph.infer(g)
    assert graph.shape_get(huge).dims == (2**20, 2**20)
    assert graph.run(g, {})[0].tolist() == [1, 1]
    assert graph.run(g, {}, device="meta")[0].device == "meta"


def test_infer_replaces_stale_shapes_and_visits_dead_nodes(g):
    x = g.pull("x", "float32", (2, 4))
    dead = g.call(aten.t, x)
    g.push("y", x)
    x.outputs[0].shape = graph.TensorShape((9,))
    graph.infer(g)
    assert graph.shape_get(dead).dims == (4, 2)


def test_conditions_come_with_their_node(g):
    g.call(aten.mm, g.pull("a", "float32", (2, "k")), g.pull("b", "float32", (4, 3)))
    assert graph.infer(g).conditions == [("k == 4", "mm")]


def test_a_mismatch_names_the_node_and_both_shapes(g):
    g.call(aten.add, g.pull("a", "float32", (2, 3)), g.pull("b", "float32", (4,)))
    with pytest.raises(ok.ShapeError, match=r"node 'add'.*\(2, 3\) and \(4,\)"):
        graph.infer(g)


def test_only_the_first_node_to_lose_a_shape_is_reported(g, lib):
    op = lib.define("mystery(Tensor x) -> Tensor")
    lib.impl("mystery", lambda x: x + 1, "CPU")
    x = g.pull("x", "float32", (2, 4))
    g.push("lost", g.call(aten.neg, g.call(op, x)))
    g.push("kept", g.call(aten.exp, x))
    report = graph.infer(g)
    assert [node for node, why in report.unknowns if "Meta" in why] == ["mystery"]
    assert [graph.shape_known(push) for push in g.pushes] == [False, True]
    assert graph.run(g, {"x": ONES})[0].tolist() == [[-2] * 4] * 2


def test_a_catch_all_kernel_that_reads_its_data_is_unknown(g, lib):
    op = lib.op("count(Tensor x) -> Tensor", lambda x: ok.empty(int(x.numpy().sum())))
    g.call(op, g.pull("x", "int64", (2,)))
    assert [node for node, why in graph.infer(g).unknowns if "no data" in why] == ["count"]


def test_a_bad_call_is_refused_and_leaves_the_graph_as_it_was(g):
    x, foreign = g.pull("x", "float32", (2,)), graph.Graph().pull("x", "float32", (2,))
    push = g.push("y", x)
    for error, message, action in [
        (ok.ArgumentError, "'dim0'", lambda: g.call(aten.transpose, x, "a", 1)),
        (ok.GraphError, "never change", lambda: g.call(aten.add_, x, x)),
        (ok.GraphError, "another graph", lambda: g.call(aten.add, ok.tensor(1), foreign)),
        (ok.GraphError, "a push", lambda: g.call(aten.exp, push)),
        (ok.GraphError, "named 'x' already", lambda: g.pull("x", "float32", ())),
        (ok.ShapeError, "negative", lambda: g.pull("z", "float32", (-1,))),
        (ok.ArgumentError, "a node or a value", lambda: g.push("z", ONES)),
        (ok.GraphError, "Did you mean 'x'", lambda: g["X"]),
    ]:
        with pytest.raises(error, match=message):
            action()
    assert g.nodes == [x, push]


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ({"a": ONES}, ok.ArgumentError, "'b' is missing"),
        ({"a": ONES, "b": ONES, "c": ONES}, ok.ArgumentError, "no input 'c'"),
        ([ONES, ONES], ok.ArgumentError, "must be a dict"),
        ({"a": ONES, "b": np.ones((2, 4))}, ok.DTypeError, "'b'.*float32, found float64"),
        ({"a": ONES, "b": ONES[0]}, ok.ShapeError, r"'b'.*found shape \(4,\)"),
        ({"a": ONES, "b": ONES[:, :1]}, ok.ShapeError, r"float32\[n, 4\]"),
        ({"a": ONES, "b": ONES[:1]}, ok.ShapeError, "n is 2 in 'a'"),
    ],
)
def test_inputs_are_checked(g, inputs, error, message):
    g.push("y", g.call(aten.add, *(g.pull(name, "float32", ("n", 4)) for name in "ab")))
    with pytest.raises(error, match=message):
        graph.run(g, inputs)


def test_any_strides_run_even_through_a_view(g):
    g.push("y", g.call(aten.view, g.pull("x", "int64", (3, 2)), [6]))
    array = np.arange(6).reshape(2, 3).T[::-1]
    for given in (array, array.astype(">i8"), ok.from_numpy(array), array.tolist()):
        assert graph.run(g, {"x": given})[0].tolist() == array.ravel().tolist()


def test_outputs_share_memory_with_nothing(g):
    x = g.pull("x", "float32", (2, 4))
    twice = g.call(aten.neg, x)
    for place, value in enumerate([g.call(aten.t, x), g.constant([1.0]), twice, twice]):
        g.push(f"y{place}", value)
    array = ONES.copy()
    for _ in range(2):
        for output, first in zip(graph.run(g, {"x": array}), [1, 1, -1, -1], strict=True):
            assert output.numpy().flat[0] == first
            output.fill_(9)


def test_a_value_is_freed_after_its_last_use(g, lib):
    made, alive = [], []

    def step(x: ok.Tensor) -> ok.Tensor:
        alive.append(sum(reference() is not None for reference in made))
        result = x + 1
        made.append(weakref.ref(result))
        return result

    node, op = g.pull("x", "float32", (2, 4)), lib.op("step", step)
    for _ in range(5):
        node = g.call(op, node)
    g.push("y", node)
    graph.run(g, {"x": ONES})
    assert alive == [0, 1, 1, 1, 1]
