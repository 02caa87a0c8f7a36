"""Fitting a generated loop to its operands' strides, and launching it."""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from opkit.backends.cpu import cache, codegen, threads
from opkit.backends.cpu.calls import NativeCall
from opkit.backends.cpu.codegen import Loop

_LINE = 64  # bytes of a cache line
_SHORT_ROW = 8  # elements; fewer do not fill a vector
_CROSSWISE_TILE = (128, 32)  # of an operand that lies the other way; as in walk.cpp
_MOST_TURNED, _TURNED_SIZE = 2, 4  # how many such inputs walk.cpp transposes, and their elements
_TENSOR, _NUMBER, _TURNED = range(3)  # `Kind` in walk.cpp
_STREAM_BYTES = 32 << 20  # with more traffic than a cache holds, caching the result is no use
_STREAM_ROW = 1024  # elements; a shorter row has too few whole lines
_NUMBER_CODES = {"f": "d", "i": "q", "b": "?7x"}


class Axis(NamedTuple):
    length: int
    steps: tuple[int, ...]  # in bytes, one for each operand


def merged_axes(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> list[Axis]:
    """The axes in the last operand's memory order, innermost first, joined wherever all allow.

    Dense operands of any rank become one long row, which is what vectorises well.
    """
    axes = [Axis(n, tuple(s[axis] for s in strides)) for axis, n in enumerate(shape) if n != 1]
    merged: list[Axis] = []
    for axis in sorted(axes, key=lambda axis: abs(axis.steps[-1])):
        if merged and axis.steps == tuple(step * merged[-1].length for step in merged[-1].steps):
            merged[-1] = Axis(merged[-1].length * axis.length, merged[-1].steps)
        else:
            merged.append(axis)
    return merged


def tiled(axes: list[Axis], elements: int) -> tuple[list[Axis], tuple[int, int]]:
    """Two axes or more, and the size of a tile of the first two, with about `elements` in it."""
    row, *rest = axes
    if not rest:
        rest = [Axis(1, row.steps)]
    elif row.length < _SHORT_ROW and rest[0].length >= 8 * _SHORT_ROW:
        return [rest[0], row, *rest[1:]], (512, row.length)
    for operand, step in enumerate(row.steps):
        across = [axis for axis in rest if 0 < abs(axis.steps[operand]) < _LINE <= abs(step)]
        if across:  # transposed: row by row, each line that is loaded would give one element
            rest.insert(0, rest.pop(rest.index(across[0])))
            return [row, *rest], _CROSSWISE_TILE
    pieces = max(1, -(-row.length // elements))
    length = max(1, min(row.length, -(-row.length // (pieces * _LINE)) * _LINE))
    return [row, *rest], (length, max(1, elements // length))


def turned_inputs(loop: Loop, row: Axis, column: Axis) -> list[int]:
    """Those whose tiles are transposed in registers first, so that the row can load vectors."""
    found = [
        k
        for k, dtype in enumerate(loop.inputs)
        if dtype.itemsize == column.steps[k] == _TURNED_SIZE and abs(row.steps[k]) >= _LINE
    ]
    return found[:_MOST_TURNED]


def access_of(loop: Loop, row: Axis, turned: Collection[int]) -> tuple[str, ...]:
    """How each operand steps along the innermost axis."""
    return tuple(
        "Dense" if step == dtype.itemsize or k in turned else "Strided" if step else "Repeated"
        for k, (step, dtype) in enumerate(zip(row.steps, loop.operands, strict=True))
    )


@functools.cache
def _row(loop: Loop, access: tuple[str, ...]) -> int:
    """The address of the compiled row."""
    headers = codegen.headers(with_maths=codegen.maths_calls(loop) > 0)
    source = f'{headers}\n#line 1 "generated"\n{codegen.generate(loop, access)}'
    return threads.address(cache.compiled(source).row)


class Launcher(NativeCall):
    """A loop fitted to one shape and set of byte strides. Only the addresses change per call.

    It is called with a tensor for each operand, or a Python number at the places in `numbers`.
    """

    def __init__(
        self,
        loop: Loop,
        shape: Sequence[int],
        strides: Sequence[Sequence[int]],
        numbers: Collection[int] = (),
    ) -> None:
        sizes = tuple(dtype.itemsize for dtype in loop.operands)
        count = math.prod(shape)
        axes = merged_axes(shape, strides) if count > 1 else [Axis(count, sizes)]
        count = max(1, count)
        traffic = sum(
            size * math.prod(axis.length for axis in axes if axis.steps[k])
            for k, size in enumerate(sizes)
        )
        self.loop = loop
        self._work = max(traffic, count * 8) * (1 + 2 * codegen.maths_calls(loop))
        self._axes, self._tile = tiled(
            axes, int(count * threads.chunk_work(self._work) / self._work) + 1
        )
        turned = turned_inputs(loop, *self._axes[:2]) if self._tile == _CROSSWISE_TILE else []
        self.access = access_of(loop, self._axes[0], turned)
        is_dense = self.access[-1] == "Dense" and len(loop.outputs) == 1
        self._streams = is_dense and traffic > _STREAM_BYTES and self._tile[0] >= _STREAM_ROW
        kinds = dict.fromkeys(numbers, _NUMBER) | dict.fromkeys(turned, _TURNED)
        self._kinds = [kinds.get(k, _TENSOR) for k in range(len(sizes))]
        operands = enumerate(loop.operands)
        codes = [_NUMBER_CODES[dtype.kind] if k in numbers else "q" for k, dtype in operands]
        super().__init__("".join(codes))

    @property
    def source(self) -> str:
        """The generated part of the C++."""
        return codegen.generate(self.loop, self.access)

    def _job(self) -> Callable[[bytes], object]:
        """The plan is `Walk` in walk.cpp."""
        head = [_row(self.loop, self.access), len(self.access), len(self._axes), self._streams]
        plan, count = [*head, *self._kinds], 1
        for place, axis in enumerate(self._axes):
            tile = self._tile[place] if place < len(self._tile) else 1
            plan += [axis.length, tile, *axis.steps]
            count *= -(-axis.length // tile)
        return threads.job(threads.runtime().walk_tiles, count, self._work, plan)
