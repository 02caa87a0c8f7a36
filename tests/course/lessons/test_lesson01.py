"""Lesson 01's checks accept other right answers, and say what is wrong with plausible ones."""

import itertools
import math

import numpy as np
import pytest

import opkit as ok
from opkit import course


def indices(shape):
    return itertools.product(*map(range, shape))


def dot(index, strides):
    return sum(i * s for i, s in zip(index, strides, strict=True))


def descriptor(shape, strides):
    return ok.TensorDescriptor("int8", shape, strides=strides)


def merge(shape, strides):
    return [strides[a] == shape[a + 1] * strides[a + 1] for a in range(len(shape) - 1)]


def last(shape, strides):
    return dot([n - 1 for n in shape], strides)


def count(x, size, step):
    return (len(x) - size) // step + 1


def gather_by_recursion(m, shape, strides, o):
    if not shape:
        return [m[o]]
    starts = (o + i * strides[0] for i in range(shape[0]))
    return [v for at in starts for v in gather_by_recursion(m, shape[1:], strides[1:], at)]


def windows_by_numpy(x, size, step):
    return np.lib.stride_tricks.sliding_window_view(x.numpy(), size)[::step]


def flattens_by_trying(shape, strides):
    try:
        ok.empty(10_000).as_strided(shape, strides).view(-1)
    except ok.ShapeError:
        return False
    return True


def needs_int64_by_corners(shape, strides, offset):
    corners = itertools.product(*[{0, n - 1} if n else () for n in shape])
    return any(offset + dot(corner, strides) >= 2**31 for corner in corners)


RIGHT = [
    ("gather", gather_by_recursion),
    ("windows", lambda x, k, s: x.as_strided((len(x) - k + 1, k), x.strides * 2)[::s]),
    ("flattens", flattens_by_trying),
    ("needs_int64", needs_int64_by_corners),
]

WRONG = [
    ("gather", lambda m, n, s, o: m[o : o + math.prod(n)], "transpose"),
    ("gather", lambda m, n, s, o: [m[dot(i, s)] for i in indices(n)], "not at the start"),
    ("gather", lambda m, n, s, o: [o + dot(i, s) for i in indices(n)], "should be"),
    ("gather", lambda m, n, s, o: [m[o + dot(i[::-1], s)] for i in indices(n[::-1])], "should be"),
    ("windows", lambda x, k, s: x.as_strided((count(x, k, s), k), (s, 1)), "x is a view too"),
    ("windows", lambda x, k, s: x.as_strided((count(x, k, s) - 1, k), (s, 1)), "has shape"),
    ("windows", lambda x, k, s: x.as_strided((count(x, k, s), k), (1, s)), "differs in"),
    ("windows", lambda *args: ok.tensor(windows_by_numpy(*args)), "a copy"),
    ("windows", windows_by_numpy, "of type Tensor"),
    ("flattens", lambda n, s: descriptor(n, s).is_contiguous, "not contiguous, yet"),
    ("flattens", lambda n, s: descriptor(n, s).is_packed, "reading order is not memory order"),
    ("flattens", lambda n, s: all(merge(n, s)), "length 1"),
    ("needs_int64", lambda n, s, o: math.prod(n) >= 2**31, "far apart"),
    ("needs_int64", lambda n, s, o: o + dot(n, s) >= 2**31, "minus 1"),
    ("needs_int64", lambda n, s, o: last(n, s) >= 2**31, "offset counts"),
    ("needs_int64", lambda n, s, o: o + last(n, s) >= 2**31 - 1, "which fits"),
    ("needs_int64", lambda n, s, o: o + last(n, s) >= 2**31, "negative stride"),
    ("needs_int64", lambda n, s, o: o + descriptor(n, s).element_space > 2**31, "moves down"),
]


@pytest.mark.parametrize(("name", "answer"), RIGHT)
def test_another_right_answer_is_accepted(name, answer):
    verdict = course.Lesson(1).check(answer, name)
    assert verdict, verdict


@pytest.mark.parametrize(("name", "answer", "complaint"), WRONG)
def test_a_plausible_wrong_answer_is_rejected(name, answer, complaint):
    verdict = course.Lesson(1).check(answer, name)
    assert verdict.status == "not right yet"
    assert complaint in verdict.message
