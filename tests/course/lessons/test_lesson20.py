"""Lesson 20's checks accept other right answers, and say what is wrong with plausible ones."""

import bisect
import math

import numpy as np
import pytest

import opkit as ok
from opkit import course
from opkit.graph import at
from opkit.kernels import require


def copied(shape, target):
    return [n or shape[axis] for axis, n in enumerate(target)]


def padded(shape):
    """With a length that NumPy refuses, for a 0 beyond the last axis to copy."""
    return (*shape, 2**62)


def by_numpy(shape, target):
    try:
        return np.empty(shape).reshape(target).shape
    except ValueError as error:
        raise ok.ShapeError(str(error)) from None


def filled(shape, lens):
    return [math.prod(shape) // -math.prod(lens) if n == -1 else n for n in lens]


def guarded(function, least=1):
    def chunks(length, size):
        require(length >= least, "it is too short.")
        return function(length, size)

    return chunks


def from_the_end(length, size):
    return (length - 1) // size + 1, (length - 1) % size + 1


def requiring_of_numbers(length, size):
    require(not isinstance(length, int) or length >= 1, "it is empty.")
    return from_the_end(length, size)


def broken(report, sizes):
    return [node for holds, node in report.conditions if not at(holds, **sizes)]


def searching(fits, obeys=True, combine=max):
    def longest(report, batch, budget):
        def fails(seq):
            sizes = {"batch": batch, "seq": seq}
            taken = [
                math.prod(at(dim, **sizes) for dim in shape.dims) * shape.dtype.itemsize
                for shape in report.values.values()
            ]
            return not fits(combine(taken), budget) or bool(obeys and broken(report, sizes))

        return bisect.bisect(range(1, 2000), False, key=fails)

    return longest


RIGHT = [
    ("reshaped", lambda shape, target: by_numpy(shape, copied(padded(shape), target))),
    ("chunks", guarded(from_the_end)),
    ("objections", broken),
    ("longest", searching(int.__le__)),
]

WRONG = [
    ("reshaped", lambda shape, target: target, "whatever is left"),
    ("reshaped", by_numpy, "(0, -1)"),
    ("reshaped", lambda s, t: by_numpy(s, [n or s[0] for n in t]), "its own axis"),
    ("reshaped", lambda s, t: filled(s, copied(s, t)), "should raise ShapeError"),
    ("reshaped", lambda s, t: by_numpy(s, copied(s, t)), "IndexError, but should use require"),
    ("reshaped", lambda s, t: (1, 6) if t == (-1, -1) else by_numpy(s, copied(s, t)), "-1 twice"),
    ("chunks", guarded(lambda n, k: (n // k + 1, n % k)), "a full one"),
    ("chunks", from_the_end, "no last chunk"),
    ("chunks", guarded(lambda n, k: (-(-n // k), n % k if n % k != 0 else k)), "cannot branch"),
    ("chunks", guarded(from_the_end, least=2), "rule out n = 1"),
    ("chunks", requiring_of_numbers, "should record"),
    ("objections", lambda report, sizes: [node for _, node in report.conditions], "should be []"),
    ("objections", lambda report, sizes: broken(report, sizes)[:1], "['x', 'heads']"),
    ("objections", lambda report, sizes: [], "needs seq <= 512"),
    ("longest", lambda report, batch, budget: 512, "attention scores"),
    ("longest", searching(int.__lt__), "exactly the budget"),
    ("longest", searching(int.__le__, obeys=False), "conditions must hold"),
    ("longest", searching(int.__le__, combine=sum), "should be"),
    ("longest", lambda r, b, most: min(math.isqrt(most // (8 * b)), 512), "table of places"),
]


@pytest.mark.parametrize(("name", "answer"), RIGHT)
def test_another_right_answer_is_accepted(name, answer):
    verdict = course.Lesson(20).check(answer, name)
    assert verdict, verdict


@pytest.mark.parametrize(("name", "answer", "complaint"), WRONG)
def test_a_plausible_wrong_answer_is_rejected(name, answer, complaint):
    verdict = course.Lesson(20).check(answer, name)
    assert verdict.status == "not right yet"
    assert complaint in verdict.message
