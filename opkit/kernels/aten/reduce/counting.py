"""Counting values: the histograms `histc` and `bincount`, and the `unique` operators."""

import math
from functools import partial

import numpy as np

from opkit.core.conditions import known, require, require_same_shape, wrap_axis
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape, product, replaced
from opkit.core.dtypes import FLOATS, INTEGERS, REAL, Array, float32, float64, int64
from opkit.core.errors import InvalidValueError
from opkit.dispatch.definition import Tag
from opkit.kernels import DtypeRule, general, same
from opkit.kernels.aten import function_only, library
from opkit.kernels.aten.views.slice import require_an_axis


def _bins_shape(bins: int) -> Shape:
    require(bins > 0, f"'bins' must be positive, found {bins}.")
    return (bins,)


@general(
    library,
    "histc(Tensor self, int bins=100, Scalar min=0, Scalar max=0) -> Tensor",
    same(FLOATS),
    _bins_shape,
    grad={},
)
def histc(self: Array, bins: int, min: float, max: float) -> Array:
    """Equal bins from `min` to `max`, or over the data's range if those two are equal."""
    low, high = (self.min(), self.max()) if min == max and self.size else (min, max)
    low, high = np.array([low - 1, high + 1] if low == high else [low, high], self.dtype)
    if not -np.inf < low <= high < np.inf:
        raise InvalidValueError(f"the range must be finite and rising, found {low} to {high}.")
    inside = self[(self >= low) & (self <= high)]
    places = (inside - low) * bins / (high - low)
    if not np.isfinite(places).all():  # the range is wider than the dtype's largest value
        places = (inside / 2 - low / 2) / (high / 2 - low / 2) * bins
    return np.bincount(places.astype(int64).clip(0, bins - 1), minlength=bins)


def _count_dtypes(self: TensorDescriptor, weights: TensorDescriptor | None) -> DtypeRule:
    counts = weights is None or known(self.numel == 0)
    sums = float32 if weights is not None and weights.dtype == float32 else float64
    return DtypeRule(
        fixed={"self": INTEGERS, "weights": REAL}, results=(int64 if counts else sums,)
    )


def _count_shape(
    self: TensorDescriptor, weights: TensorDescriptor | None, minlength: Dim
) -> tuple[None]:
    require(len(self.lens) == 1, f"'self' must have one axis, found shape {self.lens}.")
    require(minlength >= 0, f"'minlength' must not be negative, found {minlength}.")
    if weights is not None:
        problem = f"'weights' must have shape {self.lens}, as 'self' has; found {weights.lens}."
        require_same_shape(weights.lens, self.lens, problem)
    return (None,)


@general(
    library,
    "bincount(Tensor self, Tensor? weights=None, SymInt minlength=0) -> Tensor",
    _count_dtypes,
    _count_shape,
    tags=[Tag.dynamic_output_shape],
)
def bincount(self: Array, weights: Array | None, minlength: int) -> Array:
    if (self < 0).any():
        raise InvalidValueError(f"'self' must not be negative, found {self.min()}.")
    return np.bincount(self, weights, minlength)


def _wanted(
    self: TensorDescriptor | Array, inverse: bool, counts: bool, dim: int | None, sorts: bool
) -> tuple[bool, bool]:
    """As in PyTorch, the results that were not asked for are empty, unless slices are compared."""
    of_slices = dim is not None and (sorts or (len(self.shape), dim) != (1, 0))
    return inverse or of_slices, counts or of_slices


def _unique_shapes(
    sorts: bool,
    self: TensorDescriptor,
    return_inverse: bool,
    return_counts: bool,
    dim: int | None = None,
) -> list[tuple[Dim | None, ...]]:
    values: tuple[Dim | None, ...] = (None,)
    inverse = self.lens
    if dim is not None:
        require_an_axis(self)
        axis = wrap_axis(dim, len(self.lens))
        others = replaced(self.lens, axis)
        require(not known(product(others) == 0), f"the slices of shape {others} have no elements.")
        values, inverse = (*others[:axis], None, *others[axis:]), (self.lens[axis],)
    has_inverse, has_counts = _wanted(self, return_inverse, return_counts, dim, sorts)
    return [values, inverse if has_inverse else (0,), (None,) if has_counts else (0,)]


def unique(
    sorts: bool, self: Array, return_inverse: bool, return_counts: bool, dim: int | None = None
) -> tuple[Array, Array, Array]:
    """The values, each input's place among them, and their counts. No NaN equals another.

    With `dim`, whole slices along that axis are compared.
    """
    slices = self.ravel() if dim is None else np.moveaxis(self, dim, 0)
    rows = slices.reshape(len(slices), math.prod(slices.shape[1:]))
    order = np.lexsort(rows.T[::-1]) if sorts else np.arange(len(rows))
    rows, is_first = rows[order], np.ones(len(rows), bool)
    is_first[1:] = (rows[1:] != rows[:-1]).any(-1)
    starts, inverse = np.flatnonzero(is_first), np.empty_like(order)
    inverse[order] = is_first.cumsum() - 1
    has_inverse, has_counts = _wanted(self, return_inverse, return_counts, dim, sorts)
    return (
        np.moveaxis(slices[order[starts]], 0, dim or 0),
        inverse.reshape(self.shape if dim is None else -1) if has_inverse else inverse[:0],
        np.diff(starts, append=len(rows)) if has_counts else starts[:0],
    )


_WANTED = "bool return_inverse=False, bool return_counts=False"
for _schema, _sorts in (
    (f"_unique2(Tensor self, bool sorted=True, {_WANTED})", True),  # always sorted, as in PyTorch
    (f"unique_dim(Tensor self, int dim, bool sorted=True, {_WANTED})", True),
    (f"unique_consecutive(Tensor self, {_WANTED}, int? dim=None)", False),
):
    general(
        library,
        f"{_schema} -> (Tensor, Tensor, Tensor)",
        same(results=(None, int64, int64)),
        partial(_unique_shapes, _sorts),
        tags=[Tag.dynamic_output_shape],
    )(partial(unique, _sorts))


function_only("unique_dim")
