"""sum, mean, prod, any and all, and the sums that skip NaN or count."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from opkit.backends.iterator import Ints
from opkit.backends.launch import Buffer, Schedule
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape, product
from opkit.core.dtypes import FLOATS, Array, DType, bool_, float64, int64, uint8
from opkit.core.tensor import Tensor
from opkit.dispatch.definition import Tag
from opkit.kernels import TO_BOOL, DtypeRule, composite, general, interruptible, reduction, same
from opkit.kernels.aten import ConcreteDescriptor, library
from opkit.kernels.aten.reduce import cpu
from opkit.kernels.cuda.reduce import reduce
from opkit.kernels.patterns.dtype_rules import require_dtype
from opkit.kernels.patterns.gradients import wide
from opkit.kernels.patterns.reduction import reduced_axes, reduced_shape
from opkit.kernels.typed import aten

_CU = Path(__file__).with_suffix(".cu")
_LONG_ROW = 128  # below this, NumPy does not add pairwise along any axis


def accumulator(array: Array) -> DType:
    # NumPy adds pairwise along the innermost axis only; along others, float32 would drift.
    return float64 if array.dtype in FLOATS else array.dtype


def total(array: Array, axes: tuple[int, ...]) -> Array:
    """The sum, with the reduced axes kept.

    float64 has no wider accumulator, so its long rows are made dense, and NumPy adds them pairwise.
    """
    axes = tuple(axis % array.ndim for axis in axes)
    if array.dtype != float64 or math.prod(array.shape[axis] for axis in axes) < _LONG_ROW:
        return np.expand_dims(interruptible.reduce(np.add, array, axes, accumulator(array)), axes)
    last = tuple(range(array.ndim - len(axes), array.ndim))
    rows = np.moveaxis(array, axes, last)
    # A copy of an expanded array might not fit in memory.
    rows = rows if 0 in array.strides else np.ascontiguousarray(rows)
    return np.expand_dims(interruptible.reduce(np.add, rows, last), axes)


def without_overflow(linear: Callable[[Array], Array], array: Array) -> Array:
    """Apply a sum or an average. A result that overflowed is computed again, scaled down."""
    found = linear(array)
    if array.dtype != float64 or np.isfinite(found).all():  # narrower floats add up in float64
        return found
    return np.where(np.isfinite(found), found, linear(array * 2.0**-64) * 2.0**64)


def _sum(array: Array, axes: tuple[int, ...]) -> Array:
    return without_overflow(partial(total, axes=axes), array)


def _mean(array: Array, axes: tuple[int, ...]) -> Array:
    count = math.prod(array.shape[axis] for axis in axes)
    return without_overflow(lambda x: total(x, axes) / count, array)


def _prod(array: Array, axes: tuple[int, ...]) -> Array:
    return interruptible.reduce(np.multiply, array, axes, accumulator(array))


def _on_cpu(
    name: str, schedule: Schedule, self: Buffer, axes: Ints, out: Buffer, dtype: DType
) -> None:
    cpu.total(schedule, name, self, axes, out)


def _on_cuda(
    name: str, schedule: Schedule, self: Buffer, axes: Ints, out: Buffer, dtype: DType
) -> None:
    reduce(schedule, _CU, name, self, axes, [out], dtype)


def reduced_count(shape: Shape, dim: list[int] | None) -> Dim:
    """How many elements go into each result."""
    return product([shape[axis] for axis in reduced_axes(dim, len(shape))])


def sum_gradient(grad: Tensor, self_shape: Shape, dim: list[int] | int | None = None) -> Tensor:
    """The gradient of a sum: each input element gets that of the result that it went into."""
    kept = reduced_shape(self_shape, reduced_axes(dim, len(self_shape)), keepdim=True)
    return aten.expand(aten.reshape(grad, kept), self_shape)


def mean_gradient(grad: Tensor, self_shape: Shape, dim: list[int] | None = None) -> Tensor:
    """The gradient of a mean."""
    return sum_gradient(wide(grad), self_shape, dim) / reduced_count(self_shape, dim)


def _prod_gradient(grad: Tensor, self: Tensor, dim: int | None = None) -> Tensor:
    """The gradient of a product is `result / self`, except that zeros need their own case."""
    self, axes = self.to(grad.dtype), None if dim is None else [dim]
    is_zero = self == 0
    factors, zeros = aten.where(is_zero, 1, self), aten.where(is_zero, self, 0)
    whole = aten.prod(factors) if dim is None else aten.prod(factors, dim, True)
    other_zeros = aten.sum(is_zero, axes, True) - is_zero.to(int64)
    # If exactly one other element is 0, it stays a factor, so that the second derivative is right.
    lone_zero = (aten.sum(zeros, axes, True) - zeros) * (other_zeros == 1)
    others = whole / factors * aten.where(other_zeros == 0, 1, lone_zero)
    return sum_gradient(grad, self.shape, dim) * others


_TO_INT64 = DtypeRule(lifts_to=int64)
_ALONG = "Tensor self, int[1]? dim, bool keepdim=False"
_ALONG_ONE = "Tensor self, int dim, bool keepdim=False"
for _name, _arguments, _out, _rule, _numpy, _operation, _gradient in (
    ("sum", "Tensor self", "out", _TO_INT64, _sum, "Sum", sum_gradient),
    ("sum.dim_IntList", _ALONG, "IntList_out", _TO_INT64, _sum, "Sum", sum_gradient),
    ("mean", "Tensor self", "dtype_out", same(FLOATS), _mean, "Mean", mean_gradient),
    ("mean.dim", _ALONG, "out", same(FLOATS), _mean, "Mean", mean_gradient),
    ("prod", "Tensor self", "out", _TO_INT64, _prod, "Product", _prod_gradient),
    ("prod.dim_int", _ALONG_ONE, "int_out", _TO_INT64, _prod, "Product", _prod_gradient),
):
    reduction(
        library,
        f"{_name}({_arguments}, *, ScalarType? dtype=None) -> Tensor",
        _rule,
        _numpy,
        out=_out,
        out_dtype="exact" if _name in ("sum", "prod") else "accumulator",  # as in PyTorch
        grad={"self": _gradient},
        cuda=partial(_on_cuda, _operation),
        optimized=partial(_on_cpu, _operation),
    )


_SKIPPING = "Tensor self, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None"


@composite(library, f"nansum({_SKIPPING}) -> Tensor", out_dtype="accumulator")
def nansum(self: Tensor, dim: list[int] | None, keepdim: bool, dtype: DType | None) -> Tensor:
    return aten.sum(aten.masked_fill(self, self != self, 0), dim, keepdim, dtype=dtype)


@composite(library, f"nanmean({_SKIPPING}) -> Tensor", out_dtype="accumulator")
def nanmean(self: Tensor, dim: list[int] | None, keepdim: bool, dtype: DType | None) -> Tensor:
    require_dtype(FLOATS, self=self)
    self = self.to(dtype=dtype)
    require_dtype(FLOATS, dtype=self)
    count = aten.sum(self == self, dim, keepdim)
    return (nansum(wide(self), dim, keepdim, None) / count).to(self.dtype)


@composite(library, "count_nonzero(Tensor self, int? dim=None) -> Tensor")
@composite(
    library, "count_nonzero.dim_IntList(Tensor self, int[] dim) -> Tensor", out="dim_IntList_out"
)
def count_nonzero(self: Tensor, dim: list[int] | int | None) -> Tensor:
    return aten.sum(self != 0, dim)


def _any_axes(dim: list[int] | int | None, rank: int) -> tuple[int, ...]:
    return () if dim == [] else reduced_axes(dim, rank)  # here the empty list means none, not all


def _any_shape(
    self: TensorDescriptor, dim: list[int] | int | None = None, keepdim: bool = False
) -> Shape:
    return reduced_shape(self.lens, _any_axes(dim, len(self.lens)), keepdim)


def _any(self: Array, result: ConcreteDescriptor, dim: list[int] | int | None = None) -> Array:
    return interruptible.reduce(np.logical_or, self, _any_axes(dim, self.ndim), bool_).reshape(
        result.lens
    )


def _any_on_cpu(
    schedule: Schedule, self: Buffer, out: Buffer, dim: list[int] | int | None = None
) -> None:
    cpu.any_nonzero(schedule, self, _any_axes(dim, self.ndim), out)


def _any_on_cuda(
    schedule: Schedule, self: Buffer, out: Buffer, dim: list[int] | int | None = None
) -> None:
    reduce(schedule, _CU, "Any", self, _any_axes(dim, self.ndim), [out], bool_)


def _all(self: Tensor, dim: list[int] | int | None = None, keepdim: bool = False) -> Tensor:
    found = aten.logical_not(aten.any(aten.logical_not(self), dim, keepdim))
    return found.to(uint8) if self.dtype == uint8 else found


for _schema, _out in (
    ("(Tensor self)", "all_out"),
    (f".dim({_ALONG_ONE})", "out"),
    (".dims(Tensor self, int[]? dim=None, bool keepdim=False)", "dims_out"),
):
    composite(library, f"all{_schema} -> Tensor", out=_out, out_dtype=(bool_, uint8))(_all)
    general(
        library,
        f"any{_schema} -> Tensor",
        # As in PyTorch, uint8 gives uint8, since that was once the dtype of masks.
        lambda self: same() if self.dtype == uint8 else TO_BOOL,
        _any_shape,
        out=_out,
        out_dtype=(bool_, uint8),
        grad={},
        cuda=_any_on_cuda,
        optimized=_any_on_cpu,
        tags=[Tag.reduction],
    )(_any)
