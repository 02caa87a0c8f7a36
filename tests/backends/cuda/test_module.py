"""Whole files, the variables that a module's kernels share, and structs that hold pointers."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from optional_packages import oracle

import opkit as ok
from opkit.backends.cuda import nvrtc, sources

HEADER = """#pragma once
#include <iostream>
#include <stdio.h>
#define DEVICE __device__ __forceinline__
constexpr int TAPS = 3;
struct Span {
  float* data;
  int n;
  void show() const { std::cout << n << '}'; }
 public:
  DEVICE float& operator[](int i) const { return data[i]; }
};
inline void check(cudaError_t e) { if (e) throw std::runtime_error("{"); }
"""
EXTENSION = """#include <torch/extension.h>
#include <vector>
#include "inc/span.cuh"
using namespace at;
std::vector<float> x(1'000);
enum { FIRST = 1 };
namespace taps { __constant__ float weights[TAPS] = {FIRST, 2, 3}; }
__device__ unsigned calls;
template <class T, int Step> __global__ void weigh(Span x, T* y) {
  y[threadIdx.x] = x[threadIdx.x * Step] * taps::weights[threadIdx.x];
  atomicAdd(&calls, 1);
}
__global__ void count(int* y) { *y = calls; }
torch::Tensor run(torch::Tensor t) {
#ifdef FAST
  if (t.numel()) {
#else
  {
#endif
    count<<<1, 1>>>(t.data_ptr<int>());
  }
  return t;
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("run", &run); }
int main() { return 0; }
"""


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files") / "mes données"
    (folder / "inc").mkdir(parents=True)
    for name, text in (("inc/span.cuh", HEADER), ("extension.cu", EXTENSION)):
        (folder / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    return folder / "extension.cu"


def span(values):
    return {"data": ok.tensor(values, "float32", "sim"), "n": np.int32(len(values))}


def test_kernels_share_variables_and_modules_do_not(path):
    module, other = ok.cuda.Module(path), ok.cuda.Module(path)
    weigh, weights = module.kernel("weigh<float, 1>"), module.variable("taps::weights")
    y, n = ok.empty(3, device="sim"), ok.empty(1, "int32", "sim")
    assert weights.tolist() == [1, 2, 3]
    weigh.launch(1, 3, span([1, 10, 100]), y)
    assert y.tolist() == [1, 20, 300]
    weights.copy_(ok.tensor([4.0, 5.0, 6.0], device="sim"))
    assert weigh.profile(1, 3, span([1, 10, 100]), y).arrays["weights"] == (3,)
    assert y.tolist() == [4, 50, 600]
    module.kernel("count").launch(1, 1, n)
    assert n.item() == module.variable("calls").item() == 6
    other.kernel("count").launch(1, 1, n)
    assert n.item() == 0


def test_faults_keep_their_files_lines_and_a_structs_bounds(path):
    weigh, y = ok.cuda.Module(path).kernel("weigh<float, 1>"), ok.empty(4, device="sim")
    with pytest.raises(ok.cuda.KernelFault, match=r"line 10: .* x\.data\[2\]"):
        weigh.launch(1, 3, span([1, 2]), y)
    with pytest.raises(ok.cuda.KernelFault, match=r"line 10: .* weights\[3\]"):
        weigh.launch(1, 4, span([1, 2, 3, 4]), y)
    with pytest.raises(ok.ArgumentError, match=r"x\.n.*\n.*np\.int32"):
        weigh.launch(1, 3, span([1, 2, 3]) | {"n": 3}, y)


def test_a_kept_address_reaches_a_variable_but_no_later_tensor():
    module = ok.cuda.Module("""__device__ int n = 5; __device__ int* kept[2] = {&n};
__global__ void k(int* y, int i) { *y = *kept[i]; kept[1] = y; }""")
    y = ok.tensor([0], "int32", "sim")
    module.kernel("k").launch(1, 1, y, 0)
    assert y.item() == 5
    with pytest.raises(ok.cuda.KernelFault, match="line 2"):
        module.kernel("k").launch(1, 1, ok.tensor([0], "int32", "sim"), 1)


def test_mistakes_are_named(path):
    with pytest.raises(ok.CompileError, match="no __device__ or __constant__ variable 'wights'"):
        ok.cuda.Module(path).variable("wights")
    with pytest.raises(ok.InvalidValueError, match="cannot read"):
        ok.cuda.Module(path.with_name("absent.cu"))
    source = "#include <vector>\nint main() {}\n__global__ void k() { oops(); }"
    with pytest.raises(ok.CompileError, match=r"line 3: .*oops"):
        ok.cuda.Kernel(source, "k").launch(1, 1)
    with pytest.raises(ok.CompileError, match="Name its namespace"):
        ok.cuda.Kernel("namespace ops { __global__ void k() {} }", "k").launch(1, 1)


def test_an_error_in_a_header_is_not_put_at_the_line_of_a_later_error():
    log = "a.h:7:1: error: first\nkernel.cu:2:1: error: second"
    assert "line 7 of a.h: first" in str(sources.compile_error("", "k", log))


def test_host_code_that_shows_no_sign_of_it_is_ignored_too():
    source = "void fill(int* y) { *y = rand(); }\n__global__ void k(int* y) { *y = 7; }"
    y = ok.empty(1, "int32", "sim")
    ok.cuda.Kernel(source, "k").launch(1, 1, y)
    assert y.item() == 7


def test_a_file_has_what_its_host_headers_bring_and_needs_none_of_them(tmp_path):
    source = """#include <cublas_v2.h>  // größer
#include <opencv2/opencv.hpp>
typedef struct { FILE* file; } Log;
struct Pair { half a; __nv_bfloat16 b; };
__global__ void k(float* y) { Pair p = {1.5f, 2.f}; *y = float(p.a) * float(p.b); }
int main() { k << <1, 1 >> > (0); }"""
    (tmp_path / "a.cu").write_text(source, encoding="utf-16", newline="\r\n")
    y = ok.empty(1, device="sim")
    ok.cuda.Kernel(tmp_path / "a.cu", "k").launch(1, 1, y)
    assert y.item() == 3


def test_the_cuda_driver_compiles_the_file_with_nvrtc_and_shares_its_variables(path):
    oracle("cuda"), oracle("cuda.pathfinder")
    script = """import pathlib, sys, numpy as np, opkit as ok
module = ok.cuda.Module(pathlib.Path(sys.argv[1]), device="cuda")
weights = module.variable("taps::weights")
print(weights.device, weights.tolist())
weights.copy_(ok.tensor([4.0, 5.0, 6.0]))
x, y = ok.tensor([1.0, 10.0, 100.0], device="cuda"), ok.empty(3, device="cuda")
module.kernel("weigh<float, 1>").launch(1, 3, {"data": x, "n": np.int32(3)}, y)
n = ok.empty(1, "int32", "cuda")
module.kernel("count").launch(1, 1, n)
print(y.tolist(), n.item())"""
    stub = Path(__file__).parents[2] / "support/stub_gpu"
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(stub), *sys.path])}
    done = subprocess.run([sys.executable, "-c", script, path], capture_output=True, env=env)
    lines = done.stdout.decode().splitlines()
    assert lines == ["cuda [1.0, 2.0, 3.0]", "[4.0, 50.0, 600.0] 3"], done.stderr


def test_numeric_limits_are_numpys():
    types = {"float": "f4", "double": "f8", "int": "i4", "uint8_t": "u1", "int64_t": "i8"}
    source = "#include <limits>\n__global__ void limits(double* x) {\n"
    expected = []
    for name, dtype in types.items():
        info = np.finfo(dtype) if dtype[0] == "f" else np.iinfo(dtype)
        wanted = {"max": info.max, "lowest": info.min}
        if dtype[0] == "f":
            wanted |= {"min": info.tiny, "epsilon": info.eps, "infinity": np.inf}
        source += "".join(f"*x++ = std::numeric_limits<{name}>::{what}();\n" for what in wanted)
        expected += map(float, wanted.values())
    x = ok.empty(len(expected), "float64", "sim")
    ok.cuda.Kernel(source + "}", "limits").launch(1, 1, x)
    assert x.tolist() == expected
    oracle("cuda.pathfinder")
    assert nvrtc.compile_kernel(source.partition("\n")[2] + "}", "limits", 75).code
