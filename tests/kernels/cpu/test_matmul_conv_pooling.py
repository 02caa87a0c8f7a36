"""The optimized matrix products, convolution and pooling, against the portable ones."""

import numpy as np
import pytest
from oracle import Oracle
from strided import assert_as_portable, on_library, strided

import opkit as ok

aten = ok.ops.aten


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
def test_products_of_any_strides(rng, dtype):
    layout = "contiguous" if dtype == "float16" else None
    for _ in range(50):
        batch, rows, inner, columns = rng.choice([1, 2, 5, 8, 13, 16, 35], 4).tolist()
        left = strided(rng, (batch, rows, inner), dtype, layout)
        right = strided(rng, (batch, inner, columns), dtype, layout)
        assert_as_portable(aten.bmm, left, right)
        assert_as_portable(aten.mm, left[0], right[0])


@pytest.mark.parametrize(("alpha", "beta"), [(1, 1), (2, 0.5), (1, 0), (-3, 0)])
def test_addmm(rng, alpha, beta):
    left, right = strided(rng, (9, 20)), strided(rng, (20, 11))
    for shape in [(11,), (9, 11), (9, 1)]:
        addend = strided(rng, shape, layout="contiguous")
        addend.numpy().flat[0] = np.nan  # with beta 0 it must not be read
        assert_as_portable(aten.addmm, addend, left, right, alpha=alpha, beta=beta)


def test_a_product_may_overflow_without_a_warning():
    x = aten.full([3, 3], 1e30)
    assert np.isinf(on_library("optimized", aten.mm, x, x)[0].numpy()).all()


def random_convolution(rng, dtype, layout=None):
    rank, groups = int(rng.integers(1, 4)), int(rng.choice([1, 1, 2, 5, 11]))
    takes, gives = (1, 1) if groups > 1 and rng.random() < 0.6 else rng.integers(1, 14, 2).tolist()
    window, stride, dilation = (rng.integers(1, most, rank).tolist() for most in (4, 4, 3))
    padding = (rng.integers(0, 3, rank) * rng.integers(2)).tolist()
    lens = rng.choice([5, 6, 9, 20] if rank < 3 else [5, 9], rank).tolist()
    layout = layout or rng.choice(["contiguous", "channels_last", None])
    images = strided(rng, (int(rng.integers(1, 4)), groups * takes, *lens), dtype, layout)
    weight = strided(
        rng, (groups * gives, takes, *window), dtype, layout if dtype == "float16" else None
    )
    bias = strided(rng, (groups * gives,), dtype, "contiguous") if rng.integers(2) else None
    return images, weight, bias, stride, padding, dilation, False, [0], groups


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
def test_convolution(rng, dtype):
    for _ in range(150 if dtype == "float32" else 30):
        layout = "contiguous" if dtype == "float16" else None
        assert_as_portable(aten.convolution, *random_convolution(rng, dtype, layout))


@pytest.mark.parametrize("filters", [1, 5, 7])
def test_a_convolution_with_few_filters_goes_plane_by_plane(rng, filters):
    x, weight = strided(rng, (2, 6, 13, 17)), strided(rng, (2 * filters, 3, 3, 2))
    call = aten.convolution, x, weight, strided(rng, (2 * filters,)), [1, 2], [1], [2, 1]
    assert_as_portable(*call, False, [0], 2)
    with ok.kernel_library("optimized"):
        assert "convolve_planes" in repr(ok.explain(*call, False, [0], 2).schedule)


def test_transposed_convolution(rng):
    for _ in range(100):
        x, weight, bias, stride, _, dilation, _, _, groups = random_convolution(rng, "float32")
        takes, gives, *window = x.shape[1], weight.shape[0] // groups, *weight.shape[2:]
        weight = strided(rng, (takes, gives, *window))
        padding, extra = rng.integers(0, 3, len(window)).tolist(), rng.integers(0, stride).tolist()
        options = stride, padding, dilation, True, extra, groups
        assert_as_portable(aten.convolution, x, weight, bias, *options)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize(("takes", "gives", "size"), [(128, 128, 3), (129, 21, 3), (8, 130, 1)])
def test_convolution_in_several_slices_and_strips(rng, layout, takes, gives, size):
    images = strided(rng, (2, takes, 5, 17), layout=layout)
    weight, bias = strided(rng, (gives, takes, size, size)), strided(rng, (gives,))
    assert_as_portable(aten.convolution, images, weight, bias, [1], [1], [1], False, [0], 1)


