"""Walks in the form that walk.cuh reads, and the packs in which it can load them."""

import functools
import math
from collections.abc import Iterable

import numpy as np

from opkit.core.dtypes import DType, int32
from opkit.core.tensor import Tensor
from opkit.kernels.walks import Walk

PACK_BYTES = 16  # the most that one instruction loads
_FEWEST_FOR_PACKS = 1 << 12  # elements; below that, a second kernel is not worth compiling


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
