"""Pointwise arithmetic. Before opset 7, ONNX's broadcasting was not NumPy's."""

import functools
from typing import Any

import ml_dtypes

from opkit.core.conditions import require
from opkit.core.dtypes import FLOATS, float64, int64
from opkit.core.tensor import Tensor
from opkit.graph.onnx.ops.precision import wide
from opkit.graph.onnx.ops.table import aten, operator


def same_as(aten_name: str) -> Any:
    return lambda *inputs: getattr(aten, aten_name)(*inputs)


def scalar(tensor: Tensor, name: str) -> Any:
    """An operand of one element, without its axes, so that it cannot raise the result's rank."""
    require(tensor.descriptor.numel == 1, f"{name!r} must be one number, found {tensor.shape}.")
    return aten.reshape(tensor, [])


for _name in (
    *("Abs", "Ceil", "Exp", "Expm1", "Floor", "Log", "Log1p", "Neg", "Reciprocal", "Round", "Sqrt"),
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cos", "Cosh", "Sin", "Sinh", "Tan"),
):
    operator(_name)(same_as(_name.lower()))
for _name in ("Add", "Sub", "Mul"):
    operator(_name, since=7)(same_as(_name.lower()))


@operator("Erf", since=9)
def erf(x: Tensor) -> Any:
    return aten.erf(x).to(x.dtype)  # opset 9 takes integers too


@operator("Sign", since=9)
def sign(x: Tensor) -> Any:
    return aten.where(aten.isnan(x), x, aten.sign(x)) if x.dtype in FLOATS else aten.sign(x)


@operator("Div", since=7)
def div(a: Tensor, b: Tensor) -> Any:
    return aten.div(a, b) if a.dtype in FLOATS else aten.div(a, b, rounding_mode="trunc")


@operator("Mod", since=10)
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Any:
    require(fmod in (0, 1), f"'fmod' must be 0 or 1, found {fmod}.")
    if fmod:
        return aten.fmod(a, b)
    rest = aten.remainder(a, b)
    if a.dtype not in FLOATS:
        return rest
    zero = aten.full([], 0, dtype=a.dtype, device=a.device)  # it too takes the divisor's sign
    return aten.where(rest == 0, aten.where(b < 0, -zero, zero), rest)


@operator("Pow", since=7)
def pow_(x: Tensor, y: Tensor) -> Any:
    """The result has the base's dtype, whatever the exponent's."""
    if x.dtype == y.dtype:
        return aten.pow(x, y)
    common = float64 if x.dtype in FLOATS or y.dtype in FLOATS else int64
    return aten.pow(x.to(common), y.to(common)).to(x.dtype)


@operator("Sum", since=6)
def sum_(*terms: Tensor) -> Any:
    return functools.reduce(aten.add, map(wide, terms)).to(terms[0].dtype)


@operator("Mean", since=6)
def mean(*terms: Tensor) -> Any:
    total = sum_(*(term.to(float64) for term in terms))  # which may not fit where the mean does
    return (total / len(terms)).to(terms[0].dtype)


@operator("Max", since=6)
def max_(*terms: Tensor) -> Any:
    return functools.reduce(aten.maximum, terms)


@operator("Min", since=6)
def min_(*terms: Tensor) -> Any:
    return functools.reduce(aten.minimum, terms)


@operator("Clip", since=6)
def clip(x: Tensor, *, min: float | None = None, max: float | None = None) -> Any:
    """A limit that is left out is the largest finite number, so infinities are clipped too."""
    most = float(ml_dtypes.finfo(x.dtype).max)
    low, high = -most if min is None else min, most if max is None else max
    return aten.clamp(wide(x), low, high).to(x.dtype)  # a limit may not fit float16


@operator("Clip", since=11)
def clip_by_inputs(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Any:
    if x.dtype in FLOATS and (low is None or high is None):
        most = float(ml_dtypes.finfo(x.dtype).max)
        x = aten.clamp(x, -most if low is None else None, most if high is None else None)
    x = x if low is None else aten.maximum(x, scalar(low, "min"))
    return x if high is None else aten.minimum(x, scalar(high, "max"))
