"""The accuracy of the maths that generated kernels use."""

import ctypes
import math
import platform
import shutil

import mpmath
import numpy as np
import pytest
from awkward_inputs import all_pairs, edge_values

import opkit as ok
from opkit.backends.cpu import cache, codegen, toolchain
from opkit.backends.launch import Schedule
from opkit.backends.loop_ir import Loop, Parameter, Step
from opkit.core import dtypes
from opkit.core.devices import CPU
from opkit.kernels import PROMOTE, elementwise, pointwise

pytestmark = pytest.mark.slow

# The bounds that docs/cpu.md states, in units in the last place: for float32 and for float64.
BOUNDS = {
    "sqrt": (0.5, 0.5),
    "fmod": (0, 0),
    **dict.fromkeys(["log2", "log10"], (2, 1)),
    **dict.fromkeys(["exp", "expm1", "sigmoid", "log", "log1p", "erf"], (2, 2)),
    **dict.fromkeys(["sin", "cos", "asin", "acos", "atan", "atan2"], (2, 2)),
    **dict.fromkeys(["cosh", "pow"], (1, 2)),
    **dict.fromkeys(["tanh", "asinh", "acosh", "atanh"], (2, 3)),
    "sinh": (1, 3),
    "tan": (1, 4),
}
F32 = dtypes.float32
BINARY = ("fmod", "pow", "atan2")
# Where functions overflow, turn subnormal or reach 0, and where their methods change.
EDGES = [0, 2**-126, 2**-60, 0.34657, 0.5, 1, 2, 4, 6, 20, 40, 2**17, 2**25, 2**28, 2**51, 2**52]
EDGES += [87.33655, 88.72284, 89.41599, 103.97208, 709.782712893, 710.475860074, 745.133219102]
# The double that is nearest to a multiple of pi/2.
HARDEST = 6381956970095103 * 2.0**797


@pytest.fixture(autouse=True)
def optimized():
    with ok.kernel_library("optimized"), np.errstate(all="ignore"):
        yield


def neighbours(values, dtype):
    """A hundred floats on either side of each value, with both signs."""
    bits = np.array(values, dtype).view(f"i{np.dtype(dtype).itemsize}")
    near = (bits[:, None] + np.arange(-100, 100, dtype=bits.dtype)).ravel().view(dtype)
    return np.concatenate([near, -near])


def samples(dtype, count, seed=0):
    rng = np.random.default_rng(seed)
    parts = [
        np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype),
        *(rng.uniform(-limit, limit, count) for limit in (1, 6, 750)),
        rng.normal(size=count) * 2.0 ** rng.integers(-60, 60, count),
        1 + rng.normal(size=count) * 2.0 ** rng.integers(-50, 0, count),
        rng.integers(0, 2**24, count) * (np.pi / 2),
    ]
    return np.concatenate(parts).astype(dtype)


def operands(name, dtype, count):
    x = samples(dtype, count)
    if name not in BINARY:
        if dtype == "float32" and count > 1000:  # a sweep, with a prime stride
            x = np.concatenate([x, np.arange(0, 2**32, 16381, dtype=np.uint32).view(dtype)])
        edges = neighbours([*EDGES, HARDEST, np.finfo(dtype).tiny], dtype)
        return [
            np.concatenate([x, edges[:: 1 if count > 1000 else 25], edge_values(dtype).numpy()])
        ]
    y = samples(dtype, count, seed=1)
    # The last exponents take the power anywhere between underflow and overflow.
    reach = np.random.default_rng(2).uniform(-1.2, 1.1, len(x)) * np.log(np.finfo(dtype).max)
    a, b = (special.numpy().ravel() for special in all_pairs(dtype, dtype))
    left, right = [a, x, x, x, abs(x)], [b, y, y[::-1], y.round(), reach / np.log(abs(x))]
    return [np.concatenate(parts).astype(dtype) for parts in (left, right)]


