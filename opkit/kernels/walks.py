"""Shapes and strides as compiled kernels step through them, on the CPU and on CUDA."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from opkit.core.descriptor import TensorDescriptor
from opkit.core.tensor import Tensor
from opkit.kernels.patterns.ordering import broadcast_strides

Ints: TypeAlias = tuple[Any, ...]


class Axis(NamedTuple):
    length: int
    strides: Ints  # one for each operand


class Walk(NamedTuple):
    """The elements that a kernel visits. Its axes go from the innermost outwards."""

    size: int  # in elements
    axes: tuple[Axis, ...]
    operands: int
    reach: int  # the largest count, or offset in either direction, that it involves


@functools.lru_cache(maxsize=4096)
def walk(lens: Ints, *strides: Ints) -> Walk:
    """In the first operand's memory order, with axes joined wherever every operand allows.

    Dense operands of any rank become one axis, which needs no division.
    """
    size = math.prod(lens)
    axes = [Axis(n, tuple(each[axis] for each in strides)) for axis, n in enumerate(lens) if n > 1]
    joined: list[Axis] = []
    # An axis that the first operand only repeats along says nothing about its order: it goes last.
    for axis in sorted(axes if size else (), key=lambda axis: abs(axis.strides[0]) or math.inf):
        if joined and axis.strides == tuple(s * joined[-1].length for s in joined[-1].strides):
            joined[-1] = Axis(joined[-1].length * axis.length, joined[-1].strides)
        else:
            joined.append(axis)
    reaches = (sum(abs(a.strides[k]) * (a.length - 1) for a in joined) for k in range(len(strides)))
    return Walk(size, tuple(joined), len(strides), max(size, *reaches))


def split(lens: Ints, axes: Sequence[int], *strides: Ints, folded: bool) -> Walk:
    """The walk over the folded axes, or over the others."""
    chosen = [axis for axis in range(len(lens)) if (axis in axes) == folded]
    return walk(*(tuple([each[axis] for axis in chosen]) for each in (lens, *strides)))


def strides_of(tensor: Tensor, rank: int | None = None) -> Ints:
    """Its strides when it is broadcast to `rank` axes."""
    return _strides(tensor.descriptor, tensor.ndim if rank is None else rank)


_strides = functools.lru_cache(maxsize=4096)(broadcast_strides)


def coordinate(axis: int, rank: int, scale: int = 1) -> Ints:
    """The strides of an operand whose offset is the place on one axis."""
    return tuple(scale * (other == (axis + rank if axis < 0 else axis)) for other in range(rank))


def window(tensor: Tensor, lens: Sequence[Any], strides: Sequence[Any], shift: Any = 0) -> Tensor:
    """A view that does not go through the dispatcher, so that traces show the operator alone."""
    descriptor = TensorDescriptor(tensor.dtype, lens, strides=strides)
    return Tensor(descriptor, tensor.storage, tensor.offset + shift, "static")
