"""Results that C++ leaves open and PTX defines, as the PTX manual gives them."""

import math
import re

import numpy as np
from optional_packages import oracle

import opkit as ok
from opkit.backends.cuda import nvrtc

INTEGERS = {
    "int8_t": "char", "uint8_t": "uchar", "int16_t": "short", "uint16_t": "ushort",
    "int32_t": "int", "uint32_t": "uint", "int64_t": "ll", "uint64_t": "ull",
}  # fmt: skip
FLOATS = {"float": "float", "double": "double", "half": "half", "nv_bfloat16": "bfloat16"}
ROUNDINGS = {"rn": round, "rz": math.trunc, "rd": math.floor, "ru": math.ceil}
# Each is exact in all four types, except that the huge ones overflow a half.
VALUES = [math.nan, math.inf, -math.inf, 0.5, -0.5, 2.5, -1.5, 200, -200, 40960, -40960]
HUGE = [2.0**31, -(2.0**33), 2.0**63, 2.0**70]
CONVERSIONS = [
    (source, target, rounding)
    for source in FLOATS
    for target in INTEGERS
    for rounding in ("", *ROUNDINGS)
    if not rounding or np.iinfo(target[:-2]).bits >= (32 if source in ("float", "double") else 16)
]


def expression(source, target, rounding):
    name = f"__{FLOATS[source]}2{INTEGERS[target]}_{rounding}" if rounding else f"({target})"
    return f"{name}({source}(x[threadIdx.x]))"


CONVERT = "#include <cuda_fp16.h>\n#include <cuda_bf16.h>\n"
CONVERT += "__global__ void convert(const float* x, long long* y) {\n"
CONVERT += "".join(
    f"y[{i} * blockDim.x + threadIdx.x] = {expression(*each)};\n"
    for i, each in enumerate(CONVERSIONS)
)
CONVERT += "}"


def cvt(value, source, target, rounding):
    final = wide = np.iinfo(target[:-2])
    if source in ("float", "double") and final.bits < 32:  # NVRTC converts to 32 bits, and cuts
        wide = np.iinfo(f"{final.kind}4")
    if source == "half" and value in HUGE:
        value *= math.inf
    if math.isnan(value):
        result = 1 << wide.bits - 1 if source == "double" or wide.bits == 64 else 0
    else:
        whole = value if math.isinf(value) else ROUNDINGS[rounding or "rz"](value)
        result = min(max(whole, wide.min), wide.max)
    return ((result - final.min) % 2**final.bits + final.min) % 2**64


def test_floats_to_integers(cuda_device):
    values = VALUES + HUGE
    y = ok.empty((len(CONVERSIONS), len(values)), "int64", cuda_device)
    x = ok.tensor(values, "float32", cuda_device)
    ok.cuda.Kernel(CONVERT, "convert").launch(1, len(values), x, y)
    for conversion, found in zip(CONVERSIONS, y.numpy().view("uint64").tolist(), strict=True):
        assert found == [cvt(value, *conversion) for value in values], conversion


def test_nvrtc_converts_at_the_widths_that_are_assumed():
    oracle("cuda"), oracle("cuda.pathfinder")
    ptx = nvrtc.compile_kernel(CONVERT, "convert", 90, ptx=True).code.decode()
    found = set(re.findall(r"cvt\.rzi\.[su](\d+)\.(\w+)", ptx))
    assert found >= {
        (bits, source) for bits in ("8", "16", "32", "64") for source in ("f16", "bf16")
    }
    assert {bits for bits, source in found if source in ("f32", "f64")} == {"32", "64"}


CORNERS = """#include <cuda_fp16.h>
#include <cuda_bf16.h>
__global__ void corners(int* y, float* total, int n, float tiny) {
  __shared__ float s;
  s = tiny;
  atomicAdd(&s, tiny), atomicAdd(total, tiny), atomicAdd(total + 1, -FLT_MIN);
  int results[] = {
    __float_as_int(s), __float_as_int(total[0]), __float_as_int(total[1]),
    int(5u << n), -5 >> n, int(~0u >> -n), int(1ll << 2 * n != 0), INT_MIN / (-n / 32),
    __half_as_ushort(half(-NAN * n)), __bfloat16_as_ushort(__ll2bfloat16_ru((1ll << 60) + n)),
    int(__fdividef(FLT_MAX, FLT_MAX / n * 16)), int((long long)NAN >> n),
  };
  memcpy(y, results, sizeof results);
}"""


def test_subnormals_shifts_and_roundings(cuda_device):
    total = ok.tensor([0, 1.5 * 2.0**-126], "float32", cuda_device)
    y = ok.empty(12, "int32", cuda_device)
    ok.cuda.Kernel(CORNERS, "corners").launch(1, 1, y, total, 32, 2.0**-149)
    assert y.tolist() == [2, 0, 0, 0, -1, 0, 0, -(2**31), 0x7FFF, 0x5D81, 0, -(2**31)]
