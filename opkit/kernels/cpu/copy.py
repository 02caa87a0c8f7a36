"""Copies and casts on the CPU. The kernels are copy.cpp and cast.cpp, or else a generated loop."""

import math
from pathlib import Path

from opkit.backends.cpu.loops import LoopLaunch
from opkit.backends.iterator import Axis, coalesce, flat
from opkit.backends.launch import Buffer, Schedule
from opkit.backends.loop_ir import Loop, stored
from opkit.core import dtypes
from opkit.kernels.cpu import rows
from opkit.kernels.cpu.launch import kernel, launch

# A copy cares only for the size of an element, so four kernels serve all dtypes.
OF_SIZE = {1: dtypes.int8, 2: dtypes.int16, 4: dtypes.int32, 8: dtypes.int64}
SHORT_ROW, _LONG_ROW = 64, 1024  # elements
_COPY, _CAST = Path(__file__).with_name("copy.cpp"), Path(__file__).with_name("cast.cpp")
_TILE_BYTES = 1 << 14  # half of a first-level cache, for the source and for the target
_STREAM_BYTES = 16 << 20  # beyond this, a generated loop is faster: it writes past the cache


def copy(schedule: Schedule, source: Buffer, target: Buffer) -> None:
    """Copy `source` into `target`, which has the same shape and is not empty."""
    axes = list(coalesce(target.lens, source.strides, target.strides, leader=-1).axes)
    size = target.dtype.itemsize
    is_symbolic = source.is_symbolic or target.is_symbolic  # a loop's tiles suit any size
    is_large = not is_symbolic and target.numel * size >= _STREAM_BYTES
    if source.dtype != target.dtype:
        is_dense = not is_symbolic and [axis.strides for axis in axes] in ([], [(1, 1)])
        return _cast(schedule, source, target, by_loop=is_large or not is_dense)
    is_streamed = is_large and axes[0].strides in ((0, 1), (1, 1)) and axes[0].length >= _LONG_ROW
    if is_symbolic or is_streamed:
        loop = Loop((OF_SIZE[size],), (), ((0, OF_SIZE[size]),))
        return schedule.add(LoopLaunch(loop.name, (source, target), loop))
    axes += [Axis(1, (0, 0))] * (2 - len(axes))
    columns, lines, width, height = _tile(axes, size)
    tiles = [_tiles_along(columns, width), _tiles_along(lines, height), *axes]
    return launch(
        schedule,
        kernel(_COPY, "copy", OF_SIZE[size]),
        math.prod(axis.length for axis in tiles),
        *(source, target, flat(tiles), len(tiles)),
        (width, *columns.strides, height, *lines.strides),
        (columns.length, lines.length),
        cost=1.0 if abs(columns.strides[0]) < 2 and columns.length > SHORT_ROW else 2.0,
    )


def _cast(schedule: Schedule, source: Buffer, target: Buffer, by_loop: bool) -> None:
    """Cast by a generated loop, compiled for this pair of dtypes, or by the shared cast.cpp."""
    if by_loop:
        loop = Loop((source.dtype,), (), ((0, target.dtype),))
        return schedule.add(LoopLaunch(loop.name, (source, target), loop))
    cast = kernel(_CAST, "cast", stored(source.dtype), source.dtype == dtypes.bool_)
    return launch(schedule, cast, target.numel, source, target, rows.dtype_code(target.dtype))


def _tile(axes: list[Axis], size: int) -> tuple[Axis, Axis, int, int]:
    """Take a tile's two axes out of `axes`, and choose how much of each it covers."""
    columns, room = axes.pop(0), _TILE_BYTES // size
    stepping = [axis for axis in axes if axis.strides[0] and axis.length > 1]
    lines = min(stepping, key=lambda axis: abs(axis.strides[0]), default=axes[0])
    if 0 < abs(lines.strides[0]) < abs(columns.strides[0]) > 2:  # a transpose
        width = min(columns.length, max(32, room // lines.length))
    else:
        lines, width = axes[0], min(columns.length, room)
    axes.remove(lines)
    return columns, lines, _even(columns.length, width), _even(lines.length, room // width)


def _even(length: int, most: int) -> int:
    """A tile side near `most`, in whole cache lines, that leaves no tiny last tile."""
    side = math.ceil(length / max(round(length / most), 1))
    return min(length, math.ceil(side / 16) * 16 if side > 16 else side)


def _tiles_along(axis: Axis, side: int) -> Axis:
    return Axis(math.ceil(axis.length / side), tuple(side * step for step in axis.strides))
