"""The shape rules of views and indexing on symbols, held to real calls, and their use in graphs."""

import itertools

import numpy as np
import pytest

import opkit as ok
from opkit import graph
from opkit.core.conditions import ShapeEnv, recording

aten = ok.ops.aten


def integers(x, *shape):
    return aten.zeros(shape, dtype="int64", device=x.device)


# Each gets x of shape (a, b) and y of shape (c, 2). No values are out of range, unless an axis is
# empty.
CALLS = {
    "gather": lambda x, y: aten.gather(x, 1, y.to("int64")),
    "scatter": lambda x, y: aten.scatter(x, 0, y.to("int64"), x),
    "scatter_add": lambda x, y: aten.scatter_add(y, 1, x.to("int64"), y),
    "index_select": lambda x, y: aten.index_select(x, 1, integers(x, y.shape[0])),
    "embedding": lambda x, y: aten.embedding(x, y.to("int64")),
    "index": lambda x, y: aten.index(y, [integers(x, x.shape[0]), integers(x, x.shape[1])]),
    "index_put": lambda x, y: aten.index_put(x, [None, integers(x, 2)], y),
    "index_put by mask": lambda x, y: aten.index_put(x, [y == 0], x.sum()),
    "masked_scatter": lambda x, y: aten.masked_scatter(x, y > 0, y),
    "narrow": lambda x, y: aten.narrow_copy(x, 0, x.shape[1] - 2, y.shape[0]),
    "diagonal": lambda x, y: aten.diagonal(x, -1),
    "unfold": lambda x, y: aten.unfold(x, 0, 2, 2),
    "split": lambda x, y: aten.split(y, 1, 1)[1],
    "split_with_sizes": lambda x, y: aten.split_with_sizes(x, [1, y.shape[0]])[1],
    "unbind": lambda x, y: aten.unbind_copy(y, 1)[0],
    "view_copy": lambda x, y: aten.view_copy(x.t(), [y.shape[0], -1]),
    "select_scatter": lambda x, y: aten.select_scatter(x, y[:, 0], 0, 1),
    "slice_scatter": lambda x, y: aten.slice_scatter(x, y, 0, 1),
    "stack": lambda x, y: aten.stack([x, y], 1),
    "repeat": lambda x, y: aten.repeat(x, [y.shape[0], 2, 1]),
    "flip, roll, tril": lambda x, y: aten.tril(aten.roll(aten.flip(x, [0]), [1], [1]), y.shape[0]),
    "full_like": lambda x, y: aten.full_like(x, y.shape[0]),
}


@pytest.mark.parametrize("name", CALLS)
def test_symbolic_shapes_and_conditions_agree_with_real_calls(name):
    inputs = [ok.empty(s, device="meta").requires_grad_() for s in (("a", "b"), ("c", 2))]
    with recording(ShapeEnv()) as shape_env:
        result = CALLS[name](*inputs)
    with recording(ShapeEnv()) as backward:  # it may require that no symbolic length was broadcast
        grads = () if name == "full_like" else ok.grad(result.sum(), inputs, allow_unused=True)
    for a, b, c in itertools.product(range(4), repeat=3):
        sizes = {"a": a, "b": b, "c": c}
        holds = all(eval(str(condition), dict(sizes)) for condition in shape_env.conditions)
        try:
            real = CALLS[name](aten.zeros([a, b]), aten.zeros([c, 2]))
        except ok.OpkitError as error:
            assert not holds or "It has no elements" in str(error), sizes
        else:
            assert holds, sizes
            assert eval(str(result.shape), dict(sizes)) == real.shape
            known = [each for each in map(str, backward.conditions) if "u" not in each]
            if all(eval(each, dict(sizes)) for each in known):
                for grad, shape in zip(grads, [(a, b), (c, 2)], strict=False):
                    assert grad is None or eval(str(grad.shape), dict(sizes)) == shape


def test_a_symbolic_number_of_results_is_undecided():
    x = ok.empty(("n",), device="meta")
    for call in (lambda: aten.unbind(x), lambda: aten.split(x, 2)):
        with pytest.raises(ok.UndecidedError, match="number of results"):
            call()


@pytest.mark.parametrize(
    ("op", "args", "expected"),
    [
        (aten.split.Tensor, [2, 1], [[[0, 1]], [[2]]]),
        (aten.split_with_sizes_copy.default, [[1, 2], 1], [[[0]], [[1, 2]]]),
        (aten.unbind.int, [1], [[0], [1], [2]]),
    ],
)
def test_a_list_of_results_in_a_graph(op, args, expected):
    g = graph.Graph()
    node = g.add("aten", op, [g.pull("x", "int64", ("n", 3)), *args], outputs=len(expected))
    for place, value in enumerate(node.outputs):
        g.push(f"y{place}", value)
    graph.infer(g)
    shapes = [graph.shape_get(value).dims for value in node.outputs]
    assert shapes == [("n", *np.shape(piece)[1:]) for piece in expected]
    assert [y.tolist() for y in graph.run(g, {"x": np.array([[0, 1, 2]])})] == expected


def test_each_length_that_depends_on_data_gets_its_own_symbol():
    g = graph.Graph()
    x, mask = g.pull("x", "int64", ("u0",)), g.pull("mask", "bool", ("u0",))
    nodes = [
        g.call(aten.nonzero.default, x),
        g.call(aten.masked_select.default, x, mask),
        g.call(aten.index.Tensor, x, [mask]),
        g.call(aten.repeat_interleave.Tensor, x),
    ]
    for place, node in enumerate(nodes):
        g.push(f"y{place}", node)
    graph.infer(g)
    assert [graph.shape_get(node).dims[0].name for node in nodes] == ["u1", "u2", "u3", "u4"]
    found = graph.run(g, {"x": np.array([2, 0]), "mask": np.array([False, True])})
    assert [y.tolist() for y in found] == [[[0]], [0], [0], [0, 0]]
