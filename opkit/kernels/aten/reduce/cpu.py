"""The launches of the optimized CPU reductions, which are built on reduce.h.

This module chooses the operation, whether to go by rows or by columns, and into how many parts to
split each row. Kernels are compiled for a few types, and convert other inputs a chunk at a time.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from opkit.backends import sources
from opkit.backends.iterator import Axis, Ints, TensorIterator, linear_index, other_axes
from opkit.backends.launch import Buffer, Declined, Schedule
from opkit.core import dtypes
from opkit.core.conditions import known
from opkit.core.dims import typical
from opkit.core.dtypes import FLOATS, DType, float32, float64, int8, int64, uint8
from opkit.kernels.cpu import rows
from opkit.kernels.cpu.launch import kernel, launch

_FOLDER = Path(__file__).parent
_HEADER = _FOLDER / "reduce.h"
_LINE_BYTES = sources.constant(_HEADER, "buffer_bytes") // sources.constant(
    _HEADER, "lines_at_once"
)
_PARTIAL_WORDS = sources.constant(_HEADER, "most_partial_words")
_GROUP_LENGTH = 256  # short lines are grouped up to this
_TILE_SIZE = 1 << 13  # elements in a tile of short rows
_ENOUGH_ITEMS = 64  # to keep the threads evenly busy
_LEAST_PART = 100_000  # elements; below that, a second launch costs more than threads gain


class Op(NamedTuple):
    """A struct in a C++ file, with the settings that its constructor takes."""

    file: str
    name: str  # with {} for `compute`
    compute: DType
    bits: int = 0
    option: float = 0.0
    has_position: bool = False
    cost: float = 1.0


class _Partition(NamedTuple):
    """How the work is split: the fields `width` to `part_size` of `ReducePlan` in reduce.h."""

    width: int
    group: int
    parts: int
    part_size: int


def _group(across: TensorIterator, along: TensorIterator) -> int:
    """How many lines to treat as one: 1, unless they are short and adjacent. 0 means by rows."""
    line, row = across.axes[0], along.axes[0]
    group = 1
    is_static = isinstance(line.length, int) and isinstance(row.length, int)
    if is_static and known(row.strides[0] == line.length * line.strides[0]) and line.length > 1:
        group = max(min(_GROUP_LENGTH // line.length // 8 * 8, row.length // 256 * 8), 1)
    by_columns = rows.cycles(Axis(line.length * group, line.strides)) < rows.cycles(row)
    return group if by_columns else 0


def _partition(
    across: TensorIterator, along: TensorIterator, compute: DType, converts: bool
) -> tuple[int, _Partition]:
    group = _group(across, along)
    if not group:
        most = rows.rows_within(_TILE_SIZE, typical(along.axes[0].length))
    elif converts or not known(across.axes[0].strides[0] == 1):
        most = _LINE_BYTES // compute.itemsize
    else:
        most = rows.CHUNK_LENGTH
    count, width = rows.tiles(across, min(most, rows.CHUNK_LENGTH))
    if not (isinstance(count, int) and isinstance(along.size, int)):
        return count, _Partition(width, group, 1, -(-along.size // 64) * 64)
    wanted = min(_ENOUGH_ITEMS // count, along.size * width // _LEAST_PART)
    parts = 1 << max(wanted.bit_length() - 1, 0)  # a power of two goes evenly into threads
    part_size = -(-along.size // (parts * 64)) * 64
    return count, _Partition(width, group, -(-along.size // part_size), part_size)


def _reversed(lens: Ints, strides: Ints, axes: Sequence[int]) -> tuple[int, Ints]:
    """The offset and the strides with which `axes` are traversed backwards."""
    start = sum(strides[axis] * (lens[axis] - 1) for axis in axes)
    return start, tuple(-step if axis in axes else step for axis, step in enumerate(strides))


def _reduce(
    schedule: Schedule,
    op: Op,
    source: Buffer,
    axes: Sequence[int],
    first: Buffer | None,
    second: Buffer | None = None,
    seen_as: tuple[DType, DType] | None = None,
) -> None:
    """Reduce `axes` by `op`, into results that are contiguous.

    `seen_as` gives other dtypes, of the same sizes, for the input and the first result.
    """
    lens, kept = source.lens, other_axes(axes, source.ndim)
    # Follow the direction of memory, except along axes where ties go to the first index.
    free = kept if op.has_position else range(len(lens))
    backwards = [axis for axis in free if source.strides[axis] < 0]
    start, strides = _reversed(lens, source.strides, backwards)
    out_start, out_strides = _reversed(lens, linear_index(lens, kept), backwards)
    across = rows.iterator(lens, kept, strides, out_strides)
    along = rows.iterator(lens, axes, strides, linear_index(lens, axes if op.has_position else ()))
    dtype, out_dtype = seen_as or (source.dtype, (first or source).dtype)
    count, partition = _partition(across, along, op.compute, dtype != op.compute)

    plan = (
        start,
        out_start,
        rows.dtype_code(dtype),
        rows.dtype_code(out_dtype),
        *partition,
        op.bits,
    )
    settings = plan, rows.as_fields(across), rows.as_fields(along), float(op.option)
    reduce = kernel(_FOLDER / op.file, "reduce", op.name.format(f"ok::{op.compute.name}"))
    if partition.parts == 1:
        launch(schedule, reduce, count, source, first, second, None, *settings, False, cost=op.cost)
        return
    partials = schedule.scratch(
        int64, (count * partition.parts * partition.width * _PARTIAL_WORDS,)
    )
    parts = count * partition.parts
    launch(schedule, reduce, parts, source, None, None, partials, *settings, False, cost=op.cost)
    launch(schedule, reduce, count, None, first, second, partials, *settings, True, cost=0.1)


def _converts_directly(source: DType, common: DType) -> bool:
    """Whether going straight to the compute type is the same as rounding to `common` first."""
    if source == common:
        return True
    if source in FLOATS:
        return common in FLOATS and common.itemsize > source.itemsize
    # Integers wrap, so it makes no difference when the high bits are dropped.
    return common in (float32, float64) or (common in dtypes.INTEGERS)


def total(schedule: Schedule, name: str, source: Buffer, axes: Sequence[int], out: Buffer) -> None:
    """`name` is "Sum", "Mean" or "Product". A mean is a sum with a divisor."""
    if not _converts_directly(source.dtype, out.dtype):
        raise Declined(f"the optimized kernel cannot round each element to {out.dtype} first")
    compute = dtypes.widened(out.dtype) if out.dtype in FLOATS else int64
    struct = "Product<{}>" if name == "Product" else "Sum<{}>"
    divisor = source.numel // out.numel if name == "Mean" else 1
    if compute in FLOATS and source.dtype not in FLOATS:
        struct = f"OfIntegers<{struct}>"
    _reduce(schedule, Op("reductions.cpp", struct, compute, option=divisor), source, axes, out)


def _sign_bit(dtype: DType) -> int:
    return -1 << (8 * dtype.itemsize - 1)


def any_nonzero(schedule: Schedule, source: Buffer, axes: Sequence[int], out: Buffer) -> None:
    """It tests bits, so one kernel serves all dtypes of a size."""
    size = source.dtype.itemsize
    bits = uint8 if size == 1 else np.dtype(f"i{size}")
    mask = ~_sign_bit(source.dtype) if source.dtype in FLOATS else -1
    op = Op("reductions.cpp", "Any<{}>", bits, mask)
    _reduce(schedule, op, source, axes, out, seen_as=(bits, uint8))


def extreme(
    schedule: Schedule,
    largest: bool,
    source: Buffer,
    axes: Sequence[int],
    values: Buffer | None,
    indices: Buffer | None = None,
) -> None:
    """The smallest is the largest after some bits are flipped, so one kernel serves both."""
    compute = uint8 if source.dtype.itemsize == 1 else dtypes.widened(source.dtype)
    flip = 0 if largest else _sign_bit(compute) if compute in FLOATS else -1
    stored = source.dtype
    if stored == int8:
        stored, flip = uint8, flip ^ _sign_bit(int8)
    struct = "Largest<{}>" if indices is None else "LargestWithIndex<{}>"
    op = Op("min_max.cpp", struct, compute, flip, has_position=indices is not None)
    _reduce(schedule, op, source, axes, values, indices, (stored, stored))


def variance(
    schedule: Schedule, source: Buffer, axes: Sequence[int], correction: float, *outs: Buffer
) -> None:
    """The results are the variance and, if there is a second, the mean."""
    op = Op("variance.cpp", "Variance", float64, option=correction, cost=4)
    _reduce(schedule, op, source, axes, outs[0], outs[1] if len(outs) > 1 else None)


def cumsum(schedule: Schedule, source: Buffer, axes: Sequence[int], out: Buffer) -> None:
    """A cumulative sum, accumulated in float64 or int64."""
    compute = float64 if source.dtype in FLOATS else int64
    if out.dtype not in (source.dtype, compute):
        raise Declined(f"the optimized kernel cannot round each element to {out.dtype} first")
    across, along = rows.across_and_along(source, axes, out)
    # Rows that are interleaved in memory share a tile, or threads would share cache lines.
    is_dense = all(known(stride == 1) for stride in along.axes[0].strides)
    most = rows.rows_within(rows.CHUNK_LENGTH, typical(along.size)) if is_dense else 512
    count, width = rows.tiles(across, most)
    keeps_dtype = out.dtype == source.dtype != int64  # for int64, either kernel will do
    function = kernel(_FOLDER / "cumsum.cpp", "cumsum", compute, keeps_dtype)
    settings = rows.dtype_code(source.dtype), rows.as_fields(across), rows.as_fields(along), width
    launch(schedule, function, count, source, out, *settings, cost=2)
