"""GPU: coalescing and banks."""

import numpy as np

import opkit as ok
from opkit.course.checking import Attempt
from opkit.course.exercises import exercise
from opkit.course.launches import Launches, whole_numbers

_NEIGHBOURS = "Threads that are neighbours in threadIdx.x should touch neighbours in memory."


def _check_column_sums(attempt: Attempt) -> None:
    note = "Start each sum at 0, and add every row once."
    odd = int(attempt.rng.integers(1100, 1300)) | 1
    for rows, columns in [(4, 32), (3, 5), (1, 1), (37, 70), (0, 4), (3, 0), (2, odd), (32, 64)]:
        x, out = whole_numbers(attempt, rows, columns), ok.empty((columns,), device="sim")
        wanted = x.numpy().sum(axis=0)
        launches = Launches(attempt, out, x, out)
        launches.expect(wanted, note=note)
    launches.require_few_sectors("read", 4 * rows * columns, _NEIGHBOURS)


@exercise(
    "Sum each column",
    _check_column_sums,
    hints=[
        "At each moment, the lanes of a warp should be reading neighbours in one row.",
        "Give each column one thread, which loops over the rows. No shared memory is needed.",
    ],
)
def column_sums(x: ok.Tensor, out: ok.Tensor) -> None:
    source = """__global__ void column_sums(const float* x, float* out, int rows, int columns) {
        int c = blockIdx.x * blockDim.x + threadIdx.x;
        if (c >= columns) return;
        float sum = 0;
        for (int r = 0; r < rows; ++r) sum += x[r * columns + c];
        out[c] = sum;
    }"""
    rows, columns = x.shape
    kernel = ok.cuda.Kernel(source, "column_sums")
    kernel.launch((columns + 255) // 256, 256, x, out, rows, columns)


def _check_bank_turns(attempt: Attempt) -> None:
    for step in (1, 32, 33, 2, 34, 48):
        words = [step * lane for lane in range(32)]
        attempt.compare(
            words, note="Word w is in bank w % 32, and the banks work at the same time."
        )
    for words in ([5] * 32, [0, 32] * 16):
        attempt.compare(words, note="Lanes that want the same word get it in one turn.")
    attempt.compare([*range(30), 32, 64], note="The busiest bank decides.")
    for _ in range(10):
        attempt.compare(attempt.rng.integers(200, size=32).tolist())


@exercise(
    "Count the turns",
    _check_bank_turns,
    hints=[
        "First drop the repeated words. Then sort the others into their banks.",
        "Make a list of w % 32 for each w in set(words). How often does its commonest item occur?",
    ],
)
def bank_turns(words: list[int]) -> int:
    banks = [word % 32 for word in set(words)]
    return max(banks.count(bank) for bank in range(32))


def _check_rotate(attempt: Attempt) -> None:
    odd = (attempt.rng.integers(33, 90, 2) | 1).tolist()
    for rows, columns in [(32, 32), (2, 3), (1, 1), (70, 33), (5, 40), odd, (0, 4), (64, 96)]:
        x, out = whole_numbers(attempt, rows, columns), ok.empty((columns, rows), device="sim")
        wanted = np.rot90(x.numpy())
        launches = Launches(attempt, out, x, out)
        launches.expect(wanted, note="The last column of x becomes the first row of out.")
    for access in ("read", "write"):
        launches.require_few_sectors(access, 4 * rows * columns, _NEIGHBOURS)
    launches.require_no_bank_conflicts()


@exercise(
    "Rotate an image",
    _check_rotate,
    hints=[
        "It is the tiled transpose, with the rows of the result in reverse order: x[r][c] goes to "
        "out[columns - 1 - c][r].",
        "The load and the store need different guards, since a thread stores another element than "
        "it loaded. Keep the barrier outside both, and pad the tile.",
    ],
)
def rotate(x: ok.Tensor, out: ok.Tensor) -> None:
    source = """__global__ void rotate(const float* x, float* out, int rows, int columns) {
        __shared__ float tile[32][33];
        int top = blockIdx.y * 32, left = blockIdx.x * 32;
        int r = top + threadIdx.y, c = left + threadIdx.x;
        if (r < rows && c < columns) tile[threadIdx.y][threadIdx.x] = x[r * columns + c];
        __syncthreads();
        r = top + threadIdx.x;
        c = left + threadIdx.y;
        if (r < rows && c < columns) {
            out[(columns - 1 - c) * rows + r] = tile[threadIdx.x][threadIdx.y];
        }
    }"""
    rows, columns = x.shape
    grid = ((columns + 31) // 32, (rows + 31) // 32)
    ok.cuda.Kernel(source, "rotate").launch(grid, (32, 32), x, out, rows, columns)
