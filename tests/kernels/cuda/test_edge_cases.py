"""Faults that users of other systems have met, and the `out=` contract, on the CUDA library."""

from functools import partial
from math import inf, nan

import numpy as np
import pytest

import opkit as ok
from opkit.testing import assert_equal, expect_failure

pytestmark = pytest.mark.slow

aten = ok.ops.aten


@pytest.fixture
def t(cuda_device):
    return partial(ok.tensor, device=cuda_device)


def same(found, data, dtype=None):
    assert_equal(found.to("cpu"), ok.tensor(data, dtype))


def test_a_zero_dim_tensor_does_not_widen_within_its_category(t):
    same(t([3], "half") * t(30000, "double"), [inf], "half")
    same(t([3], "half") * ok.tensor(30000, "double"), [inf], "half")
    same(t([3], "half") * t([30000], "double"), [90000], "double")


def test_promotion_is_not_numpys(t):
    same(t([16777217]) + t([0.0]), [16777216.0])


def test_out_does_not_pick_the_compute_dtype(t):
    same(aten.mul.out(t([20], "uint8"), t([13], "uint8"), out=t([0])), [4])
    same(aten.mul.out(t([20], "uint8"), t([13], "uint8"), out=t([0, 0])), [4])  # and resized


def test_a_view_is_not_resized(t):
    b = t([0.0] * 6)
    with expect_failure(match="static"):
        aten.add.out(t([1.0, 2, 3]), 10, out=b[1:3])
    same(b, [0.0] * 6)


def test_out_overlapping_itself_or_an_input(t):
    with expect_failure(match="overlaps itself"):
        aten.neg.out(t([1.0, 2, 3]), out=t(0.0).expand(3))
    a = t([1.0, 2, 3, 4, 5, 6, 7, 8])
    aten.mul.out(a[0:6:2], 10, out=a[2:8:2])
    same(a, [1.0, 2, 10, 4, 30, 6, 50, 8])
    same(a.mul_(a[1]), [2.0, 4, 20, 8, 60, 12, 100, 16])


@pytest.mark.parametrize(
    "call",
    [
        lambda x: aten.mm.out(x, x, out=x),
        lambda x: aten.addmm_(x, x, x),
        lambda x: x.copy_(x.t()),
        lambda x: aten.cat.out([x[1:], x[:1]], out=x),
        lambda x: aten.sum.IntList_out(x, [0], out=x[1]),
        lambda x: aten.mm.out(x.clone(), x.clone(), out=x.t()),
        lambda x: aten.var_mean.correction_out(x.clone(), [1], out0=x[:, 0], out1=x[:, 1]),
    ],
)
def test_other_kernels_share_the_contract(t, call):
    data = np.arange(9, dtype=np.float32).reshape(3, 3)
    ours, cpus = t(data), ok.tensor(data)
    call(ours), call(cpus)
    same(ours, cpus)


def test_reductions_of_empty_tensors(cuda_device):
    x = ok.empty((0, 2), device=cuda_device)
    assert aten.amax(x, 1).shape == (0,)
    with expect_failure(match="axis 0"):
        aten.amax(x, 0)
    same(x.sum(0), [0.0, 0.0])
    same(x.mean(0), [nan, nan])
    same(x.t() @ x, [[0.0, 0.0]] * 2)


def test_integer_division(t):
    lowest = -(2**63)  # a processor's own division may trap on this by -1
    a, b = t([-9, 9, lowest]), t([4, -4, -1])
    same(a // b, [-3, -3, lowest])
    same(aten.div(a, b, rounding_mode="trunc"), [-2, -2, lowest])
    same(a % b, [3, -3, 0])
    same(aten.fmod(a, b), [-1, 1, 0])
    for zero in (0, t([1, 0, 1]), ok.tensor(0)):
        with pytest.raises(ok.ZeroDivisorError, match="'other' holds a 0"):
            aten.remainder_(a, zero)
    same(a, [-9, 9, lowest])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_nan_survives(t, dtype):
    x = t([-2, nan, 3] * 30, dtype)
    same(x.relu(), [0, nan, 3] * 30, dtype)
    same(aten.amax(x), nan, dtype)


def test_narrow_floats_get_a_wide_accumulator(t):
    assert t([40000] * 3, "half").mean().item() == 40000
    ones = t(np.ones((1024, 2)), "bfloat16")
    assert ones.sum(0).tolist() == (ones.t() @ ones)[0].tolist() == [1024, 1024]


def test_subnormals_are_kept_and_nothing_is_fused(t):
    same(t([1e-40]) * 2, ok.tensor([1e-40]) * 2)
    near_one = 1 + 2**-12  # its square needs 25 bits, and only a fused multiply-add would keep all
    same(aten.add(t([-1.0]), t([near_one]), alpha=near_one), [2**-11])


def test_a_copy_follows_strides(cuda_device):
    x = aten.arange(6, device=cuda_device).view(2, 3).t()
    assert x.contiguous().storage.numpy("int64").tolist() == [0, 3, 1, 4, 2, 5]


def test_index_width_follows_the_span(cuda_device):
    memory = ok.empty(2**31 + 2, "uint8", cuda_device)
    x = aten.as_strided(memory, [3, 2], [2**30, 1])
    x.copy_(ok.tensor([[1, 2], [3, 4], [5, 6]], "uint8"))
    assert memory[2147483649].clone().item() == 6
    assert (x + 1).tolist() == [[2, 3], [4, 5], [6, 7]]
    assert aten.max(x, 0)[1].tolist() == [2, 2]


def test_numpys_limit_on_axes_holds(cuda_device):
    with expect_failure(match="64 axes at most"):
        ok.empty([1] * 65, device=cuda_device).sum()


def test_any_byte_but_zero_is_true(t):
    raw = t([0, 1, 2, 255], "uint8")
    mask = ok.Tensor(ok.TensorDescriptor("bool", [4]), raw.storage, 0, "static")
    same(mask + t([0.0]), [0.0, 1, 1, 1])
    assert mask.sum().item() == 3


@pytest.mark.parametrize("bad", [3, -1, 2**40])
def test_a_bad_index_is_refused_as_on_the_cpu(t, bad):
    out = t([7.0])
    for make in (ok.tensor, t):
        with pytest.raises(ok.IndexingError, match=rf"'index' holds {bad} at \[1\].* length 3"):
            aten.gather.out(
                make([1.0, 2, 3]), 0, make([0, bad]), out=out if make is t else make(0.0)
            )
    same(out, [7.0])


def test_only_zero_dim_cpu_tensors_mix(t):
    same(t([1.0]) + ok.tensor(2.0), [3.0])
    same(aten.addmm(ok.tensor(1.0), t([[2.0]]), t([[3.0]])), [[7.0]])
    same(t([1.0, 2.0]).fill_(ok.tensor(5.0)), [5.0, 5.0])
    for call in (aten.add, aten.mm, lambda a, b: aten.cumsum.out(a, 0, out=b)):
        with pytest.raises(ok.DeviceError, match="Only 0-dim CPU tensors mix"):
            call(t([[1.0]]), ok.tensor([[1.0]]))
