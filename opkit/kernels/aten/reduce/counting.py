"""Counting values: the histograms `histc` and `bincount`, and the `unique` operators."""

import numpy as np

from opkit.core.conditions import known, require, require_same_shape, wrap_axis
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape, product
from opkit.core.dtypes import FLOATS, INTEGERS, REAL, Array, float32, float64, int64
from opkit.core.errors import InvalidValueError
from opkit.core.tensor import Tensor
from opkit.dispatch.definition import Tag
from opkit.kernels import DtypeRule, composite, general, same
from opkit.kernels.aten import library
from opkit.kernels.aten.indexing.gather_scatter import zeros
from opkit.kernels.aten.views.slice import require_an_axis
from opkit.kernels.typed import aten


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


def _runs(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Runs of equal rows: the first row of each, the run that each row is in, their sizes."""
    differs = rows != aten.roll(rows, 1, 0)
    is_first = aten.any(differs, [*range(1, rows.ndim)])
    is_first = is_first | (aten.arange(rows.shape[0], device=rows.device) == 0)
    starts = aten.select(aten.nonzero(is_first), 1, 0)
    runs = aten.cumsum(is_first, 0) - 1
    sizes = aten.scatter_add(zeros(starts.shape, runs), 0, runs, aten.ones_like(runs))
    return aten.index_select(rows, 0, starts), runs, sizes


def _rows(self: Tensor, dim: int | None) -> Tensor:
    """What is compared, along the first axis: the slices along `dim`, or else the elements."""
    if dim is None:
        return aten.flatten(aten.detach(self))
    require_an_axis(self.descriptor)
    return aten.movedim(aten.detach(self), wrap_axis(dim, self.ndim), 0)


def _sorting_order(rows: Tensor) -> Tensor:
    """By the first element, then the second, and so on. It takes a stable sort for each."""
    table = aten.reshape(rows, [rows.shape[0], product(rows.shape[1:])])
    order = aten.arange(rows.shape[0], device=rows.device)
    for column in reversed(aten.unbind(table, 1)):
        order = aten.gather(order, 0, aten.argsort(aten.gather(column, 0, order), stable=True))
    return order


_WANTED = "bool return_inverse=False, bool return_counts=False"
_THREE = "(Tensor, Tensor, Tensor)"
_DYNAMIC = [Tag.dynamic_output_shape]


@composite(
    library, f"unique_consecutive(Tensor self, {_WANTED}, int? dim=None) -> {_THREE}", tags=_DYNAMIC
)
def unique_consecutive(
    self: Tensor, return_inverse: bool, return_counts: bool, dim: int | None, sorts: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """The values, each input's place among them, and their counts. Each NaN is a value of its own.

    With no `dim`, a result that is not asked for is empty.
    """
    if self.ndim == 1 and dim == 0 and not sorts:  # as in PyTorch
        dim = None
    rows = _rows(self, dim)
    if sorts:
        order = _sorting_order(rows)
        values, runs, counts = _runs(aten.index_select(rows, 0, order))
        inverse = aten.scatter(runs, 0, order, runs)
    else:
        values, inverse, counts = _runs(rows)
    if dim is not None:
        return aten.contiguous(aten.movedim(values, 0, dim)), inverse, counts
    inverse = aten.view(inverse, self.shape) if return_inverse else zeros((0,), inverse)
    return values, inverse, counts if return_counts else zeros((0,), counts)


@composite(
    library,
    f"unique_dim(Tensor self, int dim, bool sorted=True, {_WANTED}) -> {_THREE}",
    tags=_DYNAMIC,
)
@composite(
    library, f"_unique2(Tensor self, bool sorted=True, {_WANTED}) -> {_THREE}", tags=_DYNAMIC
)
def unique(
    self: Tensor, return_inverse: bool, return_counts: bool, dim: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """It always sorts, as PyTorch does."""
    return unique_consecutive(self, return_inverse, return_counts, dim, sorts=True)