def true_values(name, inputs):
    wider = np.float64 if inputs[0].dtype == np.float32 else np.longdouble
    if wider is np.longdouble and np.finfo(wider).nmant <= 52:
        pytest.skip("needs a wider type than float64")
    if name == "sigmoid":
        return 1 / (1 + np.exp(-inputs[0].astype(wider)))
    if name != "erf":
        return getattr(np, name)(*(x.astype(wider) for x in inputs))
    with mpmath.workdps(25):
        sizes = [wider(str(mpmath.erf(min(abs(x), 9)))) for x in inputs[0].tolist()]
    return np.copysign(sizes, inputs[0])


def worst_ulps(found, truth):
    """The largest error. NaN, infinities and the sign of each zero must be exactly right."""
    rounded = truth.astype(found.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(found[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(found[finite]), np.signbit(rounded[finite]))
    assert not found[truth == 0].any()
    info = np.finfo(found.dtype)
    exponent = np.maximum(np.frexp(truth[finite])[1] - 1, info.minexp)
    unit = np.ldexp(truth.dtype.type(info.eps), exponent)
    return np.max(np.abs(found[finite] - truth[finite]) / unit)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", BOUNDS)
def test_errors_are_within_the_stated_bounds(name, dtype):
    inputs = operands(name, dtype, 1000 if name == "erf" else 4000 if name in BINARY else 30000)
    found = getattr(ok.ops.aten, name)(*map(ok.from_numpy, inputs)).numpy()
    assert worst_ulps(found, true_values(name, inputs)) <= BOUNDS[name][dtype == "float64"]


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_is_accurate_on_the_scale_of_its_argument(approximate):
    (x,) = operands("gelu", "float32", 5000)
    x = x[np.isfinite(x)]
    wide = x.astype(np.float64)
    if approximate == "tanh":
        truth = wide / (1 + np.exp(-math.sqrt(8 / math.pi) * (wide + 0.044715 * wide**3)))
    else:
        truth = wide / 2 * np.vectorize(math.erfc)(wide / -math.sqrt(2))
    found = ok.ops.aten.gelu(ok.from_numpy(x), approximate=approximate).numpy()
    unit = np.spacing(np.maximum(abs(truth), abs(wide) / 2).astype(np.float32))
    assert np.max(abs(found - truth) / unit) <= 2
    np.testing.assert_array_equal(np.signbit(found), np.signbit(x))


def test_sigmoid_reaches_the_subnormals(library):
    x = np.linspace(-105, -85, 201, dtype=np.float32)
    found = ok.ops.aten.sigmoid(ok.from_numpy(x)).numpy()
    assert worst_ulps(found, true_values("sigmoid", [x])) <= 2


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["sin", "cos", "tan", "fmod"])
def test_a_huge_neighbour_changes_no_element(name, dtype):
    """It sends its block down the careful path, which must also work in place."""
    x, *others = np.random.default_rng(0).uniform(-50, 50, (1 + (name in BINARY), 5003))
    x, others = x.astype(dtype), [ok.from_numpy(y.astype(dtype)) for y in others]
    alone = getattr(ok.ops.aten, name)(ok.from_numpy(x), *others).numpy()
    is_huge = np.isin(np.arange(len(x)), [0, 1500, 5002])
    x[is_huge] = 1e30
    truth = true_values(name, [x, *(y.numpy() for y in others)])
    getattr(ok.ops.aten, f"{name}_")(ok.from_numpy(x), *others)
    assert x[~is_huge].tobytes() == alone[~is_huge].tobytes()
    assert worst_ulps(x, truth) <= BOUNDS[name][dtype == "float64"]


def test_the_quick_path_is_checked_on_intermediate_values():
    scaled = Step("x * x", (Parameter("x", 0, (F32,)),), F32, F32)
    # A comparison would hide a NaN, and the name is one that the generated code might want.
    wave = Step("ok::sin(path) > 0", (Parameter("path", 1, (F32,)),), F32, F32)
    x = np.arange(3000, dtype=F32) ** 2 / 1000
    out = ok.empty(len(x), F32)
    loop = Loop((F32,), (scaled, wave), ((2, F32),))
    schedule = Schedule(CPU)
    elementwise.run_loop(schedule, loop, schedule.operand(out), schedule.operand(out))
    schedule.run([ok.from_numpy(x), out])
    assert "ok::in_blocks" in schedule.launches[0].source
    np.testing.assert_array_equal(out.numpy(), np.sin(x * x, dtype=np.float64) > 0)


def test_logarithms_of_whole_powers_are_whole():
    for dtype, base, most in [("float32", 2, 127), ("float32", 10, 10), ("float64", 10, 22)]:
        x = ok.tensor([float(base**n) for n in range(most + 1)], dtype)
        assert getattr(ok.ops.aten, f"log{base}")(x).tolist() == list(range(most + 1))


@pytest.mark.parametrize("exponent", [1, 2, 3, 5, 7, 15])
def test_a_power_that_a_float32_can_hold_is_exact(exponent):
    bases = np.arange(1, min(int(2 ** (24 / exponent)), 5000), dtype=np.float32) / 4
    with ok.kernel_library("optimized"):
        found = ok.from_numpy(bases) ** ok.tensor([exponent] * len(bases), "float32")
    np.testing.assert_array_equal(found.numpy(), bases.astype(np.float64) ** exponent)


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("g++"), reason="needs x86 g++"
)
def test_another_compiler_and_a_processor_without_fma():
    compiler = toolchain.Compiler("g++", (shutil.which("g++"), "-O3", "-mno-fma", "-mno-avx512f"))
    source = codegen.headers() + "static_assert(!ok::has_fma);"
    for name in BOUNDS:
        call = f"ok::{name}(a[i], b[i])" if name in BINARY else f"ok::{name}(a[i])"
        for type_ in ("float32", "float64"):
            pointers = ", ".join(f"ok::{type_}* {letter}" for letter in "abc")
            source += f"OK_EXPORT void {name}_{type_}(int n, {pointers}) {{"
            source += f"for (int i = 0; i < n; ++i) c[i] = {call}; }}\n"
    built = cache.load(source, compiler)
    for name, bounds in BOUNDS.items():
        for dtype, bound in zip(("float32", "float64"), bounds, strict=True):
            inputs = operands(name, dtype, 500)
            found = np.empty_like(inputs[0])
            addresses = (ctypes.c_void_p(x.ctypes.data) for x in (inputs[0], inputs[-1], found))
            getattr(built, f"{name}_{dtype}")(len(found), *addresses)
            assert worst_ulps(found, true_values(name, inputs)) <= bound, (name, dtype)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86")
def test_float16_has_the_same_bits_without_the_instructions():
    source = """OK_EXPORT void wide(int n, ok::float16* a, float* b) {
      for (int i = 0; i < n; ++i) b[i] = ok::widen(a[i]);
    }
    OK_EXPORT void narrow(int n, float* a, ok::float16* b) {
      for (int i = 0; i < n; ++i) b[i] = ok::to<ok::float16>(a[i]);
    }"""
    halves, floats = np.arange(2**16, dtype="u2"), np.arange(0, 2**32, 4096, dtype="u4")
    results = []
    for first_line in ("", "#undef __F16C__\n"):
        built = cache.compiled(first_line + codegen.headers() + source)
        for name, x, bits in (("wide", halves, "u4"), ("narrow", np.r_[floats, floats + 1], "u2")):
            results.append(np.empty(len(x), bits))
            getattr(built, name)(
                len(x), *(ctypes.c_void_p(a.ctypes.data) for a in (x, results[-1]))
            )
    np.testing.assert_array_equal(results[0], results[2])
    np.testing.assert_array_equal(results[1], results[3])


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
