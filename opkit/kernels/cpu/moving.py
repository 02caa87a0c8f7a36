"""Planning copies, casts and padding between regions. The main kernel is aten/copies.cpp."""

import math
from collections.abc import Sequence

from opkit.backends.cpu.codegen import Loop, Parameter, Step
from opkit.backends.cpu.loops import Axis, Launcher, merged_axes
from opkit.core import dtypes
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dtypes import DType
from opkit.kernels.cpu.programs import kernel
from opkit.kernels.cpu.regions import Ints, Region, Steps

# A copy cares only for the size of an element, so four kernels serve all dtypes.
OF_SIZE = {1: dtypes.int8, 2: dtypes.int16, 4: dtypes.int32, 8: dtypes.int64}
_TARGETS: tuple[str, ...] = ("bool", "uint8", "int8", "int16", "int32", "int64")
_TARGETS += ("float16", "bfloat16", "float32", "float64")
_TILE_BYTES = 1 << 14  # half of a first-level cache, for the source and for the target
_SHORT_ROW, _LONG_ROW = 64, 1024  # elements
_STREAM_BYTES = 16 << 20  # beyond this, a generated loop is faster: it writes past the cache


def run_loop(steps: Steps, loop: Loop, *regions: Region) -> None:
    """An elementwise loop. The last region is the result, and the others broadcast to it."""
    lens = regions[-1].lens
    strides = [region.expand(lens).descriptor.byte_strides for region in regions]
    steps.add_over(Launcher(loop, lens, strides), *regions)


def _casting(source: DType, target: DType) -> Loop:
    """A float reaches a small integer through a larger one, so that it wraps, as in NumPy."""
    if source not in dtypes.FLOATS or target not in dtypes.INTEGERS or target.itemsize > 2:
        return Loop((source,), (), ((0, target),))
    larger = dtypes.int64 if target == dtypes.uint8 else dtypes.int32
    step = Step("x", (Parameter("x", 0, (larger,)),), larger, larger)
    return Loop((source,), (step,), ((1, target),))


def _cast(steps: Steps, source: Region, target: Region) -> None:
    """Dense tensors go to aten/casts.cpp. Others get a loop that is generated for their dtypes."""
    axes = merged_axes(target.lens, [source.expand(target.lens).strides, target.strides])
    is_dense = [axis.steps for axis in axes] in ([], [(1, 1)])
    if not is_dense or target.size * target.dtype.itemsize >= _STREAM_BYTES:
        return run_loop(steps, _casting(source.dtype, target.dtype), source, target)
    is_bool = source.dtype == dtypes.bool_
    cast = kernel("aten/casts.cpp", "cast", dtypes.uint8 if is_bool else source.dtype, is_bool)
    code = _TARGETS.index(target.dtype.name)
    launch = cast.fit(target.size, source.descriptor, target.descriptor, code)
    return steps.add_over(launch, source, target)


def _tile(axes: list[Axis], size: int) -> tuple[Axis, Axis, int, int]:
    """Take a tile's two axes out of `axes`, and choose how much of each it covers."""
    columns, room = axes.pop(0), _TILE_BYTES // size
    moving = [axis for axis in axes if axis.steps[0] and axis.length > 1]
    rows = min(moving, key=lambda axis: abs(axis.steps[0]), default=axes[0])
    if 0 < abs(rows.steps[0]) < abs(columns.steps[0]) > 2:  # a transpose
        width = min(columns.length, max(32, room // rows.length))
    else:
        rows, width = axes[0], min(columns.length, room)
    axes.remove(rows)
    return columns, rows, _even(columns.length, width), _even(rows.length, room // width)


def _even(length: int, most: int) -> int:
    """A side near `most` that leaves no sliver at the end, in whole cache lines."""
    side = math.ceil(length / max(round(length / most), 1))
    return min(length, math.ceil(side / 16) * 16 if side > 16 else side)


def _is_plain(row: Axis) -> bool:
    return row.steps in ((0, 1), (1, 1)) and row.length >= _LONG_ROW


def copy(steps: Steps, source: Region, target: Region) -> None:
    """Broadcast `source` into `target`, converting its dtype."""
    if not target.size:
        return None
    if source.dtype != target.dtype:
        return _cast(steps, source, target)
    source, size = source.expand(target.lens), target.dtype.itemsize
    axes = merged_axes(target.lens, [source.strides, target.strides])
    if target.size * size >= _STREAM_BYTES and _is_plain(axes[0]):
        bits = OF_SIZE[size]
        return run_loop(steps, Loop((bits,), (), ((0, bits),)), source, target)
    axes += [Axis(1, (0, 0))] * (2 - len(axes))
    columns, rows, width, height = _tile(axes, size)
    wheels = [_tiles_along(columns, width), _tiles_along(rows, height), *axes]
    launch = kernel("aten/copies.cpp", "copy", OF_SIZE[size]).fit(
        math.prod(wheel.length for wheel in wheels),
        *[TensorDescriptor(target.dtype, target.lens)] * 2,
        source.offset,
        target.offset,
        flat(wheels),
        len(wheels),
        (width, *columns.steps, height, *rows.steps),
        (columns.length, rows.length),
        cost=1.0 if abs(columns.steps[0]) < 2 and columns.length > _SHORT_ROW else 2.0,
    )
    return steps.add(launch, source, target)


def _tiles_along(axis: Axis, side: int) -> Axis:
    return Axis(math.ceil(axis.length / side), tuple(side * step for step in axis.steps))


def flat(axes: Sequence[Axis]) -> Ints:
    """The wheels of odometer.h."""
    return tuple(number for axis in axes for number in (axis.length, *axis.steps))


def packed(steps: Steps, name: str, source: Region) -> Region:
    """A contiguous copy in scratch memory."""
    target = steps.scratch(name, source.dtype, source.lens)
    copy(steps, source, target)
    return target


def widened(steps: Steps, name: str, source: Region) -> Region:
    """The region itself, unless it holds 16-bit floats."""
    wide = dtypes.widened(source.dtype)
    if wide == source.dtype:
        return source
    target = steps.scratch(name, wide, source.lens, source.order)
    copy(steps, source, target)
    return target


def reshaped(steps: Steps, name: str, source: Region, *counts: int) -> Region:
    """`Region.joined`, of a copy if the strides do not allow it."""
    found = source.joined(*counts) or packed(steps, name, source).joined(*counts)
    assert found is not None
    return found


def pad(steps: Steps, source: Region, target: Region, befores: Ints, value: Region) -> None:
    """Put `source` into `target`, from `befores` on, and `value` all around it."""
    inside, borders = target, []
    for axis in target.order:
        before, length = befores[axis], source.lens[axis]
        after = target.lens[axis] - before - length
        borders += [inside.narrow(axis, 0, before), inside.narrow(axis, before + length, after)]
        inside = inside.narrow(axis, before, length)
    # Between short rows the borders touch every cache line anyway, so one pass over all is faster.
    rows = merged_axes(inside.lens, [inside.strides])
    for border in [target] if len(rows) > 1 and rows[0].length < _SHORT_ROW else borders:
        copy(steps, value, border)
    copy(steps, source, inside)
