"""The 8-bit floats convert as ml_dtypes' do."""

import numpy as np
import pytest
from cuda_cases import Cases
from optional_packages import oracle

import opkit as ok

FORMATS = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}
BODIES = {
    name: f"""
    __nv_fp8_{name} one; one.__x = __nv_cvt_float_to_fp8(x[i], __NV_NOSAT, __NV_{name.upper()});
    y[3 * i] = float(one);
    y[3 * i + 1] = __half2float(half(__nv_fp8_{name}(x[i])));
    y[3 * i + 2] = float4(__nv_fp8x4_{name}(make_float4(0, 1, 2, x[i]))).w;"""
    for name in FORMATS
}
CASES = Cases(
    "#include <cuda_fp8.h>", "const float* x, float* y", "int i = blockIdx.x;", BODIES.values()
)


@pytest.mark.parametrize("name", FORMATS)
def test_every_value_and_every_tie(name):
    dtype = getattr(oracle("ml_dtypes"), FORMATS[name])
    values = np.arange(256, dtype="uint8").view(dtype).astype("float32")
    finite = np.sort(values[np.isfinite(values)])
    ties, most = (finite[1:] + finite[:-1]) / 2, finite[-1]
    beyond = np.float32([most * 1.03, most * 1.1, -1e30, np.inf, 1e-30])
    x = np.concatenate([values, ties, np.nextafter(ties, 0), np.nextafter(ties, most), beyond])
    y = ok.empty((len(x), 3), device="sim")
    CASES.launch(BODIES[name], len(x), 1, ok.tensor(x, device="sim"), y)
    expected = np.stack([x, x.clip(-most, most), x.clip(-most, most)], 1).astype(dtype)
    np.testing.assert_array_equal(y.tolist(), expected.astype("float32"))


def test_nvidias_compiler_takes_the_same_source():
    CASES.compile_with_nvrtc()
