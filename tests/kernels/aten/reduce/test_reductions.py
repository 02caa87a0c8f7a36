"""Reductions, running sums and extremes against PyTorch."""

import itertools

import numpy as np
import pytest
from awkward_inputs import arrangements, edge_values, small_values
from oracle import Oracle

import opkit as ok
from opkit.core.dtypes import FLOATS, NUMBERS, REAL
from opkit.testing import assert_close, assert_equal, expect_failure

pytestmark = pytest.mark.slow

aten = ok.ops.aten
nan, inf = float("nan"), float("inf")
ONE_AXIS = ("max.dim", "min.dim", "argmax", "argmin", "any.dim", "prod.dim_int")


def without_zeros(x):
    """Which of 0.0 and -0.0 is the larger is left open, in PyTorch too."""
    return ok.tensor(x.numpy()[x.numpy() != 0]) if x.dtype in FLOATS else x


def check_all(torch, x, dims):
    exact, close = Oracle(torch), Oracle(torch, ulps=4, atol=1e-12)
    for name in ("max", "min", "any", "prod"):
        exact.check(name, x)
    for dim, keepdim in itertools.product(dims, (False, True)):
        for name in ONE_AXIS:
            exact.check(name, x, dim, keepdim)
        for name in ("amin", "any.dims"):
            exact.check(name, x, [dim], keepdim)
        close.check("var.dim", x, [dim], keepdim, keepdim)
        close.check("var_mean.correction", x, [dim], correction=0.5, keepdim=keepdim)
    for dim in dims:
        # With nothing to add up, PyTorch never finds out that it has no cumsum_ for bool.
        exact.check("cumsum", x.to("uint8") if x.dtype == bool else x, dim)


@pytest.mark.parametrize("dtype", REAL, ids=str)
@pytest.mark.parametrize("shape", [(), (1,), (2, 3), (0,), (0, 2), (2, 0, 1)], ids=str)
def test_every_dtype_and_axis(torch, shape, dtype):
    check_all(torch, small_values(shape, dtype), {0, -1, len(shape)})


def test_any_strides(torch):
    for x in arrangements((2, 3)):
        check_all(torch, x, [1])
        Oracle(torch).check("argmax", x)


@pytest.mark.parametrize("dim", [None, [], [0, 2], [-1, 1, 0], [1, -2], [3]], ids=str)
@pytest.mark.parametrize("keepdim", [False, True])
def test_lists_of_axes(torch, dim, keepdim):
    x, oracle = small_values((2, 3, 2)), Oracle(torch, ulps=2)
    oracle.check("amin", x, dim or [], keepdim)
    oracle.check("argmin", x, None, keepdim)
    for dtype in ("float32", "uint8"):
        oracle.check("any.dims", x.to(dtype), dim, keepdim)
    for correction in (None, 0, True, -1.5, 100, nan):
        oracle.check("var.correction", x, dim, correction=correction, keepdim=keepdim)
        oracle.check("var_mean.correction", x, dim, correction=correction, keepdim=keepdim)


@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_pairs_of_extreme_values(torch, dtype):
    values = without_zeros(edge_values(dtype)).numpy()
    pairs = ok.tensor(np.stack(np.meshgrid(values, values), -1))
    for name in ONE_AXIS:
        Oracle(torch).check(name, pairs, 2)
    Oracle(torch).check("amin", pairs, [2])
    Oracle(torch, ulps=1).check("cumsum", pairs, 2)


def test_the_first_of_equals_wins(torch):
    for row in ([0.0, -0.0], [-0.0, 0.0], [1.0, nan, nan], [2.0, 1.0, 2.0, 1.0] * 20):
        for name in ("max.dim", "min.dim", "argmax", "argmin", "cumsum"):
            Oracle(torch).check(name, ok.tensor(row), 0)


