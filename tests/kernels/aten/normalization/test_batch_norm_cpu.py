"""The optimized kernel of batch norm at inference. It takes the portable kernel's own steps."""

import numpy as np
import pytest

import opkit as ok
from opkit.testing import assert_equal

norm = ok.ops.aten._native_batch_norm_legit_no_training


def values(shape, dtype, seed):
    return ok.tensor(np.random.default_rng(seed).uniform(0.1, 3, shape), dtype)


def check(x, *parameters):
    found = {}
    for name in ("portable", "optimized"):
        with ok.kernel_library(name):
            found[name] = norm(x, *parameters, 0.1, 1e-3)
    for ours, expected in zip(found["optimized"], found["portable"], strict=True):
        assert_equal(ours, expected, check_strides=True)


def test_layouts():
    parameters = [values(19, "float32", seed) for seed in range(4)]
    x = values((3, 19, 9, 11), "float32", 4)
    channels_last = values((3, 9, 11, 19), "float32", 5).permute(0, 3, 1, 2)
    for each in (x, channels_last, x[1:, :, :, ::2], values((70, 19), "float32", 6)):
        check(each, *parameters)


@pytest.mark.parametrize(("dtype", "of_parameters"), [("float16", "float32"), ("float64",) * 2])
def test_absent_and_strided_parameters(dtype, of_parameters):
    bias, mean, variance = (values(10, of_parameters, seed)[1::2] for seed in range(3))
    check(values((2, 5, 40), dtype, 3), None, bias, mean, variance)


def test_it_declines_parameters_that_are_not_flat():
    x, flat = values((2, 6, 4), "float32", 0), values(6, "float32", 1)
    with ok.kernel_library("optimized"):
        assert "optimized" in str(ok.explain(norm, x, flat, None, flat, flat, 0.1, 1e-3))
    check(x, flat, None, flat, flat)
    check(x, flat.view(2, 3), None, flat, flat)
