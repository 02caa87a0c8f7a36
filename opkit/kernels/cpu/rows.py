"""The Python side of chunks.h: iterators over rows, and the axis that vectors follow.

A row is the elements that go into one result, or share their statistics. `along` iterates through a
row, and `across` from row to row. The first operand of both is the input.
"""

import math
from collections.abc import Sequence
from typing import cast

from opkit.backends import sources
from opkit.backends.iterator import Axis, Ints, TensorIterator, coalesce_axes, flat, other_axes
from opkit.backends.launch import Buffer
from opkit.core.dims import maximum, typical
from opkit.core.dtypes import DType
from opkit.kernels.cpu.launch import KERNELS

CHUNK_LENGTH = sources.constant(KERNELS / "cpu/chunks.h", "chunk_length")
_DTYPES = sources.enumerators(KERNELS / "cpu/hints.h", "Dtype")
_CHUNK_CYCLES = 12  # to start and finish a chunk


def dtype_code(dtype: DType) -> int:
    """The dtype's value in the C++ enum `Dtype`."""
    return _DTYPES.index("boolean" if dtype.kind == "b" else dtype.name)


def iterator(lens: Ints, axes: Sequence[int], *strides: Ints) -> TensorIterator:
    """An iterator over `axes`, with the axis that is cheapest to vectorize innermost.

    If there are no axes, it has one of length 1.
    """
    found = coalesce_axes(lens, axes, *strides)
    every = list(found.axes) or [Axis(1, (1,) * len(strides))]
    every.insert(0, every.pop(min(range(len(every)), key=lambda place: cycles(every[place]))))
    return found._replace(axes=tuple(every))


def cycles(axis: Axis) -> float:
    """A rough cost for each element, if vectors follow `axis`."""
    length, step = typical(axis.length), typical(axis.strides[0])
    # Other steps are gathered one by one, and the longer they are the less of a cache line is used.
    return _CHUNK_CYCLES / length + (0 if step == 1 else 1 + min(abs(step) / 16, 3))


def as_fields(over: TensorIterator) -> Ints:
    """The iterator as the fields of the C++ struct `Axes`."""
    return (over.size, len(over.axes), *flat(over.axes))


def tiles(across: TensorIterator, most: int) -> tuple[int, int]:
    """How many tiles the rows make, and the rows in each: `most` or fewer, shared out evenly."""
    length = across.axes[0].length
    width = most
    if isinstance(length, int):
        each = -(-length // most)
        width = min(-(-length // (each * 16)) * 16, most, length)  # whole cache lines, if it can be
    return math.prod(axis.length for axis in across.axes[1:]) * -(-length // width), width


def rows_within(elements: int, length: int) -> int:
    """How many rows of that length fit into so many elements, and at least 1."""
    return cast(int, maximum(elements // length, 1))


def across_and_along(
    source: Buffer, axes: Sequence[int], out: Buffer
) -> tuple[TensorIterator, TensorIterator]:
    """The two iterators of a kernel that writes a result for each element."""
    kept, strides = other_axes(axes, source.ndim), (source.strides, out.strides)
    return iterator(source.lens, kept, *strides), iterator(source.lens, axes, *strides)
