"""The portable reductions and products, cut into pieces of about a second.

Nothing can stop one of NumPy's loops, but between two of them Python notices Ctrl-C or a notebook's
stop button. Other operators need no such care: they take about as long as filling their results.
"""

import math

import numpy as np

from opkit.core.dtypes import Array, DType

_MOST_ELEMENTS = 1 << 27
_MOST_TERMS, _MOST_TERMS_IN_BLAS = 1 << 28, 1 << 35


def reduce(
    ufunc: np.ufunc, array: Array, axes: tuple[int, ...], dtype: DType | None = None
) -> Array:
    """`ufunc.reduce(array, axes, dtype)`, where the order of the elements makes no difference."""
    if array.size <= _MOST_ELEMENTS:
        return np.asarray(ufunc.reduce(array, axes, dtype))
    axis = int(np.argmax(array.shape))
    halves = [reduce(ufunc, half, axes, dtype) for half in np.array_split(array, 2, axis)]
    if axis in axes:
        return np.asarray(ufunc(*halves))
    return np.concatenate(halves, axis - sum(other < axis for other in axes))


def matmul(left: Array, right: Array, out: Array | None = None) -> Array:
    """`np.matmul` of matrices, or of batches of them."""
    most = _MOST_TERMS_IN_BLAS if left.dtype.kind == "f" else _MOST_TERMS
    if left.size * right.size <= most:  # the quick way to know that the product is small
        return np.asarray(np.matmul(left, right, out))
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    lens = (*batch, left.shape[-2], right.shape[-1], left.shape[-1])  # the inner length is last
    if math.prod(lens) <= most and lens[-1] <= _MOST_TERMS:
        return np.asarray(np.matmul(left, right, out))
    if out is None:
        out = np.empty(lens[:-1], np.result_type(left, right))
    left, right = (np.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (left, right))
    axis = int(np.argmax(lens))
    if axis == len(lens) - 1:
        (a, b), (c, d) = np.array_split(left, 2, -1), np.array_split(right, 2, -2)
        return np.add(matmul(a, c, out), matmul(b, d), out)
    lefts = [left] * 2 if axis == out.ndim - 1 else np.array_split(left, 2, axis)
    rights = [right] * 2 if axis == out.ndim - 2 else np.array_split(right, 2, axis)
    for pieces in zip(lefts, rights, np.array_split(out, 2, axis), strict=True):
        matmul(*pieces)
    return out
