"""A profile's totals and its contention equal figures that the comments work out."""

import math

import numpy as np
import pytest
from cuda_cases import Cases

import opkit as ok

FLOPS = {  # of one thread
    "y[t] = x[t];": 0,
    "y[t] = -x[t] + (t * 3 + 1) / 2;": 1,  # neither the sign nor the integers
    "y[t] = (x[t] - 1) * x[t] / 3.0 + 2;": 4,
    "y[t] = fmaf(x[t], 2, 1) + fma(double(x[t]), 2.0, 1.0);": 5,
    "float s = 0; for (int i = 0; i < 7; i++) s += x[i] * x[t]; y[t] = s;": 14,
    "y[t] = power(x[t], 5) + squared(x[t]);": 7,
    "y[t] = t % 4 ? x[t] : x[t] * x[t] * x[t] * x[t] * x[t];": 1,  # 4 in every fourth
    "float v = x[t] + 1; if (t % 2) return; y[t] = v * v * v;": 2,  # 1 in some and 3 in the rest
    "half2 v = __float2half2_rn(x[t]); y[t] = __low2float(__hfma2(v, v, v * v));": 6,
    "y[t] = fmaxf(expf(x[t]), sqrtf(x[t]));": 0,
    "y[t] = rsqrtf(x[t] + 1) * erfinvf(x[t] / 2) * __powf(x[t], 2) * cospif(t);": 5,
    "half v = x[t]; y[t] = __fadd_rn(__hfma_relu(v, v, v), 1);": 3,
    "atomicAdd(y + t, 1.0f);": 1,
}
STRIDED = "if (t < 40) s[2 * t] = x[8 * t];"
ONE_ADDRESS = "atomicAdd(n, 1);"
TWO_CALLS = "atomicAdd(n + t % 4, 1); atomicAdd(n + t, 1);"
PRIVATE = "if (t < 8) c[t] = 0; __syncthreads(); atomicAdd(c + t / 8, 1);"
SCATTERED = "atomicAdd(n + blockIdx.x * 64 + t, 1);"
WMMA = """fragment<matrix_a, 16, 16, 16, half, row_major> a;
    fragment<matrix_b, 16, 16, 16, half, col_major> b; fragment<accumulator, 16, 16, 16, float> d;
    fill_fragment(d, 0); load_matrix_sync(a, (half*)x, 16); load_matrix_sync(b, (half*)x, 16);
    mma_sync(d, a, b, d); mma_sync(d, a, b, d); d.x[0] *= 2;
    store_matrix_sync(y, d, 16, mem_row_major);"""
MMA = """__pipeline_memcpy_async(s + 4 * t, x + 4 * t, 16, t == 31 ? 4 : 0); __pipeline_commit();
    __pipeline_wait_prior(0); __syncthreads(); unsigned a, b; float d[4] = {};
    asm("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];" : "=r"(a), "=r"(b)
        : "r"((unsigned)__cvta_generic_to_shared(s + 4 * t)));
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3},{%4,%5},{%4},{%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a), "r"(b));"""
CASES = Cases(
    """#include <mma.h>
#include <cuda_pipeline.h>
using namespace nvcuda::wmma;
__device__ float power(float x, int n) { return n ? x * power(x, n - 1) : 1; }
__device__ __forceinline__ float squared(float x) { return x * x; }""",
    "const float* x, float* y, int* n",
    "int t = threadIdx.x; __shared__ __align__(16) float s[128]; __shared__ int c[8];",
    [*FLOPS, STRIDED, ONE_ADDRESS, TWO_CALLS, PRIVATE, SCATTERED, WMMA, MMA],
)


def profile(body, grid=1, block=64):
    x, y, n = (ok.tensor(np.ones(512, kind), device="sim") for kind in ("f4", "f4", "i4"))
    return CASES.profile(body, grid, block, x, y, n)


@pytest.mark.parametrize("body", FLOPS)
def test_flops(body):
    totals = profile(body).totals
    assert (totals.flops, totals.tensor_core_flops) == (64 * FLOPS[body], 0)


def test_requests_bytes_and_lanes():
    # Warps of 32 and 8 lanes, a sector to each lane. The first has two lanes to a bank.
    totals = profile(STRIDED, grid=3).totals
    assert totals == (0, 0, 3 * 2, 3 * 40 * 32, 3 * 2, 3 * (2 + 1), 20, 0, 0)


def test_wmma():
    # Two products of 2 * 16³. A and B are 512 bytes each and D 1,024, at 512 to a request.
    totals = profile(WMMA, block=32).totals
    assert totals[:7] == (16384 + 32, 16384, 4, 2048, 0, 0, 32)
    assert totals.flops_per_byte == 16416 / 2048


def test_copies_ldmatrix_and_mma():
    # One copy of 512 bytes, whose last lane reads only 12, in 4 turns. Then 16 rows, in 2 turns.
    totals = profile(MMA, block=32).totals
    assert totals[:7] == (2 * 16 * 8 * 8, 2048, 1, 512, 2, 4 + 2, (32 + 32 + 16) / 3)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (ONE_ADDRESS, ("global", 320, 1, 320, 32)),
        (TWO_CALLS, ("global", 640, 64, 5 * (16 + 1), (8 + 1) / 2)),
        (PRIVATE, ("shared", 320, 5 * 8, 8, 8)),
        (SCATTERED, ("global", 320, 320, 1, 1)),
    ],
)
def test_contention(body, expected):
    found = profile(body, grid=5)
    assert found.contention == ((CASES.line(body), *expected),)
    assert (found.totals.atomics, found.totals.busiest_address) == (expected[1], expected[3])


def test_only_atomics_add_to_the_table():
    assert len(repr(profile(STRIDED)).splitlines()) == 2 + 2
    assert repr(profile(ONE_ADDRESS)).splitlines()[-1] == (
        "      64 atomics on 1 address; the busiest gets 64, and within a request 32"
    )


def test_a_launch_without_memory():
    totals = profile(STRIDED, grid=0).totals
    assert not any(totals) and totals.flops_per_byte == 0
    assert totals._replace(flops=1).flops_per_byte == math.inf


def test_beside():
    first = profile(STRIDED)
    rows = [row.split() for row in repr(first.beside(profile(WMMA, block=32), first)).splitlines()]
    assert rows[0] == ["k", "k", "k"]
    assert ["on", "tensor", "cores", "0", "16,384", "0"] in rows
    assert ["global", "bytes", "1,280", "2,048", "1,280"] in rows
    with pytest.raises(ok.ArgumentError, match="found Totals"):
        first.beside(first.totals)
