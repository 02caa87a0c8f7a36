"""Data propagation goes by an operator's tags, whatever its name or namespace."""

import opkit as ok
from opkit import graph, kernels

aten = ok.ops.aten


def inferred(op, *constants):
    g = graph.Graph()
    y = g.push("y", g.call(op, *map(g.constant, constants)))
    graph.infer(g)
    return graph.shape_get(y)


def test_a_users_pure_operator_propagates_whatever_it_is_called(lib):
    schema = "random_looking(Tensor self) -> Tensor"
    op = kernels.pointwise(lib, schema, kernels.same(), lambda x: x * 3, "self * 3")
    assert inferred(op, [1, 2]).contents == (3, 6)


def test_an_operator_that_is_not_known_to_be_pure_is_not_run(lib):
    calls = []
    op = kernels.pointwise(lib, "neg(Tensor self) -> Tensor", kernels.same(), calls.append)
    assert inferred(op, [1, 2]).contents is None and not calls


def test_a_shape_that_depends_on_known_data_is_a_number():
    shape = inferred(aten.repeat_interleave.Tensor, [2, 0, 1])
    assert (shape.dims, shape.contents) == ((3,), (0, 0, 2))
