"""The simulator, with every check on, against Numba's CUDA simulator on the same kernels.

Run `python benchmarks/simulator.py`, with the `bench` extra. Times include the launch and leave
out compiling, which is reported apart.
"""

import os
import tempfile
import time

import numpy as np
from timing import best_times, markdown_table

import opkit as ok

os.environ["NUMBA_ENABLE_CUDASIM"] = "1"
from numba import cuda, float32

TILE = 16
SOURCE = """
__global__ void exponential(const float* x, float* y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = expf(x[i]);
}
template <int TILE> __global__ void matmul(const float* a, const float* b, float* c, int n) {
  __shared__ float left[TILE][TILE], right[TILE][TILE];
  int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * TILE + y, column = blockIdx.x * TILE + x;
  float sum = 0;
  for (int start = 0; start < n; start += TILE) {
    left[y][x] = a[row * n + start + x];
    right[y][x] = b[(start + y) * n + column];
    __syncthreads();
    for (int k = 0; k < TILE; k++) sum += left[y][k] * right[k][x];
    __syncthreads();
  }
  c[row * n + column] = sum;
}
__global__ void naive(const float* a, const float* b, float* c, int n) {
  int row = blockIdx.y * 16 + threadIdx.y, column = blockIdx.x * 16 + threadIdx.x;
  float sum = 0;
  for (int k = 0; k < n; k++) sum += a[row * n + k] * b[k * n + column];
  c[row * n + column] = sum;
}
__global__ void in_registers(const float* a, const float* b, float* c, int n) {
  __shared__ float left[64][8], right[8][64];
  int t = threadIdx.x, x = t % 8 * 8, y = t / 8 * 8, top = blockIdx.y * 64, side = blockIdx.x * 64;
  float sums[8][8] = {}, column[8], row[8];
  for (int start = 0; start < n; start += 8) {
    for (int k = 0; k < 8; k++) {
      left[t][k] = a[(top + t) * n + start + k];
      right[k][t] = b[(start + k) * n + side + t];
    }
    __syncthreads();
    for (int k = 0; k < 8; k++) {
      for (int i = 0; i < 8; i++) column[i] = left[y + i][k], row[i] = right[k][x + i];
      for (int i = 0; i < 8; i++)
        for (int j = 0; j < 8; j++) sums[i][j] += column[i] * row[j];
    }
    __syncthreads();
  }
  for (int i = 0; i < 8; i++)
    for (int j = 0; j < 8; j++) c[(top + y + i) * n + side + x + j] = sums[i][j];
}"""


@cuda.jit
def exponential(x, y, n):
    i = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
    if i < n:
        y[i] = np.exp(x[i])


@cuda.jit
def matmul(a, b, c, n):
    left = cuda.shared.array((TILE, TILE), float32)
    right = cuda.shared.array((TILE, TILE), float32)
    x, y = cuda.threadIdx.x, cuda.threadIdx.y
    row, column = cuda.blockIdx.y * TILE + y, cuda.blockIdx.x * TILE + x
    total = np.float32(0)
    for start in range(0, n, TILE):
        left[y, x] = a[row, start + x]
        right[y, x] = b[start + y, column]
        cuda.syncthreads()
        for k in range(TILE):
            total += left[y, k] * right[k, x]
        cuda.syncthreads()
    c[row, column] = total


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def compare(title, name, peer, grid, block, inputs, expected):
    kernel, n = ok.cuda.Kernel(SOURCE, name), len(expected)
    ours = [*(ok.tensor(x, device="sim") for x in inputs), ok.empty(expected.shape, device="sim")]
    first = seconds(lambda: kernel.launch(grid, block, *ours, n))
    own = best_times({"sim": lambda: kernel.launch(grid, block, *ours, n)}, 5)["sim"]
    np.testing.assert_allclose(ours[-1].numpy(), expected, rtol=1e-5)
    if peer is None:  # Numba would take many minutes
        return [title, f"{1000 * first:,.1f}", f"{1000 * own:,.1f}", "-", "-"]
    theirs = [*map(cuda.to_device, inputs), cuda.to_device(np.zeros_like(expected))]
    other = min(seconds(lambda: peer[grid, block](*theirs, n)) for _ in range(2))
    np.testing.assert_allclose(theirs[-1].copy_to_host(), expected, rtol=1e-5)
    times = [f"{1000 * each:,.1f}" for each in (first, own, other)]
    return [title, *times, f"{other / own:,.0f}"]


def main():
    rng = np.random.default_rng(0)
    x, (a, b) = rng.random(2**14, "float32"), rng.random((2, 64, 64), "float32")
    tiles = (4, 4), (TILE, TILE)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["OPKIT_CACHE_DIR"] = folder
        nothing = ok.cuda.Kernel("__global__ void nothing() {}", "nothing")
        print(f"First launch ever: {seconds(lambda: nothing.launch(1, 1)):.2f} s")
        launch = best_times({"sim": lambda: nothing.launch(1, 1)}, 20)["sim"]
        print(f"A later empty launch: {1e6 * launch:.0f} us\n")
        rows = [
            compare("exp, 16,384", "exponential", exponential, 64, 256, [x], np.exp(x)),
            compare("matmul, 64 x 64", f"matmul<{TILE}>", matmul, *tiles, [a, b], a @ b),
        ]
        a, b = rng.random((2, 256, 256), "float32")
        rows += [
            compare(f"{title}, 256 x 256", name, None, grid, block, [a, b], a @ b)
            for title, name, grid, block in [
                ("tiled matmul", f"matmul<{TILE}>", (16, 16), (TILE, TILE)),
                ("naive matmul", "naive", (16, 16), (16, 16)),
                ("matmul in registers", "in_registers", (4, 4), 64),
            ]
        ]
    print(markdown_table(["Kernel", "Compile and run, ms", "sim, ms", "Numba, ms", "Ratio"], rows))


if __name__ == "__main__":
    main()
