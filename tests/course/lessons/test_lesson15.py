"""Lesson 15's checks accept other right answers, and say what is wrong with plausible ones."""

import numpy as np
import pytest

import opkit as ok
from opkit import course

LAUNCH = ok.cuda.Kernel.launch


def edited(name, *edits):
    """The solution, as a learner would paste it, with each (old, new) replaced."""
    code = course.Lesson(15).solution(name).code
    for old, new in edits:
        assert old in code
        code = code.replace(old, new)
    names = {"ok": ok, "np": np}
    exec(code, names)
    return names[name]


GRID = "(n + 255) // 256, 256"
RELU = "x[i] < 0 ? 0 : x[i]"
LOOPED = "if (i < n)", "for (; i < n; i += gridDim.x * blockDim.x)"
SWEEP = "int i = first; i < n; i += gridDim.x * blockDim.x"
RUN = (
    "int each = (n - 1) / int(gridDim.x * blockDim.x) + 1, i = first * each;"
    " i < min(n, (first + 1) * each); ++i"
)

RIGHT = [
    ("relu", [(GRID, "n // 100 + 1, 100")]),
    ("relu", [LOOPED, (GRID, "2, 64")]),
    ("accumulate", [(SWEEP, RUN)]),
    ("add", [("(32, 8)", "(32, 16)"), ("(rows + 7) // 8", "(rows + 15) // 16")]),
    ("flatten", [(GRID, "n, 1")]),
]

WRONG = [
    ("relu", [(GRID, "n // 256, 256")], "no thread wrote"),
    ("relu", [(GRID, "1, n")], "1024"),
    ("relu", [("if (i < n) ", "")], "out-of-bounds at line 3"),
    ("relu", [(RELU, "fmaxf(x[i], 0)")], "NaN must stay NaN"),
    ("relu", [LOOPED, (GRID, "1, 1")], "one thread works through 256 elements"),
    ("accumulate", [("gridDim.x * blockDim.x)", "blockDim.x)")], "race"),
    ("accumulate", [("blockIdx.x * blockDim.x", "blockIdx.x")], "Two threads work on the same"),
    ("accumulate", [("launch(blocks,", "launch(len(x),")], "with grid 2 and block 32"),
    ("accumulate", [("+= x[i];", "+= x[i], i = n;")], "one visit"),
    ("add", [("column * a_strides.y", "column")], "differs"),
    ("add", [("b, b.strides", "b, a.strides")], "differs"),
    ("add", [("(columns + 31) // 32, (rows + 7)", "(rows + 31) // 32, (columns + 7)")], "differs"),
    ("add", [("b, b.strides", "b.contiguous(), (columns, 1)")], "one of opkit's kernels"),
    ("add", [("row < rows && ", "")], "out-of-bounds"),
    ("add", [(", strided=True", "")], "not contiguous"),
    ("flatten", [("x[slot]", "x[i]")], "differs"),
    ("flatten", [("axis = 3; axis >= 0; --axis", "axis = 0; axis < 4; ++axis")], "differs"),
]


@pytest.mark.parametrize(("name", "edits"), RIGHT)
def test_another_right_answer_is_accepted(name, edits):
    verdict = course.Lesson(15).check(edited(name, *edits))
    assert verdict, verdict


@pytest.mark.parametrize(("name", "edits", "complaint"), WRONG)
def test_a_plausible_wrong_answer_is_rejected(name, edits, complaint):
    verdict = course.Lesson(15).check(edited(name, *edits))
    assert verdict.status == "not right yet"
    assert complaint in verdict.message
    assert ok.cuda.Kernel.launch is LAUNCH


def test_a_compile_error_quotes_the_learners_line():
    message = course.Lesson(15).check(edited("relu", (RELU, "x[j]"))).message
    assert "does not compile" in message
    assert "3 | if (i < n) out[i] = x[j];" in message


def test_an_answer_must_launch_a_kernel():
    assert "launches no kernel" in course.Lesson(15).check(lambda x, out: None, "relu").message
