"""`keep_going=True` reports each distinct fault once, and the launch finishes."""

import numpy as np
import pytest
from cuda_cases import Cases

import opkit as ok

# Each body, the kinds of its faults, and y[t] after it for the 64 threads of the last block.
T = np.arange(64)
BODIES = {
    "y[t] = t;": ([], T),
    "y[t] = x[t + 32] + 1;": (["out-of-bounds"], np.where(T < 32, 2, 1)),
    "y[t] = t; out[t + 128] = 9;": (["out-of-bounds"], T),
    "y[t] = ((const float*)0)[t] + 3;": (["out-of-bounds"], 3),
    "y[t] = 1 + atomicAdd((float*)0, 1);": (["out-of-bounds"], 1),
    "float a[4] = {1, 1, 1, 1}; a[t % 8] = 2; y[t] = a[t % 8];": (
        ["out-of-bounds"],
        np.where(T % 8 < 4, 2, 0),
    ),
    "y[t] = 4; memset(out + 128, 0, 1ull << 40);": (["out-of-bounds"], 4),
    "y[t] = ((const float2*)(x + 1))->x + 7;": (["misaligned"], 7),
    "y[t] = s[t] + 2;": (["uninitialised"], 2),
    "float v; if (t % 2) v = 1; y[t] = v;": (["uninitialised"], T % 2),
    "s[0] = t; y[t] = t;": (["race"], T),
    "s[t] = 1; float v = s[63 - t]; y[t] = t;": (["race"], T),
    "s[0] = t; y[t] = x[t + 64] + t;": (["race", "out-of-bounds"], T),
    "if (t < 16) { float v = __shfl_down_sync(0xffff, 1.f, 8); s[t] = v; y[t] = v == 1; }": (
        ["divergence"],
        T < 8,
    ),
    "if (t < 40) { s[t] = t; __syncthreads(); y[t] = s[39 - t]; }": (
        ["divergence"],
        np.where(T < 40, 39 - T, 0),
    ),
    "s[t] = t; if (t % 2) wait(); else __syncthreads(); y[t] = s[63 - t]; __syncthreads();": (
        ["divergence"],
        63 - T,
    ),
    "if (t % 2) { __syncwarp(); y[t] = 1; }": (["divergence"], T % 2),
    "if (t % 2) __syncwarp(); __syncthreads(); y[t] = 1;": (["divergence"], 1 - T % 2),
    "y[t] = 6 / (t % 2);": (["crash"], 6),
    "assert(t % 2); __syncthreads(); y[t] = 1;": (["crash"], T % 2),
}
ENDLESS = "s[0] = t; while (t == 63) {}"
CASES = Cases(
    "__device__ __attribute__((nodebug)) void wait() { __syncthreads(); }",
    "const float* x, float* out",
    "__shared__ float s[64]; int t = threadIdx.x; float* y = out + 64 * blockIdx.x;",
    [*BODIES, ENDLESS],
)


def launch(body, **options):
    x, out = (ok.tensor(a, "float32", "sim") for a in (np.ones(64), np.zeros(128)))
    return CASES.launch(body, 2, 64, x, out, **options), out.numpy()[64:]


@pytest.mark.parametrize("body", BODIES, ids=CASES.name)
def test_each_fault_is_reported_once_and_the_result_is_there(body, capsys):
    kinds, expected = BODIES[body]
    faults, y = launch(body, keep_going=True)
    assert sorted(fault.kind for fault in faults) == sorted(kinds), faults
    assert all(CASES.line(body) in fault.lines for fault in faults)
    np.testing.assert_array_equal(y, expected)
    assert capsys.readouterr().err.endswith("".join(f"{fault}\n" for fault in faults))


def test_one_kind_at_two_lines_is_two_faults():
    source = "__global__ void k(int* x) {\nx[1] = 1;\nx[2] = x[3];\n*x = 4; }"
    x = ok.tensor([0], "int32", "sim")
    faults = ok.cuda.Kernel(source, "k").launch(1, 1, x, keep_going=True)
    assert [(fault.line, fault.element) for fault in faults] == [(2, 1), (3, 3)]
    assert x.item() == 4


def test_a_launch_that_cannot_finish_still_raises(capsys):
    with pytest.raises(ok.cuda.KernelFault, match="still looping"):
        launch(ENDLESS, keep_going=True, timeout=0.05)
    assert "k: race at line" in capsys.readouterr().err


def test_the_next_launch_starts_clean():
    assert launch("s[0] = t; y[t] = t;", keep_going=True)[0]
    assert launch("y[t] = t;", keep_going=True)[0] == []
    assert launch("y[t] = t;")[0] is None
