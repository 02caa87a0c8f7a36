"""Tensors with awkward strides, and holding an optimized kernel to the portable one on them."""

import numpy as np

import opkit as ok
from opkit.core import dtypes

LAYOUTS = ("contiguous", "channels_last", "permuted", "spaced", "reversed", "broadcast")


def strided(rng, shape, dtype="float32", layout=None):
    """Small whole numbers, so that any order of adding them gives the same bits."""
    layout, rank = layout or rng.choice(LAYOUTS), len(shape)
    order = list(range(rank))
    if layout == "channels_last" and rank > 2:
        order = [0, *range(2, rank), 1]
    elif layout in ("permuted", "spaced"):
        order = list(rng.permutation(rank))
    gaps = rng.choice({"spaced": [1, 2, 3], "reversed": [1, -1]}.get(layout, [1]), rank)
    lens = [shape[axis] * abs(gap) for axis, gap in zip(order, gaps, strict=True)]
    memory = np.asarray(rng.integers(-9, 10, lens)).astype(dtypes.tensor_dtype(dtype))
    array = memory[(..., *(slice(None, None, gap) for gap in gaps))].transpose(np.argsort(order))
    if layout == "broadcast" and rank:
        array = np.broadcast_to(array.take([0], rng.integers(rank)), shape)
    return ok.from_numpy(array)


def on_library(name, op, *args, **kwargs):
    with ok.kernel_library(name):
        found = op(*args, **kwargs)
    return found if isinstance(found, tuple) else (found,)


def assert_as_portable(op, *args, **kwargs):
    """The optimized kernel takes the call, and gives the same values with the same strides."""
    wanted = on_library("portable", op, *args, **kwargs)
    with ok.kernel_library("optimized"):
        assert ok.explain(op, *args, **kwargs).library == "optimized"
    for found, other in zip(on_library("optimized", op, *args, **kwargs), wanted, strict=True):
        assert found.descriptor == other.descriptor
        a, b = (dtypes.cast(x.numpy(), dtypes.widened(x.dtype)) for x in (found, other))
        np.testing.assert_array_equal(a, b, f"{op}: {args[1:]} {kwargs}")
