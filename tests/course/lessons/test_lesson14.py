"""Lesson 14's checks take any right answer, and name what is wrong with the likely wrong ones."""

import pytest

import opkit as ok
from opkit import course


def edited(name, *edits):
    """The solution, as a learner would paste it, with each (old, new) replaced."""
    code = course.Lesson(14).solution(name).code
    for old, new in edits:
        assert old in code
        code = code.replace(old, new)
    names = {"ok": ok}
    exec(code, names)
    return names[name]


RIGHT = [
    ("best_tile", [("max(tiles,", "max(reversed(tiles),")]),
    (
        "pack",
        [("padded.reshape(k, -1, width).permute(1, 0, 2)", "ok.stack(padded.split(width, 1))")],
    ),
]

WRONG = [
    ("best_tile", [("r * v + v + 1", "r * v")], "Besides the sums"),
    ("best_tile", [(" / (tile[0] + tile[1])", "")], "another that fits"),
    ("best_tile", [("return max", "return 1 or max")], "should return (rows, vectors)"),
    ("pack", [(".contiguous()", "")], "Packing must move them"),
    ("pack", [("ok.zeros", "ok.ones")], "or 0 if b has no such column"),
    ("pack", [("(k, -1, width).permute(1, 0, 2)", "(-1, k, width)")], "Element [p, i, j]"),
    ("layer", [("ok::minimum(top + r, m - 1)", "(top + r)")], "out-of-bounds"),
    ("layer", [("bias[column]", "bias[j]")], "max(sum + bias[column], 0)"),
]


@pytest.mark.parametrize(("name", "edits"), RIGHT)
def test_another_right_answer_is_accepted(name, edits):
    verdict = course.Lesson(14).check(edited(name, *edits))
    assert verdict, verdict.message


@pytest.mark.parametrize(("name", "edits", "complaint"), WRONG)
def test_a_wrong_answer_gets_its_complaint(name, edits, complaint):
    verdict = course.Lesson(14).check(edited(name, *edits))
    assert not verdict and complaint in verdict.message
