"""Lesson 12's checks accept other right answers, and say what is wrong with plausible ones."""

import math

import numpy as np
import pytest

import opkit as ok
from opkit import course


def guard_zone(*guards, before=2, after=2):
    def stays_inside(kernel, length):
        for guard in guards:
            whole = ok.tensor([guard] * (before + length + after))
            kernel(whole[before : before + length])
            if (np.delete(whole.numpy(), np.s_[before : before + length]) != guard).any():
                return False
        return True

    return stays_inside


def one_pass(fails, values):
    place = 0
    while place < len(values):
        shorter = values[:place] + values[place + 1 :]
        values, place = (shorter, place) if fails(shorter) else (values, place + 1)
    return values


def until_stable(fails, values):
    while (shorter := one_pass(fails, values)) != values:
        values = shorter
    return values


def centred(x, values, total=np.sum, dtype=None):
    return ok.tensor(np.asarray(values - total(values) / max(values.size, 1)), dtype or x.dtype)


def raw(x):
    return x.storage.numpy(x.dtype)[: x.descriptor.numel].reshape(x.shape)


def contiguous_only(x):
    if not x.descriptor.is_contiguous:
        raise ok.ShapeError("x must be contiguous.")
    return centred(x, x.numpy())


RIGHT = [
    ("close", lambda a, e, rtol, atol: np.isclose(a, e, rtol, atol, equal_nan=True)),
    ("stays_inside", guard_zone(0.0, 1.0)),
    ("stays_inside", guard_zone(-12345.0)),
    ("shrink", until_stable),
    ("centre", lambda x: x - x.mean()),
]

WRONG = [
    ("close", lambda a, e, rtol, atol: abs(a - e) <= atol + rtol * abs(e), "NaN matches NaN"),
    ("close", lambda a, e, rtol, atol: not abs(a - e) > atol + rtol * abs(e), "nothing else"),
    ("close", lambda a, e, rtol, atol: abs(a - e) <= atol + rtol * e, "size of `expected`"),
    ("close", lambda a, e, rtol, atol: np.isclose(e, a, rtol, atol, True), "Only `expected`"),
    ("close", lambda a, e, r, t: math.isclose(a, e, rel_tol=r, abs_tol=t), "atol plus rtol"),
    ("stays_inside", guard_zone(0.0), "writes is 0.0"),
    ("stays_inside", lambda kernel, length: True, "In stays_inside(kernel, "),
    ("stays_inside", guard_zone(5.0, 6.0, before=0), "starts one early"),
    ("stays_inside", guard_zone(5.0, 6.0, after=0), "one past the end"),
    ("shrink", one_pass, "fails too"),
    ("shrink", lambda fails, values: values[:1], "no longer fails"),
    ("shrink", lambda fails, values: [7, 7], "not part of the list"),
    ("centre", lambda x: centred(x, raw(x)), "strides ignored"),
    ("centre", lambda x: centred(x, x.numpy(), np.nansum), "One NaN makes the mean NaN"),
    ("centre", lambda x: centred(x, x.numpy(), dtype="float32"), "wrong promotion"),
    ("centre", lambda x: x.sub_(x.mean()).clone(), "input mutated"),
    ("centre", contiguous_only, "but refuses"),
]


@pytest.mark.parametrize(("name", "answer"), RIGHT)
def test_another_right_answer_is_accepted(name, answer):
    verdict = course.Lesson(12).check(answer, name)
    assert verdict, verdict


@pytest.mark.parametrize(("name", "answer", "complaint"), WRONG)
def test_a_plausible_wrong_answer_is_rejected(name, answer, complaint):
    verdict = course.Lesson(12).check(answer, name)
    assert verdict.status == "not right yet"
    assert complaint in verdict.message


def test_the_default_tolerances_are_as_the_lesson_says():
    sizes = 2.0 ** np.arange(-10, 11)
    assert ((1e-8 + 1e-5 * sizes) / np.spacing(sizes.astype("float32"))).min() > 48
    halves = np.spacing(sizes.astype("float16")).astype(float)
    assert (halves / sizes).max() < 1e-3
    assert list(sizes[halves > 1e-3 + 1e-5 * sizes]) == list(sizes[sizes >= 2])
