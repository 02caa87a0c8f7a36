"""What ExecuTorch asks of `exp` and `isinf`, on both kernel libraries."""

import math
from math import inf, nan

import numpy as np
import pytest
from awkward_inputs import edge_values

import opkit as ok
from opkit.core import dtypes
from opkit.core.dtypes import FLOATS, INTEGERS, NUMBERS, REAL
from opkit.testing import (
    TensorFactory,
    assert_close,
    assert_equal,
    expect_failure,
    supported_features,
)

pytestmark = pytest.mark.usefixtures("library")
aten = ok.ops.aten
tf, tf_bool = TensorFactory("float"), TensorFactory("bool")


def logs(*values):
    return [math.log(value) for value in values]


@pytest.mark.parametrize("target", ["float", "double"])
@pytest.mark.parametrize("source", ["float", "double"])
def test_exp_undoes_log(source, target):
    tf_out = TensorFactory(target)
    out = tf_out.zeros((2, 2))
    assert aten.exp.out(TensorFactory(source).make((2, 2), logs(1, 2, 4, 8)), out=out) is out
    assert_close(out, tf_out.make((2, 2), [1, 2, 4, 8]))


def test_exp_of_bool():
    out = aten.exp.out(tf_bool.make((1, 2), [True, False]), out=tf.zeros((1, 2)))
    assert_close(out, tf.make((1, 2), [2.718282, 1]))


def test_exp_of_half():
    half = TensorFactory("half")
    out = aten.exp.out(half.make((1, 2), [-2.5, -3.0]), out=half.zeros((1, 2)))
    assert_close(out, half.make((1, 2), [0.082085, 0.049787]))


def test_exp_refuses_a_mismatched_shape():
    supported_features().require("output_resize", False)
    out = tf.ones((2, 2))
    with expect_failure("InvalidArgument", match="'out' must have shape (4,), found (2, 2)"):
        aten.exp.out(TensorFactory("int").ones((4,)), out=out)
    assert_equal(out, tf.ones((2, 2)))


@pytest.mark.parametrize("target", [dtypes.bool_, *INTEGERS], ids=str)
def test_exp_refuses_an_out_that_is_not_floating(target):
    out = TensorFactory(target).zeros((2, 5))
    for source in REAL:
        with expect_failure("InvalidArgument", match=f"found {target}"):
            aten.exp.out(TensorFactory(source).ones((2, 5)), out=out)
    assert not out.numpy().any()


def test_exp_resizes_a_bound_out():
    values = [1, 2, 4, 8, 3, 6, 7, 5]
    out = tf.zeros((8, 1), dynamism="bound")
    aten.exp.out(tf.make((4, 2), logs(*values)), out=out)
    assert_close(out, tf.make((4, 2), values))


@pytest.mark.parametrize("target", FLOATS, ids=str)
@pytest.mark.parametrize("source", REAL, ids=str)
def test_exp_from_every_dtype_into_every_float(source, target, library):
    x = edge_values(source)
    result = source if source in FLOATS else dtypes.float32
    with ok.trace() as calls:
        out = aten.exp.out(x, out=TensorFactory(target).zeros_like(x))
    assert library in repr(calls)
    with np.errstate(all="ignore"):
        truth = dtypes.cast(np.exp(x.numpy().astype(np.float64)), result)
        expected, rounded = dtypes.cast(truth, target), dtypes.cast(x.exp().numpy(), target)
    assert_close(out, expected, rtol=3e-16 if result == dtypes.float64 else 1.2e-7, atol=0)
    assert_equal(out, rounded)


def test_the_input_picks_the_precision():
    out = TensorFactory("double").zeros(())
    assert aten.exp.out(ok.tensor(1), out=out).item() == float(np.float32(math.e))
    assert aten.exp.out(ok.tensor(1, "half"), out=out).item() == float(np.float16(math.e))
    assert aten.exp.out(ok.tensor(1, "double"), out=out).item() == pytest.approx(math.e, 3e-16, 0)


@pytest.mark.parametrize(
    ("dtype", "data", "expected"),
    [
        ("float", [-1, 0, 1, nan, inf], [0, 0, 0, 0, 1]),
        ("half", [-1, 0, 1, nan, inf], [0, 0, 0, 0, 1]),
        ("byte", [1, 2, 3, 4, 5], [0] * 5),
        ("bool", [True, False, True, True, False], [0] * 5),
    ],
)
def test_isinf(dtype, data, expected):
    out = tf_bool.zeros((1, 5))
    assert aten.isinf.out(TensorFactory(dtype).make((1, 5), data), out=out) is out
    assert_equal(out, tf_bool.make((1, 5), expected))


@pytest.mark.parametrize("source", REAL, ids=str)
def test_isinf_of_every_dtype_into_bool_alone(source):
    x = edge_values(source)
    expected = ok.tensor([math.isinf(value) for value in x.tolist()])
    assert_equal(aten.isinf.out(x, out=tf_bool.ones_like(x)), expected)
    assert_equal(aten.isinf(x), expected)
    for target in NUMBERS:
        with expect_failure("InvalidArgument", match="'out' must be bool"):
            aten.isinf.out(x, out=TensorFactory(target).zeros_like(x))


@pytest.mark.parametrize(("name", "dtype"), [("exp", "float"), ("isinf", "bool")])
@pytest.mark.parametrize(
    ("dynamism", "first", "steps"),
    [
        ("static", (2, 2), {(2, 2): True, (4, 1): False, (4,): False, (0, 2): False}),
        ("bound", (8, 1), {(4, 2): True, (1, 1): True, (2, 4): True, (3, 3): False, (8,): False}),
        ("bound", (2, 2), {(0, 9): True, (4, 1): True, (): False}),
        ("unbound", (8, 1), {(3, 3): True, (8,): True, (): True, (0,): True, (5, 6, 7): True}),
    ],
)
def test_resizing(name, dtype, dynamism, first, steps):
    op, out = getattr(aten, name), TensorFactory(dtype).zeros(first, dynamism=dynamism)
    for sizes, fits in steps.items():
        x, before = tf.make(sizes, np.resize([1, inf, -2], sizes)), out.clone()
        if fits:
            assert_equal(op.out(x, out=out), op(x), check_strides=True)
        else:
            with expect_failure("InvalidArgument", match=dynamism):
                op.out(x, out=out)
            assert_equal(out, before)
