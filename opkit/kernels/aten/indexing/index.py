"""Advanced indexing: `index` and `index_put`, which `x[...]` calls when an index holds tensors.

Each entry of `indices` is None (the whole axis), integers (one axis) or a mask (as many axes as it
has, standing for the coordinates of its True elements). The entries broadcast to one block of axes.
That block replaces the indexed axes if they are adjacent, and goes first if they are not.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar, cast

import numpy as np

from opkit.backends.iterator import Ints
from opkit.core import dtypes
from opkit.core.conditions import broadcast, known
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape
from opkit.core.dtypes import Array
from opkit.core.errors import IndexingError, ShapeError
from opkit.core.overlap import Overlap, overlap
from opkit.core.tensor import Tensor
from opkit.dispatch.binding import Stack
from opkit.dispatch.definition import Tag
from opkit.kernels import DtypeRule, composite, general, same
from opkit.kernels.aten import library
from opkit.kernels.aten.copy.copy import require_broadcasts_to, scalar_array
from opkit.kernels.aten.indexing.gather_scatter import INDEX_DTYPES, require_inside
from opkit.kernels.aten.views.slice import require_index
from opkit.kernels.indexing import MASK_DTYPES
from opkit.kernels.patterns.dtype_rules import require_dtype
from opkit.kernels.patterns.general import General, GeneralPlan
from opkit.kernels.patterns.gradients import zeros
from opkit.kernels.patterns.ordering import Order, requested_order, sorted_order
from opkit.kernels.patterns.overloads import register
from opkit.kernels.typed import aten

Item = TypeVar("Item")
Index = TypeVar("Index", Array, TensorDescriptor)  # kernels have arrays, and rules descriptors


class _Selection(NamedTuple):
    """The axes of `self` that are not indexed, before and after the block of indexed ones.

    A length in the block is None if it is a mask's count of True elements.
    """

    before: list[int]
    block: tuple[Dim | None, ...]
    after: list[int]

    def around(self, dims: Shape, block: tuple[Item, ...]) -> tuple[Dim | Item, ...]:
        return (*(dims[a] for a in self.before), *block, *(dims[a] for a in self.after))


def _entries(indices: list[Index | None]) -> Iterator[tuple[str, range, Index]]:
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


def _selection(self: TensorDescriptor, indices: list[TensorDescriptor | None]) -> _Selection:
    rank, entries = len(self.lens), list(_entries(indices))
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


def _indexed_shape(
    self: TensorDescriptor, indices: list[TensorDescriptor | None]
) -> tuple[Dim | None, ...]:
    selection = _selection(self, indices)
    return selection.around(self.lens, selection.block)


def _indexed_order(self: TensorDescriptor, indices: list[TensorDescriptor | None]) -> Order:
    """The memory order that a pointwise operator over `self` and the indices would choose."""
    selection = _selection(self, indices)
    block = tuple(2 if length is None else length for length in selection.block)
    shape, ones = selection.around(self.lens, block), (1,) * len(selection.after)
    steps = selection.around(self.strides, (0,) * len(block))
    operands = [TensorDescriptor(self.dtype, shape, strides=steps)]
    for _, _, index in _entries(indices):
        if index.dtype not in MASK_DTYPES:
            lens, steps = (*index.lens, *ones), (*index.strides, *ones)
            operands.append(TensorDescriptor(self.dtype, lens, strides=steps))
    return sorted_order(shape, operands)


def _numpy_subscript(
    shape: tuple[int, ...], indices: list[Array | None]
) -> tuple[Array | slice, ...]:
    """Check the indices and make them a NumPy subscript. NumPy places the block as PyTorch does."""
    found: dict[int, tuple[str, Array]] = {}
    for name, axes, index in _entries(indices):
        coordinates = np.nonzero(index) if index.dtype in MASK_DTYPES else [index]
        found |= {axis: (name, each) for axis, each in zip(axes, coordinates, strict=True)}
    block = cast(Ints, _common_shape([index.shape for _, index in found.values()]))
    subscript: list[Array | slice] = [slice(None)] * len(shape)
    for axis, (name, index) in found.items():
        if math.prod(block):
            require_inside(index, shape[axis], name, axis, from_the_end=True)
        # In C order, since NumPy follows the indices' memory, and the order of writes matters.
        subscript[axis] = np.array(np.broadcast_to(index, block), np.intp, order="C")
    return tuple(subscript)


_FIXED = {"indices": (*INDEX_DTYPES, *MASK_DTYPES)}


def _index_gradient(grad: Tensor, self_shape: Shape, indices: list[Tensor | None]) -> Tensor:
    return aten.index_put(zeros(self_shape, grad), indices, grad, True)


@general(
    library,
    "index.Tensor(Tensor self, Tensor?[] indices) -> Tensor",
    same(fixed=_FIXED),
    _indexed_shape,
    order=_indexed_order,
    out="Tensor_out",
    widens=False,
    grad={"self": _index_gradient},
    tags=[Tag.data_movement, Tag.dynamic_output_shape],
)
def index(self: Array, indices: list[Array | None]) -> Array:
    return self[_numpy_subscript(self.shape, indices)]


@composite(library, "take(Tensor self, Tensor index) -> Tensor", tags=[Tag.data_movement])
def take(self: Tensor, index: Tensor) -> Tensor:
    """`index` counts the elements of `self` as one row."""
    require_dtype((dtypes.int64,), index=index)
    return aten.index(aten.flatten(self), [aten.contiguous(index)])


def _is_masked_fill(indices: list[Index | None], values: Index, accumulate: bool) -> bool:
    """Whether one value is written through one mask.

    PyTorch then calls `masked_fill`, which takes the value as a number.
    """
    kinds = [index.dtype in MASK_DTYPES for _, _, index in _entries(indices)]
    return kinds == [True] and not accumulate and all(known(n == 1) for n in values.shape)


def _put_dtypes(
    indices: list[TensorDescriptor | None], values: TensorDescriptor, accumulate: bool
) -> DtypeRule:
    return same(
        fixed=_FIXED, operands=("self",) if _is_masked_fill(indices, values, accumulate) else None
    )


def _put_shape(
    self: TensorDescriptor,
    indices: list[TensorDescriptor | None],
    values: TensorDescriptor,
    accumulate: bool,
) -> Shape:
    selected = _indexed_shape(self, indices)
    if not _is_masked_fill(indices, values, accumulate):
        # A mask's count is not known yet, so any length will do there until the kernel runs.
        given = (1,) * len(selected) + values.lens
        target = tuple(given[a] if n is None else n for a, n in enumerate(selected, -len(selected)))
        require_broadcasts_to(values.lens, target, "values")
    return self.lens


def _self_gradient(grad: Tensor, indices: list[Tensor | None], accumulate: bool) -> Tensor:
    return grad if accumulate else aten.index_put(grad, indices, zeros((), grad))


def _values_gradient(grad: Tensor, indices: list[Tensor | None], values_shape: Shape) -> Tensor:
    selected = aten.index(grad, indices)
    shape = [*[1] * (len(values_shape) - selected.ndim), *selected.shape]
    for axis, length in enumerate(values_shape, -len(values_shape)):
        # On meta, this length is more precise than a new symbol for a mask's count.
        if known(length != 1):
            shape[axis] = length
    return aten.reshape(selected, shape)


def put(target: Array, indices: list[Array | None], values: Array, accumulate: bool) -> Array:
    """Check everything, then write. Without `accumulate`, the last of a repeated index wins."""
    subscript = _numpy_subscript(target.shape, indices)
    if _is_masked_fill(indices, values, accumulate):
        values = scalar_array(values.item(), target.dtype, "values")
    old = target[subscript]
    require_broadcasts_to(values.shape, old.shape, "values")
    values = np.broadcast_to(values.copy(), old.shape)  # a copy, as it may be a view of `target`
    if accumulate:  # not `target[subscript] += values`, which adds a repeated index only once
        sums = dtypes.cast(target, dtypes.widened(target.dtype))
        # NumPy's stubs leave out the slices that `at` accepts.
        np.add.at(sums, subscript, dtypes.cast(values, sums.dtype))  # type: ignore[arg-type]
        values = dtypes.cast(sums[subscript], target.dtype)
    target[subscript] = values
    return target


def index_put(self: Array, indices: list[Array | None], values: Array, accumulate: bool) -> Array:
    return put(self.copy(), indices, values, accumulate)


class _IndexPut(General):
    """In place it writes only the selected elements, so updating one row copies no others."""

    @np.errstate(all="ignore")
    def run_portable(self, plan: GeneralPlan, args: Stack, outs: Sequence[Tensor]) -> None:
        if overlap(outs[0], args[0]) is Overlap.FULL:
            put(*map(self.array, args))
        else:
            super().run_portable(plan, args, outs)


_definition = _IndexPut(
    "index_put(Tensor self, Tensor?[] indices, Tensor values, bool accumulate=False) -> Tensor",
    _put_dtypes,
    _put_shape,
    index_put,
    order=lambda self: requested_order(self, "preserve"),
    grad={"self": _self_gradient, "values": _values_gradient},
)
_definition.widens = False
register(library, _definition, out="out", in_place=True)