def test_a_stride_that_is_never_taken_may_be_huge(rng):
    x, weight, huge = strided(rng, (1, 2, 9, 30)), strided(rng, (3, 2, 1, 1)), [2**62, 1]
    assert_as_portable(aten.convolution, x, weight, None, huge, [0], [1], False, [0], 1)
    assert_as_portable(aten.max_pool2d_with_indices, x, [2, 2], huge[::-1])


def test_the_same_bits_at_any_thread_count(rng):
    x, few, single, batch = (
        ok.tensor(rng.standard_normal(shape), dtype="float32")
        for shape in [(2, 19, 61, 67), (9, 19, 3, 3), (19, 1, 3, 3), (7, 61, 61)]
    )
    calls = [
        (aten.convolution, x, few, None, [1], [1], [1], False, [0], 1),
        (aten.convolution, x, single, None, [1], [1], [1], False, [0], 19),
        (aten.avg_pool2d, x, [3, 3], [1, 1], [1, 1]),
        (aten.bmm, batch, batch),
    ]
    before, found = ok.cpu.get_num_threads(), []
    try:
        for count in (1, 3):
            ok.cpu.set_num_threads(count)
            found.append([on_library("optimized", *call)[0].numpy().tobytes() for call in calls])
    finally:
        ok.cpu.set_num_threads(before)
    assert found[0] == found[1]


def random_pooling(rng, dtype):
    size, stride = rng.integers(1, 5, 2), rng.integers(1, 4, 2).tolist()
    shape = [2, *rng.choice([1, 3, 8, 19, 35], 1).tolist(), *rng.choice([7, 8, 19], 2).tolist()]
    if rng.random() < 0.3:
        shape[-2:] = 7, 105
    layout = rng.choice(["contiguous", "channels_last", None])
    x = strided(rng, shape[rng.choice([0, 0, 1]) :], dtype, layout)
    if x.storage.writable and x.dtype in ok.core.dtypes.FLOATS:
        for special in (np.nan, -np.inf):
            x.numpy()[rng.random(x.shape) < rng.choice([0, 0.05, 0.9], p=[0.6, 0.3, 0.1])] = special
    return x, size.tolist(), stride, rng.integers(0, size // 2 + 1).tolist()


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("max_pool2d", "float32"),
        *(("max_pool2d_with_indices", dtype) for dtype in ("float32", "bfloat16", "int8")),
    ],
)
def test_max_pooling_with_ties_and_nans(rng, name, dtype):
    for _ in range(60):
        options = rng.integers(1, 3, 2).tolist(), bool(rng.integers(2))
        assert_as_portable(getattr(aten, name), *random_pooling(rng, dtype), *options)


def test_a_dilated_window_that_misses_the_image():
    x = aten.ones((1, 9, 2, 2))
    assert_as_portable(aten.max_pool2d_with_indices, x, [2, 2], [1, 1], [1, 1], [3, 3])


def test_max_pooling_without_indices_is_pytorchs(torch, rng):
    x = strided(rng, (2, 3, 9, 8), "float64", "channels_last")
    Oracle(torch).check("max_pool2d", x, [3, 2], [2, 1], [1, 0], [1, 2], True)
    ok.testing.check_op(
        aten.max_pool2d.default,
        examples=[(ok.tensor(rng.random((2, 5, 6))), [3, 2])],
        dtypes=["float64"],
    )


@pytest.mark.parametrize("dtype", ["float32", "float16", "int64"])
def test_average_pooling(rng, dtype):
    for _ in range(60):
        options = bool(rng.integers(2)), bool(rng.integers(2)), rng.choice([None, None, -1, 3])
        assert_as_portable(aten.avg_pool2d, *random_pooling(rng, dtype), *options)


def test_adaptive_pooling(rng):
    for _ in range(100):
        args = random_pooling(rng, "float32")[0], rng.choice([1, 1, 2, 4, 10, 50], 2).tolist()
        (found,), (wanted,) = (
            on_library(name, aten._adaptive_avg_pool2d, *args) for name in ("optimized", "portable")
        )
        np.testing.assert_allclose(found.numpy(), wanted.numpy(), 1e-5, 1e-5)