@pytest.mark.parametrize("wanted", REAL, ids=str)
def test_the_dtypes_of_accumulators_and_outs(torch, wanted):
    oracle = Oracle(torch)
    for dtype in ("bool", "uint8", "int32", "float32"):
        x = abs(small_values((2, 3), seed=1)).to(dtype)
        oracle.check("prod", x, dtype=wanted)
        oracle.check("prod.dim_int", x, 1, dtype=wanted)
        oracle.check("cumsum", x, 1, dtype=wanted)
        for op in (aten.prod.int_out, aten.cumsum.out, aten.any.out):
            oracle.check_overload(op, x, 1, out=ok.empty(0, wanted))
    oracle.check_overload(aten.cumsum_.default, small_values((3,), wanted), 0)


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
@pytest.mark.parametrize("largest", [False, True])
def test_topk_of_distinct_values(torch, dtype, largest):
    values = np.unique(edge_values(dtype).to("float64" if dtype in FLOATS else dtype).numpy())
    x = ok.tensor(np.random.default_rng(0).permutation(values).astype(dtype))
    for k in range(-1, len(values) + 2):
        Oracle(torch).check("topk", x, k, 0, largest)


def test_topk_shapes_and_refusals(torch):
    x = ok.tensor(np.random.default_rng(0).permutation(24)).view(2, 3, 4).permute(2, 0, 1)
    for each in (x, x[:0], x[1, 1, 1], x > 0):
        for dim, k in itertools.product((-1, 0, 1, 3), (1, 3)):
            Oracle(torch).check("topk", each, k, dim)


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_topk_lists_equals_in_their_order(dtype):
    x = small_values((5, 40), dtype)
    for largest, k in itertools.product((False, True), (1, 7, 40)):
        keys = x.numpy().astype(float) * (-1 if largest else 1)
        expected = np.argsort(keys, kind="stable")[:, :k]
        assert aten.topk(x, k, 1, largest, False)[1].tolist() == expected.tolist()


def test_variance_survives_a_large_mean():
    assert aten.var.correction(ok.tensor([0.0, 1.0, 3.0]) + 1e7).item() == np.float32(7 / 3)


def test_the_gradient_of_a_variance_over_the_empty_list_of_axes():
    """PyTorch is no oracle: it reduces every axis, but its gradient counts a single element."""
    x = small_values((2, 3), "float64").requires_grad_()
    assert ok.gradcheck(lambda x: aten.var.correction(x, []), [x])


def test_a_refused_pair_of_outs_is_untouched():
    values, indices = ok.tensor([7.0]), ok.tensor([7], "int32")
    with expect_failure(match="'max_values' must be int64"):
        aten.max.dim_max(small_values((2, 3)), 1, max=values, max_values=indices)
    assert (values.tolist(), indices.tolist()) == ([7], [7])


def test_a_running_sum_into_its_own_input():
    x = ok.tensor([1, 2, 3, 4])
    aten.cumsum.out(x[:3], 0, out=x[1:])
    assert x.tolist() == [1, 1, 3, 6]


# What each gives for an empty axis. None: it has no neutral value, and refuses.
REDUCTIONS = {
    "sum": (lambda x, d: aten.sum(x, [d]), 0),
    "mean": (lambda x, d: aten.mean(x, [d]), nan),
    "prod": (aten.prod.dim_int, 1),
    "any": (aten.any.dim, 0),
    "var": (lambda x, d: aten.var.dim(x, [d]), nan),
    "var_mean": (lambda x, d: aten.var_mean(x, [d])[1], nan),
    "amax": (lambda x, d: aten.amax(x, [d]), None),
    "amin": (lambda x, d: aten.amin(x, [d]), None),
    "argmax": (aten.argmax.default, None),
    "argmin": (aten.argmin.default, None),
    "max": (lambda x, d: aten.max.dim(x, d)[0], None),
    "min": (lambda x, d: aten.min.dim(x, d)[1], None),
}


@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_reducing_an_empty_tensor(name, dtype):
    (reduce, neutral), x = REDUCTIONS[name], ok.empty((0, 2), dtype)
    assert reduce(x, 1).shape == (0,)
    if neutral is None:
        with expect_failure(match="axis 0"):
            reduce(x, 0)
    else:
        assert_equal(reduce(x, 0).to("float32"), ok.tensor([neutral] * 2, "float32"))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_products_and_scans_of_empty_tensors(torch, dtype):
    oracle, x = Oracle(torch), ok.empty((2, 0), dtype)
    for a, b in ((x, x.t()), (x.t(), x)):
        oracle.check("mm", a, b)
        oracle.check("bmm", a[None], b[None])
        oracle.check("addmm", ok.tensor([3], dtype), a, b, beta=2)
    for dim in (0, 1):
        oracle.check("_softmax", x, dim, False)
        oracle.check("_log_softmax", x, dim, False)
        oracle.check("topk", x, 1, dim)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("axis", [0, 1])
