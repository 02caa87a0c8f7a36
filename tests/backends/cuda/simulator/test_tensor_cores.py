"""wmma gives NumPy's products for every shape, type and layout, and its misuse is a fault."""

import itertools
import re

import numpy as np
import pytest
from cuda_cases import Cases

import opkit as ok
from opkit.backends.cuda.cards import CARDS
from opkit.backends.cuda.simulator import compiler

TOP = """#include <mma.h>
using namespace nvcuda::wmma;
typedef row_major R;
typedef col_major C;
// Every matrix is the corner of one of 32 by 32.
template <int m, int n, int k, class In, class Sum, class LayoutA, class LayoutB>
__device__ void product(const void* a, const void* b, void* c, layout_t layout) {
  fragment<matrix_a, m, n, k, In, LayoutA> x;
  fragment<matrix_b, m, n, k, In, LayoutB> y;
  fragment<accumulator, m, n, k, Sum> z;
  typedef const typename decltype(x)::storage_element_type* Stored;
  load_matrix_sync(x, Stored(a), 32);
  load_matrix_sync(y, Stored(b), 32);
  load_matrix_sync(z, (Sum*)c, 32, layout);
  mma_sync(z, x, y, z);
  store_matrix_sync((Sum*)c, z, 32, layout);
}
static_assert(fragment<matrix_a, 8, 32, 16, half, R>::num_elements == 16, "");
static_assert(fragment<matrix_b, 32, 8, 16, nv_bfloat16, R>::num_elements == 4, "");"""
START = """const half* h = (const half*)a;
float* f = (float*)c;
int i = threadIdx.x;
__shared__ __align__(32) float s[512];
fragment<matrix_a, 16, 16, 16, half, R> x;
fragment<matrix_b, 16, 16, 16, half, C> y;
fragment<accumulator, 16, 16, 16, float> z;"""
DTYPES = {
    "half": "float16",
    "nv_bfloat16": "bfloat16",
    "precision::tf32": "float32",
    "float": "float32",
    "double": "float64",
    "int": "int32",
    "signed char": "int8",
    "unsigned char": "uint8",
}
SHAPES = [(16, 16, 16), (32, 8, 16), (8, 32, 16)]
KINDS = [
    *itertools.product(SHAPES, ["half"], ["half"]),
    *itertools.product(SHAPES, ["half", "nv_bfloat16"], ["float"]),
    *itertools.product(SHAPES, ["signed char", "unsigned char"], ["int"]),
    ((16, 16, 8), "precision::tf32", "float"),
    ((8, 8, 4), "double", "double"),
]
PRODUCTS = {
    f"product<{m}, {n}, {k}, {factor}, {total}, {order[0]}, {order[1]}>"
    f"(a, b, c, mem_{'row' if order[2] == 'R' else 'col'}_major);": (m, n, k, factor, total, order)
    for (m, n, k), factor, total in KINDS
    for order in ("RCR", "CRC")
}
LOAD = "load_matrix_sync(x, h, 16); load_matrix_sync(y, h, 16);"
STORE = "store_matrix_sync(f, z, 16, mem_row_major);"
PLACES = f"for (int j = 0; j < z.num_elements; j++) z.x[j] = i * 8 + j; {STORE}"
STAGED = """fill_fragment(z, 3); store_matrix_sync(s, z, 16, mem_row_major);
for (int j = i; j < 256; j += 32) f[j] = s[j];"""
SATURATED = """fragment<matrix_a, 16, 16, 16, signed char, R> p; fill_fragment(p, 100);
fragment<matrix_b, 16, 16, 16, signed char, C> q; fill_fragment(q, 100);
fragment<accumulator, 16, 16, 16, int> r, t; fill_fragment(r, INT_MAX - 5);
mma_sync(t, p, q, r, true); f[i] = t.x[0] == INT_MAX;
mma_sync(t, p, q, r); f[32 + i] = t.x[0] == INT_MIN + 159994;"""
CUT = """fragment<matrix_a, 16, 16, 8, precision::tf32, R> p; fill_fragment(p, 1 + 0x1.8p-11f);
fragment<matrix_b, 16, 16, 8, precision::tf32, C> q; fill_fragment(q, 1);
fragment<accumulator, 16, 16, 8, float> r; fill_fragment(r, 0); mma_sync(r, p, q, r);
f[i] = r.x[0]; f[32 + i] = __float_to_tf32(p.x[0]);"""
FAULTS = {
    "load_matrix_sync(x, h + 8, 16);": ("misaligned", r"matrix at a\[8\].* multiple of 32"),
    "load_matrix_sync(x, h, 20);": ("misaligned", "dimension of 20.* multiple of 8"),
    "load_matrix_sync(x, h, 8);": ("out-of-bounds", "dimension of 8, for rows or columns of 16"),
    "load_matrix_sync(x, h + 784, 16);": ("out-of-bounds", r"reads a\[1024\]"),
    "load_matrix_sync(x, h + i / 16 * 16, 16);": ("divergence", "different addresses"),
    "if (i < 16) load_matrix_sync(x, h, 16);": ("divergence", "thread 16 of block 0 does not"),
    "if (i == 9) return; load_matrix_sync(x, h, 16);": ("divergence", "thread 9 of block 0 does"),
    "if (i % 2) load_matrix_sync(x, h, 16); else load_matrix_sync(x, h, 16);": (
        "divergence",
        "does not",
    ),
    f"{LOAD} mma_sync(z, x, y, z);": ("uninitialised", "reads z, which nothing has written"),
    "fill_fragment(z, 0); mma_sync(z, x, y, z);": ("uninitialised", "reads x"),
    STORE: ("uninitialised", "reads z"),
    "load_matrix_sync(z, s, 16, mem_row_major);": ("uninitialised", r"reads s\[0\]"),
}
CONFLICTS = {
    f"""for (int j = i; j < 512; j += 32) s[j] = 0;
    load_matrix_sync(x, (half*)s, {stride});""": ways
    for stride, ways in [(16, 2), (24, 1), (64, 8)]
}
RACE = f"fill_fragment(z, i); {STORE}"
CASES = Cases(
    TOP,
    "const void* a, const void* b, void* c",
    START,
    [*PRODUCTS, *CONFLICTS, PLACES, STAGED, SATURATED, CUT, RACE, *FAULTS],
)


