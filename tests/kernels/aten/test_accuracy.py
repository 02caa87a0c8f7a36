"""Results whose digits a naive kernel loses on the way, on each kernel library."""

import numpy as np
import pytest

import opkit as ok

pytestmark = pytest.mark.slow

aten = ok.ops.aten


@pytest.fixture(params=["portable", "optimized", "sim"])
def run(request):
    """Call an operator on arrays, and get arrays."""
    device = "sim" if request.param == "sim" else "cpu"

    def call(op, *args, **kwargs):
        args = [ok.from_numpy(x).to(device) if isinstance(x, np.ndarray) else x for x in args]
        with ok.kernel_library(request.param if device == "cpu" else "auto"):
            found = op(*args, **kwargs)
        return [x.numpy() for x in found] if isinstance(found, tuple) else found.numpy()

    return call


@pytest.mark.parametrize(("dtype", "margin"), [("float32", 18), ("float32", 60), ("float64", 90)])
def test_a_log_probability_near_zero_keeps_its_digits(run, dtype, margin):
    for length in (4, 100, 2500):
        x = np.full((40, length), -margin, dtype)
        tops = np.arange(40), np.linspace(0, length - 1, 40).astype(int)
        x[tops] = 0
        wanted = x - np.log1p((length - 1) * np.exp(-float(margin)))
        rtol = 16 * np.finfo(dtype).eps
        np.testing.assert_allclose(run(aten._log_softmax, x, 1, False), wanted, rtol)
        np.testing.assert_allclose(run(aten._log_softmax, x.T.copy(), 0, False), wanted.T, rtol)


def test_log_softmax_of_ties_and_infinities(torch, run):
    inf, nan = np.inf, np.nan
    starts = [[0, 0, -200], [4, 4, 4], [0, -1e-9, -inf], [0, -inf, -inf], [-inf] * 3, [1, inf, 2]]
    starts += [[nan, 1, 2], [1, 2, nan], [-1, -1, -1.5]]
    for length in (4, 2500):
        x = np.full((len(starts), length), -inf, "float32")
        x[:, [0, 1, -1]] = starts
        x[-1, -2] = 0
        for each, axis in ((x, 1), (np.tile(x.T, 8).copy(), 0)):
            for name in ("_log_softmax", "_softmax"):
                wanted = getattr(torch, name)(torch.from_numpy(each), axis, False)
                found = run(getattr(aten, name), each, axis, False)
                np.testing.assert_allclose(found, wanted, 1e-6)


def normal(mean, spread, shape, dtype="float32"):
    return (mean + spread * np.random.default_rng(0).standard_normal(shape)).astype(dtype)


def standardized(x, axes):
    centred = x - x.mean(axes, keepdims=True)
    return centred / centred.std(axes, keepdims=True)


@pytest.mark.parametrize(("dtype", "size"), [("float32", 3e37), ("float64", 1e307)])
def test_a_mean_whose_sum_overflows(run, dtype, size):
    for shape, axis in [((40_000,), 0), ((250_000,), 0), ((3000, 40), 0), ((9000, 3), 0)]:
        x = normal(1, 0.1, shape, "float64")
        found = run(aten.mean, (x * size).astype(dtype), [axis])
        np.testing.assert_allclose(found, x.mean(axis) * size, 1e-6)


def test_the_mean_of_huge_values_at_every_thread_count(set_threads):
    x = ok.from_numpy(np.full(1_000_000, 3e37, "float32"))
    for threads in (1, 2, 5):
        set_threads(threads)
        assert x.mean().item() == np.float32(3e37)


def test_sums_that_cancel_and_sums_that_are_not_finite(run):
    inf, x = np.inf, np.tile(np.float32([2**127, -(2**127)]), (5, 40))
    x[1:4, 0], x[3, -1], x[4] = [inf, np.nan, inf], -inf, 2.0**127
    wanted = [0, inf, np.nan, np.nan, inf]
    np.testing.assert_array_equal(run(aten.sum, x, [1]), wanted)
    np.testing.assert_array_equal(run(aten.sum, x.T.copy(), [0]), wanted)


