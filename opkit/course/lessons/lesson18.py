"""GPU: a matrix product, from naive to tensor cores."""

from collections.abc import Sequence

import opkit as ok
from opkit.course.checking import Attempt
from opkit.course.exercises import exercise
from opkit.course.launches import Launches, whole_numbers

_WARP, _SECTOR_BYTES = 32, 32
_NEIGHBOURS = "Threads that are neighbours in threadIdx.x should touch neighbours in memory."
_ROWS = "A row of a has k elements, and a row of b or of out has n. The grid's x counts columns."
# Each is (m, k, n). The costs are counted on the last, which has no ragged edge.
_ANY_SIZES = [(32, 32, 32), (2, 3, 5), (1, 1, 1), (33, 70, 7), (5, 9, 40), (3, 0, 4), (0, 4, 3)]
_EVEN_SIZE = 32, 96, 64


def _multiply(
    attempt: Attempt,
    sizes: Sequence[tuple[int, int, int]],
    note: str,
    *,
    dtype: str = "float32",
    transposed: bool = False,
) -> tuple[Launches, int]:
    """Check each size's values. Gives the last one's launches, and its number of terms."""
    for m, k, n in sizes:
        a, b = whole_numbers(attempt, m, k).numpy(), whole_numbers(attempt, k, n).numpy()
        factors = (ok.tensor(x.copy(), dtype, device="sim") for x in (a, b.T if transposed else b))
        out = ok.empty((m, n), device="sim")
        launches = Launches(attempt, out, *factors, out)
        launches.expect(a @ b, note=note)
    return launches, m * k * n


def _tile_bytes(terms: int, side: int, itemsize: int = 4) -> int:
    """What is read from global memory if each element that comes in serves `side` terms."""
    return 2 * terms // side * itemsize


def _check_matmul(attempt: Attempt) -> None:
    launches, terms = _multiply(attempt, [*_ANY_SIZES, _EVEN_SIZE], _ROWS)
    sectors = terms // _WARP * (1 + 4)  # for each term of a warp: one of a, and four of b
    launches.require_few_sectors("read", sectors * _SECTOR_BYTES, _NEIGHBOURS)
    m, _, n = _EVEN_SIZE
    remedy = f"Keep the sum in a local variable, and write it once. {_NEIGHBOURS}"
    launches.require_few_sectors("write", 4 * m * n, remedy)


