"""Shapes and strides in the form that walk.cuh reads."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opkit.core.descriptor import TensorDescriptor
from opkit.core.dtypes import DType, int32
from opkit.core.tensor import Tensor
from opkit.kernels.patterns.ordering import broadcast_strides

Ints: TypeAlias = tuple[Any, ...]

PACK_BYTES = 16  # the most that one instruction loads
_FEWEST_FOR_PACKS = 1 << 12  # elements; below that, a second kernel is not worth compiling


class Axis(NamedTuple):
    length: int
    strides: Ints  # one for each operand


class Walk(NamedTuple):
    """`ok::Walk`. Its axes go from the innermost outwards."""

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


@functools.lru_cache(maxsize=4096)
def as_struct(of: Walk, index: DType, most_axes: int) -> bytes:
    """The bytes of the kernel's argument."""
    fields = [of.size, len(of.axes)]
    for length, strides in of.axes:
        shift = (length - 1).bit_length()
        multiplier = (((1 << shift) - length) << 32) // length + 1 if index == int32 else 0
        fields += [length, multiplier, shift, *strides]
    fields += [0] * ((most_axes - len(of.axes)) * (3 + of.operands))
    return np.array(fields, np.int64).astype(index).tobytes()  # the multiplier's 32 bits wrap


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


def pack_width(inner: Walk, tensors: dict[int, Tensor], outer: Iterable[Walk] = ()) -> int:
    """How many elements of each tensor one instruction can move. They are keyed by operand.

    A pack must be dense, stay within a row, and start at a multiple of its own size.
    """
    width = PACK_BYTES // max(tensor.dtype.itemsize for tensor in tensors.values())
    others = [axis for each in outer for axis in each.axes]
    if not inner.axes or inner.size * math.prod(a.length for a in others) < _FEWEST_FOR_PACKS:
        return 1
    first, *rest = inner.axes
    if rest and first.length % width:
        return 1
    for k, tensor in tensors.items():
        size = tensor.dtype.itemsize
        if first.strides[k] != 1 or (tensor.storage.address + tensor.offset * size) % (
            width * size
        ):
            return 1
        if any(stride % width for axis in (*rest, *others) for stride in axis.strides[k : k + 1]):
            return 1
    return width
