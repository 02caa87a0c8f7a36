"""Cooperative groups give NumPy's results, and their faults are at the user's line."""

import numpy as np
import pytest
from cuda_cases import Cases

import opkit as ok

HEADERS = """#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
namespace cg = cooperative_groups;
struct Best { double value; int at; };
__device__ int total(cg::thread_group group, int* room, int value) {
  for (int half = group.size() / 2, rank = group.thread_rank(); half; half /= 2) {
    room[rank] = value;
    group.sync();
    if (rank < half) value += room[rank + half];
    cg::sync(group);
  }
  return group.thread_rank() ? 0 : value;
}"""
START = """__shared__ int s[128];
__shared__ cg::block_tile_memory<128> memory;
cg::thread_block block = cg::this_thread_block(memory);
int i = block.thread_rank(), v = x[i];
cg::thread_block_tile<8> eight = cg::tiled_partition<8>(block);
auto warp = cg::tiled_partition<32>(block);
auto wide = cg::tiled_partition<64>(block);"""
X = np.random.default_rng(0).integers(-99, 99, 128).astype("int32")
RANKS = np.arange(128)


def by_group(labels, function):
    """`function` of the values of each group, for each of its threads."""
    result = np.zeros(128, int)
    for label in set(labels):
        result[labels == label] = function(X[labels == label])
    return result


def first_gets_sum(values):
    return np.pad([values.sum()], (0, len(values) - 1))


def exclusive(values):
    return values.cumsum() - values


def ballot(values):
    return ((values > 0) << np.arange(len(values))).sum()


EIGHT, WARP, WIDE = RANKS // 8, RANKS // 32, RANKS // 64
THIRDS = WARP * 3 + X % 3
LABELLED = "auto g = cg::labeled_partition(warp, (v + 99) % 3);"
RESULTS = {
    "y[i] = total(block, s, v);": first_gets_sum(X),
    "y[i] = total(cg::tiled_partition(block, 16), s + i / 16 * 16, v);": by_group(
        RANKS // 16, first_gets_sum
    ),
    "y[i] = total(eight, s + i / 8 * 8, v);": by_group(EIGHT, first_gets_sum),
    "y[i] = eight.meta_group_rank() * 100 + eight.meta_group_size();": EIGHT * 100 + 16,
    "y[i] = cg::tiled_partition<4>(warp).meta_group_rank();": RANKS % 32 // 4,
    "y[i] = eight.shfl(v, 3) + eight.shfl_xor(v, 1);": X[EIGHT * 8 + 3] + X[RANKS ^ 1],
    "y[i] = eight.shfl_down(v, 2);": X[np.where(RANKS % 8 < 6, RANKS + 2, RANKS)],
    "y[i] = eight.ballot(v > 0);": by_group(EIGHT, ballot),
    "y[i] = eight.any(v > 80) + 2 * eight.all(v > -80);": by_group(
        EIGHT, lambda v: (v > 80).any() + 2 * (v > -80).all()
    ),
    "y[i] = cg::reduce(warp, v, cg::plus<int>());": by_group(WARP, np.sum),
    "y[i] = cg::reduce(eight, float(v), cg::greater<float>());": by_group(EIGHT, np.max),
    """Best b; b.value = v * 128 + i; b.at = v;
    b = cg::reduce(warp, b, [](Best p, Best q) { return p.value < q.value ? p : q; });
    if (i % 4 == 0) ((Best*)y)[i / 4] = b;
    block.sync(); v = ((Best*)y)[i / 4].at; block.sync(); y[i] = v;""": by_group(WARP, np.min),
    "y[i] = cg::inclusive_scan(warp, v);": by_group(WARP, np.cumsum),
    "y[i] = cg::exclusive_scan(eight, v);": by_group(EIGHT, exclusive),
    "y[i] = cg::reduce(wide, v, cg::less<int>());": by_group(WIDE, np.min),
    "y[i] = cg::exclusive_scan(cg::tiled_partition<128>(block), v);": exclusive(X),
    "y[i] = wide.shfl(v, 40) + wide.any(i == 3) + wide.all(i != 3);": X[WIDE * 64 + 40] + 1,
    "s[i] = v; wide.sync(); v = s[i ^ 63]; wide.sync(); s[i] = 0; y[i] = v;": X[RANKS ^ 63],
    LABELLED + "y[i] = cg::reduce(g, v, cg::plus<int>());": by_group(THIRDS, np.sum),
    LABELLED + "y[i] = cg::exclusive_scan(g, v);": by_group(THIRDS, exclusive),
    LABELLED + "y[i] = g.ballot(v > 0);": by_group(THIRDS, ballot),
    LABELLED + "y[i] = cg::tiled_partition(g, 4).shfl(v, 0);": by_group(
        THIRDS, lambda v: v[np.arange(len(v)) // 4 * 4]
    ),
    "y[i] = cg::binary_partition(warp, v > 0).size();": by_group(WARP * 2 + (X > 0), len),
    "y[i] = 0; if (v > 0) y[i] = cg::coalesced_threads().thread_rank();": by_group(
        WARP, lambda v: exclusive(v > 0) * (v > 0)
    ),
    "y[i] = cg::invoke_one_broadcast(warp, [&] { return v; });": X[WARP * 32],
    "auto grid = cg::this_grid(); y[i] = grid.thread_rank() + grid.size();": RANKS + 128,
}
FAULTS = {
    "if (i < 64) block.sync();": ("divergence", "went past"),
    "if (i % 8) y[i] = cg::reduce(eight, v, cg::plus<int>());": ("divergence", "went past"),
    "if (i != 70) wide.sync();": ("divergence", "64 arrivals at a barrier, and 1 of them"),
    "s[i] = v; eight.sync(); y[i] = s[i ^ 8];": ("race", "reads s"),
    "s[i] = v; wide.sync(); y[i] = s[i ^ 64];": ("race", "reads s"),
    "wide.sync(); s[i] = v; y[i] = s[i ^ 32];": ("race", "reads s"),
    "int u; y[i] = cg::reduce(warp, u, cg::plus<int>());": ("uninitialised", "reads u"),
    "cg::tiled_partition(block, 24).sync();": ("crash", "tiles of 24 threads"),
}
CASES = Cases(HEADERS, "const int* x, int* y", START, [*RESULTS, *FAULTS])


def run(body):
    y = ok.empty(128, "int32", "sim")
    CASES.launch(body, 1, (16, 4, 2), ok.tensor(X, device="sim"), y)
    return y.tolist()


@pytest.mark.parametrize("body", RESULTS, ids=CASES.name)
def test_results(body):
    assert run(body) == RESULTS[body].tolist()


@pytest.mark.parametrize("body", FAULTS, ids=CASES.name)
def test_faults(body):
    with pytest.raises(ok.cuda.KernelFault, match=FAULTS[body][1]) as caught:
        run(body)
    assert (caught.value.kind, caught.value.line) == (FAULTS[body][0], CASES.line(body))


def test_a_grids_split_barrier_is_refused_at_its_line():
    source = f"{HEADERS}\n__global__ void k() {{\ncg::this_grid().barrier_arrive(); }}"
    line = source.count("\n") + 1
    with pytest.raises(ok.UnsupportedError, match=f"split barrier.* line {line}"):
        ok.cuda.Kernel(source, "k").launch(1, 1)


def test_nvidias_compiler_takes_the_same_source():
    CASES.compile_with_nvrtc()
