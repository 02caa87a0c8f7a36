"""Lesson 18's checks want right products, and the saving that each section teaches."""

import numpy as np
import pytest

import opkit as ok
from opkit import course


def edited(name, *edits):
    """The solution, as a learner would paste it, with each (old, new) replaced."""
    code = course.Lesson(18).solution(name).code
    for old, new in edits:
        assert old in code
        code = code.replace(old, new)
    names = {"ok": ok}
    exec(code, names)
    return names[name]


SWAPPED = [
    ("32 + threadIdx.y", "32 + threadIdx.x"),
    ("x * 32 + threadIdx.x", "x * 32 + threadIdx.y"),
]
SMALL_BLOCKS = [("32", "16"), ("31", "15")]
TURNED_TILE = [("w_tile[ty][tx] =", "w_tile[tx][ty] ="), ("w_tile[tx][i]", "w_tile[i][tx]")]
NO_REGISTERS = [("from_a[r] * from_b[s]", "a_tile[y + 16 * r][i] * from_b[s]")]
MMA = "mma_sync(sums[r][s], from_a[r], from_b[s], sums[r][s]);"
RELOAD = "load_matrix_sync(from_b[s], b + start * n + left + 16 * s, n);"
BY_HAND = """for (int r = top; r < top + 32; r++) {
    float sum = 0;
    int c = left + threadIdx.x;
    for (int i = 0; i < k; i++) sum += float(a[r * k + i]) * float(b[i * n + c]);
    out[r * n + c] = sum;
} return;"""

RIGHT = [
    ("matmul", SMALL_BLOCKS),
    ("linear", TURNED_TILE),
    ("big_tiles", [("y + 16 * r", "4 * y + r")]),
]

WRONG = [
    ("matmul", SWAPPED, "reads of global memory cost 202752 sectors, where about 30720"),
    ("matmul", [("(n + 31) // 32, (m + 31)", "(m + 31) // 32, (n + 31)")], "no thread wrote"),
    ("matmul", [("out, m, k, n)", "out, m, n, k)")], "out-of-bounds"),
    ("linear", [("[32][33]", "[32][32]")], "bank conflict"),
    ("linear", [("float sum = 0;", "float sum = 0; if (top + ty >= m) return;")], "uninitialised"),
    ("linear", [("[tx][i];\n            __syncthreads();", "[tx][i];")], "race"),
    ("big_tiles", NO_REGISTERS, "Copy 4 values of each tile"),
    ("big_tiles", [("(n // 64, m // 64)", "(m // 64, n // 64)")], "out-of-bounds"),
    ("four_fragments", [(MMA, f"{{ {RELOAD} {MMA} }}")], "use each of them twice"),
    ("four_fragments", [("blockIdx.x * 32;", f"blockIdx.x * 32; {BY_HAND}")], "cores do 0 of"),
    ("four_fragments", [("m // 32), 32,", "m // 32), 16,")], "divergence"),
]


@pytest.mark.parametrize(("name", "edits"), RIGHT)
def test_another_right_answer_is_accepted(name, edits):
    verdict = course.Lesson(18).check(edited(name, *edits))
    assert verdict, verdict


@pytest.mark.parametrize(("name", "edits", "complaint"), WRONG)
def test_a_plausible_wrong_answer_is_rejected(name, edits, complaint):
    verdict = course.Lesson(18).check(edited(name, *edits))
    assert verdict.status == "not right yet"
    assert complaint in verdict.message


@pytest.mark.parametrize(
    ("name", "remedy"), [("linear", "32 by 32 tiles"), ("big_tiles", "64 by 64 results")]
)
def test_the_answer_of_an_earlier_step_is_not_enough(name, remedy):
    matmul = edited("matmul")

    def answer(a, b, out):
        matmul(a, ok.tensor(b.numpy().T.copy(), device="sim") if name == "linear" else b, out)

    assert remedy in course.Lesson(18).check(answer, name).message


@pytest.fixture
def profile():
    source = """__global__ void spread(const float* x, float* y, float* flat) {
        int t = threadIdx.x;
        if (blockIdx.x == 0) y[t] = x[t / 2] + x[0];
        else flat[t] = x[7];
    }"""
    x, y = (ok.tensor(np.ones((2, 4)), "float32", device="sim") for _ in range(2))
    return ok.cuda.Kernel(source, "spread").profile(2, 4, x, y, ok.empty(4, device="sim"))


def test_reuse_is_drawn_for_the_first_block(profile):
    picture = course.draw_reuse([profile], ["x", "y"])
    assert picture.text == "spread: 2 elements of x, 2 to 6 times each; 4 elements of y, once each"
    assert picture.png.startswith(b"\x89PNG")


def test_reuse_is_drawn_only_for_the_matrices_of_profiles(profile):
    with pytest.raises(ok.ArgumentError, match="list of what"):
        course.draw_reuse(profile, ["x"])
    for name in ("flat", "z"):
        with pytest.raises(ok.InvalidValueError, match=f"touches no matrix '{name}'"):
            course.draw_reuse([profile], [name])
