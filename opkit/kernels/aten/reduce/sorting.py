"""Operators that put elements in order: topk, sort, argsort, kthvalue and median.

NaN counts as the largest value, and equal elements keep their order.
"""

import numpy as np

from opkit.core.conditions import require, wrap_axis
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape
from opkit.core.dtypes import FLOATS, NUMBERS, Array, int64
from opkit.core.tensor import Tensor
from opkit.dispatch.definition import Tag
from opkit.kernels import composite, general, reduction, same
from opkit.kernels.aten import ConcreteDescriptor, library
from opkit.kernels.aten.reduce.min_max import (
    VALUES_AND_INDICES,
    gradient_among_ties,
    gradient_by_indices,
    pair_out,
    pair_shapes,
)
from opkit.kernels.patterns.ordering import requested_order
from opkit.kernels.typed import aten


def _top_shapes(self: TensorDescriptor, k: Dim, dim: int) -> list[Shape]:
    axis = wrap_axis(dim, len(self.lens))
    length = self.lens[axis] if self.lens else 1
    require(
        (k >= 0) & (k <= length),
        f"'k' must be from 0 to {length}, the length of axis {axis} of 'self'; found {k}.",
    )
    return [tuple(k if i == axis else n for i, n in enumerate(self.lens))] * 2


def _sort_keys(array: Array) -> Array:
    """Integers in the order of the values, with NaN above infinity, as a radix sort makes them."""
    if array.dtype not in FLOATS:
        return array
    bits = np.abs(array).view(f"i{array.itemsize}")  # a positive float's bits grow as it does
    keys = np.where(array < 0, -bits, bits)
    keys[np.isnan(array)] = np.iinfo(keys.dtype).max
    return keys


def _smallest(keys: Array, k: int) -> Array:
    """The indices of the k smallest keys along the last axis, in order. Only those are sorted."""
    if k == 0:
        return np.empty((*keys.shape[:-1], 0), int64)
    limit = np.partition(keys, k - 1)[..., k - 1 : k]
    below, level = keys < limit, keys == limit
    room = k - below.sum(-1, keepdims=True)
    chosen = below | (level & (level.cumsum(-1) <= room))
    places = np.nonzero(chosen)[-1].reshape(*keys.shape[:-1], k)
    order = np.argsort(np.take_along_axis(keys, places, -1), kind="stable")
    return np.take_along_axis(places, order, -1)


_TOP = "Tensor self, SymInt k, int dim=-1, bool largest=True, bool sorted=True"


@general(
    library,
    f"topk({_TOP}) -> {VALUES_AND_INDICES}",
    same(NUMBERS, results=(None, int64)),
    _top_shapes,
    out=pair_out("topk.values", _TOP),
    grad={"self": gradient_by_indices},
)
def topk(self: Array, k: int, dim: int, largest: bool) -> tuple[Array, Array | int]:
    """The results are sorted even where they need not be."""
    if self.ndim == 0:
        return self, 0
    keys = _sort_keys(np.moveaxis(self, dim, -1))
    # Not -keys, which would leave the lowest integer and the unsigned 0 where they are.
    indices = np.moveaxis(_smallest(~keys if largest else keys, k), -1, dim)
    return np.take_along_axis(self, indices, dim), indices


def _sorted_shapes(self: TensorDescriptor, dim: int) -> list[Shape]:
    wrap_axis(dim, len(self.lens))
    return [self.lens] * 2


def sort(self: Array, dim: int, descending: bool) -> tuple[Array, Array | int]:
    """It is stable, whether or not the call asks for that."""
    if self.ndim == 0:
        return self, 0
    keys = _sort_keys(self)
    indices = np.argsort(~keys if descending else keys, dim, kind="stable")
    return np.take_along_axis(self, indices, dim), indices


