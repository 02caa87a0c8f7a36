"""Lesson 22's checks take any right answer, and name what is wrong with the likely wrong ones."""

import math

import pytest

import opkit as ok
from opkit import course


def edited(name, old, new):
    """The solution, as a learner would paste it, with one change."""
    code = course.Lesson(22).solution(name).code
    assert old in code
    names = {"ok": ok, "math": math}
    exec(code.replace(old, new), names)
    return names[name]


RIGHT = [
    ("attend_cached", "q @ keys.T / math.sqrt(q.shape[1])", "(q * q.shape[1] ** -0.5) @ keys.T"),
    ("absorb", "scores.max())", "scores.max() + 1)"),
    (
        "tokens_a_second",
        "sequences / max(reading, computing)",
        "min(sequences / reading, sequences / computing)",
    ),
]

WRONG = [
    ("attend_cached", "len(past_k) + ", "", "sees all the cached ones"),
    ("attend_cached", " > ", " >= ", "and itself"),
    ("attend_cached", "ok.arange(len(q))[:, None]", "len(q)", "token i sees tokens 0 to i"),
    ("attend_cached", "[past_v, v]", "[v, past_v]", "differs"),
    (
        "attend_cached",
        "[past_k, k]), ok.cat([past_v, v]",
        "[k, past_k]), ok.cat([v, past_v]",
        "past + i",
    ),
    ("absorb", "sums * factor", "sums", "must shrink"),
    ("absorb", "total * factor", "total", "must shrink"),
    ("absorb", "ok.maximum(top, scores.max())", "scores.max()", "overflows"),
    ("absorb", "scores.max())", "scores.max().clamp(min=0))", "exp(-300) is 0"),
    ("absorb", "return new_top, ", "return ", "(top, total, sums)"),
    ("tokens_a_second", "return sequences /", "return 1 /", "each gets a token"),
    ("tokens_a_second", "max(reading, computing)", "reading", "arithmetic is the limit"),
    ("tokens_a_second", "2 * weights", "weights", "arithmetic is the limit"),
    ("tokens_a_second", "sequences * cache_bytes", "cache_bytes", "a cache of its own"),
    ("tokens_a_second", "* weight_bytes", "* 4", "the size of one"),
]


@pytest.mark.parametrize(("name", "old", "new"), RIGHT)
def test_another_right_answer_is_accepted(name, old, new):
    verdict = course.Lesson(22).check(edited(name, old, new))
    assert verdict, verdict.message


@pytest.mark.parametrize(("name", "old", "new", "complaint"), WRONG)
def test_a_plausible_wrong_answer_is_rejected(name, old, new, complaint):
    verdict = course.Lesson(22).check(edited(name, old, new))
    assert verdict.status == "not right yet"
    assert complaint in verdict.message
