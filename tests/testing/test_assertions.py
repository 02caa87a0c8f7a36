import itertools
import subprocess
import sys
from math import inf, nan
from unittest import SkipTest

import numpy as np
import pytest

import opkit as ok
from opkit.testing import (
    TensorFactory,
    assert_close,
    assert_equal,
    expect_failure,
    supported_features,
)

t = ok.tensor


def passes(check, *args, **options):
    try:
        check(*args, **options)
    except AssertionError:
        return False
    return True


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_a_special_value_matches_only_itself(dtype):
    for a, b in itertools.product([nan, inf, -inf, 1.0], repeat=2):
        pair = t(a, dtype), t(b, dtype)
        assert passes(assert_equal, *pair) == passes(assert_close, *pair) == (a is b or a == b)
        assert passes(assert_close, *pair, rtol=inf, atol=inf) == (a is b or a == b)
    assert_equal(t(0.0, dtype), t(-0.0, dtype))


@pytest.mark.parametrize(
    ("dtype", "atol"), [("float16", 1e-3), ("bfloat16", 1e-2), ("float32", 1e-8), ("double", 1e-8)]
)
def test_default_tolerances(dtype, atol):
    assert_close(t(0.9 * atol, dtype), t(0.0, dtype))
    assert not passes(assert_close, t(1.1 * atol, dtype), t(0.0, dtype))
    assert not passes(assert_equal, t(0.9 * atol, dtype), t(0.0, dtype))


def test_the_relative_tolerance_is_of_the_expected_value():
    assert_close(t(1.0), t(2.0), rtol=0.5)
    assert not passes(assert_close, t(2.0), t(1.0), rtol=0.5)
    assert_close(t(100000.9), t(100000.0))
    assert not passes(assert_close, t(100001.1), t(100000.0))


def test_integers_match_exactly():
    assert not passes(assert_close, t(2**62), t(2**62 + 1))
    assert not passes(assert_close, t(2**63 - 1), t(-(2**63)), atol=5)
    assert not passes(assert_close, t([True]), t([False]))
    assert_close(t([-1], "int8"), t([1], "int8"), atol=2)


@pytest.mark.parametrize(
    ("actual", "expected", "message"),
    [
        (t([1]), t([1.0]), "expected dtype float32, found int64."),
        (t([1]), t([[1]]), "expected shape (1, 1), found (1,)."),
        ([t(1)], [t(1), t(1)], "expected 2 tensors, found 1."),
        (t([1.0], device="meta"), t([1.0]), "expected device cpu, found meta."),
        (
            (t(1), t(2)),
            [t(1), t(3)],
            "tensor 1: 1 of 1 elements differ.\n  at []: expected 3, found 2",
        ),
        (
            t([[1, 1, 1], [1, 9, 0]]),
            np.zeros((2, 3), np.int64),
            "5 of 6 elements differ.\n  at [0, 0]: expected 0, found 1\n"
            "  at [0, 1]: expected 0, found 1\n  at [0, 2]: expected 0, found 1\n"
            "  at [1, 1]: expected 0, found 9 (the worst)",
        ),
    ],
)
def test_messages(actual, expected, message):
    with pytest.raises(AssertionError) as caught:
        assert_equal(actual, expected)
    assert str(caught.value) == message


def test_strides_count_only_when_asked():
    plain = TensorFactory("int").make((1, 2, 2, 2), range(8))
    moved = TensorFactory("int").channels_last_like(plain)
    assert_equal(moved, plain)
    assert not passes(assert_equal, moved, plain, check_strides=True)
    assert_equal(t([[1, 2]]).t(), t([[1], [2]]), check_strides=True)


def test_symbolic_shapes_are_compared():
    a, b = (ok.empty((name, 2), device="meta") for name in "AB")
    assert_equal(a.exp(), a, check_strides=True)
    assert not passes(assert_equal, a, b)


def test_misuse_is_no_failed_assertion():
    with pytest.raises(ok.ArgumentError, match="'expected' must be a Tensor"):
        assert_equal(t([1]), [1])
    with pytest.raises(ok.InvalidValueError, match="'atol'"):
        assert_close(t(1), t(1), atol=nan)
    with pytest.raises(ok.InvalidValueError, match="Did you mean 'InvalidArgument'"):
        expect_failure("InvalidArgumnet")
    with pytest.raises(ok.InvalidValueError):
        expect_failure(ok.ErrorCode.Ok)


@pytest.mark.parametrize("code", [None, "InvalidArgument", ok.ErrorCode.InvalidArgument, 0x12])
def test_an_expected_failure(code):
    with expect_failure(code, match="(2,) and (3,)") as failure:
        t([1, 2]) + t([1, 2, 3])
    assert isinstance(failure.error, ok.ShapeError)
    assert repr(failure).startswith("InvalidArgument (0x12): aten::add.Tensor: shapes")


def test_anything_else_fails_the_check():
    with pytest.raises(AssertionError, match="the block succeeded"), expect_failure():
        pass
    with pytest.raises(AssertionError, match="found InvalidArgument"), expect_failure("NotFound"):
        -t(True)
    with pytest.raises(AssertionError, match="in the message"), expect_failure(match="shape"):
        -t(True)
    with pytest.raises(KeyError), expect_failure():
        {}["typo"]


def test_features_follow_the_library(library):
    features = supported_features()
    assert (features.library, features.compiled) == (library, library == "optimized")
    features.require("is_aten", False)
    with pytest.raises(SkipTest, match=f"output_resize=True, which the {library} library"):
        features.require("output_resize")
    with pytest.raises(ok.InvalidValueError, match="Did you mean 'compiled'"):
        features.require("compile")


def test_it_needs_neither_pytest_nor_assert_statements():
    code = """
import sys, opkit as ok
try:
    ok.testing.assert_equal(ok.tensor(1), ok.tensor(2))
except AssertionError:
    print("pytest" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-O", "-c", code], text=True) == "False\n"


@pytest.mark.parametrize("tolerance", ["1e-3", -1, nan, [0.1]])
def test_a_tolerance_is_a_number_from_0_up(tolerance):
    x = ok.tensor([1.0])
    with pytest.raises(ok.InvalidValueError, match="'atol' must be 0 or more"):
        assert_close(x, x, atol=tolerance)
