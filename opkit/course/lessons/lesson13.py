"""Fast on a CPU."""

import itertools

import numpy as np

import opkit as ok
from opkit.core.dtypes import Array
from opkit.course.checking import Attempt
from opkit.course.exercises import exercise

_LANES, _ROWS, _UNTOUCHED = 8, 6, -77.0
# The pool chooses its own ranges, so this calls the learner's function on one that the check picks.
_SOME_ROWS = """
void some_rows(ok::Range, const float* x, float* sums, ok::int64 n, ok::int64 from, ok::int64 to) {
  %s(ok::Range{from, to}, x, sums, n);
}"""


def _in_lanes(x: Array, lanes: int) -> Array:
    partial = np.zeros((len(x), lanes), np.float32)
    for i in range(x.shape[1]):
        partial[:, i % lanes] += x[:, i]
    return partial.cumsum(1)[:, -1]  # cumsum adds in order, as sum need not


def _sums(driver: ok.cpu.Kernel, x: Array, begin: int, end: int) -> Array:
    sums = ok.tensor(np.full(len(x), _UNTOUCHED), "float32")
    driver.launch(1, ok.tensor(x), sums, x.shape[1], begin, end)
    return sums.numpy()


def _check_row_sums(attempt: Attempt) -> None:
    kernel = attempt.call()
    attempt.require(isinstance(kernel, ok.cpu.Kernel), "it should return an ok.cpu.Kernel.")
    kernel.launch(0, ok.empty(1), ok.empty(1), 1)  # so that errors are about the learner's source
    driver = ok.cpu.Kernel(kernel.source + _SOME_ROWS % kernel.name, "some_rows")
    for n, (begin, end) in itertools.product((64, 67, 5, 0, 203), [(0, _ROWS), (2, 5)]):
        attempt.case = f"your kernel on rows {begin} to {end - 1} of {_ROWS}, with n = {n}"
        whole = attempt.rng.integers(1, 100, (_ROWS, n)).astype(np.float32)  # any order is exact
        kernel.launch(_ROWS, ok.tensor(whole), ok.empty(_ROWS), n)  # a fault bears its own name
        found = _sums(driver, whole, begin, end)
        attempt.require(
            (np.delete(found, np.s_[begin:end]) == _UNTOUCHED).all(),
            "it writes outside its range of rows. Those sums belong to other threads.",
        )
        note = "Start each row from 0, and add each element once, whether or not 8 divides n."
        attempt.expect(found[begin:end], whole.sum(1)[begin:end], "sums", note=note, rtol=0)

        x = attempt.rng.normal(size=(_ROWS, n)).astype(np.float32)
        found = _sums(driver, x, begin, end)[begin:end]
        note = "The order decides the last bits. Element i goes to float partial sum i % 8."
        if np.array_equal(found, _in_lanes(x, 1)[begin:end]):
            note = "These are the bits of one running total, which cannot be vectorised."
        attempt.expect(found, _in_lanes(x, _LANES)[begin:end], "sums", note=note, rtol=0)


@exercise(
    "A sum that vectorises",
    _check_row_sums,
    hints=[
        "For each row, start from `float partial[8] = {};`, which is eight zeros.",
        "Step i by 8 while i + 8 <= n, with an inner loop over the lanes. Then do what is left.",
    ],
)
def row_sums() -> ok.cpu.Kernel:
    source = """void row_sums(ok::Range rows, const float* x, float* sums, ok::int64 n) {
        for (ok::int64 row = rows.begin; row < rows.end; ++row) {
            const float* values = x + row * n;
            float partial[8] = {}, total = 0;
            ok::int64 i = 0;
            for (; i + 8 <= n; i += 8) {
                for (int lane = 0; lane < 8; ++lane) partial[lane] += values[i + lane];
            }
            for (; i < n; ++i) partial[i % 8] += values[i];
            for (int lane = 0; lane < 8; ++lane) total += partial[lane];
            sums[row] = total;
        }
    }"""
    return ok.cpu.Kernel(source, "row_sums")


def _check_least_time(attempt: Attempt) -> None:
    # Slow machines, so that the times are easy to work out by hand.
    compute = "Here arithmetic is the limit: each of m * k * n terms is a multiply and an add."
    memory = "Here memory is the limit: both inputs and the result, at 4 bytes an element."
    overlap = "Memory and arithmetic work at the same time, so only the slower of them counts."
    for _ in range(8):
        m, k, n = attempt.rng.integers(40, 90, 3).tolist()
        bandwidth = float(attempt.rng.choice([100, 200, 400]))
        attempt.compare(m, k, n, bandwidth, 500.0, note=f"{compute}\n{overlap}")
        attempt.compare(1, k, n, bandwidth, 500.0, note=f"{memory}\n{overlap}")
        attempt.compare(m, 1, n, bandwidth, 500.0, note=f"{memory}\n{overlap}")


@exercise(
    "The roofline of a matrix product",
    _check_least_time,
    hints=[
        "Work out two times: flops / arithmetic, and bytes / bandwidth.",
        "There are 2 * m * k * n flops, and m * k + k * n + m * n elements of 4 bytes.",
    ],
)
def least_time(m: int, k: int, n: int, bandwidth: float, arithmetic: float) -> float:
    flops, nbytes = 2 * m * k * n, 4 * (m * k + k * n + m * n)
    return max(flops / arithmetic, nbytes / bandwidth)
