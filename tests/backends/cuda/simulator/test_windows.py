"""The short way through the checks (runtime/windows.h) gives the same verdicts as the long way.

A profile counts every access, and so takes the long way. Both run the same random programs.
"""

import numpy as np
import pytest

import opkit as ok
from opkit.backends.cuda.devices import driver

SOURCE = """
#define AT(T) ((T*)p)[i * 4 / (int)sizeof(T)]
#define READ(T) { T value = AT(T); sum += *(char*)&value; }
#define WRITE(T) { T value = {}; *(char*)&value = step % 3; AT(T) = value; }
__global__ void run(const int* operations, const int* indices, int* g, int* sums, int steps) {
  __shared__ int s[1100];
  int t = blockIdx.x * 64 + threadIdx.x, sum = 0;
  for (int i = threadIdx.x; i < 1090; i += 64) s[i] = 0;
  __syncthreads();
  for (int step = 0; step < steps; step++) {
    int operation = operations[step] / 2, i = indices[step * 128 + t];
    int* p = operations[step] % 2 ? g : s;
    if (operation == 0) __syncthreads();
    if (operation == 1) __syncwarp();
    if (operation == 2) __shfl_sync(~0u, 0, 0);
    if (i < 0) continue;
    if (operation == 3) READ(int)
    if (operation == 4) for (int end = i + 2; i < end; i++) READ(int)  // as tiles.py has it
    if (operation == 5) WRITE(int)
    if (operation == 6) READ(int4)
    if (operation == 7) WRITE(int4)
    if (operation == 8) READ(short)
    if (operation == 9) WRITE(long long)
    if (operation == 10) sum += atomicAdd(p + i, 1);
    if (operation == 11) sum += ((volatile int*)p)[i];
    if (operation == 12) { __threadfence(); sum += atomicAdd(g + 4000, 1); }
  }
  sums[t] = sum;
}"""
RUN = ok.cuda.Kernel(SOURCE, "run")
WEIGHTS = np.array([6, 2, 1, 6, 6, 4, 1, 1, 0.3, 0.3, 0.2, 0.2, 0.5])


def program(rng):
    """Threads crowd on a few elements: at the start, across two pages of history, or at the end."""
    steps, weights = rng.integers(4, 30), WEIGHTS * (rng.random(len(WEIGHTS)) < 0.8)
    operations = rng.choice(len(WEIGHTS), steps, p=weights / weights.sum())
    start, width = rng.choice([0, 0, 1020, 1020, 1084]), rng.choice([2, 8, 18])
    indices = start + rng.integers(0, width, (steps, 128))
    writes = np.isin(operations, [5, 7, 9, 10])[:, None]
    share = np.where(writes, 0.012, rng.choice([0.02, 0.1, 1], (steps, 1)))
    indices[rng.random(indices.shape) > share] = -1
    return 2 * operations + (rng.random(steps) < rng.choice([0, 0.3, 1])), indices


def outcome(launch, blocks, operations, indices):
    arrays = operations, indices, np.zeros(4096), np.zeros(128)
    tensors = [ok.tensor(each, "int32", "sim") for each in arrays]
    faults = launch(blocks, 64, *tensors, len(operations))
    return [str(fault) for fault in faults], [each.tolist() for each in tensors[2:]]


def launcher(touches):
    """It keeps going, to see more faults, and to need no new worker after each."""

    def launch(grid, block, *arguments):
        compiled, settings = RUN._prepare("sim", grid, block, arguments, 0, 10)
        return driver("sim").run(compiled, settings._replace(keep_going=True), touches).survived

    return launch


@pytest.mark.parametrize("seed", range(2))
def test_both_ways_agree(seed):
    rng, clean = np.random.default_rng(seed), 0
    for _ in range(150):
        case = rng.integers(1, 3), *program(rng)
        short = outcome(launcher(touches=0), *case)
        assert short == outcome(launcher(touches=1), *case)
        clean += not short[0]
    assert 20 < clean < 130
