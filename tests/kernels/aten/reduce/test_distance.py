"""cdist and pdist against PyTorch."""

import math
import tracemalloc

import numpy as np
import pytest
from awkward_inputs import arrangements, small_values
from oracle import Oracle

import opkit as ok
from opkit.core.dtypes import REAL
from opkit.kernels.aten.reduce import distances
from opkit.testing import assert_close, expect_failure

aten = ok.ops.aten
every_norm = pytest.mark.parametrize("p", [0, 0.5, 1, 2, 3, math.inf])


@pytest.fixture(params=[10, distances._BLOCK])
def any_block(request, monkeypatch):
    monkeypatch.setattr(distances, "_BLOCK", request.param)


@every_norm
def test_shapes(torch, p, any_block):
    oracle = Oracle(torch, ulps=8)
    pairs = [((2, 1, 3, 4), (2, 1, 4)), ((30, 2), (1, 2)), ((0, 2), (3, 2)), ((2, 0), (3, 0))]
    refused = [((3,), (2, 3)), ((2, 3), (2, 4)), ((2, 1, 1), (3, 1, 1))]
    for a, b in [*pairs, ((0, 1, 2), (1, 2)), *refused]:
        for mode in (None, 0, 1, 2, 3) if p == 2 else (1,):
            oracle.check("_cdist_forward", small_values(a), small_values(b, seed=1), p, mode)
    for shape in [(0, 2), (1, 2), (2, 1), (3, 0), (5, 3)]:
        oracle.check("_pdist_forward", small_values(shape), p)


@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_dtypes(torch, dtype):
    oracle, x = Oracle(torch, ulps=2), small_values((26, 2), dtype)
    oracle.check("_pdist_forward", x)
    for rows, p, mode in [(26, 2, None), (25, 2, None), (2, 2, 1), (26, 2, 2), (26, 1, 1)]:
        oracle.check("_cdist_forward", x[:rows], x[:3], p, mode)
    oracle.check("_cdist_forward", x[:2], small_values((3, 2)), 2, None)


def test_any_strides(torch):
    oracle = Oracle(torch, ulps=2)
    for x in arrangements((4, 3)):
        oracle.check("_cdist_forward", x, x[1:], 2, None)
        (expected,) = oracle.check("_pdist_forward", x.contiguous())  # all that PyTorch takes
        assert_close(aten._pdist_forward(x), expected)


@every_norm
def test_nan_survives(p):
    x = ok.tensor([[math.nan, 1.0], [0.0, 5.0]])
    assert math.isnan(aten._pdist_forward(x, p).item())
    assert math.isnan(aten._cdist_forward(x[:1], x[1:], p, None).item())


@pytest.mark.parametrize("p", [-1, math.nan])
def test_what_is_no_norm_is_refused(p):
    x = aten.ones([2, 2])
    with expect_failure(match="'p' must be 0 or more"):
        aten._cdist_forward(x, x, p, None)
    with expect_failure(match="'p' must be 0 or more"):
        aten._pdist_forward(x, p)


@every_norm
def test_gradients_where_rows_and_features_coincide(torch, p, any_block):
    def gradients(system):
        x = system.tensor(np.array([[1.0, 1, 0], [0, 0, 0], [1, 1, 0], [2, 0, 5]]))
        x.requires_grad_()
        aten = system.ops.aten
        both = aten._cdist_forward(x, x[:2], p, None).sum() + 3 * aten._pdist_forward(x, p).sum()
        both.backward()
        return x.grad.numpy()

    np.testing.assert_allclose(gradients(ok), gradients(torch), atol=1e-12)


def test_memory_stays_far_below_that_of_all_differences():
    x = small_values((160, 160)).requires_grad_()  # all differences would take 15.6 MiB
    tracemalloc.start()
    try:
        (aten._cdist_forward(x, x, 2, 2).sum() + aten._pdist_forward(x, 3).sum()).backward()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 6 * 2**20


def test_symbolic_shapes_and_their_gradients():
    x, y = (ok.empty(s, device="meta").requires_grad_() for s in [("N", "M"), ("B", 3, "M")])
    across, within = aten._cdist_forward(x, y, 2, None), aten._pdist_forward(x)
    assert across.shape == ("B", "N", 3)
    assert [eval(str(within.shape[0]), {"N": n}) for n in range(5)] == [0, 0, 1, 3, 6]
    (across.sum() + within.sum()).backward()
    assert (x.grad.shape, y.grad.shape) == (("N", "M"), ("B", 3, "M"))
