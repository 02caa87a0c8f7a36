"""Lesson 13's checks accept other right answers, and say what is wrong with plausible ones."""

import pytest

import opkit as ok
from opkit import course


def bound(terms=2, itemsize=4, result=1, join=max):
    def least_time(m, k, n, bandwidth, arithmetic):
        nbytes = itemsize * (m * k + k * n + result * m * n)
        return join((terms * m * k * n / arithmetic, nbytes / bandwidth))

    return least_time


def summing(first="rows.begin", kind="float", lanes=8, end="n", step="++i", clear=True):
    source = f"""void mine(ok::Range rows, const float* x, float* sums, ok::int64 n) {{
        {kind} kept[{lanes}] = {{}};
        for (ok::int64 r = {first}; r < rows.end; ++r) {{
            {f"{kind} p[{lanes}] = {{}};" if clear else "auto* p = kept;"}
            for (ok::int64 i = 0; i < {end}; {step}) p[i % {lanes}] += x[r * n + i];
            {kind} total = 0;
            for (int lane = 0; lane < {lanes}; ++lane) total += p[lane];
            sums[r] = total;
        }}
    }}"""
    return lambda: ok.cpu.Kernel(source, "mine")


RIGHT = [
    ("least_time", bound()),
    ("row_sums", summing()),
]

WRONG = [
    ("least_time", bound(join=sum), "only the slower"),
    ("least_time", bound(join=min), "only the slower"),
    ("least_time", bound(terms=1), "a multiply and an add"),
    ("least_time", bound(itemsize=1), "4 bytes an element"),
    ("least_time", bound(result=0), "both inputs and the result"),
    ("row_sums", summing(lanes=1), "one running total"),
    ("row_sums", summing(kind="double"), "float partial sum i % 8"),
    ("row_sums", summing(first="0"), "belong to other threads"),
    ("row_sums", summing(end="n / 8 * 8"), "whether or not 8 divides n"),
    ("row_sums", summing(end="(n + 7) / 8 * 8"), "out-of-bounds at line 5"),
    ("row_sums", summing(step="++r"), "out-of-bounds at line 5"),
    ("row_sums", summing(step="i *= 2"), "timeout at line 5"),
    ("row_sums", summing(clear=False), "Start each row from 0"),
    ("row_sums", summing(end="length"), "length"),
    ("row_sums", lambda: "void row_sums() {}", "return an ok.cpu.Kernel"),
]


@pytest.mark.parametrize(("name", "answer"), RIGHT)
def test_another_right_answer_is_accepted(name, answer):
    verdict = course.Lesson(13).check(answer, name)
    assert verdict, verdict


@pytest.mark.filterwarnings("ignore:the compiler warns")
@pytest.mark.parametrize(("name", "answer", "complaint"), WRONG)
def test_a_plausible_wrong_answer_is_rejected(name, answer, complaint):
    verdict = course.Lesson(13).check(answer, name)
    assert verdict.status == "not right yet"
    assert complaint in verdict.message
