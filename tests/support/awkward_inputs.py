"""Values and strides that break kernels."""

import itertools

import ml_dtypes
import numpy as np

import opkit as ok
from opkit.core import dtypes

NUMBERS = [True, False, 0, 1, -1, 2, 3, 300, -(2**40), 0.0, -0.0, 0.5, -0.5, 2.0, -1.0, 0.1, 1e5]
NUMBERS += [1e300, float("inf"), float("nan")]


def edge_values(dtype):
    """A 1-D tensor of the values at which something changes."""
    dtype = dtypes.as_dtype(dtype)
    if dtype == dtypes.bool_:
        return ok.tensor([False, True])
    if dtype in dtypes.INTEGERS:
        info = np.iinfo(dtype)
        values = [0, 1, -1, 2, -2, 3, 4, -4, 9, -9, 100, info.min, info.min + 1, info.max]
        return ok.tensor(np.array(values).astype(dtype))
    info = ml_dtypes.finfo(dtype)
    sizes = [0, float(info.smallest_subnormal), 0.1, 0.5, 1, 2, 3, 9, 100, float(info.max), np.inf]
    return ok.tensor([*sizes, *(-float(size) for size in sizes), np.nan], dtype)


def all_pairs(left, right):
    """Two dense tensors that hold every pairing of two dtypes' edge values."""
    a, b = np.meshgrid(edge_values(left).numpy(), edge_values(right).numpy())
    return ok.tensor(a), ok.tensor(b)


def small_values(shape, dtype="float32", seed=0):
    """Multiples of 1/2, or integers, so small that sums and products of a few are exact."""
    dtype = dtypes.as_dtype(dtype)
    values = np.asarray(np.random.default_rng(seed).integers(-3, 5, shape))
    return ok.tensor(np.asarray(values / 2 if dtype in dtypes.FLOATS else values), dtype)


def arrangements(shape, dtype="float32", seed=0):
    """Tensors of one shape: in each axis order, with gaps and an offset, reversed and expanded."""
    rank = len(shape)
    for order in itertools.permutations(range(rank)):
        dense = small_values([shape[axis] for axis in order], dtype, seed)
        yield dense.permute([order.index(axis) for axis in range(rank)])
    larger = small_values([2 * length + 1 for length in shape], dtype, seed)
    yield larger[(slice(1, None, 2),) * rank]
    for axis in range(rank):
        yield ok.from_numpy(np.flip(small_values(shape, dtype, seed).numpy(), axis))
        yield small_values([*shape[:axis], 1, *shape[axis + 1 :]], dtype, seed).expand(shape)
