"""Softmax and its logarithm."""

from functools import partial
from typing import Any

import numpy as np

from opkit.core.conditions import wrap_axis
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Shape
from opkit.core.dtypes import FLOATS, Array
from opkit.core.errors import UnsupportedError
from opkit.core.tensor import Tensor
from opkit.kernels import general, same
from opkit.kernels.aten import aten, library
from opkit.kernels.aten.reductions import total
from opkit.kernels.cuda.programs import launch, wide
from opkit.kernels.cuda.teams import form_teams
from opkit.kernels.patterns.reduction import folded_axes
from opkit.kernels.walks import split, strides_of

_ARGUMENTS = "(Tensor self, int dim, bool half_to_float) -> Tensor"


def _shape(self: TensorDescriptor, dim: int, half_to_float: bool) -> Shape:
    if half_to_float:
        raise UnsupportedError("'half_to_float' must be False; convert with .to('float32') first.")
    wrap_axis(dim, len(self.lens))
    return self.lens


def _shifted(array: Array, dim: int) -> Any:
    """With the largest value at 0, exp cannot overflow, and the ratios stay the same."""
    return array - array.max(dim, keepdims=True, initial=-np.inf)


def _total(array: Array, dim: int) -> Any:
    return total(array, folded_axes(dim, array.ndim))


def _fit(logarithm: bool, self: TensorDescriptor, dim: int, out: TensorDescriptor) -> Any:
    from opkit.kernels.cpu.normalizing import fit_softmax

    return fit_softmax(logarithm, self, folded_axes(dim, len(self.lens)), out)


def _on_cuda(logarithm: bool, self: Tensor, dim: int, out: Tensor) -> None:
    layout = self.shape, folded_axes(dim, self.ndim), strides_of(self), strides_of(out)
    rows, along = split(*layout, folded=False), split(*layout, folded=True)
    teams = form_teams(rows, along, {0: self, 1: out})
    values = self, out, rows, along, teams.along_x
    settings = {"T": self.dtype, "Wide": wide(self.dtype), "logarithm": logarithm}
    launch("softmax.cu", "softmax", teams.grid, teams.block, *values, width=teams.width, **settings)


def _softmax_gradient(grad: Tensor, result: Tensor, dim: int) -> Any:
    """Once rounded, the weights do not quite add up to 1, which the subtraction magnifies."""
    average = aten.sum(grad * result, [dim], True) / aten.sum(result, [dim], True)
    return result * (grad - average)


@general(
    library,
    f"_softmax{_ARGUMENTS}",
    same(FLOATS),
    _shape,
    grad={"self": _softmax_gradient},
    cuda=partial(_on_cuda, False),
    optimized=partial(_fit, False),
)
def softmax(self: Array, dim: int) -> Any:
    weights = np.exp(_shifted(self, dim))
    return weights / _total(weights, dim).astype(self.dtype)


@general(
    library,
    f"_log_softmax{_ARGUMENTS}",
    same(FLOATS),
    _shape,
    grad={"self": lambda grad, result, dim: grad - aten.exp(result) * aten.sum(grad, [dim], True)},
    cuda=partial(_on_cuda, True),
    optimized=partial(_fit, True),
)
def log_softmax(self: Array, dim: int) -> Any:
    shifted = _shifted(self, dim)
    # The largest weight is 1, and adding it would round the others away: log(1 + 1e-9) would be 0.
    is_top = shifted == 0
    ties = np.count_nonzero(is_top, dim, keepdims=True) - 1
    others = _total(np.exp(shifted) - is_top, dim) + ties
    return shifted - np.log1p(others).astype(self.dtype)
