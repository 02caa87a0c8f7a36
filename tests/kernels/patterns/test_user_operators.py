"""Operators of a user's own, defined with the patterns."""

import numpy as np
import pytest

import opkit as ok
from opkit import kernels
from opkit.kernels import INT_TO_FLOAT, PROMOTE, general, pointwise, reduction, same, view
from opkit.testing import assert_equal, expect_failure

demo = ok.ops.demo
t = ok.tensor


def test_one_definition_gives_every_overload(lib, library):
    schema = "axpy(Tensor x, Tensor y, float a=2.) -> Tensor"
    pointwise(lib, schema, INT_TO_FLOAT, lambda x, y, a: a * x + y, "a * x + y")
    x, y = t([1.0, 2.0]), t([[10], [20]])
    expected = t([[12.0, 14.0], [22.0, 24.0]])
    assert_equal(demo.axpy(x, y), expected)
    assert_equal(demo.axpy.out(x, y, out=ok.empty(0)), expected)
    assert_equal(demo.axpy(x.to("meta"), y.to("meta")), expected.to("meta"))
    assert demo.axpy_(x, 1, 3.0) is x
    assert x.tolist() == [4, 7]
    assert ok.explain(demo.axpy, x, y).library == library


def test_auto_compiles_only_where_it_pays():
    assert ok.explain(ok.ops.aten.exp, ok.empty(32767)).library == "portable"
    assert ok.explain(ok.ops.aten.exp, ok.empty(32768)).library == "optimized"
    with expect_failure(match="must be one of"), ok.kernel_library("fast"):
        pass


def test_a_rule_sees_each_new_value_of_an_option(lib):
    def check(limit):
        if limit < 0:
            raise ok.InvalidValueError("'limit' is negative.")

    def rule(lift):
        return INT_TO_FLOAT if lift else PROMOTE

    schema = "f(Tensor x, bool lift, Scalar limit=0) -> Tensor"
    pointwise(lib, schema, rule, lambda x, lift, limit: x, check=check)
    assert [demo.f(t([1]), lift).dtype for lift in (False, True)] == [np.int64, np.float32]
    with expect_failure(match="demo::f: 'limit' is negative"):
        demo.f(t([1]), True, -1)


def test_a_kernel_that_returns_its_input_does_not_alias_it(lib):
    pointwise(lib, "f(Tensor x) -> Tensor", PROMOTE, lambda x: x)
    x = t([1.0])
    demo.f(x).fill_(2)
    assert x.tolist() == [1]


def test_a_kernel_that_breaks_its_shape_rule_is_caught(lib):
    pointwise(lib, "f(Tensor x) -> Tensor", PROMOTE, lambda x: x[1:])
    general(lib, "g(Tensor x) -> Tensor", PROMOTE, lambda x: x.lens)(lambda x: x[1:])
    out = t([7])
    for op in (demo.f, demo.g):
        for options in ({}, {"out": out}):
            with expect_failure(match="its kernel gave shape"):
                op(t([1, 2, 3]), **options)
    assert out.tolist() == [7]


def test_several_results(lib):
    @general(
        lib, "swap(Tensor a, Tensor b) -> (Tensor, Tensor)", same(), lambda a, b: (b.lens, a.lens)
    )
    def swap(a, b):
        return b, a

    a, b = t([1, 2]), t([3, 4])
    demo.swap.out(a, b, out0=a, out1=b)
    assert (a.tolist(), b.tolist()) == ([3, 4], [1, 2])
    with expect_failure(match="share memory"):
        demo.swap.out(a, b, out0=a, out1=a)


def test_a_reduction_and_a_view(lib):
    schema = "least(Tensor self, int[1] dim=[], bool keepdim=False) -> Tensor"
    reduction(lib, schema, same(), np.min, needs_elements=True)
    view(lib, "every(Tensor(a) x, int n) -> Tensor(a)")(lambda x, n: ((2,), (n * x.strides[0],)))
    assert demo.least(t([[3, 1], [2, 5]]), 1, True).tolist() == [[1], [2]]
    assert demo.every(t([1, 2, 3]), 2).tolist() == [1, 3]
    with expect_failure(match="the storage has 3"):
        demo.every(t([1, 2, 3]), 3)


@pytest.mark.parametrize(
    ("schema", "options", "message"),
    [
        ("f(Tensor(a!) x) -> Tensor(a!)", {}, "functional schema"),
        ("f(Tensor x) -> (Tensor, Tensor)", {}, "one Tensor"),
        ("f(Tensor x) -> Tensor", {"grad": {"y": lambda grad: grad}}, "no argument 'y'"),
        ("f(Tensor x) -> Tensor", {"check": lambda reslt: None}, "Did you mean 'result'"),
        (
            "f(Tensor x) -> Tensor",
            {"out": "f(Tensor x, *, Tensor(a!) out) -> Tensor(a!)"},
            "demo::f",
        ),
    ],
)
def test_a_bad_definition_registers_nothing(lib, schema, options, message):
    with expect_failure(match=message):
        pointwise(lib, schema, PROMOTE, np.negative, **options)
    assert ok.find_op("demo::f") is None


def test_generated_source_shows_how_each_operand_is_read():
    source = kernels.generated_source(ok.ops.aten.mul, ok.empty((4, 8))[:, ::2], 2.0)
    assert "return self * other;" in source
    assert all(f"ok::{access}<" in source for access in ("Strided", "Repeated", "Dense"))
    with expect_failure("NotSupported"):
        kernels.generated_source(ok.ops.aten.clone, t([1]))
