"""Launching a generated loop: its axes are cut into tiles, which loop.cpp hands to its row."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opkit.backends import sources
from opkit.backends.cpu import cache, codegen, threads
from opkit.backends.iterator import Axis, coalesce
from opkit.backends.launch import Buffer, Launch, Runner
from opkit.backends.loop_ir import Loop

_CPP = codegen.FOLDER / "loop.cpp"
_KINDS = sources.enumerators(_CPP, "Kind")
_MOST_TRANSPOSED = sources.constant(_CPP, "most_transposed")
_TRANSPOSED_TILE = sources.constant(_CPP, "tile_length"), sources.constant(_CPP, "tile_rows")
_TRANSPOSED_SIZE = 4  # bytes of an element that loop.cpp can transpose
_LINE = 64  # bytes of a cache line
_SHORT_ROW = 8  # elements; fewer do not fill a vector
_STREAM_BYTES = 32 << 20  # with more traffic than a cache holds, caching the result is no use
_STREAM_ROW = 1024  # elements; a shorter row has too few whole lines


class Tiling(NamedTuple):
    """How a loop goes through its operands. The axes' strides are in bytes."""

    axes: list[Axis]  # two or more, innermost first
    tile: tuple[int, int]  # how much of the first two an item of the job covers
    transposed: list[int]  # the inputs whose tiles are transposed in registers, to load as vectors
    access: tuple[str, ...]  # how each operand steps along the innermost axis
    streams: bool  # whether the result is written past the cache
    work: float


@dataclass(frozen=True, repr=False)
class LoopLaunch(Launch):
    """Its arguments are the loop's inputs, which broadcast, and then its outputs."""

    loop: Loop
    takes_words = True

    @property
    def source(self) -> str:
        """The generated part of the C++."""
        return codegen.generate(self.loop, tiling(self.loop, self.buffers).access)

    def load(self, slots: Sequence[Buffer]) -> Runner:
        """The job's parameters are `Loop` in loop.cpp."""
        found = tiling(self.loop, self.buffers)
        fields = [_row(self.loop, found.access), len(found.access), len(found.axes), found.streams]
        for place, buffer in enumerate(self.buffers):
            kind = "number" if buffer.home == "number" else "tensor"
            kind = "transposed" if place in found.transposed else kind
            fields += [_KINDS.index(kind), buffer.slot, buffer.offset * buffer.dtype.itemsize]
        count = 1
        for place, axis in enumerate(found.axes):
            tile = found.tile[place] if place < len(found.tile) else 1
            fields += [axis.length, tile, *axis.strides]
            count *= -(-axis.length // tile)
        return threads.job(threads.runtime().run_tiles, count, found.work, fields)


@functools.cache
def _row(loop: Loop, access: tuple[str, ...]) -> int:
    """The address of the compiled row."""
    headers = codegen.headers(with_maths=codegen.maths_calls(loop) > 0)
    source = f'{headers}\n#line 1 "generated"\n{codegen.generate(loop, access)}'
    return threads.address(cache.compiled(source).row)


def tiling(loop: Loop, operands: Sequence[Buffer]) -> Tiling:
    """Everything about a launch that follows from its operands' lengths and strides."""
    lens, sizes = operands[-1].lens, tuple(dtype.itemsize for dtype in loop.operands)
    strides = [
        [stride * size for stride in operand.broadcast_strides(len(lens))]
        for operand, size in zip(operands, sizes, strict=True)
    ]
    axes = list(coalesce(lens, *strides, leader=-1).axes) or [Axis(math.prod(lens), sizes)]
    count = max(1, math.prod(lens))
    traffic = sum(
        size * math.prod(axis.length for axis in axes if axis.strides[k])
        for k, size in enumerate(sizes)
    )
    # Work is in bytes copied. An element counts as 8 at least, and a maths call as two more passes.
    work = max(traffic, count * 8) * (1 + 2 * codegen.maths_calls(loop))
    axes, tile = _tiled(axes, int(count * threads.chunk_work(work) / work) + 1)
    transposed = _transposed_inputs(loop, *axes[:2]) if tile == _TRANSPOSED_TILE else []
    access = tuple(
        "Dense" if step == size or k in transposed else "Strided" if step else "Repeated"
        for k, (step, size) in enumerate(zip(axes[0].strides, sizes, strict=True))
    )
    is_dense = access[-1] == "Dense" and len(loop.outputs) == 1
    streams = is_dense and traffic > _STREAM_BYTES and tile[0] >= _STREAM_ROW
    return Tiling(axes, tile, transposed, access, streams, work)


def _tiled(axes: list[Axis], elements: int) -> tuple[list[Axis], tuple[int, int]]:
    """Two axes or more, and the size of a tile of the first two, with about `elements` in it."""
    row, *rest = axes
    if not rest:
        rest = [Axis(1, row.strides)]
    elif row.length < _SHORT_ROW and rest[0].length >= 8 * _SHORT_ROW:
        return [rest[0], row, *rest[1:]], (512, row.length)
    for operand, step in enumerate(row.strides):
        across = [axis for axis in rest if 0 < abs(axis.strides[operand]) < _LINE <= abs(step)]
        if across:  # transposed: row by row, each line that is loaded would give one element
            rest.insert(0, rest.pop(rest.index(across[0])))
            return [row, *rest], _TRANSPOSED_TILE
    pieces = max(1, -(-row.length // elements))
    length = max(1, min(row.length, -(-row.length // (pieces * _LINE)) * _LINE))
    return [row, *rest], (length, max(1, elements // length))


def _transposed_inputs(loop: Loop, row: Axis, column: Axis) -> list[int]:
    found = [
        k
        for k, dtype in enumerate(loop.inputs)
        if dtype.itemsize == column.strides[k] == _TRANSPOSED_SIZE and abs(row.strides[k]) >= _LINE
    ]
    return found[:_MOST_TRANSPOSED]