@exercise(
    "A coalesced product of any shape",
    _check_matmul,
    hints=[
        "Start from `coalesced`. Its one n stands for three lengths: decide which each use means.",
        "The sum is over a[row * k + i] * b[i * n + column]. Guard with row < m && column < n. The "
        "grid is (n + 31) // 32 blocks across and (m + 31) // 32 down.",
    ],
)
def matmul(a: ok.Tensor, b: ok.Tensor, out: ok.Tensor) -> None:
    source = """
    __global__ void matmul(const float* a, const float* b, float* out, int m, int k, int n) {
        int row = blockIdx.y * 32 + threadIdx.y, column = blockIdx.x * 32 + threadIdx.x;
        if (row >= m || column >= n) return;
        float sum = 0;
        for (int i = 0; i < k; i++) sum += a[row * k + i] * b[i * n + column];
        out[row * n + column] = sum;
    }"""
    (m, k), n = a.shape, b.shape[1]
    grid = ((n + 31) // 32, (m + 31) // 32)
    ok.cuda.Kernel(source, "matmul").launch(grid, (32, 32), a, b, out, m, k, n)


def _check_linear(attempt: Attempt) -> None:
    note = "out[r][c] pairs row r of x with row c of w. Past an edge, a tile must hold 0."
    launches, terms = _multiply(attempt, [*_ANY_SIZES, _EVEN_SIZE], note, transposed=True)
    remedy = "Bring in 32 by 32 tiles of both matrices, and read each tile along its rows."
    launches.require_few_sectors("read", _tile_bytes(terms, 32), remedy)
    m, _, n = _EVEN_SIZE
    launches.require_few_sectors("write", 4 * m * n, _NEIGHBOURS)
    launches.require_no_bank_conflicts()


@exercise(
    "A linear layer, in tiles",
    _check_linear,
    hints=[
        "Load the tile of w just as you load that of x: threadIdx.y picks the row, and "
        "threadIdx.x runs along it. The block's rows of w are its columns of out.",
        "Each load is `inside ? value : 0`, and no thread returns early. The sum is over "
        "x_tile[ty][i] * w_tile[tx][i]. A warp reads a column of w_tile there, so pad it.",
    ],
)
def linear(x: ok.Tensor, w: ok.Tensor, out: ok.Tensor) -> None:
    source = """
    __global__ void linear(const float* x, const float* w, float* out, int m, int k, int n) {
        __shared__ float x_tile[32][32], w_tile[32][33];
        int tx = threadIdx.x, ty = threadIdx.y, top = blockIdx.y * 32, left = blockIdx.x * 32;
        float sum = 0;
        for (int start = 0; start < k; start += 32) {
            int along = start + tx;
            x_tile[ty][tx] = top + ty < m && along < k ? x[(top + ty) * k + along] : 0;
            w_tile[ty][tx] = left + ty < n && along < k ? w[(left + ty) * k + along] : 0;
            __syncthreads();
            for (int i = 0; i < 32; i++) sum += x_tile[ty][i] * w_tile[tx][i];
            __syncthreads();
        }
        if (top + ty < m && left + tx < n) out[(top + ty) * n + left + tx] = sum;
    }"""
    (m, k), n = x.shape, len(w)
    grid = ((n + 31) // 32, (m + 31) // 32)
    ok.cuda.Kernel(source, "linear").launch(grid, (32, 32), x, w, out, m, k, n)


def _check_big_tiles(attempt: Attempt) -> None:
    sizes = [(64, 32, 64), (128, 32, 64), (64, 96, 128)]
    launches, terms = _multiply(attempt, sizes, _ROWS)
    remedy = "Give each block 64 by 64 results, so that an element that it brings in serves 64."
    launches.require_few_sectors("read", _tile_bytes(terms, 64), remedy)
    rows = launches.usages("shared", "read")
    requests, most = sum(row.requests for row, _ in rows), terms // _WARP // 2
    if requests > most:
        _, line = max(rows, key=lambda pair: pair[0].requests)
        attempt.fail(
            f"the values are right, but it makes {requests} requests to read shared memory, where "
            f"{most} would do. The busiest line is\n{line}\n"
            "Copy 4 values of each tile into local variables, and make 16 terms of those."
        )
    launches.require_no_bank_conflicts()


@exercise(
    "Tiles that are larger than the block",
    _check_big_tiles,
    hints=[
        "Start from `registers`, with 16 by 16 threads that still have 4 by 4 results each. The "
        "tile of a is now 64 rows by 32, and that of b is 32 rows by 64.",
        "Both tiles have 2048 elements, for 256 threads. Element e is [e / 32][e % 32] of a's "
        "tile and [e / 64][e % 64] of b's. A thread's rows and columns are now 16 apart.",
    ],
)
def big_tiles(a: ok.Tensor, b: ok.Tensor, out: ok.Tensor) -> None:
    source = """
    __global__ void big_tiles(const float* a, const float* b, float* out, int k, int n) {
        __shared__ float a_tile[64][33], b_tile[32][64];
        int x = threadIdx.x, y = threadIdx.y, top = blockIdx.y * 64, left = blockIdx.x * 64;
        float sums[4][4] = {}, from_a[4], from_b[4];
        for (int start = 0; start < k; start += 32) {
            for (int e = y * 16 + x; e < 2048; e += 256) {
                a_tile[e / 32][e % 32] = a[(top + e / 32) * k + start + e % 32];
                b_tile[e / 64][e % 64] = b[(start + e / 64) * n + left + e % 64];
            }
            __syncthreads();
            for (int i = 0; i < 32; i++) {
                for (int r = 0; r < 4; r++) from_a[r] = a_tile[y + 16 * r][i];
                for (int s = 0; s < 4; s++) from_b[s] = b_tile[i][x + 16 * s];
                for (int r = 0; r < 4; r++)
                    for (int s = 0; s < 4; s++) sums[r][s] += from_a[r] * from_b[s];
            }
            __syncthreads();
        }
        for (int r = 0; r < 4; r++)
            for (int s = 0; s < 4; s++)
                out[(top + y + 16 * r) * n + left + x + 16 * s] = sums[r][s];
    }"""
    (m, k), n = a.shape, b.shape[1]
    ok.cuda.Kernel(source, "big_tiles").launch((n // 64, m // 64), (16, 16), a, b, out, k, n)


def _check_four_fragments(attempt: Attempt) -> None:
    sizes = [(32, 32, 32), (64, 16, 32), (32, 48, 96), (64, 64, 64)]
    launches, terms = _multiply(attempt, sizes, _ROWS, dtype="float16")
    flops = sum(profile.totals.tensor_core_flops for profile in launches.profiles)
    attempt.require(
        flops >= 2 * terms,
        f"the values are right, but the tensor cores do {flops} of the {2 * terms} flops.\n"
        "Leave all the multiplying to mma_sync.",
    )
    remedy = "In each step, load two fragments of a and two of b, and use each of them twice."
    launches.require_few_sectors("read", _tile_bytes(terms, 32, itemsize=2), remedy)


@exercise(
    "Use each fragment twice",
    _check_four_fragments,
    hints=[
        "It is the step from `tiled` to `registers` again, with fragments in place of floats: "
        "from_a[2], from_b[2] and sums[2][2].",
        "from_a[r] starts at a + (top + 16 * r) * k + start, and its rows are k apart. from_b[s] "
        "starts at b + start * n + left + 16 * s, and its rows are n apart.",
    ],
)
def four_fragments(a: ok.Tensor, b: ok.Tensor, out: ok.Tensor) -> None:
    source = """#include <mma.h>
    using namespace nvcuda::wmma;
    __global__ void four_fragments(const half* a, const half* b, float* out, int k, int n) {
        int top = blockIdx.y * 32, left = blockIdx.x * 32;
        fragment<matrix_a, 16, 16, 16, half, row_major> from_a[2];
        fragment<matrix_b, 16, 16, 16, half, row_major> from_b[2];
        fragment<accumulator, 16, 16, 16, float> sums[2][2];
        for (int r = 0; r < 2; r++)
            for (int s = 0; s < 2; s++) fill_fragment(sums[r][s], 0.0f);
        for (int start = 0; start < k; start += 16) {
            for (int r = 0; r < 2; r++)
                load_matrix_sync(from_a[r], a + (top + 16 * r) * k + start, k);
            for (int s = 0; s < 2; s++)
                load_matrix_sync(from_b[s], b + start * n + left + 16 * s, n);
            for (int r = 0; r < 2; r++)
                for (int s = 0; s < 2; s++) mma_sync(sums[r][s], from_a[r], from_b[s], sums[r][s]);
        }
        for (int r = 0; r < 2; r++)
            for (int s = 0; s < 2; s++) {
                float* corner = out + (top + 16 * r) * n + left + 16 * s;
                store_matrix_sync(corner, sums[r][s], n, mem_row_major);
            }
    }"""
    (m, k), n = a.shape, b.shape[1]
    ok.cuda.Kernel(source, "four_fragments").launch((n // 32, m // 32), 32, a, b, out, k, n)
