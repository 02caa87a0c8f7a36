"""Capturing a function's calls as a graph."""

import numpy as np
import pytest

import opkit as ok
from opkit import graph


def random(*shape):
    return ok.tensor(np.random.default_rng(sum(shape)).standard_normal(shape), "float32")


def ops_of(g):
    return [node.op_name for node in g.nodes if node.dialect == "aten"]


def test_the_graph_computes_what_the_function_does_on_other_inputs():
    weight = random(3, 4).requires_grad_()

    def layer(x, bias):
        hidden = (x @ weight + bias).relu()
        return hidden.t().reshape(-1), hidden.sum() * 2 + ok.ops.aten.ones([])

    g = graph.capture(layer, {"x": random(2, 3), "bias": random(4)})
    assert ops_of(g)[:3] == ["aten::mm", "aten::add.Tensor", "aten::relu"]
    assert not graph.infer(g).unknowns
    x, bias = random(2, 3) * 3, random(4) + 1
    for found, wanted in zip(graph.run(g, {"x": x, "bias": bias}), layer(x, bias), strict=True):
        np.testing.assert_array_equal(found.numpy(), wanted.detach().numpy(), strict=True)


def test_meta_examples_capture_without_computing():
    g = graph.capture(lambda x: x.exp().sum(), {"x": ok.empty((3,), device="meta")})
    assert graph.run(g, {"x": [0.0, 0.0, 0.0]})[0].item() == 3


def test_one_example_for_two_inputs_still_makes_two():
    same = ok.tensor([1.0])
    g = graph.capture(lambda a, b: a - b, {"a": same, "b": same})
    assert graph.run(g, {"a": [5.0], "b": [3.0]})[0].tolist() == [2]


def test_in_place_calls_become_functional_and_keep_the_dtype():
    def accumulate(x):
        total = x * 2
        total += ok.tensor([0.5], "float64")
        return total

    g = graph.capture(accumulate, {"x": ok.tensor([1.0])})
    (found,) = graph.run(g, {"x": [3.0]})
    assert (found.tolist(), found.dtype) == ([6.5], np.float32)


def test_writes_that_a_graph_cannot_express_are_refused():
    def through_a_view(x):
        y = x * 2
        y[0] += 1
        return y

    with pytest.raises(ok.GraphError, match="another view"):
        graph.capture(through_a_view, {"x": random(2)})
    with pytest.raises(ok.GraphError, match="writes to an argument"):
        graph.capture(lambda x: ok.ops.aten.exp(x, out=ok.empty(2)), {"x": random(2)})
    with pytest.raises(ok.ArgumentError, match="must return tensors"):
        graph.capture(lambda x: None, {"x": random(2)})
