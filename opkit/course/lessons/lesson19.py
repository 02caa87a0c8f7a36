"""Graphs, dialects and shape rules."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import opkit as ok
from opkit import graph
from opkit.course.checking import Attempt
from opkit.course.exercises import exercise
from opkit.kernels import require, require_equal

# For each node after the pull "x", its inputs; then the values that are pushed.
Wiring = tuple[dict[str, str], str]


def _wired(wiring: Wiring) -> graph.Graph:
    g = graph.Graph()
    g.pull("x", "float32", (2,))
    for name, inputs in wiring[0].items():
        op = "Tanh" if len(inputs) == 1 else "EltwiseAdd"
        g.add("canonical", op, [g[each] for each in inputs], outputs=[name])
    for name in wiring[1]:
        g.push(f"{name}_out", g[name])
    return g


def _wirings(rng: np.random.Generator) -> Iterator[Wiring]:
    for count in (3, 4, 5, 6, 7) * 3:
        names = "x" + "abcdefg"[:count]
        nodes = {
            name: "".join(rng.choice(list(names[:place]), rng.integers(1, 3)))
            for place, name in enumerate(names[1:], 1)
        }
        yield nodes, "".join(rng.choice(list(names[1:]), rng.integers(1, 4), replace=False))


def _listing(g: graph.Graph) -> str:
    return "".join(f"\n    {line}" for line in str(g).splitlines())


def _check_visits(attempt: Attempt) -> None:
    cases: list[tuple[Wiring, str]] = [
        (({"a": "x"}, "a"), "A node comes after its inputs, and a push is a node too."),
        (({"a": "x", "b": "x"}, "a"), "A node that feeds no output is never visited."),
        (({"a": "x", "b": "ax"}, "b"), "A node with two users is visited once."),
        (({"a": "x", "b": "x", "c": "ba"}, "c"), "Inputs go from left to right."),
        (({"a": "x", "b": "x"}, "ab"), "The last output goes first."),
    ]
    for wiring, note in cases + [(wiring, "") for wiring in _wirings(attempt.rng)]:
        g = _wired(wiring)
        attempt.case = f"visits(g), where g is{_listing(g)}"
        attempt.expect(attempt.answer(g), visits(_wired(wiring)), note=note)


@exercise(
    "The order of visits",
    _check_visits,
    hints=[
        "Write visit(node): visit the node behind each of node.inputs, then note node.name.",
        "Start from reversed(g.pushes), and return at once from a node that is noted already.",
    ],
)
def visits(g: graph.Graph) -> list[str]:
    order: list[str] = []

    def visit(node: graph.Node) -> None:
        if node.name not in order:
            for value in node.inputs:
                visit(value.node)
            order.append(node.name)

    for push in reversed(g.pushes):
        visit(push)
    return order


def _check_forget(attempt: Attempt) -> None:
    cases: list[tuple[Wiring, str]] = [
        (({"a": "x", "b": "a", "c": "b"}, "c"), "a"),
        (({"a": "x", "b": "x", "c": "ba"}, "c"), "a"),
    ]
    cases += [(each, str(attempt.rng.choice(list(each[0])))) for each in _wirings(attempt.rng)]
    for wiring, name in cases:
        g, model = _wired(wiring), _wired(wiring)
        attempt.case = f"forget(g, g[{name!r}].node), where g is{_listing(g)}"
        for each, function in ((g, attempt.answer), (model, forget)):
            graph.infer(each)
            function(each, each[name].node)
        for node, twin in zip(g.nodes, model.nodes, strict=True):
            if graph.shape_known(twin):
                why = f"{node.name!r} lost its shape, though it does not depend on {name!r}."
                attempt.require(graph.shape_known(node), why)
            else:
                attempt.require(not graph.shape_known(node), f"{node.name!r} keeps a stale shape.")


@exercise(
    "Forget what an edit made stale",
    _check_forget,
    hints=[
        "g.nodes lists every node after its inputs, so one loop over it is enough.",
        "Keep a set of stale nodes. A node joins it if value.node is in it for any of its inputs.",
    ],
)
def forget(g: graph.Graph, edited: graph.Node) -> None:
    stale = {edited}
    for node in g.nodes:
        if node in stale or any(value.node in stale for value in node.inputs):
            stale.add(node)
            graph.shape_erase(node)


def _join(
    attempt: Attempt, shapes: list[tuple[int | str, ...]], axis: int, dtype: str = "float32"
) -> Any:
    attempt.case = f"a Join of {dtype} inputs with shapes {shapes} and axis={axis}"
    g = graph.Graph()
    inputs = [g.pull(f"x{place}", dtype, shape) for place, shape in enumerate(shapes)]
    node = g.add("mine", "Join", inputs, attributes={"axis": axis})
    g.push("y", node)
    graph.apply(graph.builtin_rule().bind("mine", attempt.answer())).to(g)
    attempt.require(graph.shape_known(node), "it gave no shape. Is a `return` missing?")
    return graph.shape_get(node)


def _check_join_rule(attempt: Attempt) -> None:
    rng = attempt.rng
    attempt.case = "JoinRule().recognize"
    attempt.require(attempt.answer().recognize("mine"), "it should accept the dialect 'mine'.")
    attempt.require(not attempt.answer().recognize("aten"), "it should accept no other dialect.")
    for rank, count in [(1, 2), (2, 2), (2, 3), (3, 1), (3, 2), (4, 4)] * 2:
        lens, axis = rng.integers(2, 6, rank).tolist(), int(rng.integers(rank))
        dtype = str(rng.choice(["float32", "int8", "int64"]))
        shapes = [(*lens[:axis], n, *lens[axis + 1 :]) for n in rng.integers(0, 9, count).tolist()]
        found = _join(attempt, shapes, axis, dtype)
        wanted = np.concatenate([np.empty(shape, dtype) for shape in shapes], axis)
        attempt.expect(found.dims, wanted.shape, "the shape")
        attempt.require(found.dtype is not None, "it leaves out the dtype: TensorShape takes both.")
        attempt.expect(found.dtype, wanted.dtype, "the dtype")
    refusals: list[tuple[list[tuple[int | str, ...]], int, str]] = [
        ([(2, 3), (2, 4)], 0, "the lengths on axis 1 differ."),
        ([(2, 3), (2, 3), (5, 3)], 1, "the last input differs on axis 0."),
        ([(2, 3), (2, 3, 1)], 0, "the numbers of axes differ."),
    ]
    for shapes, axis, why in refusals:
        attempt.expect_error(ok.ShapeError, partial(_join, attempt, shapes, axis), why)


@exercise(
    "A rule that checks",
    _check_join_rule,
    hints=[
        "Start from the first input's dims, and fold in the others one at a time.",
        "For each further input, require the same len(dims). Then add its length on the axis, and "
        "call require_equal on every other axis.",
    ],
)
class JoinRule:
    def recognize(self, dialect: str) -> bool:
        return dialect == "mine"

    def infer(self, node: graph.Node) -> graph.TensorShape:
        shapes: Any = [graph.shape_get(value) for value in node.inputs]
        dims = list(shapes[0].dims)
        for other in shapes[1:]:
            require(len(other.dims) == len(dims), f"{shapes[0]} and {other} differ in rank.")
            for axis, length in enumerate(other.dims):
                if axis == node.attributes["axis"]:
                    dims[axis] += length
                else:
                    require_equal(dims[axis], length, f"the lengths on axis {axis}")
        return graph.TensorShape(dims, shapes[0].dtype)


def _check_brighten(attempt: Attempt) -> None:
    rng = attempt.rng
    for source, target in [("NCHW", "NCHW"), ("NHWC", "NHWC"), ("NHWC", "NCHW"), ("CHWN", "NWHC")]:
        image = rng.normal(size=tuple(rng.permutation([2, 3, 4, 5]))).astype(np.float32)
        amounts = rng.normal(size=(image.shape[1],)).astype(np.float32)
        stored = np.einsum(f"NCHW->{source}", image)
        g = graph.Graph()
        x, bias = g.pull("x", "float32", stored.shape), g.pull("bias", "float32", amounts.shape)
        attempt.case = f"brighten(g, x, bias, {source!r}, {target!r}), with x of {stored.shape}"
        result = attempt.answer(g, x, bias, source, target)
        attempt.require(isinstance(result, graph.Node | graph.Value), "it should return a node.")
        domain = g.push("y", result).outputs[0].domain
        attempt.require(domain == "tensor", f"the result is a {domain}: decode it.")
        (found,) = graph.run(g, {"x": stored, "bias": amounts})
        wanted = np.einsum(f"NCHW->{target}", image + amounts[:, None, None])
        attempt.expect(found.numpy(), wanted, "what the graph computes")


@exercise(
    "One function for every layout",
    _check_brighten,
    hints=[
        "It takes four nodes: two that encode, FeatureBiasAdd, and one that decodes.",
        "FeatureEncode and FeatureDecode take attributes={'layout': ...}. BiasEncode needs none.",
    ],
)
def brighten(
    g: graph.Graph, x: graph.Node, bias: graph.Node, source: str, target: str
) -> graph.Node:
    feature = g.add("canonical", "FeatureEncode", [x], attributes={"layout": source})
    amounts = g.add("canonical", "BiasEncode", [bias])
    brighter = g.add("canonical", "FeatureBiasAdd", [feature, amounts])
    return g.add("canonical", "FeatureDecode", [brighter], attributes={"layout": target})
