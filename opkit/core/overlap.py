"""Whether two tensors share memory, as PyTorch's `MemOverlapStatus` tells it."""

import enum

import numpy as np

from opkit.core.tensor import Tensor, strided_array


class Overlap(enum.Enum):
    NO = enum.auto()
    FULL = enum.auto()  # element for element, so whoever reads one may overwrite it
    PARTIAL = enum.auto()  # their spans meet, though their elements may be interleaved


def overlap(a: Tensor, b: Tensor) -> Overlap:
    """Judged by the first and last byte of each, which is quick."""
    if not a.storage.may_overlap(b.storage):
        return Overlap.NO
    if a.storage is b.storage and a.offset == b.offset and a.descriptor == b.descriptor:
        return Overlap.FULL
    (a_start, a_end), (b_start, b_end) = _span(a), _span(b)
    return Overlap.PARTIAL if a_start < b_end and b_start < a_end else Overlap.NO


def share_an_element(a: Tensor, b: Tensor) -> bool:
    """The exact answer, which tells `x[::2]` and `x[1::2]` apart. It needs tensors with data."""
    if overlap(a, b) is Overlap.NO:
        return False
    start = min(a.storage.address, b.storage.address)
    end = max(x.storage.address + int(x.storage.nbytes) for x in (a, b))
    memory = np.empty(end - start, np.uint8)  # only its addresses are looked at
    first, second = (
        strided_array(memory[x.storage.address - start :], x.descriptor, x.offset) for x in (a, b)
    )
    return bool(np.shares_memory(first, second))


def _span(tensor: Tensor) -> tuple[int, int]:
    first = int(tensor.offset + tensor.descriptor.lowest_offset)
    start = tensor.storage.address + first * tensor.dtype.itemsize
    return start, start + int(tensor.descriptor.nbytes)
