"""The barrier of a whole grid: what it orders, what survives it, and its faults."""

import numpy as np
import pytest
from cuda_cases import Cases

import opkit as ok

BLOCKS, THREADS = 3, 64
RANKS = np.arange(BLOCKS * THREADS)
MIRRORED = RANKS // THREADS * THREADS + THREADS - 1 - RANKS % THREADS
RESULTS = {
    "x[i] = i; grid.sync(); y[i] = x[n - 1 - i] + grid.is_valid();": RANKS[::-1] + 1,
    """int v = i; for (int r = 0; r < 5; r++) {
       x[i] = v; grid.sync(); v = x[(i + 70) % n]; cg::sync(grid); } y[i] = v;""": (
        (RANKS + 350) % len(RANKS)
    ),
    "s[t] = i; int a[4]; a[t % 4] = i; grid.sync(); y[i] = s[63 - t] + a[t % 4];": MIRRORED + RANKS,
    "atomicAdd(x, 1); grid.sync(); y[i] = *x; grid.sync(); if (i == 70) *x = 0;": len(RANKS),
    "if (t >= 40) return; x[i] = 1; grid.sync(); y[i] = x[(i + 64) % n];": RANKS % THREADS < 40,
    """auto tile = cg::tiled_partition<64>(cg::this_thread_block()); tile.sync(); grid.sync();
       y[i] = tile.shfl(i, 1);""": RANKS // THREADS * THREADS + 1,
    """x[i] = i; __pipeline_memcpy_async(s + t, x + i, 4); __pipeline_commit(); grid.sync();
       __pipeline_wait_prior(0); __syncthreads(); y[i] = s[63 - t];""": MIRRORED,
}
# The kind of fault, and the blocks that it names.
FAULTS = {
    "grid.sync(); x[i] = 1; y[i] = x[(i + 64) % n];": ("race", [0, 1]),
    "y[i] = x[i]; grid.sync(); if (blockIdx.x) y[i] = x[t]; if (i == 130) x[2] = 1;": (
        "race",
        [1, 2],
    ),
    "grid.sync(); s[t] = 1; y[i] = s[63 - t];": ("race", [0, 0]),
    "if (blockIdx.x != 1) s[t] = 1; grid.sync(); y[i] = s[t];": ("uninitialised", [1]),
    "int v; if (i != 70) v = 1; s[t] = v; grid.sync(); y[i] = s[t];": ("uninitialised", [1]),
    "if (blockIdx.x != 1) grid.sync();": ("divergence", [0, 1]),
    "if (t < 32) grid.sync();": ("divergence", [0, 0]),
}
ENDLESS = "while (n) grid.sync();"
CASES = Cases(
    """#include <cooperative_groups.h>
    #include <cuda_pipeline.h>
    namespace cg = cooperative_groups;""",
    "int* x, int* y",
    """__shared__ int s[64]; auto grid = cg::this_grid();
    int t = threadIdx.x, i = grid.thread_rank(), n = grid.size();""",
    [*RESULTS, *FAULTS, ENDLESS],
)


def launch(body, blocks=BLOCKS, **options):
    x, y = (ok.tensor(np.zeros(len(RANKS)), "int32", "sim") for _ in "xy")
    faults = CASES.launch(body, blocks, THREADS, x, y, **{"cooperative": True} | options)
    return y.numpy(), faults


@pytest.mark.parametrize("body", RESULTS, ids=CASES.name)
def test_results(body):
    np.testing.assert_array_equal(launch(body)[0], RESULTS[body])


@pytest.mark.parametrize("body", FAULTS, ids=CASES.name)
def test_faults(body):
    with pytest.raises(ok.cuda.KernelFault) as caught:
        launch(body)
    fault = caught.value
    assert (fault.kind, [each.block[0] for each in fault.threads]) == FAULTS[body], str(fault)
    assert fault.line == CASES.line(body)
    assert fault.kind in [each.kind for each in launch(body, keep_going=True)[1]]


def test_an_endless_loop_around_it_times_out():
    with pytest.raises(ok.cuda.KernelFault, match="still looping"):
        launch(ENDLESS, timeout=0.02)


def test_the_launch_must_be_cooperative_and_fit_the_card():
    with pytest.raises(ok.cuda.KernelFault, match="not cooperative"):
        launch(ENDLESS, cooperative=False)
    with pytest.raises(ok.InvalidValueError, match="A100 holds 3456 of these; found 3457"):
        launch(ENDLESS, blocks=108 * 32 + 1)
