"""Axes in the form that runs.h reads, and the choice of the axis that vectors follow.

A row is the elements that go into one result, or share their statistics. `along` walks through a
row, and `across` from row to row. The first operand of both is the input.
"""

from collections.abc import Sequence

from opkit.core.descriptor import TensorDescriptor
from opkit.core.dtypes import REAL, DType
from opkit.kernels.walks import Axis, Ints, Walk, split

RUN_LENGTH = 1024  # the elements that a kernel's buffers hold
_RUN_CYCLES = 12  # to start and finish a run


def code(dtype: DType) -> int:
    """As `Dtype` has it."""
    return REAL.index(dtype)


def walk_over(lens: Ints, axes: Sequence[int], *strides: Ints) -> Walk:
    """The axis that is cheapest to follow goes innermost. With none, one of length 1 stands in."""
    found = split(lens, axes, *strides, folded=True)
    every = list(found.axes) or [Axis(1, (1,) * len(strides))]
    every.insert(0, every.pop(every.index(min(every, key=cycles))))
    return found._replace(axes=tuple(every))


def other_axes(axes: Sequence[int], rank: int) -> list[int]:
    return [axis for axis in range(rank) if axis not in axes]


def cycles(axis: Axis) -> float:
    """A rough cost for each element, if runs follow `axis`."""
    step = axis.strides[0]
    # Other steps are gathered one by one, and the longer they are the less of a cache line is used.
    return _RUN_CYCLES / axis.length + (0 if step == 1 else 1 + min(abs(step) / 16, 3))


def packed(walk: Walk) -> Ints:
    """The fields of `Axes`."""
    fields = (number for length, strides in walk.axes for number in (length, *strides))
    return (walk.size, len(walk.axes), *fields)


def tiles(across: Walk, most: int) -> tuple[int, int]:
    """How many tiles the rows make, and the rows in each: `most` or fewer, shared out evenly."""
    length = across.axes[0].length
    each = -(-length // most)
    width = min(-(-length // (each * 16)) * 16, most, length)  # whole cache lines, if it can be
    return across.size // length * -(-length // width), width


def rows_and_results(
    source: TensorDescriptor, axes: Sequence[int], out: TensorDescriptor
) -> tuple[Walk, Walk]:
    """`across` and `along`, for a kernel that writes a result for each element."""
    kept, layouts = other_axes(axes, len(source.lens)), (source.strides, out.strides)
    return walk_over(source.lens, kept, *layouts), walk_over(source.lens, axes, *layouts)


def counting(lens: Ints, axes: Sequence[int]) -> Ints:
    """The strides that number the elements of `axes` in order."""
    strides, count = [0] * len(lens), 1
    for axis in sorted(axes, reverse=True):
        strides[axis], count = count, count * lens[axis]
    return tuple(strides)