_HOW = "int dim=-1, bool descending=False"
for _name, _out, _arguments in (
    ("sort", "sort.values", f"Tensor self, {_HOW}"),
    ("sort.stable", "sort.values_stable", f"Tensor self, *, bool? stable, {_HOW}"),
):
    general(
        library,
        f"{_name}({_arguments}) -> {VALUES_AND_INDICES}",
        same(results=(None, int64)),
        _sorted_shapes,
        order=lambda self: requested_order(self, "preserve"),
        out=pair_out(_out, _arguments),
        grad={"self": gradient_by_indices},
    )(sort)


@composite(
    library, f"argsort.stable(Tensor self, *, bool stable, {_HOW}) -> Tensor", out="stable_out"
)
@composite(library, f"argsort(Tensor self, {_HOW}) -> Tensor", out=None)
def argsort(self: Tensor, dim: int, descending: bool) -> Tensor:
    return aten.sort(self, dim, descending)[1]


def _kth_shapes(self: TensorDescriptor, k: Dim, dim: int, keepdim: bool) -> list[Shape]:
    axis = wrap_axis(dim, len(self.lens))
    length = self.lens[axis] if self.lens else 1
    require(
        (k >= 1) & (k <= length),
        f"'k' must be from 1 to {length}, the length of axis {axis} of 'self'; found {k}.",
    )
    return pair_shapes(self, dim, keepdim)


def _place_of_kth(rows: Array, k: int) -> Array:
    """Where a stable sort would take each row's k-th element from, found without sorting."""
    keys = _sort_keys(rows)
    kth = np.partition(keys, k - 1)[..., k - 1 : k]
    smaller = (keys < kth).sum(-1, keepdims=True)
    places: Array = np.argmax(smaller + (keys == kth).cumsum(-1) == k, -1, keepdims=True)
    return places


def _place_of_median(rows: Array) -> Array:
    """The lower of the two middle elements, or else the first NaN."""
    is_nan, middle = rows != rows, _place_of_kth(rows, (rows.shape[-1] + 1) // 2)
    return np.where(is_nan.any(-1, keepdims=True), is_nan.argmax(-1, keepdims=True), middle)


def _picked(rows: Array, places: Array, result: ConcreteDescriptor) -> tuple[Array, Array]:
    return np.take_along_axis(rows, places, -1).reshape(result.lens), places.reshape(result.lens)


_KTH = "Tensor self, SymInt k, int dim=-1, bool keepdim=False"
_ALONG = "Tensor self, int dim, bool keepdim=False"


@general(
    library,
    f"kthvalue({_KTH}) -> {VALUES_AND_INDICES}",
    same(NUMBERS, results=(None, int64)),
    _kth_shapes,
    out=pair_out("kthvalue.values", _KTH),
    grad={"self": gradient_by_indices},
    tags=[Tag.reduction],
)
def kthvalue(self: Array, k: int, dim: int, result: ConcreteDescriptor) -> tuple[Array, Array]:
    rows = np.moveaxis(np.atleast_1d(self), dim, -1)
    return _picked(rows, _place_of_kth(rows, k), result)


def _median_of_all(array: Array, axes: tuple[int, ...]) -> Array:
    if not array.size:
        return np.array(np.nan)
    row = array.ravel()
    median: Array = row[_place_of_median(row)]
    return median


reduction(
    library,
    "median(Tensor self) -> Tensor",
    same(NUMBERS),
    _median_of_all,
    grad={"self": gradient_among_ties},
)


@general(
    library,
    f"median.dim({_ALONG}) -> {VALUES_AND_INDICES}",
    same(NUMBERS, results=(None, int64)),
    pair_shapes,
    out=pair_out("median.dim_values", _ALONG),
    grad={"self": gradient_by_indices},
    tags=[Tag.reduction],
)
def median(self: Array, dim: int, result: ConcreteDescriptor) -> tuple[Array, Array]:
    rows = np.moveaxis(np.atleast_1d(self), dim, -1)
    return _picked(rows, _place_of_median(rows), result)
