"""Softmax and its logarithm."""

from typing import Any

import numpy as np

from opkit.core.conditions import wrap_axis
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Shape
from opkit.core.dtypes import FLOATS, Array, float64
from opkit.core.errors import UnsupportedError
from opkit.kernels import general, same
from opkit.kernels.aten import aten, library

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
    return array.sum(dim, float64, keepdims=True).astype(array.dtype)


@general(
    library,
    f"_softmax{_ARGUMENTS}",
    same(FLOATS),
    _shape,
    grad={"self": lambda grad, result, dim: result * (grad - aten.sum(grad * result, [dim], True))},
)
def softmax(self: Array, dim: int) -> Any:
    weights = np.exp(_shifted(self, dim))
    return weights / _total(weights, dim)


@general(
    library,
    f"_log_softmax{_ARGUMENTS}",
    same(FLOATS),
    _shape,
    grad={"self": lambda grad, result, dim: grad - aten.exp(result) * aten.sum(grad, [dim], True)},
)
def log_softmax(self: Array, dim: int) -> Any:
    shifted = _shifted(self, dim)
    return shifted - np.log(_total(np.exp(shifted), dim))
