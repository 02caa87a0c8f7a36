"""How an operator that takes several steps keeps its digits, and does not overflow on the way."""

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec

import numpy as np

from opkit.core.dtypes import widened
from opkit.core.tensor import Tensor

Others = ParamSpec("Others")
Unary = Callable[Concatenate[Tensor, Others], Tensor]


def wide(x: Tensor) -> Tensor:
    """In float32, if it has 16-bit floats."""
    return x.to(widened(x.dtype))


def rounded_once(function: Unary[Others]) -> Unary[Others]:
    """Decorate a function to get its first input `wide`. The result has that input's own dtype."""

    @functools.wraps(function)
    def call(x: Tensor, /, *others: Others.args, **attributes: Others.kwargs) -> Tensor:
        return function(wide(x), *others, **attributes).to(x.dtype)

    return call


def as_float32(default: float) -> float:
    """ONNX's float attributes have 32 bits, and so do their defaults. It shows in float64."""
    return float(np.float32(default))
