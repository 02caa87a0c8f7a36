"""The compiled reductions, softmax and norms, against the portable kernels and float64."""

import itertools

import numpy as np
import pytest

import opkit as ok
from opkit.core.dtypes import FLOATS, NUMBERS, REAL

pytestmark = pytest.mark.slow

aten = ok.ops.aten
nan, inf = float("nan"), float("inf")
EPS = {"float16": 2**-10, "bfloat16": 2**-7, "float32": 2**-23, "float64": 2**-52}


def run(library, op, *args, **options):
    with ok.kernel_library(library):
        found = op(*args, **options)
    return [x.numpy() for x in (found if isinstance(found, tuple | list) else [found])]


def agree(op, x, *args, ulps=0, twin=None, **options):
    """Errors count against the largest result, since a sum may cancel. `twin` has x's values."""
    ours = run("optimized", op, x, *args, **options)
    theirs = run("portable", op, x if twin is None else twin, *args, **options)
    for found, wanted in zip(ours, theirs, strict=True):
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype not in FLOATS:
            np.testing.assert_array_equal(found, wanted)
            continue
        # A 16-bit result is rounded once, from float32.
        bound = EPS[wanted.dtype.name] * (min(ulps, 1) if wanted.itemsize == 2 else ulps)
        found, wanted = found.astype(float), wanted.astype(float)
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        np.testing.assert_allclose(found, wanted, 0, bound * scale)
        if not ulps:
            np.testing.assert_array_equal(
                np.signbit(found[found == 0]), np.signbit(wanted[found == 0])
            )


