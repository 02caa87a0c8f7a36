"""Results whose digits a naive kernel loses on the way, on each kernel library."""

import numpy as np
import pytest

import opkit as ok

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
        rtol = 2e-6 if dtype == "float32" else 1e-13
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
