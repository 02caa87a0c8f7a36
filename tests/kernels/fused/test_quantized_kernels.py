"""The quantized products against sums in int64 and float64, on every kind of edge."""

import itertools
import sys

import numpy as np
import pytest
from guard_pages import before_a_guard_page

import opkit as ok
from opkit.backends import sources
from opkit.backends.cpu.kernel import BuiltinKernel
from opkit.kernels.cpu.launch import KERNELS
from opkit.kernels.fused.quantized.blocks import quantize_blocks

fused = ok.ops.fused
LIBRARIES = ["optimized", "portable"]
ROWS, INNER, COLUMNS = [0, 1, 1, 2, 7, 97], [0, 1, 3, 17, 64, 389, 771], [0, 1, 3, 16, 23, 67, 131]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def sizes(rng, count):
    return [[int(rng.choice(each)) for each in (ROWS, INNER, COLUMNS)] for _ in range(count)]


def drawn(rng, dtype, *shape):
    limits = np.iinfo(dtype)
    return np.asarray(rng.integers(limits.min, limits.max, shape, dtype, endpoint=True))


def guarded(array):
    """A tensor that nothing may be read after, where the system can see to that."""
    if array is None or sys.platform == "win32" or not array.size:
        return None if array is None else ok.from_numpy(array)
    return before_a_guard_page(array)


def integer_product(a, p, b, q, *rest, **options):
    packed = fused.pack_integers(b, q)
    return fused.linear_integers(a, p, guarded(packed.numpy()), b.shape[-1], *rest, **options)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("dtypes", list(itertools.product(["uint8", "int8"], repeat=2)), ids=str)
def test_integer_sums_are_exact(rng, library, dtypes):
    for m, k, n in sizes(rng, 40):
        batch = (2,) * int(rng.integers(2))
        a, b = drawn(rng, dtypes[0], *batch, m, k), drawn(rng, dtypes[1], *batch, k, n)
        shapes = [[None, (), (m, 1), (*batch, m, 1)], [None, (), (n,), (*batch, 1, n)]]
        shapes = [options[rng.integers(4)] for options in shapes]
        p, q = (s if s is None else drawn(rng, t, *s) for s, t in zip(shapes, dtypes, strict=True))
        left, right = guarded(a), guarded(b)
        if rng.integers(2):
            left, right = (guarded(x.swapaxes(-1, -2).copy()).transpose(-1, -2) for x in (a, b))
        with ok.kernel_library(library):
            found = integer_product(left, guarded(p), right, guarded(q)).numpy()
        centred = (x.astype("int64") - (0 if z is None else z) for x, z in ((a, p), (b, q)))
        np.testing.assert_array_equal(found, np.matmul(*centred).astype("int32"), strict=True)


@pytest.mark.parametrize("library", LIBRARIES)
def test_extreme_bytes_do_not_saturate(library):
    a, b = ok.full((3, 33000), 255, dtype="uint8"), ok.tensor([[-128, 127]] * 33000, "int8")
    with ok.kernel_library(library):
        found = integer_product(a, None, b, ok.tensor([127, 0], "int8"))
    assert found.tolist() == [[-33000 * 255 * 255, 33000 * 255 * 127]] * 3


# Each build hides some instructions, and so takes another branch of integer.h.
@pytest.mark.parametrize(
    "hidden",
    [
        "AVX512VNNI AVX512F AVX512BW",
        "AVX512VNNI AVXVNNI",
        "AVX512VNNI AVXVNNI AVX512F AVX512BW",
        "AVX512VNNI AVXVNNI AVX512F AVX512BW AVX2 AVX",
    ],
)
def test_the_step_of_a_lesser_processor(rng, hidden):
    source = (
        "".join(f"#undef __{name}__\n" for name in hidden.split())
        + """
#undef __ARM_FEATURE_DOTPROD
#include "fused/quantized/integer.h"
void step(ok::Range, const int* a, const int* b, int* sums) {
  for (int j = 0; j < 16; j += register_lanes<int>) {
    Tile<int, 2, 1> tile;
    accumulate_bytes(tile, 300, {a, 300, 1}, Panels<int>{b + j, 16, 0});
    tile.write(sums + j, 16);
  }
}"""
    )
    a, b = drawn(rng, "uint8", 2, 300, 4), drawn(rng, "int8", 300, 16, 4)
    a[0], b[:, 0], b[:, 1], sums = 255, -128, 127, ok.empty((2, 16), "int32")
    kernel = BuiltinKernel(sources.with_includes(source, KERNELS), "step")
    kernel.launch(1, ok.tensor(a.view("int32")), ok.tensor(b.view("int32")), sums)
    np.testing.assert_array_equal(sums.numpy(), np.einsum("ikb,kjb->ij", a.astype("int32"), b))


def floats(rng, *shape):
    return rng.standard_normal(shape).astype("float32")


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_epilogue_of_an_integer_product(rng, library):
    for m, k, n in sizes(rng, 20):
        a, b = drawn(rng, "uint8", m, k), drawn(rng, "int8", k, n)
        scale, bias = floats(rng, *[n] * int(rng.integers(2))) / 1000, floats(rng, n)
        residual, gate = floats(rng, m, n), floats(rng, m, n)
        operands = map(guarded, (a, None, b, None, np.asarray(scale), bias, residual, gate))
        with ok.kernel_library(library):
            found = integer_product(*operands, "clamp", 0, np.inf).numpy()
        sums = (a.astype("int64") @ b).astype("float32")
        np.testing.assert_array_equal(found, np.maximum(sums * scale + bias + residual, 0) * gate)


