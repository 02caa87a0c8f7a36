"""What a list of `indices` selects: the rules that `index` and `index_put` share.

Each entry of `indices` is None (the whole axis), integers (one axis) or a mask (as many axes as it
has, standing for the coordinates of its True elements). The entries broadcast to one block of axes.
It takes the place of the indexed axes if they are neighbours, and goes first if they are not.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from opkit.core import dtypes
from opkit.core.conditions import broadcast, known
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape
from opkit.core.dtypes import Array
from opkit.core.errors import IndexingError, ShapeError
from opkit.kernels.aten.indexing.gathering import require_inside
from opkit.kernels.aten.views.slicing import require_index
from opkit.kernels.patterns.ordering import Order, sorted_order

MASK_DTYPES = (dtypes.bool_, dtypes.uint8)


class _Selection(NamedTuple):
    """The axes of `self` that stay, before and after the block. A mask's count is None."""

    before: list[int]
    block: tuple[Dim | None, ...]
    after: list[int]

    def around(self, dims: Shape, block: tuple[Any, ...]) -> tuple[Any, ...]:
        return (*(dims[a] for a in self.before), *block, *(dims[a] for a in self.after))


def entries_of(indices: list[Any]) -> Iterator[tuple[str, range, Any]]:
    """Each tensor's name, the axes that it indexes, and the tensor, as an array or a descriptor."""
    axis = 0
    for place, index in enumerate(indices):
        count = len(index.shape) if index is not None and index.dtype in MASK_DTYPES else 1
        if index is not None:
            yield f"indices[{place}]", range(axis, axis + count), index
        axis += count


def _common_shape(shapes: list[Shape]) -> Shape:
    try:
        return broadcast(*shapes)
    except ShapeError as error:
        raise IndexingError(f"among 'indices', {error}") from None


def _selection(self: TensorDescriptor, indices: list[Any]) -> _Selection:
    rank, entries = len(self.lens), list(entries_of(indices))
    indexed = [axis for _, axes, _ in entries for axis in axes]
    require_index(bool(indexed), "'indices' must hold a tensor that indexes an axis.")
    require_index(
        max(len(indices), indexed[-1] + 1) <= rank,
        f"too many indices for shape {self.lens}: found {max(len(indices), indexed[-1] + 1)}.",
    )
    masks = [entry for entry in entries if entry[2].dtype in MASK_DTYPES]
    for name, axes, mask in masks:
        covered = self.lens[axes.start : axes.stop]
        problem = f"the mask '{name}' must have shape {covered}, as 'self' has from axis "
        problem += f"{axes.start}; found {mask.lens}."
        require_index(bool(axes), f"the mask '{name}' must have an axis, found a 0-dim one.")
        for length, wanted in zip(mask.lens, covered, strict=True):
            require_index(length == wanted, problem)
    block: tuple[Dim | None, ...]
    block = common = _common_shape([e.lens for _, _, e in entries if e.dtype not in MASK_DTYPES])
    if masks and not (common and known(common[-1] != 1)):
        block = (*common[:-1], None)
    first = indexed[0] if indexed[-1] - indexed[0] < len(indexed) else 0
    return _Selection([*range(first)], block, [a for a in range(first, rank) if a not in indexed])


def indexed_shape(self: TensorDescriptor, indices: list[Any]) -> tuple[Dim | None, ...]:
    selection = _selection(self, indices)
    return selection.around(self.lens, selection.block)


def indexed_order(self: TensorDescriptor, indices: list[Any]) -> Order:
    """As for a pointwise operator over `self` and the indices, each stretched to the result."""
    selection = _selection(self, indices)
    block = tuple(2 if length is None else length for length in selection.block)
    shape, ones = selection.around(self.lens, block), (1,) * len(selection.after)
    steps = selection.around(self.strides, (0,) * len(block))
    operands = [TensorDescriptor(self.dtype, shape, strides=steps)]
    for _, _, index in entries_of(indices):
        if index.dtype not in MASK_DTYPES:
            lens, steps = (*index.lens, *ones), (*index.strides, *ones)
            operands.append(TensorDescriptor(self.dtype, lens, strides=steps))
    return sorted_order(shape, operands)


def numpy_subscript(shape: tuple[int, ...], indices: list[Array | None]) -> tuple[Any, ...]:
    """A checked NumPy subscript of integer arrays and slices. NumPy places the block alike."""
    found: dict[int, tuple[str, Array]] = {}
    for name, axes, index in entries_of(indices):
        coordinates = np.nonzero(index) if index.dtype in MASK_DTYPES else [index]
        found |= {axis: (name, each) for axis, each in zip(axes, coordinates, strict=True)}
    block: Any = _common_shape([index.shape for _, index in found.values()])
    subscript: list[Any] = [slice(None)] * len(shape)
    for axis, (name, index) in found.items():
        if math.prod(block):
            require_inside(index, shape[axis], name, axis, from_the_end=True)
        # In C order, since NumPy follows the indices' memory, and the order of writes matters.
        subscript[axis] = np.array(np.broadcast_to(index, block), np.intp, order="C")
    return tuple(subscript)
