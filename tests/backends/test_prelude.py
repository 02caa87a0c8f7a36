"""The accuracy of the maths that generated kernels use."""

import numpy as np
import pytest
from awkward_inputs import edge_values

import opkit as ok
from opkit.core import dtypes
from opkit.kernels import PROMOTE, pointwise

FUNCTIONS = ["exp", "log", "tanh", "sqrt"]


@pytest.fixture(autouse=True)
def optimized():
    with ok.kernel_library("optimized"), np.errstate(all="ignore"):
        yield


def worst_ulps(name, x, wider):
    """The largest error. NaN, infinities and the sign of each zero must be exactly right."""
    found = getattr(ok.from_numpy(x), name)().numpy()
    truth = getattr(np, name)(x.astype(wider))
    rounded = truth.astype(x.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(found[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(found[finite]), np.signbit(rounded[finite]))
    assert not found[truth == 0].any()
    info = np.finfo(x.dtype)
    exponent = np.maximum(np.frexp(truth[finite])[1] - 1, info.minexp)
    return np.max(np.abs(found[finite] - truth[finite]) / np.ldexp(wider(info.eps), exponent))


def neighbours(values, dtype):
    """A thousand floats on either side of each value."""
    bits = np.array(values, dtype).view(f"i{np.dtype(dtype).itemsize}")
    return (bits[:, None] + np.arange(-1000, 1000, dtype=bits.dtype)).ravel().view(dtype)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_float32_is_within_two_ulps(name):
    spread = np.arange(0, 2**32, 1021).astype(np.uint32).view(np.float32)
    # Where exp overflows, turns subnormal and reaches 0, and where the methods change.
    edges = neighbours([0, -0.0, 2**-126, 1, 88.72284, -87.33655, -103.97208, 0.34657, 20], "f")
    x = np.concatenate([spread, edges, edge_values("float32").numpy()])
    assert worst_ulps(name, x, np.float64) <= 2


@pytest.mark.skipif(np.finfo(np.longdouble).nmant <= 52, reason="needs a wider type than float64")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_float64_is_within_three_ulps(name):
    rng = np.random.default_rng(0)
    spread = np.frombuffer(rng.bytes(8 * 10**5))
    edges = neighbours([0, -0.0, 2.0**-1022, 1, 709.782712893384, -745.1332191019411], "d")
    ranges = [rng.uniform(-750, 750, 10**5), rng.uniform(-2, 2, 10**5)]
    x = np.concatenate([spread, edges, *ranges, edge_values("float64").numpy()])
    assert worst_ulps(name, x, np.longdouble) <= 3


@pytest.mark.parametrize("narrow", [dtypes.float16, dtypes.bfloat16], ids=str)
def test_sixteen_bit_conversions(narrow, lib):
    pointwise(lib, "same(Tensor x) -> Tensor", PROMOTE, lambda x: x, "x")

    def check(x, target):
        found = ok.ops.demo.same.out(ok.from_numpy(x), out=ok.empty(0, target)).numpy()
        expected, bits = x.astype(target), f"u{target.itemsize}"
        nan = np.isnan(expected)
        np.testing.assert_array_equal(np.isnan(found), nan)
        np.testing.assert_array_equal(found[~nan].view(bits), expected[~nan].view(bits))

    check(np.arange(2**16, dtype=np.uint16).view(narrow), dtypes.float32)
    # Rounding looks at 20 leading bits at most, and at whether any of the others is set.
    leading = np.arange(2**20, dtype=np.uint32)[:, None] << 12
    check((leading | np.array([0, 1, 0x800, 0xFFF], np.uint32)).view(np.float32), narrow)
