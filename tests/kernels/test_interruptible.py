"""Reductions and products that are cut into pieces give what NumPy gives whole."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from pytest import MonkeyPatch

from opkit.kernels import interruptible

LENGTHS = st.integers(1, 7)


def numbers(shape):
    return np.random.default_rng(0).integers(-3, 4, shape)


@given(st.lists(st.tuples(LENGTHS, st.booleans()), max_size=4))
def test_a_reduction(lengths):
    array = numbers([length for length, _ in lengths])
    axes = tuple(axis for axis, (_, is_reduced) in enumerate(lengths) if is_reduced)
    with MonkeyPatch.context() as patch:
        patch.setattr(interruptible, "_MOST_ELEMENTS", 5)
        for ufunc in (np.add, np.maximum):
            found = interruptible.reduce(ufunc, np.asarray(array), axes)
            np.testing.assert_array_equal(found, ufunc.reduce(array, axes), strict=True)


@given(st.sampled_from([((), ()), ((5,), ()), ((3, 1), (1, 6))]), LENGTHS, LENGTHS, LENGTHS)
def test_a_product(batches, rows, inner, columns):
    left, right = numbers((*batches[0], rows, inner)), numbers((*batches[1], inner, columns))
    with MonkeyPatch.context() as patch:
        patch.setattr(interruptible, "_MOST_TERMS", 9)
        np.testing.assert_array_equal(interruptible.matmul(left, right), left @ right, strict=True)
