"""The operation, and the type that it computes in, for each reduction and dtype.

Few types are compiled for. The others are converted on the way in, a run at a time.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from opkit.core import dtypes
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dtypes import FLOATS, DType, float32, float64, int8, int64, uint8
from opkit.kernels.cpu import runs
from opkit.kernels.cpu.folds import Op, fit_fold
from opkit.kernels.cpu.programs import kernel

Fitted: TypeAlias = Callable[..., object]


def _converts_directly(source: DType, common: DType) -> bool:
    """Whether going straight to the compute type is the same as rounding to `common` first."""
    if source == common:
        return True
    if source in FLOATS:
        return common in FLOATS and common.itemsize > source.itemsize
    # Integers wrap, so it makes no difference when the high bits are dropped.
    return common in (float32, float64) or (common in dtypes.INTEGERS)


def fit_total(
    name: str, source: TensorDescriptor, axes: Sequence[int], out: TensorDescriptor
) -> Fitted | None:
    """`name` is "Sum", "Mean" or "Product". A mean is a sum with a divisor."""
    if not _converts_directly(source.dtype, out.dtype):
        return None
    compute = dtypes.widened(out.dtype) if out.dtype in FLOATS else int64
    struct = "Product<{}>" if name == "Product" else "Sum<{}>"
    divisor: Any = source.numel // out.numel if name == "Mean" else 1
    if compute in FLOATS and source.dtype not in FLOATS:
        struct = f"OfIntegers<{struct}>"
    return fit_fold(Op("aten/reductions.cpp", struct, compute, option=divisor), source, axes, out)


def _sign_bit(dtype: DType) -> int:
    return -1 << (8 * dtype.itemsize - 1)


def fit_any(source: TensorDescriptor, axes: Sequence[int], out: TensorDescriptor) -> Fitted:
    size = source.dtype.itemsize
    bits = uint8 if size == 1 else np.dtype(f"i{size}")
    mask = ~_sign_bit(source.dtype) if source.dtype in FLOATS else -1
    op = Op("aten/reductions.cpp", "Any<{}>", bits, mask)
    return fit_fold(op, source, axes, out, seen_as=(bits, uint8))


def fit_extreme(
    largest: bool,
    source: TensorDescriptor,
    axes: Sequence[int],
    values: TensorDescriptor | None,
    indices: TensorDescriptor | None = None,
) -> Fitted:
    compute = uint8 if source.dtype.itemsize == 1 else dtypes.widened(source.dtype)
    flip = 0 if largest else _sign_bit(compute) if compute in FLOATS else -1
    stored = source.dtype
    if stored == int8:
        stored, flip = uint8, flip ^ _sign_bit(int8)
    struct = "Largest<{}>" if indices is None else "LargestAndWhere<{}>"
    op = Op("aten/extremes.cpp", struct, compute, flip, has_position=indices is not None)
    return fit_fold(op, source, axes, values, indices, (stored, stored))


def fit_variance(
    source: TensorDescriptor, axes: Sequence[int], correction: float, *outs: TensorDescriptor
) -> Fitted:
    op = Op("aten/variance.cpp", "Variance", float64, option=correction, cost=4)
    return fit_fold(op, source, axes, outs[0], outs[1] if len(outs) > 1 else None)


def fit_cumsum(
    source: TensorDescriptor, axes: Sequence[int], out: TensorDescriptor
) -> Fitted | None:
    compute = float64 if source.dtype in FLOATS else int64
    if out.dtype not in (source.dtype, compute):
        return None
    across, along = runs.rows_and_results(source, axes, out)
    # Rows that are interleaved in memory share a tile, or threads would share cache lines.
    is_dense = along.axes[0].strides == (1, 1)
    count, width = runs.tiles(across, max(runs.RUN_LENGTH // along.size, 1) if is_dense else 512)
    keeps_dtype = out.dtype == source.dtype != int64  # for int64, either kernel will do
    cumsum = kernel("aten/cumsum.cpp", "cumsum", compute, keeps_dtype)
    walks = runs.packed(across), runs.packed(along)
    return cumsum.fit(count, source, out, runs.code(source.dtype), *walks, width, cost=2)