def run(body, threads=32):
    a, c = (ok.tensor(np.ones(1024, dtype), device="sim") for dtype in ("float16", "float32"))
    CASES.launch(body, 1, threads, a, a, c)
    return np.array(c.tolist())


@pytest.mark.parametrize("body", PRODUCTS, ids=lambda body: body[8:].partition(">")[0])
def test_products(body):
    m, n, k, factor, total, order = PRODUCTS[body]
    random = np.random.default_rng(0)
    low, high = {"signed char": (-128, 128), "unsigned char": (0, 256)}.get(factor, (-8, 8))
    a, b, c = random.integers(low, high, (3, 32, 32))
    tensors = [
        ok.tensor((each if layout == "R" else each.T).tolist(), DTYPES[kind], "sim")
        for each, layout, kind in zip((a, b, c), order, (factor, factor, total), strict=True)
    ]
    CASES.launch(body, 1, 32, *tensors)
    c[:m, :n] += a[:m, :k] @ b[:k, :n]
    assert tensors[2].tolist() == (c if order[2] == "R" else c.T).tolist()


def test_an_accumulator_is_laid_out_as_two_of_mmas():
    row, column = np.indices((16, 16))
    lane, place = row % 8 * 4 + column % 8 // 2, column // 8 * 4 + row // 8 * 2 + column % 2
    assert (run(PLACES)[:256] == (lane * 8 + place).ravel()).all()


def test_a_warp_may_read_what_it_has_just_stored():
    assert (run(STAGED)[:256] == 3).all()


@pytest.mark.parametrize("body", CONFLICTS, ids=CASES.name)
def test_padding_shows_in_the_profile(body):
    (read,) = (row for row in CASES.profile(body, 1, 32, *[None] * 3).rows if row.access == "read")
    assert (read.line, read.requests, read.conflict_ways) == (CASES.line(body), 1, CONFLICTS[body])


def test_a_t4_has_no_fragments_of_bfloat16():
    source = """#include <mma.h>
    using namespace nvcuda::wmma;
    __global__ void k() { fragment<matrix_a, 16, 16, 16, nv_bfloat16, row_major> a; }"""
    with pytest.raises(ok.CompileError, match=r"(?s)line 3.*needs sm_80"):
        compiler.host_ir(source, "k", CARDS[0])


def test_integers_saturate_or_wrap():
    assert run(SATURATED)[:64].all()


def test_tf32_is_cut_unless_it_is_rounded_first():
    assert run(CUT)[[0, 32]].tolist() == [8, 1 + 2**-10]


@pytest.mark.parametrize("body", FAULTS, ids=CASES.name)
def test_faults(body):
    with pytest.raises(ok.cuda.KernelFault, match=FAULTS[body][1]) as caught:
        run(body)
    assert (caught.value.kind, caught.value.line) == (FAULTS[body][0], CASES.line(body))


@pytest.mark.parametrize(("threads", "words"), [(64, "race"), (16, "only 16 threads")])
def test_a_matrix_belongs_to_one_whole_warp(threads, words):
    with pytest.raises(ok.cuda.KernelFault, match=words):
        run(RACE, threads)


@pytest.mark.parametrize("body", FAULTS, ids=CASES.name)
def test_a_launch_can_keep_going_after_each_fault(body):
    a, c = (ok.tensor(np.ones(1024, dtype), device="sim") for dtype in ("float16", "float32"))
    faults = CASES.launch(body, 1, 32, a, a, c, keep_going=True)
    assert any(re.search(FAULTS[body][1], str(fault)) for fault in faults)


def test_nvidias_compiler_takes_the_same_source():
    CASES.compile_with_nvrtc()
