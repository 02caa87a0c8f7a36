"""Lesson 11's checks accept other right answers, and say what is wrong with plausible ones."""

import contextlib

import numpy as np
import pytest

import opkit as ok
from opkit import course, kernels


def diff(bug=None):
    def kernel(x, *, out):
        if bug == "resizes first":
            source = x.numpy().copy()
            kernels.resize_out(out, (max(len(source) - 1, 0),))
        if x.ndim != 1 and bug == "plain error":
            raise ValueError("refused")
        if x.ndim != 1 or (out.dtype != x.dtype and bug != "any dtype"):
            raise ok.InvalidValueError("refused")
        if out.descriptor.overlaps_itself and bug != "any out":
            raise ok.InvalidValueError("refused")
        if bug != "resizes first":
            source = x.numpy() if bug == "no copy" else x.numpy().copy()
        length = len(source) - 1 if bug == "never empty" else max(len(source) - 1, 0)
        early = out.numpy()
        if bug != "no resize":
            kernels.resize_out(out, (length,))
        if bug == "reads late":
            source = x.numpy().copy()
        target = early if bug == "stale memory" else out.numpy()
        for i in range(length):
            target[i] = source[i + 1] - source[i]
        return out.clone() if bug == "returns a copy" else out

    return kernel


def with_context(catches=ok.OpkitError, code=None, clears=False, returns=True):
    def call(context, kernel, x, out):
        if clears:
            context.fail(ok.ErrorCode.Ok)
        try:
            return kernel(x, out=out)
        except catches as error:
            context.fail(code or getattr(error, "code", ok.ErrorCode.Internal))
        return out if returns else None

    return call


def swallowing(context, kernel, x, out):
    with contextlib.suppress(ok.OpkitError):
        kernel(x, out=out)
    return out


def not_negative(by):
    kernels.require(by >= 0, "'by' is negative.")


def shrink(rule=kernels.INT_TO_FLOAT, numpy=lambda x, by: x - np.clip(x, -by, by), **options):
    schema = "shrink(Tensor self, Scalar by=0.5) -> Tensor"
    options = {"check": not_negative} | options
    return lambda lib: kernels.pointwise(lib, schema, rule, numpy, **options)


def dropping_nan(x, by):
    return np.where(x > by, x - by, np.where(x < -by, x + by, 0))


RIGHT = [
    ("safe_order", lambda n, s, t: reversed(range(n)) if s < t < s + n else range(n)),
    ("diff_out", diff()),
    ("call_with_context", with_context()),
    ("define_shrink", shrink()),
    ("define_shrink", shrink(c="ok::abs(self) <= by ? T(0) : self - ok::copysign(by, self)")),
]

WRONG = [
    ("safe_order", lambda n, s, t: range(n), "step 1 reads slot 1"),
    ("safe_order", lambda n, s, t: range(n)[::-1], "safe_order(4, 1, 0)"),
    ("safe_order", lambda n, s, t: range(n, 0, -1), "each index once"),
    ("diff_out", diff("no resize"), "must be resized"),
    ("diff_out", diff("resizes first"), "had resized out"),
    ("diff_out", diff("any dtype"), "another dtype"),
    ("diff_out", diff("plain error"), "one of opkit's errors"),
    ("diff_out", diff("any out"), "overlaps itself"),
    ("diff_out", diff("no copy"), "destroys an input"),
    ("diff_out", diff("never empty"), "shape (0,)"),
    ("diff_out", diff("reads late"), "out is x"),
    ("diff_out", diff("stale memory"), "moves out's memory"),
    ("diff_out", diff("returns a copy"), "out itself"),
    ("call_with_context", swallowing, "The kernel refused"),
    ("call_with_context", with_context(returns=False), "even after a failure"),
    ("call_with_context", with_context(code=ok.ErrorCode.InvalidArgument), "its own .code"),
    ("call_with_context", with_context(catches=ok.ShapeError), "let AllocationError out"),
    ("call_with_context", with_context(clears=True), "does not clear"),
    ("call_with_context", with_context(catches=Exception), "must not be hidden"),
    ("call_with_context", lambda context, kernel, x, out: out, "out differs"),
    ("define_shrink", shrink(numpy=dropping_nan), "NaN"),
    ("define_shrink", shrink(c="self > by ? self - by : self < -by ? self + by : T(0)"), "NaN"),
    ("define_shrink", shrink(kernels.PROMOTE), "Integers become float32"),
    ("define_shrink", shrink(check=None), "negative"),
    ("define_shrink", shrink(out=None), "shrink.out"),
]


@pytest.mark.parametrize(("name", "answer"), RIGHT)
def test_another_right_answer_is_accepted(name, answer):
    verdict = course.Lesson(11).check(answer, name)
    assert verdict, verdict
    assert ok.find_op("exercise::shrink") is None


@pytest.mark.parametrize(("name", "answer", "complaint"), WRONG)
def test_a_plausible_wrong_answer_is_rejected(name, answer, complaint):
    verdict = course.Lesson(11).check(answer, name)
    assert verdict.status == "not right yet"
    assert complaint in verdict.message
    assert ok.find_op("exercise::shrink") is None
