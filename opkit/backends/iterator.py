"""The axes that a compiled kernel steps through, on the CPU and on CUDA alike.

As in PyTorch's TensorIterator, the axes are put in memory order and then coalesced: two become one
wherever every operand's strides allow. Dense operands of any rank end as one long axis.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from opkit.core.conditions import known
from opkit.core.dims import typical

# In a compiled graph, a length or a stride may be a SymDim, which does an int's arithmetic.
Ints: TypeAlias = tuple[int, ...]


class Axis(NamedTuple):
    length: int
    strides: Ints  # one for each operand


class TensorIterator(NamedTuple):
    """Its axes go from the innermost outwards. None has length 1."""

    size: int  # in elements
    axes: tuple[Axis, ...]
    operands: int

    @property
    def reach(self) -> int:
        """The largest count, or offset in either direction, that it involves."""
        spans = (
            sum(abs(axis.strides[k]) * (axis.length - 1) for axis in self.axes)
            for k in range(self.operands)
        )
        return max(self.size, *spans)

    def __repr__(self) -> str:
        return f"iterator{[axis.length for axis in self.axes]}"


def coalesce(lens: Sequence[int], *strides: Sequence[int], leader: int = 0) -> TensorIterator:
    """The iterator over operands of one shape, in the memory order of the operand `leader`."""
    size = math.prod(lens)
    every = (Axis(n, tuple(each[axis] for each in strides)) for axis, n in enumerate(lens))
    axes = [] if known(size == 0) else [axis for axis in every if not known(axis.length == 1)]
    joined: list[Axis] = []
    # An axis that the leader only repeats along says nothing about its order, so it goes last.
    for axis in sorted(axes, key=lambda a: abs(typical(a.strides[leader])) or math.inf):
        if joined and _continues(joined[-1], axis):
            joined[-1] = Axis(joined[-1].length * axis.length, joined[-1].strides)
        else:
            joined.append(axis)
    return TensorIterator(size, tuple(joined), len(strides))


def _continues(inner: Axis, outer: Axis) -> bool:
    pairs = zip(inner.strides, outer.strides, strict=True)
    return all(known(stride * inner.length == next_stride) for stride, next_stride in pairs)


def coalesce_axes(lens: Ints, axes: Sequence[int], *strides: Ints) -> TensorIterator:
    """The iterator over some of the axes, such as those that a reduction reduces."""
    return coalesce(*([each[axis] for axis in sorted(axes)] for each in (lens, *strides)))


def other_axes(axes: Sequence[int], rank: int) -> list[int]:
    """Those that a reduction over `axes` keeps."""
    return [axis for axis in range(rank) if axis not in axes]


def linear_index(lens: Ints, axes: Sequence[int]) -> Ints:
    """The strides of an operand whose offset numbers the elements of `axes`, in row-major order."""
    strides, count = [0] * len(lens), 1
    for axis in sorted(axes, reverse=True):
        strides[axis], count = count, count * lens[axis]
    return tuple(strides)


def coordinate(axis: int, rank: int, scale: int = 1) -> Ints:
    """The strides of an operand whose offset is the index on one axis, times `scale`."""
    return tuple(scale * (other == (axis + rank if axis < 0 else axis)) for other in range(rank))


def flat(axes: Sequence[Axis]) -> Ints:
    """Each axis's length and then its strides, which is how the C++ kernels read them."""
    return tuple(number for axis in axes for number in (axis.length, *axis.strides))
