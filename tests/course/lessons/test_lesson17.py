"""Lesson 17's checks find wasted traffic, also where the numbers are right."""

from collections import Counter

import numpy as np
import pytest

import opkit as ok
from opkit import course


def edited(name, *edits):
    """The solution, as a learner would paste it, with each (old, new) replaced."""
    code = course.Lesson(17).solution(name).code
    for old, new in edits:
        assert old in code
        code = code.replace(old, new)
    names = {"ok": ok, "np": np}
    exec(code, names)
    return names[name]


SWIZZLED = [
    ("[32][33]", "[32][32]"),
    ("[threadIdx.y][threadIdx.x]", "[threadIdx.y][threadIdx.x ^ threadIdx.y]"),
    ("[threadIdx.x][threadIdx.y]", "[threadIdx.x][threadIdx.x ^ threadIdx.y]"),
]
BLOCK_FOR_A_COLUMN = [
    ("blockIdx.x * blockDim.x + threadIdx.x", "blockIdx.x"),
    ("(columns + 255) // 256, 256", "columns, 32"),
    ("int r = 0; r < rows; ++r", "int r = threadIdx.x; r < rows; r += 32"),
    (
        "out[c] = sum;",
        "for (int d = 16; d; d /= 2) sum += __shfl_xor_sync(~0u, sum, d);"
        " if (threadIdx.x == 0) out[c] = sum;",
    ),
]

RIGHT = [
    ("column_sums", [("(columns + 255) // 256, 256", "(columns + 31) // 32, 32")]),
    ("rotate", SWIZZLED),
]

WRONG = [
    ("column_sums", BLOCK_FOR_A_COLUMN, "cost 2048 sectors, where about 256"),
    ("column_sums", [("(columns + 255) // 256, 256", "1, 256")], "no thread wrote"),
    ("column_sums", [("x, out, rows, columns)", "x, out, min(rows, 32), columns)")], "every row"),
    ("rotate", [("[32][33]", "[32][32]")], "32-way bank conflict"),
    ("rotate", [("columns - 1 - c", "c")], "differs"),
    (
        "rotate",
        [
            ("r = top + threadIdx.x;", ""),
            ("c = left + threadIdx.y;", ""),
            ("tile[threadIdx.x][threadIdx.y]", "tile[threadIdx.y][threadIdx.x]"),
        ],
        "writes of global memory cost 6144 sectors, where about 768",
    ),
]


@pytest.mark.parametrize(("name", "edits"), RIGHT)
def test_another_right_answer_is_accepted(name, edits):
    verdict = course.Lesson(17).check(edited(name, *edits))
    assert verdict, verdict


@pytest.mark.parametrize(("name", "edits", "complaint"), WRONG)
def test_a_plausible_wrong_answer_is_rejected(name, edits, complaint):
    verdict = course.Lesson(17).check(edited(name, *edits))
    assert verdict.status == "not right yet"
    assert complaint in verdict.message


def busiest(words):
    return max(Counter(word % 32 for word in words).values())


def test_bank_turns_agrees_with_the_picture():
    def drawn(words):
        return int(course.draw_banks({"it": words}).text.split()[1])

    assert course.Lesson(17).check(drawn, "bank_turns")


@pytest.mark.parametrize(
    ("answer", "complaint"),
    [
        (busiest, "the same word"),
        (lambda words: len(set(words)) // len({w % 32 for w in words}), "busiest bank"),
        (lambda words: len({w // 32 for w in words}), "at the same time"),
        (lambda words: busiest(set(words)) - 1, "should be 1"),
    ],
)
def test_a_wrong_count_of_turns_is_rejected(answer, complaint):
    verdict = course.Lesson(17).check(answer, "bank_turns")
    assert verdict.status == "not right yet"
    assert complaint in verdict.message


@pytest.mark.parametrize(("start", "step"), [(0, 1), (1, 1), (0, 2), (3, 5), (0, 32), (0, 33)])
def test_the_pictures_count_as_the_simulator_does(start, step):
    source = """__global__ void pick(const float* x, float* y, int start, int step) {
        __shared__ float tile[1100];
        int i = start + threadIdx.x * step;
        tile[i] = x[i];
    }"""
    x = ok.tensor(np.ones(1100), "float32", device="sim")
    profile = ok.cuda.Kernel(source, "pick").profile(1, 32, x, None, start, step)
    costs = {row.space: row.cost for row in profile.rows}
    request = {"it": [touch.element for touch in profile.touches("x")]}
    assert course.draw_sectors(request).text.startswith(f"it: {costs['global']} sectors")
    assert course.draw_banks(request).text.startswith(f"it: {costs['shared']} turn")


@pytest.mark.parametrize("draw", [course.draw_banks, course.draw_sectors])
@pytest.mark.parametrize("requests", [[0, 1], {"it": 3}, {"it": [0.5]}, {"it": [-1]}])
def test_the_pictures_refuse_what_is_no_request(draw, requests):
    with pytest.raises(ok.ArgumentError, match="lists of word numbers"):
        draw(requests)
