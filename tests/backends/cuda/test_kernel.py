"""The launcher checks and converts arguments, and explains what it refuses."""

import re
from pathlib import Path

import numpy as np
import pytest

import opkit as ok
from opkit.backends.cuda import nvrtc, sources
from opkit.testing.gpu import user_kernels

Kernel = ok.cuda.Kernel
SAXPY = Kernel(
    """#include <math.h>
    typedef unsigned short Count;
    extern "C" __global__ void __launch_bounds__(128) saxpy(
        float a /* scale, (any) */, const float* __restrict__ x, float y[], Count n) {
      __shared__ char unused[1024];
      unused[threadIdx.x] = 0;
      int i = blockIdx.x * blockDim.x + threadIdx.x;
      if (i < n) y[i] = a * x[i] + (y ? 1 : 0);
    }""",
    "saxpy",
)
COPY = "__global__ void copy(const float* x, float* y, int step) {\n"
COPY += "  y[threadIdx.x] = x[(int)threadIdx.x * step];\n}"


def ones(shape=4, dtype="float32", device="sim"):
    return ok.tensor(np.ones(shape, dtype), device=device)


def test_numbers_are_converted_to_the_parameters_types(cuda_device):
    source = """#include <cuda_bf16.h>
    struct Pair { char a; double b; };
    enum Mode { FAST = 3 };
    __global__ void echo(double* out, bool a, char b, unsigned c, size_t d, long long e, float f,
                         double g, nv_bfloat16 h, int2 i, Pair j, Mode k, const void* nothing) {
      double all[] = {1.0 * a, 1.0 * b, 1.0 * c, 1.0 * d, 1.0 * e, f, g, float(h), 1.0 * i.y,
                      j.a + j.b, 1.0 * k, 1.0 * !nothing};
      for (int n = 0; n < 12; n++) out[n] = all[n];
    }"""
    out = ok.empty(12, "float64", cuda_device)
    pair = np.array((1, 0.5), np.dtype("i1,f8", align=True))
    values = [True, -5, 2**32 - 1, 2**63, np.int8(-7), 3, 0.1, np.float64(1.5)]
    Kernel(source, "echo").launch(1, 1, out, *values, (1, -2), pair, 3, None)
    assert out.tolist() == [*values, -2, 1.5, 3, 1]


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"n": ...}, ok.ArgumentError, r"expected 4 .* found 3.\n.*\(float a, const float\* x, "),
        ({"n": 4.0}, ok.ArgumentError, "'unsigned short n' needs an int, found float"),
        ({"n": -1}, ok.InvalidValueError, "cannot hold -1"),
        ({"n": 2**16}, ok.InvalidValueError, "cannot hold 65536"),
        ({"a": "2"}, ok.ArgumentError, "needs a number, found str"),
        ({"a": ones}, ok.ArgumentError, "passed by value"),
        ({"x": np.ones(4, "float32")}, ok.ArgumentError, "needs a tensor, found ndarray"),
        ({"x": lambda: ones(dtype="float64")}, ok.DTypeError, "tensor of float64"),
        ({"x": lambda: ones(device="cpu")}, ok.DeviceError, "'x' on 'cpu', 'y' on 'sim'"),
        ({"y": lambda: ones(8)[::2]}, ok.ShapeError, "'y' is not contiguous.*\n.*strided=True"),
        ({"grid": (1, 65536)}, ok.InvalidValueError, "grid.y must be from 0 to 65535"),
        ({"grid": -1}, ok.InvalidValueError, "grid.x"),
        ({"grid": 1.0}, ok.ArgumentError, "'grid' must be an int"),
        ({"block": (1, 1, 1, 1)}, ok.ArgumentError, "up to three"),
        ({"block": (1, 1, 65)}, ok.InvalidValueError, "block.z"),
        ({"block": (16, 16)}, ok.InvalidValueError, "128 threads at most, found 256"),
        ({"shared_bytes": 48 * 1024}, ok.InvalidValueError, "1024 in __shared__"),
    ],
)
def test_bad_launches(change, error, words):
    call = {"grid": 1, "block": 32, "a": 2, "x": ones, "y": ones, "n": 4} | change
    shared_bytes = call.pop("shared_bytes", 0)
    arguments = [each() if callable(each) else each for each in call.values() if each is not ...]
    with pytest.raises(error, match=f"^saxpy: .*{words}"):
        SAXPY.launch(*arguments, shared_bytes=shared_bytes)


def test_an_empty_grid_runs_nothing(cuda_device):
    y, nothing = ones(device=cuda_device), ones(0, device=cuda_device)
    SAXPY.launch(0, 32, 5, y, y, 4)
    SAXPY.launch(1, 32, 5, nothing, nothing, 0)
    assert y.tolist() == [1] * 4


