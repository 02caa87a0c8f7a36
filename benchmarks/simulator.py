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
    theirs = [*map(cuda.to_device, inputs), cuda.to_device(np.zeros_like(expected))]
    first = seconds(lambda: kernel.launch(grid, block, *ours, n))
    own = best_times({"sim": lambda: kernel.launch(grid, block, *ours, n)}, 5)["sim"]
    other = min(seconds(lambda: peer[grid, block](*theirs, n)) for _ in range(2))
    for found in (ours[-1].numpy(), theirs[-1].copy_to_host()):
        np.testing.assert_allclose(found, expected, rtol=1e-5)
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
    print(markdown_table(["Kernel", "Compile and run, ms", "sim, ms", "Numba, ms", "Ratio"], rows))


if __name__ == "__main__":
    main()