def test_16_bit_floats_add_up_in_wider_ones(dtype, axis):
    """Counting in their own dtype, float16 would stop at 2048 and bfloat16 at 256."""
    ones = aten.ones([4096, 2] if axis == 0 else [2, 4096], dtype=dtype)
    rows = ones if axis else ones.t()
    expected = [
        (aten.sum(ones, [axis]), 4096),
        (aten.mean(ones, [axis]), 1),
        (aten.cumsum(ones, axis).amax([axis]), 4096),
        (aten.var.dim(aten.cat([ones, -ones], axis), [axis], False), 1),
        (aten._softmax(ones, axis, False), 1 / 4096),
        (aten._log_softmax(ones, axis, False), -np.log(4096)),
        (aten.mm(rows, rows.t()), 4096),
        (aten.bmm(rows[None], rows.t()[None]), 4096),
        (aten.addmm(ones[0, 0], rows, rows.t(), beta=-4096), 0),
        (aten._cdist_forward(rows, rows * 0, 2, 1), 64),
    ]
    for found, value in expected:
        assert_equal(found, aten.full(found.shape, float(value), dtype=dtype))


def test_float16_does_not_overflow_on_the_way():
    x = ok.tensor([40000, 40000, -40000], "half")
    assert x.sum().item() == aten.cumsum(x, 0)[2].item() == (x @ (x * 0 + 1)).item() == 40000
    assert aten.prod(ok.tensor([512, 512, 1 / 512], "half")).item() == 512
    variance, mean = aten.var_mean(ok.tensor([40000 - 128, 40000 + 128] * 4, "half"), correction=0)
    assert (variance.item(), mean.item()) == (128**2, 40000)


def test_symbolic_shapes_are_the_real_ones():
    calls = [
        *(lambda x, reduce=reduce: reduce(x, 1) for reduce, _ in REDUCTIONS.values()),
        lambda x: aten.any.dims(x, []),
        lambda x: aten.argmax(x, None, True),
        lambda x: aten.max.dim(x, 0, True)[1],
        lambda x: aten.cumsum(x > 0, 0),
        lambda x: aten.topk(x, x.shape[1] // 2)[0],
    ]
    for call in calls:
        found = call(ok.empty(("A", "B"), device="meta"))
        for a, b in [(1, 1), (2, 5), (7, 2)]:
            real = call(aten.ones([a, b]))
            shape = tuple(eval(str(length), {"A": a, "B": b}) for length in found.shape)
            assert (found.dtype, shape) == (real.dtype, real.shape)


GRADIENTS = {
    "max": lambda aten, x: aten.max(x),
    "min": lambda aten, x: aten.min(x),
    "amin": lambda aten, x: aten.amin(x, [0]),
    "max.dim": lambda aten, x: aten.max.dim(x, 0)[0],
    "min.dim, changed in place": lambda aten, x: aten.min.dim(x, 0)[0].mul_(2),
    "prod": lambda aten, x: aten.prod(x),
    "the variance alone": lambda aten, x: aten.var_mean.correction(x)[0],
    "the mean alone": lambda aten, x: aten.var_mean.correction(x)[1],
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradients_at_ties_and_zeros(torch, name):
    for row in ([2, 1, 2, 1], [0, 2, 3], [0, 0, 3], [1, nan, nan], [inf, 2, 3], [5]):
        found = []
        for system in (ok, torch):
            x = system.tensor(np.array(row, float)).requires_grad_()
            GRADIENTS[name](system.ops.aten, x).backward()
            found.append(ok.tensor(x.grad.numpy()))
        assert_close(*found)


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradients_of_symbolic_shapes(name):
    x = ok.empty(("N",), device="meta").requires_grad_()
    GRADIENTS[name](aten, x).backward()
    assert x.grad.shape == ("N",)
