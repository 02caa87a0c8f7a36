"""A copy's destination may be read after the wait for it, and not before."""

import re

import numpy as np
import pytest
from cuda_cases import Cases

import opkit as ok

TOP = """#include <cooperative_groups.h>
#include <cooperative_groups/memcpy_async.h>
#include <cuda/barrier>
#include <cuda/pipeline>
#include <cuda_pipeline.h>
namespace cg = cooperative_groups;"""
START = """__shared__ __align__(16) int s[256];
__shared__ cuda::barrier<cuda::thread_scope_block> bar;
__shared__ cuda::pipeline_shared_state<cuda::thread_scope_block, 2> state;
auto block = cg::this_thread_block();
int i = threadIdx.x, j = 63 - i, sum = 0;"""
OWN = "__pipeline_memcpy_async(s + i, x + i, 4); __pipeline_commit();"
NEXT = "__pipeline_memcpy_async(s + 64 + i, x + 64 + i, 4); __pipeline_commit();"
WAIT = "__pipeline_wait_prior(0);"
INIT = "if (i == 0) init(&bar, 64); block.sync();"
BOUND = "cuda::memcpy_async(block, s, x, 256, bar);"
RING = """auto pipe = cuda::make_pipeline(block, &state);
for (int use = 0, fetch = 0; use < 4; use++) {
  for (; fetch < 4 && fetch < use + 2; fetch++) {
    pipe.producer_acquire();
    cuda::memcpy_async(block, s + fetch % 2 * 64, x + fetch * 64, 256, pipe);
    pipe.producer_commit();
  }
  pipe.consumer_wait(); sum += s[use % 2 * 64 + j]; pipe.consumer_release();
}
y[i] = sum;"""
ROLES = """auto role = i < 32 ? cuda::pipeline_role::consumer : cuda::pipeline_role::producer;
auto pipe = cuda::make_pipeline(block, &state, role);
for (int n = 0; n < 8; n++) {
  if (i >= 32) {
    pipe.producer_acquire();
    cuda::memcpy_async(s + n % 2 * 32 + i - 32, x + n * 32 + i - 32, 4, pipe);
    pipe.producer_commit();
  } else { pipe.consumer_wait(); sum += s[n % 2 * 32 + i]; pipe.consumer_release(); }
}
y[i] = sum;"""
QUEUE = """auto pipe = cuda::make_pipeline();
for (int n = 0; n < 128; n += 64) {
  pipe.producer_acquire(); cuda::memcpy_async(s + n + i, x + n + i, 4, pipe);
  pipe.producer_commit();
}
pipe.consumer_wait();"""
X = np.random.default_rng(0).integers(1, 999, 256).astype("int32")
FIRST, REVERSED = X[:64], X[63::-1]
RESULTS = {
    f"{OWN} {WAIT} y[i] = s[i];": FIRST,
    f"{OWN} {NEXT} __pipeline_wait_prior(1); block.sync(); y[i] = s[j];": REVERSED,
    f"""__pipeline_memcpy_async(s + 4 * i, x + 4 * i, 16, 12); __pipeline_commit(); {WAIT}
    y[i] = s[4 * i] + s[4 * i + 1];""": X[::4],
    "cg::memcpy_async(block, s, x + 1, 256); cg::wait(block); y[i] = s[j];": X[64:0:-1],
    "cg::memcpy_async(block, s, 64, x, 99); cg::wait(block); y[i] = s[j];": REVERSED,
    f"{INIT} {BOUND} bar.arrive_and_wait(); y[i] = s[j];": REVERSED,
    f"{INIT} s[i] = x[i]; auto t = bar.arrive(); bar.wait(std::move(t)); y[i] = s[j];": REVERSED,
    f"""{INIT} s[i] = x[i]; y[i] = 0; if (i >= 32) {{ bar.arrive_and_drop(); return; }}
    bar.arrive_and_wait(); bar.arrive_and_wait(); y[i] = s[j];""": REVERSED * (np.arange(64) < 32),
    f"{QUEUE} y[i] = s[i]; pipe.consumer_wait(); y[i] += s[64 + i];": FIRST + X[64:128],
    RING: X.reshape(4, 64).sum(0)[::-1],
    ROLES: np.pad(X.reshape(8, 32).sum(0), (0, 32)),
}
EARLY = ("race", "before the wait for the asynchronous copy")
UNORDERED = ("race", "in no fixed order")
FAULTS = {
    f"{OWN} y[i] = s[i];": EARLY,
    f"{OWN} y[i] = s[i]; {WAIT}": EARLY,
    f"s[i] = x[i]; {OWN} block.sync(); y[i] = s[j];": EARLY,
    f"{OWN} block.sync(); {WAIT} y[i] = s[j];": ("race", r"[Pp]ut __syncthreads"),
    f"__pipeline_memcpy_async(s + i, x + i, 4); {WAIT} y[i] = s[i];": EARLY,
    f"{OWN} {NEXT} __pipeline_wait_prior(1); y[i] = s[64 + i];": EARLY,
    f"{QUEUE} y[i] = s[64 + i];": EARLY,
    "cg::memcpy_async(block, s, x, 256); block.sync(); y[i] = s[j];": EARLY,
    f"{INIT} {BOUND} bar.arrive(); block.sync(); y[i] = s[j];": EARLY,
    f"""{INIT} {BOUND} auto t = bar.arrive(); block.sync();
    if (i < 32) bar.wait(std::move(t)); y[i] = s[j];""": EARLY,
    RING.replace("pipe.consumer_wait();", "block.sync();"): EARLY,
    f"{OWN} block.sync(); {WAIT} y[i] = s[i / 2];": UNORDERED,
    f"s[i] = 0; block.sync(); y[i] = s[j]; {OWN}": UNORDERED,
    RING.replace("pipe.producer_acquire();", ""): UNORDERED,
    f"{INIT} auto t = bar.arrive(); s[i] = 1; bar.wait(std::move(t)); y[i] = s[j];": UNORDERED,
    f"{OWN} s[i] = 0; {WAIT}": ("race", "written again before the wait"),
    f"{OWN} s[i] = 0; y[i] = s[i];": ("race", "written again before the wait"),
    f"{OWN} x[i] = 0; {WAIT}": ("race", "source changes"),
    "__pipeline_memcpy_async(s + 4 * i, x + i, 16);": ("misaligned", r"x\[1\]"),
    "__pipeline_memcpy_async(s + i, x + 200 + i, 4);": ("out-of-bounds", r"x\[256\]"),
    "__pipeline_memcpy_async(y + i, x + i, 4);": ("out-of-bounds", "not in shared memory"),
    "__pipeline_memcpy_async(s, x, 12);": ("crash", "4, 8 or 16"),
    f"{INIT} cuda::memcpy_async(block, s, x + 1, cuda::aligned_size_t<16>(64), bar);": (
        "misaligned",
        "multiple of 16",
    ),
    "bar.arrive_and_wait();": ("uninitialised", "bar"),
    "if (i == 0) init(&bar, 64); bar.arrive_and_wait();": ("race", "bar"),
    f"{INIT} if (i) bar.arrive_and_wait();": ("divergence", "1 of them can never come"),
}
CASES = Cases(TOP, "int* x, int* y", START, [*RESULTS, *FAULTS])


def run(body):
    y = ok.empty(64, "int32", "sim")
    CASES.launch(body, 1, 64, ok.tensor(X, device="sim"), y)
    return y.tolist()


@pytest.mark.parametrize("body", RESULTS, ids=CASES.name)
def test_results(body):
    assert run(body) == run(body) == RESULTS[body].tolist()


@pytest.mark.parametrize("body", FAULTS, ids=CASES.name)
def test_faults(body):
    with pytest.raises(ok.cuda.KernelFault, match=FAULTS[body][1]) as caught:
        run(body)
    assert (caught.value.kind, caught.value.line) == (FAULTS[body][0], CASES.line(body))


@pytest.mark.parametrize("body", FAULTS, ids=CASES.name)
def test_a_launch_can_keep_going_after_each_fault(body):
    x, y = ok.tensor(X, device="sim"), ok.empty(64, "int32", "sim")
    faults = CASES.launch(body, 1, 64, x, y, keep_going=True)
    assert any(re.search(FAULTS[body][1], str(fault)) for fault in faults)


def test_nvidias_compiler_takes_the_same_source():
    CASES.compile_with_nvrtc()
