"""A fallback node is a decision with a reason. No other exception becomes one."""

import numpy as np
import pytest

import opkit as ok
from opkit import graph, kernels
from opkit.graph.compiler import tracer

aten = ok.ops.aten
FEED = {"x": np.array([1, 2], np.float32)}


def negated(op):
    g = graph.Graph()
    g.push("y", g.call(aten.neg, g.call(op, g.pull("x", "float32", [2]), name="first")))
    return g


def test_a_fault_in_the_compiler_is_not_hidden(monkeypatch):
    monkeypatch.setattr(tracer, "results_of", lambda *_: {}["a bug"])
    with pytest.raises(KeyError, match="a bug"):
        graph.compile(negated(aten.abs))(FEED)


@pytest.mark.parametrize(
    "read", [lambda x: x.tolist()[1], lambda x: float(x.storage.numpy("float32")[1])]
)
def test_a_composite_that_reads_its_input_falls_back(lib, read):
    kernels.composite(lib, "scaled(Tensor x) -> Tensor")(lambda x: x * read(x))
    compiled = graph.compile(negated(ok.find_op(f"{lib.namespace}::scaled")))
    assert compiled(FEED)[0].tolist() == [-2, -4]
    assert compiled.program(FEED).kept["first"].startswith("it reads elements")


def test_a_meta_kernel_may_refuse_in_its_own_way(lib):
    def refuse(x):
        raise NotImplementedError("CPU only")

    op = lib.define("doubled(Tensor x) -> Tensor")
    lib.impl("doubled", lambda x: x * 2, "CPU")
    lib.impl("doubled", refuse, "Meta")
    compiled = graph.compile(negated(op))
    assert compiled(FEED)[0].tolist() == [-2, -4]
    assert "NotImplementedError('CPU only')" in compiled.program(FEED).kept["first"]


def test_an_exception_of_a_users_composite_is_that_of_run(lib):
    kernels.composite(lib, "broken(Tensor x) -> Tensor")(lambda x: [x][1])
    g = negated(ok.find_op(f"{lib.namespace}::broken"))
    for call in (lambda feed: graph.run(g, feed), graph.compile(g)):
        with pytest.raises(IndexError, match="list index out of range"):
            call(FEED)


def test_a_check_fails_before_the_arithmetic_that_it_protects():
    g = graph.Graph()
    length = g.add("aten", "sym_size", [g.pull("x", "float32", ["n"]), 0])
    g.add("aten", "assert", [g.add("aten", "sym_gt", [length, 0])], attributes={"message": "empty"})
    g.push("y", g.add("aten", "sym_floordiv", [6, length]))
    compiled = graph.compile(g)
    assert compiled(FEED)[0].item() == 3
    with pytest.raises(ValueError, match="empty"):
        compiled({"x": np.zeros(0, np.float32)})
