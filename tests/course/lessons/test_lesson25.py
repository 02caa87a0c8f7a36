"""Lesson 25's checks accept other right answers, and say what is wrong with plausible ones."""

import re

import numpy as np
import pytest

import opkit as ok
from opkit import course, graph, kernels


def steps(block, extra=1):
    return set(range(block.first, block.last + extra))


def span(block, extra=0):
    return set(range(block.offset, block.offset + block.nbytes + extra))


def matches(pattern):
    return lambda keys: sorted({int(n) for n in re.findall(pattern, " ".join(keys))})


def smooth(x):
    return (x + (x * x + 1) ** 0.5) / 2


def with_numpy(x, *, out):
    kernels.resize_out(out, x.shape)
    out.numpy()[...] = smooth(x.numpy())
    return out


def spoiling(x, *, out):
    with_numpy(x, out=out)
    x.zero_()
    return out


def unresized(x, *, out):
    out[: len(x)] = smooth(x)
    return out


RIGHT = [
    ("clash", lambda a, b: bool(steps(a) & steps(b) and span(a) & span(b))),
    ("dtypes_to_keep", matches(r"(\d+);")),
    ("squareplus_out", with_numpy),
]

WRONG = [
    ("clash", lambda a, b: bool(span(a) & span(b)), "take turns"),
    ("clash", lambda a, b: bool(steps(a) & steps(b) and span(a, 1) & span(b, 1)), "just where"),
    ("clash", lambda a, b: bool(steps(a, 0) & steps(b, 0) and span(a) & span(b)), "last step"),
    ("clash", lambda a, b: bool(steps(a) & steps(b)) and a.offset == b.offset, "inside"),
    ("dtypes_to_keep", matches(r"[/|;,](\d+)"), "are axes"),
    ("dtypes_to_keep", matches(r"/(\d+);"), "of its own"),
    ("dtypes_to_keep", matches(r"(\d);"), "two digits"),
    ("squareplus_out", lambda x, *, out: smooth(x), "that very tensor"),
    ("squareplus_out", unresized, "the upper bound"),
    ("squareplus_out", spoiling, "later instruction"),
]


@pytest.mark.parametrize(("name", "answer"), RIGHT)
def test_another_right_answer_is_accepted(name, answer):
    verdict = course.Lesson(25).check(answer, name)
    assert verdict, verdict


@pytest.mark.parametrize(("name", "answer", "complaint"), WRONG)
def test_a_plausible_wrong_answer_is_rejected(name, answer, complaint):
    verdict = course.Lesson(25).check(answer, name)
    assert verdict.status == "not right yet"
    assert complaint in verdict.message


def test_a_right_answer_makes_the_smooth_method_run():
    with ok.Library("circle", "a test") as lib:
        lib.define("squareplus.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)")
        lib.impl("squareplus.out", with_numpy, "CPU")
        g = graph.from_pte(course.pte_file(), method="smooth")
        (found,) = graph.run(g, {"input_0": [[0.0, 0.0], [2.0, 0.0]]})
    assert np.round(found.numpy()).tolist() == [[1], [0]]
