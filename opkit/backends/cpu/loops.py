"""Launching a generated loop: its axes are cut into tiles, which loop.cpp hands to its row."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opkit.backends import sources
from opkit.backends.cpu import cache, codegen, threads
from opkit.backends.iterator import Axis, coalesce
from opkit.backends.launch import Buffer
from opkit.backends.loop_ir import Loop
from opkit.core.conditions import known
from opkit.core.dims import Dim, ceil_div, typical

_CPP = codegen.FOLDER / "loop.cpp"
_KINDS = sources.enumerators(_CPP, "Kind")
_MOST_TRANSPOSED = sources.constant(_CPP, "most_transposed")
_TRANSPOSED_TILE = sources.constant(_CPP, "tile_length"), sources.constant(_CPP, "tile_rows")
_LEAST_CHUNK, _MOST_CHUNK = (
    sources.constant(codegen.FOLDER / "pool.cpp", name) for name in ("least_chunk", "most_chunk")
)
_TRANSPOSED_SIZE = 4  # bytes of an element that loop.cpp can transpose
_LINE = 64  # bytes of a cache line
_SHORT_ROW = 8  # elements; fewer do not fill a vector
_STREAM_BYTES = 32 << 20  # with more traffic than a cache holds, caching the result is no use
_STREAM_ROW = 1024  # elements; a shorter row has too few whole lines


class Tiling(NamedTuple):
    """How a loop goes through its operands. The axes' strides are in bytes."""

    axes: list[Axis]  # two or more, innermost first
    tile: tuple[int, Dim]  # how much of the first two an item of the job covers
    transposed: list[int]  # the inputs whose tiles are transposed in registers, to load as vectors
    access: tuple[str, ...]  # how each operand steps along the innermost axis
    streams: bool  # whether the result is written past the cache
    work: Dim


@dataclass(frozen=True, repr=False)
class LoopLaunch(threads.NativeLaunch):
    """Its arguments are the loop's inputs, which broadcast, and then its outputs."""

    loop: Loop

    @property
    def source(self) -> str:
        """The generated part of the C++."""
        return codegen.generate(self.loop, tiling(self.loop, self.buffers).access)

    def job(self) -> threads.Job:
        """The job's parameters are `Loop` in loop.cpp."""
        found = tiling(self.loop, self.buffers)
        fields: list[Dim] = [_row(self.loop, found.access), len(found.access), len(found.axes)]
        fields.append(found.streams)
        for place, buffer in enumerate(self.buffers):
            kind = "number" if buffer.home == "number" else "tensor"
            kind = "transposed" if place in found.transposed else kind
            fields += [_KINDS.index(kind), buffer.slot, buffer.offset * buffer.dtype.itemsize]
        count: Dim = 1
        for place, axis in enumerate(found.axes):
            tile = found.tile[place] if place < len(found.tile) else 1
            fields += [axis.length, tile, *axis.strides]
            count *= ceil_div(axis.length, tile)
        return threads.Job(threads.address(threads.runtime().run_tiles), count, found.work, fields)


@functools.cache
def _row(loop: Loop, access: tuple[str, ...]) -> int:
    """The address of the compiled row."""
    headers = codegen.headers(with_maths=codegen.maths_calls(loop) > 0)
    source = f'{headers}\n#line 1 "generated"\n{codegen.generate(loop, access)}'
    return threads.address(cache.compiled(source).row)


def tiling(loop: Loop, operands: Sequence[Buffer]) -> Tiling:
    """Everything about a launch that follows from its operands' lengths and strides.

    Every choice here is right at any size, so a symbolic length is judged by its `typical` value.
    """
    lens, sizes = operands[-1].lens, tuple(dtype.itemsize for dtype in loop.operands)
    strides = [
        [stride * size for stride in operand.broadcast_strides(len(lens))]
        for operand, size in zip(operands, sizes, strict=True)
    ]
    count = math.prod(lens)
    axes = list(coalesce(lens, *strides, leader=-1).axes) or [Axis(count, sizes)]
    traffic = sum(
        size * math.prod(typical(axis.length) for axis in axes if typical(axis.strides[k]))
        for k, size in enumerate(sizes)
    )
    # Work is in bytes copied. An element counts as 8 at least, and a maths call as two more passes.
    each = max(round(traffic / max(typical(count), 1)), 8) * (1 + 2 * codegen.maths_calls(loop))
    is_static = isinstance(count, int)
    tile_work = (
        min(max(count * each // 6, _LEAST_CHUNK), _MOST_CHUNK) if is_static else _LEAST_CHUNK
    )
    axes, tile = _tiled(axes, tile_work // each + 1)
    transposed = _transposed_inputs(loop, *axes[:2]) if tile is _TRANSPOSED_TILE else []
    access = tuple(
        "Dense" if known(step == size) or k in transposed else _sparse_access(step)
        for k, (step, size) in enumerate(zip(axes[0].strides, sizes, strict=True))
    )
    is_dense = access[-1] == "Dense" and len(loop.outputs) == 1
    streams = is_static and is_dense and traffic > _STREAM_BYTES and tile[0] >= _STREAM_ROW
    return Tiling(axes, tile, transposed, access, streams, count * each)


def _sparse_access(step: Dim) -> str:
    return "Repeated" if known(step == 0) else "Strided"


def _tiled(axes: list[Axis], elements: int) -> tuple[list[Axis], tuple[int, Dim]]:
    """Two axes or more, and the size of a tile of the first two, with about `elements` in it."""
    row, *rest = axes
    if not rest:
        rest = [Axis(1, row.strides)]
    elif known(row.length < _SHORT_ROW) and typical(rest[0].length) >= 8 * _SHORT_ROW:
        return [rest[0], row, *rest[1:]], (512, row.length)
    for operand, step in enumerate(row.strides):
        steps = [abs(typical(axis.strides[operand])) for axis in rest]
        across = [k for k, other in enumerate(steps) if 0 < other < _LINE <= abs(typical(step))]
        if across:  # transposed: row by row, each line that is loaded would give one element
            rest.insert(0, rest.pop(across[0]))
            return [row, *rest], _TRANSPOSED_TILE
    if not isinstance(row.length, int):
        rows = 1 if known(rest[0].length == 1) else elements // row.length + 1
        return [row, *rest], (-(-elements // _LINE) * _LINE, rows)
    pieces = max(1, -(-row.length // elements))
    length = max(1, min(row.length, -(-row.length // (pieces * _LINE)) * _LINE))
    return [row, *rest], (length, max(1, elements // length))


def _transposed_inputs(loop: Loop, row: Axis, column: Axis) -> list[int]:
    found = [
        k
        for k, dtype in enumerate(loop.inputs)
        if dtype.itemsize == _TRANSPOSED_SIZE and known(column.strides[k] == _TRANSPOSED_SIZE)
        if abs(typical(row.strides[k])) >= _LINE
    ]
    return found[:_MOST_TRANSPOSED]
