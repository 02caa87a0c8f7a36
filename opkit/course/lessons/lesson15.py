"""GPU: threads, blocks and strides."""

import math

import numpy as np

import opkit as ok
from opkit.course.checking import Attempt
from opkit.course.exercises import exercise
from opkit.course.launches import Launches, whole_numbers

# Atomics and barriers come in lesson 16, and nothing here needs them.
_RACE = "Two threads work on the same element. Check the arithmetic that gives each its own."


def _check_relu(attempt: Attempt) -> None:
    for n in (256, 5, 1, 257, 0, 1025, int(attempt.rng.integers(3000, 4000)) | 1):
        x, out = whole_numbers(attempt, n), ok.empty((n,), device="sim")
        wanted = np.maximum(x.numpy(), 0)
        launches = Launches(attempt, out, x, out, race=_RACE)
        launches.expect(wanted)
        launches.require_shared_work(64)
    x = ok.tensor([math.nan, -2.0, 3.0, math.inf, -math.inf], device="sim")
    out = ok.empty((5,), device="sim")
    note = "NaN must stay NaN. Every <, > or == with it is false, and max() and fmaxf() drop it."
    Launches(attempt, out, x, out).expect(np.array([math.nan, 0, 3, math.inf, 0], "f4"), note=note)


@exercise(
    "A whole kernel, and its launch",
    _check_relu,
    hints=[
        "Three parts: work out i, test it against n, and launch enough blocks to cover n.",
        "Launch (n + 255) // 256 blocks of 256. NaN < 0 is false, so x < 0 ? 0 : x keeps a NaN.",
    ],
)
def relu(x: ok.Tensor, out: ok.Tensor) -> None:
    source = """__global__ void relu(const float* x, float* out, int n) {
        int i = blockIdx.x * blockDim.x + threadIdx.x;
        if (i < n) out[i] = x[i] < 0 ? 0 : x[i];
    }"""
    n = len(x)
    ok.cuda.Kernel(source, "relu").launch((n + 255) // 256, 256, x, out, n)


def _check_accumulate(attempt: Attempt) -> None:
    cases = [(64, 2, 32), (5, 1, 32), (100, 1, 32), (100, 2, 32), (0, 2, 32), (9, 1, 1)]
    cases += [(int(attempt.rng.integers(500, 900)), *shape) for shape in [(3, 64), (7, 5)]]
    for n, blocks, threads in cases:
        x, total = whole_numbers(attempt, n), whole_numbers(attempt, n)
        wanted = total.numpy() + x.numpy()
        launches = Launches(attempt, total, x, total, blocks, threads, race=_RACE)
        shapes = [(math.prod(each.grid), math.prod(each.block)) for each in launches.profiles]
        attempt.require(
            shapes == [(blocks, threads)] or n == 0,
            f"it should launch once, with grid {blocks} and block {threads}.",
        )
        launches.expect(wanted, "total", "Every element needs one visit, however few the threads.")
        launches.require_shared_work(-(-n // (blocks * threads)))


@exercise(
    "Any length on any grid",
    _check_accumulate,
    hints=[
        "Each thread starts at its own number and loops. How far must it jump to pass all others?",
        "The grid has gridDim.x * blockDim.x threads. The loop's test is also the guard.",
    ],
)
def accumulate(x: ok.Tensor, total: ok.Tensor, blocks: int, threads: int) -> None:
    source = """__global__ void accumulate(const float* x, float* total, int n) {
        int first = blockIdx.x * blockDim.x + threadIdx.x;
        for (int i = first; i < n; i += gridDim.x * blockDim.x) total[i] += x[i];
    }"""
    ok.cuda.Kernel(source, "accumulate").launch(blocks, threads, x, total, len(x))


def _check_add(attempt: Attempt) -> None:
    note = "Each input has its own two strides, and a grid's first number counts along the columns."
    for rows, columns in [(3, 5), (1, 1), (37, 70), (70, 37), (0, 4), (4, 0)]:
        dense, other = whole_numbers(attempt, rows, columns), whole_numbers(attempt, rows, columns)
        turned = whole_numbers(attempt, columns, rows).t()
        gaps = whole_numbers(attempt, rows + 1, 2 * columns + 1)[1:, 1::2]
        row = whole_numbers(attempt, columns).expand(rows, columns)
        column = whole_numbers(attempt, rows, 1).expand(rows, columns)
        for a, b in [(dense, other), (turned, dense), (dense, gaps), (gaps, row), (column, turned)]:
            out = ok.empty((rows, columns), device="sim")
            wanted = a.numpy() + b.numpy()
            launches = Launches(attempt, out, a, b, out, race=_RACE)
            launches.expect(wanted, note=note)
        launches.require_shared_work(32)


@exercise(
    "Add matrices with any strides",
    _check_add,
    hints=[
        "Start from copy2d. Each input needs its own two strides; out's are (columns, 1).",
        "Broadcasting needs no code: it is a stride of 0. Remember strided=True, and that the "
        "grid's first number counts blocks along the columns.",
    ],
)
def add(a: ok.Tensor, b: ok.Tensor, out: ok.Tensor) -> None:
    source = """__global__ void add(const float* a, int2 a_strides, const float* b, int2 b_strides,
                                    float* out, int rows, int columns) {
        int column = blockIdx.x * blockDim.x + threadIdx.x;
        int row = blockIdx.y * blockDim.y + threadIdx.y;
        if (row < rows && column < columns) {
            out[row * columns + column] = a[row * a_strides.x + column * a_strides.y]
                                        + b[row * b_strides.x + column * b_strides.y];
        }
    }"""
    rows, columns = out.shape
    grid = ((columns + 31) // 32, (rows + 7) // 8)
    kernel = ok.cuda.Kernel(source, "add", strided=True)
    kernel.launch(grid, (32, 8), a, a.strides, b, b.strides, out, rows, columns)


def _check_flatten(attempt: Attempt) -> None:
    views = [
        whole_numbers(attempt, 2, 3, 4, 5),
        whole_numbers(attempt, 2, 4, 5, 3).permute(0, 3, 1, 2),
        whole_numbers(attempt, 3, 4, 5, 7)[1:, :, 1:4, ::2],
        whole_numbers(attempt, 1, 3, 1, 1).expand(2, 3, 4, 5),
        whole_numbers(attempt, 1, 1, 1, 1),
        whole_numbers(attempt, 2, 0, 3, 4),
    ]
    for _ in range(3):
        base = whole_numbers(attempt, *attempt.rng.permutation([3, 5, 8, 11]).tolist())
        views.append(base[:, 1:].permute(*attempt.rng.permutation(4).tolist()))
    for x in views:
        out = ok.empty((math.prod(x.shape),), device="sim")
        wanted = x.numpy().flatten()
        launches = Launches(attempt, out, x, out, race=_RACE)
        launches.expect(wanted, note="Take i apart as slot_of does: the last axis, .w, goes first.")
        launches.require_shared_work(32)


@exercise(
    "contiguous(), for four axes",
    _check_flatten,
    hints=[
        "Thread i writes out[i]. Take i apart into four indices, the last axis first, as you "
        "would take a number apart into digits.",
        "For each axis from 3 down to 0: slot += rest % length * stride, then rest /= length.",
    ],
)
def flatten(x: ok.Tensor, out: ok.Tensor) -> None:
    source = """__global__ void flatten(const float* x, int4 shape, int4 steps, float* out, int n) {
        int i = blockIdx.x * blockDim.x + threadIdx.x;
        if (i >= n) return;
        int lengths[4] = {shape.x, shape.y, shape.z, shape.w};
        int strides[4] = {steps.x, steps.y, steps.z, steps.w};
        int rest = i, slot = 0;
        for (int axis = 3; axis >= 0; --axis) {
            slot += rest % lengths[axis] * strides[axis];
            rest /= lengths[axis];
        }
        out[i] = x[slot];
    }"""
    n = len(out)
    kernel = ok.cuda.Kernel(source, "flatten", strided=True)
    kernel.launch((n + 255) // 256, 256, x, x.shape, x.strides, out, n)
