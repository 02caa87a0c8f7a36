"""The optimized matrix products, convolution and pooling, against the portable ones."""

import numpy as np
import pytest
from oracle import Oracle
from strided import assert_as_portable, on_library, strided

import opkit as ok
from opkit.kernels.cpu import convolving

aten = ok.ops.aten


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
def test_products_of_any_strides(rng, dtype):
    layout = "contiguous" if dtype == "float16" else None
    for _ in range(100):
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
    takes, gives = (1, 1) if groups > 1 and rng.random() < 0.6 else rng.integers(1, 7, 2).tolist()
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
    for _ in range(300 if dtype == "float32" else 40):
        layout = "contiguous" if dtype == "float16" else None
        assert_as_portable(aten.convolution, *random_convolution(rng, dtype, layout))


def test_convolution_in_pieces(rng, monkeypatch):
    monkeypatch.setattr(convolving, "_PIECE_BYTES", 4096)
    monkeypatch.setattr(convolving, "_LEAST_PIXELS", 1)
    rng = rng.spawn(1)[0]  # other calls than above, whose plans are remembered
    for _ in range(100):
        assert_as_portable(aten.convolution, *random_convolution(rng, "float32"))


def random_pooling(rng, dtype):
    size, stride = rng.integers(1, 5, 2), rng.integers(1, 4, 2).tolist()
    shape = [2, *rng.choice([1, 3, 8, 11], 1).tolist(), *rng.choice([7, 8, 19, 40], 2).tolist()]
    layout = rng.choice(["contiguous", "channels_last", None])
    x = strided(rng, shape[rng.choice([0, 0, 1]) :], dtype, layout)
    if x.storage.writable and x.dtype in ok.core.dtypes.FLOATS:
        for special in (np.nan, -np.inf):
            x.numpy()[rng.random(x.shape) < rng.choice([0, 0.05, 0.9], p=[0.6, 0.3, 0.1])] = special
    return x, size.tolist(), stride, rng.integers(0, size // 2 + 1).tolist()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("name", ["max_pool2d", "max_pool2d_with_indices"])
def test_max_pooling_with_ties_and_nans(rng, name, dtype):
    for _ in range(80):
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
    for _ in range(80):
        options = bool(rng.integers(2)), bool(rng.integers(2)), rng.choice([None, None, -1, 3])
        assert_as_portable(aten.avg_pool2d, *random_pooling(rng, dtype), *options)


def test_adaptive_pooling(rng):
    for _ in range(100):
        args = random_pooling(rng, "float32")[0], rng.choice([1, 1, 2, 4, 10, 50], 2).tolist()
        (found,), (wanted,) = (
            on_library(name, aten._adaptive_avg_pool2d, *args) for name in ("optimized", "portable")
        )
        np.testing.assert_allclose(found.numpy(), wanted.numpy(), 1e-5, 1e-5)
