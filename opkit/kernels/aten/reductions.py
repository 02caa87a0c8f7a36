"""Reductions."""

import math
from typing import Any

import numpy as np

from opkit.core.dims import Shape, product
from opkit.core.dtypes import FLOATS, Array, float64, int64
from opkit.core.tensor import Tensor
from opkit.kernels import DtypeRule, reduction, same
from opkit.kernels.aten import aten, library
from opkit.kernels.patterns.reduction import folded_axes


def _sum(array: Array, axes: tuple[int, ...]) -> Any:
    # NumPy adds pairwise along the innermost axis only; along others, float32 would drift.
    return np.sum(array, axes, dtype=float64 if array.dtype in FLOATS else array.dtype)


def _mean(array: Array, axes: tuple[int, ...]) -> Any:
    return _sum(array, axes) / math.prod(array.shape[axis] for axis in axes)


def _spread(grad: Tensor, self_shape: Shape, dim: list[int] | None = None) -> Any:
    """Give each input element the value of the result that it went into."""
    axes = folded_axes(dim, len(self_shape))
    kept = [1 if axis in axes else length for axis, length in enumerate(self_shape)]
    return aten.expand(aten.reshape(grad, kept), self_shape)


def _shared(grad: Tensor, self_shape: Shape, dim: list[int] | None = None) -> Any:
    count = product([self_shape[axis] for axis in folded_axes(dim, len(self_shape))])
    return _spread(grad, self_shape, dim) / count


def _among_ties(grad: Tensor, self: Tensor, result: Tensor, dim: list[int]) -> Any:
    wins = self == _spread(result, self.shape, dim)
    return _spread(grad, self.shape, dim) * wins / aten.sum(wins, dim, True)


_ALONG = "Tensor self, int[1]? dim, bool keepdim=False"
for _name, _arguments, _out, _rule, _numpy, _gradient in (
    ("sum", "Tensor self", "out", DtypeRule(lifts_to=int64), _sum, _spread),
    ("sum.dim_IntList", _ALONG, "IntList_out", DtypeRule(lifts_to=int64), _sum, _spread),
    ("mean", "Tensor self", "dtype_out", same(FLOATS), _mean, _shared),
    ("mean.dim", _ALONG, "out", same(FLOATS), _mean, _shared),
):
    reduction(
        library,
        f"{_name}({_arguments}, *, ScalarType? dtype=None) -> Tensor",
        _rule,
        _numpy,
        out=_out,
        out_dtype="exact" if _name == "sum" else "accumulator",  # as in PyTorch
        grad={"self": _gradient},
    )

reduction(
    library,
    "amax(Tensor self, int[1] dim=[], bool keepdim=False) -> Tensor",
    same(),
    np.max,
    needs_elements=True,
    grad={"self": _among_ties},
)