def test_a_strided_view_has_only_its_own_elements():
    kernel, y = Kernel(COPY, "copy", strided=True), ones()
    x = ok.tensor(np.arange(12, dtype="float32"), device="sim")
    kernel.launch(1, 4, x[1::3], y, 3)
    assert y.tolist() == [1, 4, 7, 10]
    with pytest.raises(ok.cuda.KernelFault, match=r"reads x\[1\], which lies between"):
        kernel.launch(1, 4, x[1::3], y, 1)


def test_a_race_through_two_views_of_one_storage():
    x = ones(8)
    Kernel(COPY, "copy").launch(1, 8, x, x, 1)
    with pytest.raises(ok.cuda.KernelFault, match="race at line 2"):
        Kernel(COPY, "copy").launch(1, 4, x[1:5], x[:4], 1)


def test_unwritten_memory_is_remembered_across_launches_and_copies():
    kernel, x = Kernel(COPY, "copy"), ok.empty(8, device="sim")
    kernel.launch(1, 4, ones(), x, 1)
    assert np.isnan(x.numpy()).tolist() == [False] * 4 + [True] * 4
    for same in (x, x.to("cpu").to("sim")):
        kernel.launch(1, 4, same, ones(), 1)
        with pytest.raises(ok.cuda.KernelFault) as caught:
            kernel.launch(1, 8, same, ones(8), 1)
        fault = caught.value
        assert (fault.kind, fault.array, fault.element) == ("uninitialised", "x", 4)


def test_reused_memory_is_unwritten_again():
    ones(100)
    assert np.isnan(ok.empty(100, device="sim").numpy()).all()


@pytest.mark.parametrize(
    ("source", "name", "words"),
    [
        (COPY.replace("* step", "* stp"), "copy", r"line 2: .*stp.*\n +2 \| y\["),
        (COPY, "cpy", "no __global__ function 'cpy'; it has 'copy'. Did you mean 'copy'"),
        (COPY[:-1], "copy", "ends before its last|line"),
        (f"template <int N> {COPY}", "copy", "does not pick one kernel"),
        ("__global__ void k(char* c) {\n atomicAdd(c, 1); }", "k", "line 2: .*atomicAdd"),
    ],
)
def test_compile_errors(source, name, words, cuda_device):
    with pytest.raises(ok.CompileError, match=words):
        Kernel(source, name).launch(1, 1, device=cuda_device)


@pytest.mark.parametrize(
    ("before", "statement", "feature"),
    [
        ("", 'asm volatile("exit;");', "inline PTX"),
        ("#include <cuda/atomic>", "", "what is in <cuda/atomic>"),
        ("", 'asm("mov.u32 %0, %laneid;" : "=r"(*x));', "written with one `%`"),
        ("", "nvcuda::wmma::experimental::precision::s4* a;", "4-bit and 1-bit"),
        ("#include <cub/cub.cuh>", "", "what is in <cub/cub.cuh>"),
        ("", "k<<<1, 1>>>(x);", "launches from CUDA C"),
        ("", "x = new int[4];", "memory allocated inside a kernel"),
        ("", "*x = clock64();", "a GPU's clock"),
    ],
)
def test_refusals(before, statement, feature):
    kernel = Kernel(f"{before}\n__global__ void k(int* x) {{ {statement} }}", "k")
    with pytest.raises(ok.UnsupportedError, match=f"{feature}.* line {1 if before else 2}"):
        kernel.launch(1, 1, None)


def test_another_kernels_inline_ptx_is_no_obstacle():
    source = f'__global__ void other() {{ asm("exit;"); }}\n{COPY}'
    y = ones()
    Kernel(source, "copy").launch(1, 4, ok.tensor([7.0], device="sim"), y, 0)
    assert y.tolist() == [7] * 4


def test_it_registers_under_the_cuda_key(lib, cuda_device):
    def affine(x, a):
        out, n = ok.empty(x.shape, x.dtype, x.device), x.descriptor.numel
        SAXPY.launch((n + 127) // 128, 128, a, x, out, n)
        return out

    lib.define("affine(Tensor x, float a) -> Tensor")
    lib.impl("affine", affine, "CUDA")
    result = ok.ops.demo.affine(ok.tensor([1.0, 2.0], device=cuda_device), 3)
    assert (result.device, result.tolist()) == (cuda_device, [4, 7])
    assert ok.find_op("demo::affine").table()["CUDA"].source == "CUDA"


@pytest.mark.parametrize("name", ["maths", "reads_ahead"])
def test_nvidias_compiler_accepts_the_simulators_test_kernels(name):
    try:
        nvrtc.architectures()
    except ok.DeviceError as error:
        pytest.skip(str(error))
    wrong = (Path(__file__).parent / "simulator/planted_bugs.cu").read_text(encoding="utf-8")
    source, architecture = (user_kernels.SOURCE, 75) if name == "maths" else (wrong, 80)
    assert re.search(name, nvrtc.compile_kernel(source, name, architecture).symbol)


def test_parameter_names():
    source = "template <class T> __global__ void f(Map<T, 2> m, T (*g)[2], int, int k = 3) {}"
    assert sources.parameter_names(source, "f<int>", 4) == ["m", "#2", "#3", "k"]