def values(shape, dtype="float32", seed=0):
    """With many ties, and no zero, whose sign a maximum leaves open."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return (rng.integers(1, 256, shape, np.uint8) * (rng.random(shape) < 0.5)).view(bool)
    if dtype in FLOATS:
        return ((rng.integers(-40, 60, shape) + 0.5) / 19).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def layouts(array):
    """The same shape: dense, transposed, channels-last, sliced, reversed and expanded."""
    yield ok.from_numpy(array)
    yield ok.from_numpy(np.asfortranarray(array))
    if array.ndim > 2:
        yield ok.from_numpy(np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1))
    yield ok.from_numpy(np.repeat(array, 2, -1)[..., ::2])
    yield ok.from_numpy(np.concatenate([array, array], -1)[..., 1 : array.shape[-1] + 1])
    yield ok.from_numpy(np.flip(array))
    yield ok.from_numpy(array[:1]).expand(array.shape)
    yield ok.from_numpy(array[..., :1]).expand(array.shape)


def check_folds(x, axes):
    agree(aten.sum, x, axes, ulps=16)
    for op in (aten.amax, aten.amin, aten.any.dims):
        agree(op, x, axes)
    if x.dtype in FLOATS:
        agree(aten.mean, x, axes, ulps=16)
        agree(aten.var_mean.correction, x, axes, ulps=256 if x.dtype == "float64" else 2)


def check_softmax(x, axis):
    # NumPy adds pairwise only along memory. Across it, its float64 sums are the less exact.
    twin = ok.from_numpy(np.moveaxis(np.moveaxis(x.numpy(), axis, -1).copy(), -1, axis))
    for op in (aten._softmax, aten._log_softmax):
        agree(op, x, axis, False, ulps=8, twin=twin)


def check_one_axis(x, axis):
    for op in (aten.max.dim, aten.min.dim):
        agree(op, x, axis)
    agree(aten.cumsum, x, axis, ulps=256 if x.dtype == "float64" else 1)
    if x.dtype in FLOATS:
        check_softmax(x, axis)


def check_layer_norm(x, count=1):
    shape = x.shape[-count:]
    weight, bias = (ok.from_numpy(values(shape[::-1], x.dtype, seed).T) for seed in (1, 2))
    for parameters in ((weight, bias), (None, bias), (None, None)):
        agree(aten.native_layer_norm, x, shape, *parameters, 1e-5, ulps=16)


SHAPES = [(1,), (7,), (2500,), (300, 3), (37, 10), (3, 1031), (19, 1100), (5, 33, 9), (2, 3, 17, 5)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_any_strides_and_axes(shape):
    rank = len(shape)
    for x in layouts(values(shape)):
        for count in range(1, rank + 1):
            for axes in itertools.combinations(range(rank), count):
                check_folds(x, list(axes))
        for axis in range(rank):
            check_one_axis(x, axis)
        agree(aten.argmax, x)
        agree(aten.argmin, x)


@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_every_dtype(dtype):
    for shape in ((41, 75), (600, 3), (9, 4200)):
        array = values(shape, dtype)
        for x, axis in itertools.product((array, array[::-1, ::-2]), (0, 1)):
            check_folds(ok.from_numpy(x), [axis])
            check_one_axis(ok.from_numpy(x), axis)


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_products(dtype):
    array = values((70, 45), dtype)
    # Odd integers never wrap to 0, and powers of two multiply exactly in any order.
    factors = np.array([1, -1, 1, 1, 2, 0.5])[values(array.shape, "uint8") % 6]
    for x in layouts(factors.astype(dtype) if dtype in FLOATS else array | 1):
        for axis in (0, 1):
            agree(aten.prod, x, axis)


@pytest.mark.parametrize(("dtype", "wanted"), [
    ("bool", "float32"), ("bool", "bool"), ("int64", "float32"), ("int32", "int8"),
    ("float16", "float32"), ("float32", "float64"), ("float32", "float16"), ("int16", "bool"),
])  # fmt: skip
def test_another_dtype_for_the_sum(dtype, wanted):
    for axis in (0, 1):
        agree(aten.sum, ok.from_numpy(values((50, 70), dtype)), [axis], dtype=wanted, ulps=8)


def test_every_short_length_and_place():
    """Whichever element is special, and wherever the vectors end, it counts exactly once."""
    for n, special in itertools.product(range(1, 75), (9.0, nan)):
        array = np.where(np.eye(n, dtype=bool), np.float32(special), np.float32(1))
        for axis in (0, 1):
            x = ok.from_numpy(array)
            agree(aten.sum, x, [axis])
            agree(aten.amax, x, [axis])
            agree(aten.max.dim, x, axis)
            agree(aten._softmax, x, axis, False, ulps=4)
        agree(aten.any, ok.from_numpy(array != 1), 1)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("length", [3, 50, 1500])
def test_nan_infinities_and_zeros(dtype, length):
    specials = [nan, inf, -inf, 0.0, -0.0, 1.0]
    rows = np.array([[a, b, c] for a, b, c in itertools.product(specials, repeat=3)], dtype)
    array = np.repeat(rows[:, :1], length, 1)
    array[:, length // 2], array[:, -1] = rows[:, 1], rows[:, 2]
    for x, axis in ((ok.from_numpy(array), 1), (ok.from_numpy(array.T.copy()), 0)):
        for op in (aten.sum, aten.any.dims):
            agree(op, x, [axis])
        for op in (aten.amax, aten.amin, aten.mean):
            agree(op, x, [axis], ulps=1)
        for op in (aten.max.dim, aten.min.dim, aten.prod, aten.cumsum):
            agree(op, x, axis)
        agree(aten.var_mean.correction, x, [axis], ulps=64)
        check_softmax(x, axis)
    agree(aten.native_layer_norm, ok.from_numpy(array), [length], None, None, 1e-5, ulps=64)


@pytest.mark.parametrize("shape", [(400_003,), (2, 300_001), (100_003, 3), (1201, 301)], ids=str)
def test_rows_that_are_cut_into_parts(shape):
    array = values(shape)
    for x in (ok.from_numpy(array), ok.from_numpy(array.T), ok.from_numpy(np.flip(array))):
        axis = int(np.argmax(x.shape))
        check_folds(x, [axis])
        check_one_axis(x, axis)
        agree(aten.argmin, x)


@pytest.mark.parametrize("shape", [(1 << 24,), (1 << 23, 2), (1 << 16, 256)], ids=str)
def test_long_sums_do_not_drift(shape):
    """Added one by one in float32, 16M of these come to 15% too much."""
    tenth = np.float32(0.1)
    (found,) = run("optimized", aten.sum, ok.from_numpy(np.full(shape, tenth)), [0])
    np.testing.assert_allclose(found, float(tenth) * shape[0], 2 * EPS["float32"])


def test_a_long_float64_sum_does_not_drift():
    for shape in ((1 << 20,), (1 << 14, 64)):
        (found,) = run("optimized", aten.sum, ok.from_numpy(np.full(shape, 0.1)), [0])
        np.testing.assert_allclose(found, 0.1 * shape[0], 2 * EPS["float64"])


def test_a_large_mean():
    array = (np.random.default_rng(0).standard_normal((40, 3001)) + 1e5).astype(np.float32)
    exact = array.astype(float)
    for axis in (0, 1):
        (found,) = run("optimized", aten.var.dim, ok.from_numpy(array), [axis], False)
        np.testing.assert_allclose(found, exact.var(axis), EPS["float32"])
    unit, mean, rstd = run(
        "optimized", aten.native_layer_norm, ok.from_numpy(array), [3001], None, None, 0
    )
    np.testing.assert_allclose(mean[:, 0], exact.mean(1), EPS["float32"])
    np.testing.assert_allclose(rstd[:, 0], 1 / exact.std(1), 4 * EPS["float32"])
    np.testing.assert_allclose(unit, ((exact.T - exact.mean(1)) / exact.std(1)).T, 0, 2e-6)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("length", [384, 385, 1025, 8192, 8193, 9001])
def test_softmax_on_each_side_of_where_its_method_changes(length, dtype):
    array = values((3, length), dtype)
    array[1, -1], array[2, 5] = 90, -np.inf
    for x in itertools.islice(layouts(array), 4):
        check_softmax(x, 1)
    (wanted,) = run("optimized", aten._softmax, x, 1, False)
    for out in (ok.empty((3, 2 * length), dtype)[:, ::2], x):
        np.testing.assert_array_equal(
            run("optimized", aten._softmax, x, 1, False, out=out)[0], wanted
        )


def test_the_smallest_softmax_results():
    """Each is right by its own size, down through the subnormals to 0."""
    array = -np.arange(0, 120, 0.25, np.float32)
    exact = np.exp(array.astype(float))
    (found,) = run("optimized", aten._softmax, ok.from_numpy(array), 0, False)
    np.testing.assert_allclose(found, exact / exact.sum(), 4 * EPS["float32"], 2.0**-149)
    assert not found[array < -105].any()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_layer_norm(dtype):
    for shape in ((5, 3), (4, 9, 43), (3, 2100)):
        for x in itertools.islice(layouts(values(shape, dtype)), 6):
            check_layer_norm(x, 1)
            check_layer_norm(x, 2)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_group_norm(dtype):
    wide = "float32" if dtype.itemsize == 2 else dtype  # as mixed precision has its parameters
    weight, bias = (ok.from_numpy(values(12, wide, seed)[::-2]) for seed in (1, 2))
    for shape, groups in itertools.product(((2, 6), (2, 6, 5, 7), (1, 6, 1100)), (1, 2, 6)):
        sizes = *shape[:2], int(np.prod(shape[2:])), groups
        for x in itertools.islice(layouts(values(shape, dtype)), 6):
            agree(aten.native_group_norm, x, weight, bias, *sizes, 1e-2, ulps=16)


def calls(x):
    """One for each kernel, and for each direction."""
    for axis in range(x.ndim):
        yield from ((op, x, [axis]) for op in (aten.sum, aten.amin, aten.any.dims, aten.var.dim))
        yield from ((op, x, axis) for op in (aten.prod, aten.max.dim, aten.cumsum))
        yield aten._softmax, x, axis, False
    yield aten.native_layer_norm, x, x.shape[-1:], None, None, 1e-5


def test_these_are_the_kernels_that_run():
    with ok.kernel_library("optimized"):
        for op, *args in calls(ok.from_numpy(values((4, 5)))):
            assert ok.explain(op, *args).library == "optimized", op


@pytest.mark.parametrize("shape", [(900_001,), (701, 1301), (200_001, 3)], ids=str)
def test_the_same_bits_at_any_thread_count(shape):
    x = ok.from_numpy(np.random.default_rng(0).normal(1, 0.001, shape).astype(np.float32))
    before, found = ok.cpu.get_num_threads(), []
    try:
        for count in (1, 2, 5):
            ok.cpu.set_num_threads(count)
            found.append([a.tobytes() for call in calls(x) for a in run("optimized", *call)])
    finally:
        ok.cpu.set_num_threads(before)
    assert found[0] == found[1] == found[2]
