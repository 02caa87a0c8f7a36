"""The launch configuration of a reduction, for reduce_config.cuh, and the launches of reduce.cuh.

A row is the elements that go into one result. They need not be neighbours in memory.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from opkit.backends import sources
from opkit.backends.iterator import TensorIterator, coalesce_axes, linear_index, other_axes
from opkit.backends.launch import Buffer, Schedule
from opkit.backends.loop_ir import stored
from opkit.core.dtypes import DType, bool_, int64
from opkit.kernels.cuda.launch import SHARED, THREADS, Setting, accumulator, launch, pack_width

_ENOUGH_BLOCKS = 4096  # a few waves of blocks on a large GPU
_LEAST_EACH = 16  # packs for a thread, below which a second launch does not pay
_MOST_EACH = 4096  # packs for a thread, above which a running sum in float32 loses accuracy
_PARTIAL_WORDS = sources.constant(SHARED / "reduce.cuh", "most_partial_words")


class ReduceConfig(NamedTuple):
    """How rows are shared out among threads, as in PyTorch's struct of this name."""

    along_x: bool  # whether a row's threads are neighbours in threadIdx.x
    width: int  # elements in one load
    threads_per_row: int
    grid: int
    block: tuple[int, int]


def configure(
    rows: TensorIterator, along: TensorIterator, packed: Mapping[int, Buffer], most: int = THREADS
) -> ReduceConfig:
    """`packed` holds the buffers that are read or written along a row, by operand.

    A row gets `most` threads at most.
    """
    along_x = _step(along) <= _step(rows)
    # Of `rows`, only the first two operands can be such buffers.
    outer = rows._replace(axes=tuple(a._replace(strides=a.strides[:2]) for a in rows.axes))
    width = pack_width(along, packed, [outer]) if along_x else 1
    wanted = _power_of_two(along.size // (4 * width if width > 1 else 8))  # a batch for each
    # Rows that lie side by side must fill a warp, or its loads are scattered.
    size = min(wanted, most, THREADS if along_x else THREADS // min(_power_of_two(rows.size), 32))
    count = max(min(THREADS // size, _power_of_two(rows.size)), 32 // size)
    block = (size, count) if along_x else (count, size)
    return ReduceConfig(along_x, width, size, -(-rows.size // count), block)


def _step(over: TensorIterator) -> float:
    return abs(over.axes[0].strides[0]) or math.inf if over.axes else math.inf


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def reduce(
    schedule: Schedule,
    file: Path,
    op: str,
    source: Buffer,
    axes: Sequence[int],
    outs: Sequence[Buffer],
    common: DType,
    option: float = 0,
    counts: bool = False,
    **settings: Setting,
) -> None:
    """Reduce `axes` by the struct `op` of `file`, into one or two contiguous buffers.

    Elements are converted to `common` first. With `counts`, `op` gets their positions in the row.
    """
    lens, strides, kept = source.lens, source.broadcast_strides(), other_axes(axes, source.ndim)
    rows = coalesce_axes(lens, kept, strides, linear_index(lens, kept))
    along = coalesce_axes(lens, axes, strides, linear_index(lens, axes if counts else ()))
    # With rows enough to fill the device, a warp for each is best: it never waits at a barrier.
    most = max(_power_of_two(_ENOUGH_BLOCKS * THREADS // max(rows.size, 1)), 32)
    config = configure(rows, along, {0: source}, most)
    each = along.size // (config.threads_per_row * config.width)
    parts = max(min(_ENOUGH_BLOCKS // max(config.grid, 1), each // _LEAST_EACH), each // _MOST_EACH)
    parts = min(max(parts, 1), 65535)
    first, second = outs[0], outs[-1]
    settings = {"Wide": accumulator(common), **settings, "Op": op, "has_second": len(outs) > 1}
    settings |= {"In": stored(source.dtype), "Source": source.dtype, "Common": common}
    settings |= {"Out": stored(first.dtype), "Second": stored(second.dtype), "width": config.width}
    partials = schedule.scratch(int64, (rows.size * parts * _PARTIAL_WORDS,)) if parts > 1 else None
    values = source, first, second, partials, rows, along, config.along_x, option
    grid = config.grid, parts
    index = launch(schedule, file, "reduce", grid, config.block, *values, casts=None, **settings)
    if partials is not None:
        block = min(max(_power_of_two(parts), 32), THREADS)
        settings["Index"] = index
        last = partials, first, second, rows, parts, along.size, option
        launch(schedule, file, "reduce_parts", rows.size, block, *last, casts=None, **settings)


def search(schedule: Schedule, op: str, source: Buffer, common: DType, option: float = 0) -> Buffer:
    """A bool that says whether the search `op` of checks.cu finds anything in `source`."""
    found = schedule.scratch(bool_, (1,))
    reduce(schedule, SHARED / "checks.cu", op, source, range(source.ndim), [found], common, option)
    return found
