"""Lesson 16's checks find races and unshared work, also where the numbers are right."""

import numpy as np
import pytest

import opkit as ok
from opkit import course


def edited(name, *edits):
    """The solution, as a learner would paste it, with each (old, new) replaced."""
    code = course.Lesson(16).solution(name).code
    for old, new in edits:
        assert old in code
        code = code.replace(old, new)
    names = {"ok": ok, "np": np}
    exec(code, names)
    return names[name]


BARRIER = "__syncthreads();"
SHARE = "int c = t; c < columns; c += 128"
RUN = "int each = (columns + 127) / 128, c = t * each; c < min(columns, t * each + each); ++c"
ROUND = "if (t < step) slots[t] += slots[t + step];"
INTERLEAVED = "int a = 64 / step, i = 2 * a * t; if (i < 128) slots[i] += slots[i + a];"
SHUFFLES = "for (int d = 16; d; d /= 2) mine += __shfl_xor_sync(~0u, mine, d);"
ONE_WARP = [
    ("c += 128", "c += 32"),
    ("rows, 128", "rows, 32"),
    ("slots[t] = mine;", f"{SHUFFLES} if (t == 0) out[row] = mine; return;"),
]
ALL_READ_THE_EDGE = "float edge = i > t ? x[i - t - 1] : 0; if (t == 0) tile[0] = edge;"
COUNT = "atomicAdd(&ours[x[i]], 1);"
FLUSH = "atomicAdd(&counts[t], ours[t]);"

RIGHT = [
    ("differences", [("(n + 255) // 256, 256", "(n + 31) // 32, 32")]),
    ("differences", [("if (t == 0) tile[0] = i > 0 ? x[i - 1] : 0;", ALL_READ_THE_EDGE)]),
    ("row_sums", ONE_WARP),
    ("row_sums", [(SHARE, RUN), (ROUND, INTERLEAVED)]),  # slow, for reasons that lesson 17 gives
    ("histogram", [("(n + 255) // 256, 256", "(n + 31) // 32, 32")]),
    ("histogram", [(f"if (t < 10) {FLUSH}", f"if (t == 0) for (; t < 10; ++t) {FLUSH}")]),
]

WRONG = [
    ("differences", [("i > 0 ? x[i - 1] : 0", "0")], "differs"),
    ("differences", [("- tile[t]", "- (i ? x[i - 1] : 0)")], "Read each element once"),
    ("row_sums", [(SHARE, "int c = 0; t == 0 && c < columns; ++c")], "adds up a whole row"),
    ("row_sums", [(ROUND, "if (t < step) atomicAdd(&slots[t], slots[t + step]);")], "atomics"),
    ("row_sums", [(ROUND, "if (t >= step) continue; slots[t] += slots[t + step];")], "divergence"),
    ("histogram", [("if (t < 10) ours[t] = 0;", "")], "uninitialised"),
    ("histogram", [(FLUSH, "counts[t] += ours[t];")], "No barrier orders blocks"),
    ("histogram", [(COUNT, "atomicAdd(&counts[x[i]], 1);")], "same ten counters"),
]


@pytest.mark.parametrize(("name", "edits"), RIGHT)
def test_another_right_answer_is_accepted(name, edits):
    verdict = course.Lesson(16).check(edited(name, *edits))
    assert verdict, verdict


@pytest.mark.parametrize(("name", "edits", "complaint"), WRONG)
def test_a_plausible_wrong_answer_is_rejected(name, edits, complaint):
    verdict = course.Lesson(16).check(edited(name, *edits))
    assert verdict.status == "not right yet"
    assert complaint in verdict.message


@pytest.mark.parametrize("name", ["differences", "row_sums", "histogram"])
def test_no_barrier_of_a_solution_can_be_left_out(name):
    code = course.Lesson(16).solution(name).code
    parts = code.split(BARRIER)
    assert len(parts) > 1
    for gone in range(1, len(parts)):
        without = BARRIER.join(parts[:gone]) + BARRIER.join(parts[gone:])
        message = course.Lesson(16).check(edited(name, (code, without))).message
        assert "race at line" in message
        assert BARRIER[:-1] in message


def test_a_missing_barrier_is_caught_though_the_numbers_are_right():
    # The racy reads are multiplied by 0, so this kernel's sums are right in every order.
    spied = "mine += 0 * slots[(t + 1) % 128];"
    start = f"slots[t] = 1; {BARRIER} {spied} LATER slots[t] = mine;"
    edit = "slots[t] = mine;"
    assert course.Lesson(16).check(edited("row_sums", (edit, start.replace("LATER", BARRIER))))
    verdict = course.Lesson(16).check(edited("row_sums", (edit, start.replace("LATER", ""))))
    assert verdict.status == "not right yet"
    assert "race at line 6" in verdict.message


def test_rounds_are_drawn_only_for_a_line_that_writes():
    source = """__global__ void pair(float* y) {
        __shared__ float slots[2];
        slots[0] = slots[1] = 1;
        slots[0] += slots[1];
    }"""
    profile = ok.cuda.Kernel(source, "pair").profile(1, 1, ok.empty(1, device="sim"))
    assert course.draw_rounds(profile, "slots", 4).text == "round 1: 0+1"
    with pytest.raises(ok.InvalidValueError, match="line 2 of pair writes nothing to slots"):
        course.draw_rounds(profile, "slots", 2)
    with pytest.raises(ok.ArgumentError, match="found str"):
        course.draw_rounds(source, "slots", 4)