def test_a_product_whose_large_factors_fall_into_one_lane(library):
    x = np.tile(np.float32([2**40, 2**-40]), 100)
    assert aten.prod(ok.from_numpy(x)).item() == 1


def test_a_float64_sum_does_not_drift_along_an_outer_axis(run):
    np.testing.assert_allclose(run(aten.mean, np.full((9000, 3), 0.1), [0]), 0.1, 1e-15)


@pytest.mark.parametrize(("mean", "spread"), [(1e4, 0.01), (1e18, 1e18), (3e37, 0)])
def test_variance(run, mean, spread):
    for x in (normal(mean, spread, 40_000), normal(mean, spread, (3000, 12))):
        wanted = x.var(0, float, ddof=1), x.mean(0, float)
        np.testing.assert_allclose(run(aten.var_mean.correction, x, [0]), wanted, 2e-6)


def test_a_float64_variance_whose_mean_has_a_sum_that_overflows(run):
    assert run(aten.var_mean.correction, np.full(3000, 1e307)) == [0, 1e307]


def test_a_float64_variance_whose_squares_have_a_sum_that_overflows(library):
    x = normal(0, 1, 3000, "float64")
    found = aten.var_mean.correction(ok.from_numpy(x * 1e153))[0]
    np.testing.assert_allclose(found, x.var(ddof=1) * 1e306, 1e-13)


@pytest.mark.parametrize(("mean", "spread"), [(1e4, 0.01), (0, 1e20), (1e38, 5e37)])
def test_norms_of_large_values(run, mean, spread):
    x = normal(mean, spread, (3, 2, 600))
    x[0, 0] = normal(0, 1, 600)  # an ordinary row beside the others
    exact, close = x.astype(float), {"rtol": 1e-5, "atol": 1e-5}
    unit, found_mean, rstd = run(aten.native_layer_norm, x, [600], None, None, 0.0)
    np.testing.assert_allclose(unit, standardized(exact, 2), **close)
    np.testing.assert_allclose(found_mean[..., 0], exact.mean(2), **close)
    np.testing.assert_allclose(rstd[..., 0], 1 / exact.std(2), 1e-5)
    unit = run(aten.native_group_norm, x, None, None, 3, 2, 600, 1, 0.0)[0]
    np.testing.assert_allclose(unit, standardized(exact, (1, 2)), **close)
    unit = run(aten._native_batch_norm_legit.no_stats, x, None, None, True, 0.1, 0.0)[0]
    np.testing.assert_allclose(unit, standardized(exact, (0, 2)), **close)


@pytest.mark.parametrize("value", [0.1, 3e38])
def test_average_pooling_neither_overflows_nor_drifts(run, value):
    for shape, window in [((4, 200), [2, 2]), ((300, 300), [300, 300]), ((1, 9000), [1, 9000])]:
        x = np.full((1, *shape), value, "float32")
        np.testing.assert_allclose(run(aten.avg_pool2d, x, window), value, 1e-5)
        np.testing.assert_allclose(run(aten._adaptive_avg_pool2d, x, [1, 3]), value, 1e-5)


@pytest.mark.parametrize(("size", "p"), [(1e25, 2), (1e-25, 2), (10, 50), (0.01, 50)])
def test_distances_whose_powers_leave_the_range(size, p):
    x = ok.tensor([[3 * size, -4 * size], [0, 0]], "float32")
    wanted = (3.0**p + 4.0**p) ** (1 / p) * size
    np.testing.assert_allclose(aten._pdist_forward(x, p), [wanted], 1e-6)
    np.testing.assert_allclose(aten._cdist_forward(x, x, p, None), [[0, wanted], [wanted, 0]], 1e-6)
