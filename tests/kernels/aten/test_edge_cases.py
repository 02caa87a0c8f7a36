"""Faults that users of other systems have met, each with its right answer."""

from math import inf, nan

import numpy as np
import pytest

import opkit as ok
from opkit.core.dtypes import FLOATS, INTEGERS
from opkit.testing import assert_close, assert_equal, expect_failure

aten = ok.ops.aten
t = ok.tensor


def test_a_zero_dim_tensor_does_not_widen_within_its_category(library):
    assert_equal(t([3], "half") * t(30000, "double"), t([inf], "half"))
    assert_equal(t([3], "half") * t([30000], "double"), t([90000], "double"))


def test_promotion_is_not_numpys(library):
    assert_equal(t([16777217]) + t([0.0]), t([16777216.0]))


def test_a_factor_is_not_rounded_to_half_but_a_compared_number_is(library):
    x = t([0.1], "half")
    assert (x * 1e5).item() == (1e5 * x).item() == 10000
    assert (x == 0.1).item()


def test_reductions_of_empty_tensors():
    x = ok.empty((0, 2))
    assert aten.amax(x, 1).shape == (0,)
    with expect_failure(match="axis 0"):
        aten.amax(x, 0)
    assert_equal(x.sum(0), t([0.0, 0.0]))
    assert_equal(x.mean(0), t([nan, nan]))


@pytest.mark.parametrize("dtype", INTEGERS[1:], ids=str)
def test_integer_division(dtype, library):
    a, b = t([-9, 9], dtype), t([4, -4], dtype)
    assert (a // b).tolist() == [-3, -3]
    assert aten.div(a, b, rounding_mode="trunc").tolist() == [-2, -2]
    assert (a % b).tolist() == [3, -3]
    lowest = t([np.iinfo(dtype).min], dtype)  # the processor's own division traps on this by -1
    assert_equal(lowest // -1, lowest)
    assert_equal(aten.div(lowest, -1, rounding_mode="trunc"), lowest)
    assert (lowest % -1).tolist() == [0]
    for divide in (lambda: a // 0, lambda: a % 0, lambda: aten.div(a, 0, rounding_mode="trunc")):
        with pytest.raises(ZeroDivisionError):
            divide()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_nan_survives(dtype, library):
    x = t([nan, -2, 3] * 30, dtype)
    assert_equal(x.relu(), t([nan, 0, 3] * 30, dtype))
    assert_equal(aten.amax(x), t(nan, dtype))


def test_narrow_floats_get_a_wide_accumulator():
    assert t([40000] * 3, "half").mean().item() == 40000
    ones = aten.ones([4096, 2], dtype="bfloat16")
    assert ones.sum(0).tolist() == (ones.t() @ ones)[0].tolist() == [4096, 4096]
    assert_close(t(0.1).expand(10**6, 2).clone().mean(0), t([0.1, 0.1]), rtol=1e-7)


def test_a_refused_view_names_its_axes():
    x = aten.arange(24).view(2, 3, 4).transpose(1, 2)
    assert x.strides == (12, 1, 4)
    with expect_failure(match="axes 1-2"):
        x.view(2, 12)
    with expect_failure(match="axes 0-1"):
        x.view(8, 3)
    assert_equal(x.view(2, 2, 2, 3), x.numpy().reshape(2, 2, 2, 3))


def test_a_view_of_reversed_memory():
    array = np.arange(24).reshape(4, 6)[::-1, ::-1]
    assert_equal(ok.from_numpy(array).view(2, 12), array.reshape(2, 12))


def test_a_copy_follows_strides(library):
    x = aten.arange(6).view(2, 3).t()
    assert x.contiguous().storage.numpy("int64").tolist() == [0, 3, 1, 4, 2, 5]
    assert aten.abs.out(x, out=ok.empty((3, 2), "int64")).view(6).tolist() == [0, 3, 1, 4, 2, 5]


def test_any_byte_but_zero_is_true(library):
    mask = ok.from_numpy(np.array([0, 1, 2, 255] * 20, np.uint8).view(bool))
    assert (mask + t(0.0)).tolist() == [0, 1, 1, 1] * 20
    assert (~mask).tolist() == [True, False, False, False] * 20


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda n: aten.zeros([n]), "Use device='meta'"),
        (lambda n: aten.zeros([1] * 65), "64 axes at most"),
        (lambda n: t([1]) * n, "no value on the CPU"),
        (lambda n: aten.arange(0, n, 0.5, device="meta"), "must be of ints"),
        (lambda n: aten.arange(0, 1e308, 1e-308), "lengths must be"),
        (lambda n: aten.ones([1], pin_memory=True), "aten::ones: opkit has no pinned"),
        (lambda n: aten._to_copy(t([1]), pin_memory=True), "_to_copy: opkit has no pinned"),
    ],
)
def test_what_cannot_be_made_is_refused_clearly(call, message):
    with expect_failure(match=message):
        call(ok.empty(("N",), device="meta").shape[0])


def test_a_symbolic_shape_is_the_real_one_at_every_size():
    calls = [
        lambda x, y: (x.exp() + y.sum(1, True).t()[:, :1].sum()) > 0,
        lambda x, y: x @ y.t(),
        lambda x, y: x[:, None] * y,
        lambda x, y: x[1:-1:2].mean(1),
        lambda x, y: x[-3:].t().reshape(-1),
        lambda x, y: x.view(-1, 2, 2).permute(2, 0, 1).clone(),
        lambda x, y: x.sum(0).expand(y.shape).to("half"),
        lambda x, y: aten.neg.out(x, out=ok.empty(0, device=x.device)),
        lambda x, y: aten.arange(x.shape[0], device=x.device) * y.shape[0],
        lambda x, y: aten.empty([x.shape[0] + 1, 2], device=x.device),
        lambda x, y: aten.addmm(y.sum(1), x, y.t()),
        lambda x, y: aten.full(x.shape, y.shape[0], device=x.device),
    ]
    for call in calls:
        found = call(*(ok.empty((name, 4), device="meta") for name in "AB"))
        for a, b in [(0, 2), (1, 1), (2, 5), (7, 3)]:
            real = call(aten.ones([a, 4]), aten.ones([b, 4]))
            shape = tuple(eval(str(length), {"A": a, "B": b}) for length in found.shape)
            assert (found.dtype, shape) == (real.dtype, real.shape)
