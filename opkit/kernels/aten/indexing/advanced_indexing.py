"""`index` and `index_put`: what `x[...]` calls when an index holds tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opkit.core import dtypes
from opkit.core.conditions import known
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Shape
from opkit.core.dtypes import Array
from opkit.core.overlap import Overlap, overlap
from opkit.core.tensor import Tensor
from opkit.dispatch.binding import Stack
from opkit.dispatch.definition import Tag
from opkit.kernels import DtypeRule, general, same
from opkit.kernels.aten import aten, library
from opkit.kernels.aten.copy.copies import filler, require_broadcasts_to
from opkit.kernels.aten.indexing.gathering import INDEX_DTYPES, zeros
from opkit.kernels.aten.indexing.subscripts import (
    MASK_DTYPES,
    entries_of,
    indexed_order,
    indexed_shape,
    numpy_subscript,
)
from opkit.kernels.patterns.general import General, GeneralPlan
from opkit.kernels.patterns.ordering import requested_order
from opkit.kernels.patterns.overloads import register

_FIXED = {"indices": (*INDEX_DTYPES, *MASK_DTYPES)}


def _index_gradient(grad: Tensor, self_shape: Shape, indices: list[Tensor | None]) -> Any:
    return aten.index_put(zeros(self_shape, grad), indices, grad, True)


@general(
    library,
    "index.Tensor(Tensor self, Tensor?[] indices) -> Tensor",
    same(fixed=_FIXED),
    indexed_shape,
    order=indexed_order,
    out="Tensor_out",
    widens=False,
    grad={"self": _index_gradient},
    tags=[Tag.data_movement, Tag.dynamic_output_shape],
)
def index(self: Array, indices: list[Array | None]) -> Any:
    return self[numpy_subscript(self.shape, indices)]


def _fills(indices: list[Any], values: Any, accumulate: bool) -> bool:
    """One value through one mask. PyTorch calls masked_fill then, which takes it as a number."""
    kinds = [index.dtype in MASK_DTYPES for _, _, index in entries_of(indices)]
    return kinds == [True] and not accumulate and all(known(n == 1) for n in values.shape)


def _put_dtypes(indices: list[Any], values: TensorDescriptor, accumulate: bool) -> DtypeRule:
    return same(fixed=_FIXED, operands=("self",) if _fills(indices, values, accumulate) else None)


def _put_shape(
    self: TensorDescriptor, indices: list[Any], values: TensorDescriptor, accumulate: bool
) -> Shape:
    selected = indexed_shape(self, indices)
    if not _fills(indices, values, accumulate):
        # A mask's count is not known yet, so any length will do there until the kernel runs.
        given = (1,) * len(selected) + values.lens
        target = tuple(given[a] if n is None else n for a, n in enumerate(selected, -len(selected)))
        require_broadcasts_to(values.lens, target, "values")
    return self.lens


def _kept_gradient(grad: Tensor, indices: list[Tensor | None], accumulate: bool) -> Any:
    return grad if accumulate else aten.index_put(grad, indices, zeros((), grad))


def _values_gradient(grad: Tensor, indices: list[Tensor | None], values_shape: Shape) -> Any:
    picked = aten.index(grad, indices)
    shape = [*[1] * (len(values_shape) - picked.ndim), *picked.shape]
    for axis, length in enumerate(values_shape, -len(values_shape)):
        if known(length != 1):  # on meta, that says more than a new symbol for a mask's count
            shape[axis] = length
    return aten.reshape(picked, shape)


def put(target: Array, indices: list[Array | None], values: Array, accumulate: bool) -> Array:
    """Check everything, then write. Without `accumulate`, the last of a repeated index wins."""
    subscript = numpy_subscript(target.shape, indices)
    if _fills(indices, values, accumulate):
        values = filler(values.item(), target.dtype, "values")
    old = target[subscript]
    require_broadcasts_to(values.shape, old.shape, "values")
    values = np.broadcast_to(values.copy(), old.shape)  # a copy, as it may be a view of `target`
    if accumulate:  # not `target[subscript] += values`, which adds a repeated index only once
        sums = dtypes.cast(target, dtypes.widened(target.dtype))
        np.add.at(sums, subscript, dtypes.cast(values, sums.dtype))
        values = dtypes.cast(sums[subscript], target.dtype)
    target[subscript] = values
    return target


def index_put(self: Array, indices: list[Array | None], values: Array, accumulate: bool) -> Array:
    return put(self.copy(), indices, values, accumulate)


class _IndexPut(General):
    """In place it touches only what it selects: one row of a cache must not cost a copy of all."""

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
    grad={"self": _kept_gradient, "values": _values_gradient},
)
_definition.widens = False
register(library, _definition, out="out", in_place=True)
