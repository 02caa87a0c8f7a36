"""Lesson 03's checks accept other right answers, and say what is wrong with plausible ones."""

import numpy as np
import pytest

import opkit as ok
from opkit import course


def rms_in(x, dtype):
    wide = x.to(dtype)
    return (wide * wide).mean().sqrt()


def add_in(dtype, a, b):
    return a.astype(dtype) + b.astype(dtype)


def category(x):
    return "bif".index(x.dtype.kind.replace("u", "i"))


def by_category(a, b):
    if category(a) == category(b):
        return np.promote_types(a.dtype, b.dtype)
    return max(a, b, key=category).dtype


def ignoring_0_dim(a, b):
    return by_category(a, b) if bool(a.ndim) == bool(b.ndim) else (a if a.ndim else b).dtype


def torch_dtype(a, b):
    return (ok.tensor(a) + ok.tensor(b)).dtype


RIGHT = [
    ("blend", lambda a, b: a // 2 + b // 2 + (a % 2) * (b % 2)),
    ("rms", lambda x: rms_in(x, "float64").to(x.dtype)),
    ("floored", lambda q, r, d: divmod(q * d + r, d)),
    ("add_like_torch", lambda a, b: (ok.tensor(a) + ok.tensor(b)).numpy()),
]

WRONG = [
    ("blend", lambda a, b: (a + b) // 2, "blend([200, 254], [100, 254]) with uint8"),
    ("blend", lambda a, b: ((a + b).to("int64") // 2).to(a.dtype), "must not wrap"),
    ("blend", lambda a, b: a // 2 + b // 2, "two halves"),
    ("blend", lambda a, b: (a.to("int64") + b) // 2, "has dtype int64"),
    ("blend", lambda a, b: ((a.to("int64") + b) / 2).to(a.dtype), "Round down"),
    ("blend", lambda a, b: ((a.to("int16") + b) // 2).to(a.dtype), "more than 16 bits"),
    ("blend", lambda a, b: ((a.to("float32") + b) // 2).to(a.dtype), "every integer"),
    ("rms", lambda x: (x * x).mean().sqrt(), "the squares do not"),
    ("rms", lambda x: (x * x).to("float32").mean().sqrt().to(x.dtype), "the squares do not"),
    ("rms", lambda x: rms_in(x, "float32"), "has dtype float32"),
    ("rms", lambda x: rms_in(x, "float32").to(x.dtype), "not than this"),
    ("rms", lambda x: rms_in(x / 256, x.dtype) * 256, "round to 0"),
    ("floored", lambda q, r, d: (q, r), "rounding down gives -3"),
    ("floored", lambda q, r, d: (q - 1, r + d) if r < 0 else (q, r), "sign of the divisor"),
    ("floored", lambda q, r, d: (q - 1, r + d) if q < 0 else (q, r), "exact division"),
    ("floored", lambda q, r, d: (q - 1, r + d) if q < 0 and r else (q, r), "quotient of 0"),
    ("add_like_torch", lambda a, b: a + b, "higher category wins"),
    ("add_like_torch", lambda a, b: add_in(by_category(a, b), a, b), "only by its category"),
    ("add_like_torch", lambda a, b: add_in(ignoring_0_dim(a, b), a, b), "brings its own dtype"),
    ("add_like_torch", lambda a, b: (a + b).astype(torch_dtype(a, b)), "gives [2050.0], not [2048"),
]


@pytest.mark.parametrize(("name", "answer"), RIGHT)
def test_another_right_answer_is_accepted(name, answer):
    verdict = course.Lesson(3).check(answer, name)
    assert verdict, verdict


@pytest.mark.parametrize(("name", "answer", "complaint"), WRONG)
def test_a_plausible_wrong_answer_is_rejected(name, answer, complaint):
    verdict = course.Lesson(3).check(answer, name)
    assert verdict.status == "not right yet"
    assert complaint in verdict.message