def nbits_weight(rng, k, n, bits, block_size, has_zero_points):
    """The operands, and the matrix that they stand for."""
    blocks = -(-k // block_size)
    codes, scales = drawn(rng, "uint8", n, blocks, block_size * bits // 8), floats(rng, n, blocks)
    zero_points = (
        rng.uniform(0, 2**bits, (n, blocks)).astype("float32") if has_zero_points else None
    )
    fields = (codes[..., None] >> np.arange(0, 8, bits)) % 2**bits
    fields = fields.reshape(n, blocks, block_size).astype("float64")
    centred = fields - (zero_points[..., None] if has_zero_points else 2 ** (bits - 1))
    matrix = (centred * scales[..., None]).reshape(n, blocks * block_size)[:, :k].T
    return [guarded(each) for each in (codes, scales, zero_points)], matrix


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("bits", [8, 4, 2])
def test_floats_times_codes(rng, library, bits):
    for m, k, n in sizes(rng, 60):
        block_size = int(rng.choice([16, 32, 48, 256, 512]))
        operands, matrix = nbits_weight(rng, k, n, bits, block_size, rng.integers(2))
        x = floats(rng, m, k)
        with ok.kernel_library(library):
            found = fused.matmul_nbits(guarded(x), *operands, k, bits).numpy()
        assert found.shape == (m, n) and found.dtype == "float32"
        assert (abs(found - x @ matrix) <= 2e-6 * (abs(x) @ abs(matrix))).all()


@pytest.mark.parametrize("rows", [1, 7])
def test_nothing_is_read_after_the_packed_codes(rng, rows):
    (codes, scales, _), matrix = nbits_weight(rng, 37, 19, 8, 16, False)
    packed = guarded(fused.pack_nbits(codes.view(19, -1), scales, None, 8, 16).numpy())
    x, out = floats(rng, rows, 37), guarded(floats(rng, rows, 19))
    with ok.kernel_library("optimized"):
        fused.linear_nbits(guarded(x), packed, 8, 16, 19, out=out)
    np.testing.assert_allclose(out.numpy(), x @ matrix, atol=2e-3)


@pytest.mark.parametrize("rows", [1, 3])
def test_infinities_and_nan_spread_as_in_floats(rng, rows):
    operands, matrix = nbits_weight(rng, 40, 70, 4, 16, False)
    for special in (np.inf, np.nan):
        x = floats(rng, rows, 40)
        x[0, 33] = special
        with ok.kernel_library("optimized"), np.errstate(invalid="ignore"):
            found, wanted = fused.matmul_nbits(ok.tensor(x), *operands, 40, 4), x @ matrix
        np.testing.assert_allclose(found.numpy(), wanted, atol=1e-4)


def test_threads_change_no_bit(rng):
    operands, _ = nbits_weight(rng, 500, 700, 8, 64, False)
    inputs, before, results = [floats(rng, m, 500) for m in (1, 200)], ok.cpu.get_num_threads(), []
    try:
        for threads in (1, 3):
            ok.cpu.set_num_threads(threads)
            with ok.kernel_library("optimized"):
                results.append(
                    [fused.matmul_nbits(ok.tensor(x), *operands, 500, 8) for x in inputs]
                )
    finally:
        ok.cpu.set_num_threads(before)
    for one, three in zip(*results, strict=True):
        np.testing.assert_array_equal(one.numpy(), three.numpy())


@pytest.mark.parametrize("bits", [8, 4])
def test_no_weight_moves_by_more_than_half_a_step(rng, bits):
    weight = floats(rng, 300, 500) * 10 ** rng.uniform(-30, 30, (300, 1)).astype("float32")
    weight[0], weight[1], weight[2], weight[3, ::2], weight[3, 1::2] = 0, 3, -1e-44, 1, -1
    codes, scales = quantize_blocks(weight, bits, 32)
    found = fused.matmul_nbits(
        ok.tensor(np.eye(500), "float32"), ok.tensor(codes), ok.tensor(scales), None, 500, bits
    )
    steps = abs(scales).repeat(32, 1)[:, :500].astype("float64")
    assert (abs(found.numpy().T - weight) <= steps * 0.5001).all()
    assert (steps[4:] <= abs(weight[4:]).max(1, keepdims=True) / (2 ** (bits - 1) - 0.51)).all()


def test_bad_operands_are_named(rng):
    (codes, scales, _), _ = nbits_weight(rng, 32, 5, 4, 16, False)
    x, bytes_ = ok.ones(2, 32), ok.ones(2, 32, dtype="uint8")
    packed = fused.pack_integers(bytes_.t(), None)
    for error, words, call in [
        (
            ok.ShapeError,
            "'scales' must",
            lambda: fused.matmul_nbits(x, codes, scales.t(), None, 32, 4),
        ),
        (ok.ShapeError, "last length", lambda: fused.matmul_nbits(x, codes, scales, None, 31, 4)),
        (ok.InvalidValueError, "'bits'", lambda: fused.matmul_nbits(x, codes, scales, None, 32, 3)),
        (ok.DTypeError, "'input'", lambda: fused.matmul_nbits(bytes_, codes, scales, None, 32, 4)),
        (ok.ShapeError, "'packed' must", lambda: fused.linear_integers(bytes_, None, packed, 17)),
        (ok.DTypeError, "'zero_point'", lambda: fused.pack_integers(bytes_, bytes_[0].to("int8"))),
        (
            ok.InvalidValueError,
            "'scale'",
            lambda: fused.linear_integers(bytes_, None, packed, 2, None, x[0, :2]),
        ),
    ]:
        with pytest.raises(error, match=words):
            call()
