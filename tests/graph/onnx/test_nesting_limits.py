"""Functions and subgraphs whose work multiplies at every level."""

import numpy as np
import pytest
from onnx_models import parse

import opkit as ok
from opkit import graph

HEADER = '<domain: "my", opset_import: ["": 13, "my": 1]>'
LONGER = "p = Constant <value_ints = [0, 1]> () y = Pad(x, p)"


def doubling(depth, leaf="y = Neg(x)", twice="t = F(x) y = F(t)"):
    bodies = [leaf, *(twice.replace("F", f"my.f{level}") for level in range(depth))]
    functions = "".join(f"{HEADER} f{i} (x) => (y) {{ {body} }}" for i, body in enumerate(bodies))
    return graph.from_onnx(parse(f"g (float[N] x) => (y) {{ y = my.f{depth}(x) }} {functions}"))


def nested(depth, wrapper):
    body = "r0 = Relu(x)"
    for level in range(depth):
        body = wrapper.replace("@", str(level)).replace("$", str(level + 1)).replace("BODY", body)
    text = f"g (float[N, 3] x, bool c, int64 m) => (y) {{ {body} y = Relu(r{depth}) }}"
    return graph.infer(graph.from_onnx(parse(text)))


IN_BRANCHES = """c = Constant <value = bool {1}> ()
    y = If(c) <then_branch = a () => (u) { t = F(x) u = F(t) }, else_branch = b () => (x) {}>"""
LOOP = """r$ = Loop(m, c, x) <body = b (int64 i@, bool c@, v@) => (d@, w@) {
    d@ = Identity(c@) BODY w@ = Add(v@, r@) }>"""
FAILING_ELSE = """r$ = If(c) <then_branch = t () => (r@) { BODY },
    else_branch = e () => (e@) { k@ = Constant <value_ints = [1]> () e@ = Squeeze(x, k@) }>"""


@pytest.mark.parametrize("twice", ["t = F(x) y = F(t)", IN_BRANCHES], ids=["plain", "branches"])
def test_a_call_that_expands_too_far_is_refused(twice):
    g = doubling(20, twice=twice)
    assert "expands into more than 5,000 calls" in graph.infer(g).why("y")[0].why
    for use in (graph.compile, lambda g: graph.run(g, {"x": np.ones(2, "f")})):
        with pytest.raises(ok.UnsupportedError, match="more than 5,000 calls"):
            use(g)


def test_calls_that_are_alike_are_inferred_once():
    assert str(graph.infer(doubling(11)).values["y"]) == "float32[N]"


def test_calls_that_differ_are_inferred_up_to_the_limit():
    assert str(graph.infer(doubling(5, LONGER)).values["y"]) == "float32[N + 32]"
    assert "more than 200 times" in graph.infer(doubling(11, LONGER)).why("y")[0].why


def test_calls_that_are_alike_keep_their_own_random_lengths():
    leaf = "r = RandomUniformLike(x) k = Round(r) y = NonZero(k)"
    g = doubling(1, leaf, "a = F(x) b = F(x) y = Concat <axis = 1> (a, b)")
    assert str(graph.infer(g).values["y"]) == "int64[1, u0 + u1]"


def test_a_function_that_calls_itself_twice_is_named_for_that():
    with pytest.raises(ok.GraphError, match="calls itself"):
        doubling(0, "t = my.f0(x) y = my.f0(t)")


@pytest.mark.parametrize("wrapper", [LOOP, FAILING_ELSE], ids=["loops", "branches"])
def test_subgraphs_within_subgraphs(wrapper):
    assert nested(3, wrapper).values["y"].dims[1] == 3
    assert "more than 200 times" in nested(20, wrapper).why("y")[0].why


def test_a_graph_that_doubles_as_it_is_passed_on():
    both = "y = If(c) <then_branch: graph = @g, else_branch: graph = @g>"
    twice = f"t () => (y) {{ c = Constant <value = bool {{1}}> () {both} }}"
    bodies = ["y = Neg(x)", *(f"y = my.f{level} <g = {twice}> (x)" for level in range(30))]
    functions = "".join(f"{HEADER} f{i} <g> (x) => (y) {{ {b} }}" for i, b in enumerate(bodies))
    call = "y = my.f30 <g = t () => (k) { k = Constant <value_int = 1> () }> (x)"
    with pytest.raises(ok.GraphError, match="more than 2,000 nodes"):
        graph.from_onnx(parse(f"g (float[N] x) => (y) {{ {call} }} {functions}"))
