"""The simulator and NVRTC take the same sources, and refuse the same ones."""

import pytest
from optional_packages import oracle

import opkit as ok
from opkit.backends.cuda import nvrtc
from opkit.backends.cuda.simulator import compiler


def shared(*declarations):
    """A body that uses each of these arrays, so that no compiler drops it."""
    names = [each.partition("[")[0].split()[-1] for each in declarations]
    writes = " ".join(
        f"{each}; {name}[n] = n;" for each, name in zip(declarations, names, strict=True)
    )
    return f"{writes} __syncthreads(); *y = {' + '.join(f'{name}[n + 1]' for name in names)};"


# What stands before the kernel, and its body.
ACCEPTED = [
    ("", "constexpr float m = -INFINITY, q = NAN; constexpr double d = HUGE_VAL; *y = m + q + d;"),
    ("__constant__ float low = -CUDART_INF_F; __device__ float none = NAN;", "*y = low + none;"),
    ("", 'static const float m = INFINITY; static_assert(INFINITY > FLT_MAX, ""); *y = m;'),
    ("", "*y = sqrt(n) + pow(*y, 2.0) + pow(n, 2) + fmax(*y, 0.0) + std::tan(*y) + std::exp2(n);"),
    ("", "*y = UCHAR_MAX + SIZE_MAX + sizeof(clock_t); int i = NULL;"),
    ("float plain = 1; const float table[] = {1, 2};", "*y = plain + table[n];"),
    ("float f() { return 1; } __device__ __host__ float g() { return 2; }", "*y = f() + g();"),
    ("#if 0\n__host__ void skipped() {}\n#endif", ""),
    ("", "for (int i : {1, 2}) *y += std::move(i); new (y) float(1); ::__syncthreads();"),
    ("", "__int128 wide = n; *y = (long long)(wide * wide >> 64); float narrowed[] = {n};"),
    ("", "const int warpSize = 32; float a[warpSize]; a[n] = __ldg((const float4*)y).x;"),
    ("__constant__ char most[65536 - 12];", "*y = most[n];"),
    ("__constant__ const char fixed[2] = {1, 2};", "*y = fixed[n];"),
    (
        "template <class T, class = std::enable_if_t<std::is_same_v<T, int>>> "
        "__device__ int pick(T, std::true_type) { return 1; }",
        "std::conditional_t<true, int, void> i = pick(n, std::bool_constant<true>());",
    ),
    ("const float large[20000] = {1, 2};", "*y = large[n];"),
    ("struct Most { char bytes[32764]; }; __global__ void other(Most) {}", ""),
    ("", shared("__shared__ float a[12285]", "__shared__ float b[2]", "__shared__ char c[4]")),
]
REFUSED = [
    ("", "constexpr float m = __int_as_float(0x7f800000);"),
    ("", "__shared__ float s[warpSize];"),
    ("", "static int first = n;"),
    ("__host__ float f() { return 1; }", "*y = f();"),
    ("", "auto f = [] __device__ (int a) { return a; };"),
    ("", "*y = ({ int a = 1; a; });"),
    ("", "float2 v = {.x = 1, .y = 2};"),
    ("", "*y = __builtin_popcount(n);"),
    ("", "*y = __ldg((const float3*)y).x;"),
    ("", shared("__shared__ float a[12288]", "__shared__ char b[1]")),
    ("", shared("__shared__ char a[1]", "__shared__ double b[6143]", "__shared__ char c[1]")),
    (f"__global__ void other(float* y, int n) {{ {shared('__shared__ int a[12289]')} }}", ""),
    ("__constant__ float a[10000], unused[10000];", "*y = a[n];"),
    ("static __constant__ const char a[65537] = {1, 2};", "*y = a[n];"),
    ("struct Over { char bytes[32765]; }; __global__ void other(Over) {}", ""),
    ('#include "no_such_header.cuh"', ""),
]


def source_of(*idioms):
    tops, bodies = zip(*idioms, strict=True)
    body = "\n".join(f"{{ {each} }}" for each in bodies)
    return "\n".join([*tops, f"__global__ void k(float* y, int n) {{ {body} }}"])


@pytest.fixture(params=["sim", "nvrtc"])
def compile_with(request):
    if request.param == "sim":
        return lambda source: compiler.host_ir(source, "k")
    oracle("cuda"), oracle("cuda.pathfinder")
    return lambda source: nvrtc.compile_kernel(source, "k", 80)


def test_accepted(compile_with):
    assert compile_with(source_of(*ACCEPTED))


@pytest.mark.parametrize("idiom", REFUSED, ids=lambda idiom: " ".join(idiom)[:40])
def test_refused(compile_with, idiom):
    with pytest.raises(ok.CompileError):
        compile_with(source_of(idiom))


def test_static_and_dynamic_shared_memory_fill_48_kib_together(cuda_device):
    arrays = "__shared__ char a[3]", "__shared__ char b[49133]", "extern __shared__ int c[]"
    kernel = ok.cuda.Kernel(source_of(("", shared(*arrays).replace("n + 1", "n"))), "k")
    y = ok.tensor([0.0], device=cuda_device)
    kernel.launch(1, 1, y, 2, shared_bytes=16)
    assert y.item() == 6
    with pytest.raises(ok.InvalidValueError, match="49136 in __shared__"):
        kernel.launch(1, 1, y, 2, shared_bytes=17)


def test_comparisons_of_pairs_and_the_constants_of_narrow_types(cuda_device):
    source = """#include <cuda_bf16.h>
    #include <cuda_fp16.h>
    __global__ void k(float* y) {
        half2 a = {CUDART_NAN_FP16, CUDART_ONE_FP16}, b = __half2_raw{0x4000, 0x4000};
        y[0] = __hlt2_mask(a, b) >> 8, y[1] = __hgtu2_mask(a, b), y[2] = __hbltu2(a, b);
        y[3] = CUDART_MAX_NORMAL_FP16, y[4] = CUDART_ONE_BF16, y[5] = CUDART_INF_BF16;
    }"""
    y = ok.empty(6, device=cuda_device)
    ok.cuda.Kernel(source, "k").launch(1, 1, y)
    assert y.tolist() == [0xFFFF00, 0xFFFF, 1, 65504, 1, float("inf")]
