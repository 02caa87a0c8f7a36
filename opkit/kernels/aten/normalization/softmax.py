"""Softmax and its logarithm."""

from functools import partial
from pathlib import Path

import numpy as np

from opkit.backends.iterator import Axis, TensorIterator, coalesce_axes, other_axes
from opkit.backends.launch import Buffer, Schedule
from opkit.core import dtypes
from opkit.core.conditions import wrap_axis
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Shape, typical
from opkit.core.dtypes import FLOATS, Array, DType
from opkit.core.errors import UnsupportedError
from opkit.core.tensor import Tensor
from opkit.kernels import composite, general, same
from opkit.kernels.aten import library
from opkit.kernels.aten.reduce.reductions import total
from opkit.kernels.cpu import launch as cpu
from opkit.kernels.cpu import rows
from opkit.kernels.cuda import launch as cuda
from opkit.kernels.cuda.reduce import configure
from opkit.kernels.patterns.reduction import reduced_axes
from opkit.kernels.typed import aten

_CPP, _CU = Path(__file__).with_suffix(".cpp"), Path(__file__).with_suffix(".cu")
_ARGUMENTS = "(Tensor self, int dim, bool half_to_float) -> Tensor"


def _shape(self: TensorDescriptor, dim: int, half_to_float: bool) -> Shape:
    if half_to_float:
        raise UnsupportedError("'half_to_float' must be False; convert with .to('float32') first.")
    wrap_axis(dim, len(self.lens))
    return self.lens


def _shifted(array: Array, dim: int) -> Array:
    """With the largest value at 0, exp cannot overflow, and the ratios stay the same."""
    shifted: Array = array - array.max(dim, keepdims=True, initial=-np.inf)
    return shifted


def _total(array: Array, dim: int) -> Array:
    return total(array, reduced_axes(dim, array.ndim))


def _cycles(over: TensorIterator) -> float:
    """The estimated cost of reading and writing an element, if this iterator is vectorized."""
    length, strides = over.axes[0]
    return sum(rows.cycles(Axis(length, (step,))) for step in strides)


def _on_cpu(logarithm: bool, schedule: Schedule, self: Buffer, dim: int, out: Buffer) -> None:
    # `along` steps through one row, which is one softmax. `across` steps from row to row.
    across, along = rows.across_and_along(self, reduced_axes(dim, self.ndim), out)
    by_columns = _cycles(across) < _cycles(along)
    # Wide tiles of columns read memory best, but one tile would keep only one thread busy.
    columns = min(max(typical(across.size) // 4, 128), rows.CHUNK_LENGTH // 2)
    most = columns if by_columns else rows.rows_within(rows.CHUNK_LENGTH, along.size)
    count, most_rows = rows.tiles(across, most)
    kernel = cpu.kernel(_CPP, "softmax", dtypes.widened(self.dtype))
    settings = rows.dtype_code(self.dtype), rows.as_fields(across), rows.as_fields(along), most_rows
    cpu.launch(schedule, kernel, count, self, out, *settings, by_columns, logarithm, cost=4)


def _on_cuda(logarithm: bool, schedule: Schedule, self: Buffer, dim: int, out: Buffer) -> None:
    axes = reduced_axes(dim, self.ndim)
    across = coalesce_axes(self.lens, other_axes(axes, self.ndim), self.strides, out.strides)
    along = coalesce_axes(self.lens, axes, self.strides, out.strides)
    config = configure(across, along, {0: self, 1: out})
    cuda.launch(
        *(schedule, _CU, "softmax", config.grid, config.block),
        *(self, out, across, along, config.along_x),
        T=self.dtype,
        Wide=cuda.accumulator(self.dtype),
        width=config.width,
        logarithm=logarithm,
    )


def _softmax_gradient(grad: Tensor, result: Tensor, dim: int) -> Tensor:
    """Rounded probabilities do not add up to exactly 1, so the average is divided by their sum."""
    average = aten.sum(grad * result, [dim], True) / aten.sum(result, [dim], True)
    return result * (grad - average)


@general(
    library,
    f"_softmax{_ARGUMENTS}",
    same(FLOATS),
    _shape,
    grad={"self": _softmax_gradient},
    cuda=partial(_on_cuda, False),
    optimized=partial(_on_cpu, False),
)
def softmax(self: Array, dim: int) -> Array:
    weights = np.exp(_shifted(self, dim))
    probabilities: Array = weights / _total(weights, dim).astype(self.dtype)
    return probabilities


@general(
    library,
    f"_log_softmax{_ARGUMENTS}",
    same(FLOATS),
    _shape,
    grad={"self": lambda grad, result, dim: grad - aten.exp(result) * aten.sum(grad, [dim], True)},
    cuda=partial(_on_cuda, True),
    optimized=partial(_on_cpu, True),
)
def log_softmax(self: Array, dim: int) -> Array:
    shifted = _shifted(self, dim)
    # The largest weight is 1, and adding it would round the others away: log(1 + 1e-9) would be 0.
    is_top = shifted == 0
    ties = np.count_nonzero(is_top, dim, keepdims=True) - 1
    others = _total(np.exp(shifted) - is_top, dim) + ties
    logarithms: Array = shifted - np.log1p(others).astype(self.dtype)
    return logarithms


_WITH_DTYPE = "(Tensor self, int dim, ScalarType? dtype=None) -> Tensor"


@composite(library, f"softmax.int{_WITH_DTYPE}", out="int_out")
def softmax_in(self: Tensor, dim: int, dtype: DType | None) -> Tensor:
    return aten._softmax(self.to(dtype=dtype), dim, False)


@composite(library, f"log_softmax.int{_WITH_DTYPE}", out="int_out")
def log_softmax_in(self: Tensor, dim: int, dtype: DType | None) -> Tensor:
    return aten._log_softmax(self.to(dtype=dtype), dim, False)


@composite(library, f"_safe_softmax{_WITH_DTYPE}", out=None)
def safe_softmax(self: Tensor, dim: int, dtype: DType | None) -> Tensor:
    """A row that is -inf throughout gives zeros, where `softmax` gives NaN."""
    scores = self.to(dtype=dtype)
    is_masked = ~aten.any(self != -np.inf, dim, True)
    # Such a row is replaced beforehand too, or its NaNs would come back in the gradient.
    weights = aten._softmax(aten.masked_fill(scores, is_masked, 0), dim, False)
    return aten.masked_fill(weights, is_masked, 0)
