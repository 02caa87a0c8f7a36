"""Activation functions with options, and `logit`. relu, sigmoid and tanh are in unary.py."""

import math

import numpy as np

from opkit.core import dtypes
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dtypes import FLOATS, Array, float64
from opkit.core.errors import DTypeError, InvalidValueError
from opkit.core.tensor import Tensor
from opkit.kernels import INT_TO_FLOAT, composite, pointwise, require, same, wrap_axis
from opkit.kernels.aten import Scalar, library
from opkit.kernels.aten.pointwise.transcendental import erf
from opkit.kernels.aten.pointwise.unary import sigmoid
from opkit.kernels.numbers import require_fits, round_step, round_step_in_c
from opkit.kernels.typed import aten


def _check_factors(result: TensorDescriptor, **factors: Scalar) -> None:
    for name, factor in factors.items():
        require_fits(factor, dtypes.widened(result.dtype), name)


pointwise(
    library,
    "leaky_relu(Tensor self, Scalar negative_slope=0.01) -> Tensor",
    same(FLOATS),
    numpy=lambda x, slope: np.where(x > 0, x, x * slope),
    c="self > 0 ? self : self * negative_slope",
    check=lambda negative_slope, result: _check_factors(result, negative_slope=negative_slope),
    out_dtype="exact",
    grad={
        "self": lambda grad, self, negative_slope: aten.where.self(
            self > 0, grad, grad * negative_slope
        )
    },
)


def _elu(x: Array, alpha: Array, scale: Array, input_scale: Array) -> Array:
    return np.where(x < 0, np.expm1(x * input_scale) * (alpha * scale), x * scale)


def _elu_gradient(
    grad: Tensor, self: Tensor, alpha: float, scale: float, input_scale: float
) -> Tensor:
    # An exp that overflowed on the side not taken would make the second derivative NaN.
    slope = aten.exp(aten.clamp(self, None, 0) * input_scale) * (input_scale * alpha * scale)
    return aten.where.self(self > 0, grad * scale, grad * slope)


pointwise(
    library,
    "elu(Tensor self, Scalar alpha=1, Scalar scale=1, Scalar input_scale=1) -> Tensor",
    same(FLOATS),
    numpy=_elu,
    c="self < 0 ? ok::expm1(self * input_scale) * (alpha * scale) : self * scale",
    check=lambda alpha, scale, input_scale, result: _check_factors(
        result, alpha=alpha, scale=scale, input_scale=input_scale
    ),
    out_dtype="exact",
    grad={"self": _elu_gradient},
)

# gelu(x) is x times the chance that a normal variable is below x: x/2 (1 + erf(x / sqrt 2)).
# The approximation has tanh(sqrt(2/pi) (x + 0.044715 x^3)) in place of the erf. As
# (1 + tanh(u)) / 2 is sigmoid(2u), it can be worked out with nothing that cancels.
_ROOT_HALF, _STEEPNESS, _CUBIC = math.sqrt(0.5), math.sqrt(2 / math.pi), 0.044715


def numpy_gelu(x: Array, approximate: str) -> Array:
    if approximate == "tanh":
        return x * sigmoid(2 * _STEEPNESS * (x + _CUBIC * x * x * x))
    exact: Array = x / 2 * (1 + erf(x * _ROOT_HALF))
    return exact


def _gelu_in_c(approximate: str) -> str:
    if approximate == "tanh":
        slope = f"ok::fma(self * self, T({2 * _STEEPNESS * _CUBIC}), T({2 * _STEEPNESS}))"
        return f"self * ok::sigmoid(self * {slope})"
    return "ok::gelu(self)"


def _check_approximation(approximate: str) -> None:
    if approximate not in ("none", "tanh"):
        raise InvalidValueError(f"'approximate' must be 'none' or 'tanh', found {approximate!r}.")


def _gelu_gradient(grad: Tensor, self: Tensor, approximate: str) -> Tensor:
    if approximate == "tanh":
        curve = aten.tanh(_STEEPNESS * (self + _CUBIC * self * self * self))
        slope = (1 - curve * curve) * _STEEPNESS * (1 + 3 * _CUBIC * self * self)
    else:
        curve, slope = aten.erf(self * _ROOT_HALF), _STEEPNESS * aten.exp(self * self / -2)
    return grad * (1 + curve + self * slope) / 2


pointwise(
    library,
    'gelu(Tensor self, *, str approximate="none") -> Tensor',
    same(FLOATS),
    numpy=numpy_gelu,
    c=_gelu_in_c,
    check=_check_approximation,
    out_dtype="exact",
    grad={"self": _gelu_gradient},
)


@composite(library, "glu(Tensor self, int dim=-1) -> Tensor", out_dtype="castable")
def glu(self: Tensor, dim: int) -> Tensor:
    """The first half of an axis, gated by the sigmoid of the second."""
    if self.dtype not in FLOATS:
        raise DTypeError(
            f"'self' must be {dtypes.names(FLOATS)}, found {self.dtype}.\nConvert with .to(dtype)."
        )
    require(self.ndim > 0, "'self' must have an axis to halve, found a 0-dim tensor.")
    axis = wrap_axis(dim, self.ndim)
    length = self.shape[axis]
    require(length % 2 == 0, f"axis {axis} of 'self' must have an even length, found {length}.")
    shape = [*self.shape[:axis], 2, length // 2, *self.shape[axis + 1 :]]
    halves = aten.view(self.to(dtypes.widened(self.dtype)), shape)
    value, gate = (aten.select(halves, axis, half) for half in (0, 1))
    return (value * aten.sigmoid(gate)).to(self.dtype)


def _logit(x: Array, eps: Array | None, *, result: TensorDescriptor) -> Array:
    """A negative `eps` means no clamping. As in PyTorch, 16-bit floats are rounded at each step."""
    if eps is not None and not eps < 0:
        highest = round_step(1 - eps, result.dtype)
        x = np.where(x < eps, eps, np.where(x > highest, highest, x))
    return np.log(round_step(x / round_step(1 - x, result.dtype), result.dtype), dtype=float64)


def _logit_in_c(eps: float | None, result: TensorDescriptor) -> str:
    x = "self"
    if eps is not None and not eps < 0:
        highest = round_step_in_c("1 - eps", result.dtype)
        x = f"(self < eps ? eps : self > {highest} ? {highest} : self)"
    odds = f"{x} / {round_step_in_c(f'1 - {x}', result.dtype)}"
    return f"ok::log({round_step_in_c(odds, result.dtype)})"


def _logit_gradient(grad: Tensor, self: Tensor, eps: float | None) -> Tensor:
    lowest, outside = (0, math.nan) if eps is None or eps < 0 else (eps, 0)
    is_inside = (self >= lowest) & (self <= 1 - lowest)
    return aten.where.self(is_inside, grad / (self * (1 - self)), outside)


pointwise(
    library,
    "logit(Tensor self, float? eps=None) -> Tensor",
    INT_TO_FLOAT,
    numpy=_logit,
    c=_logit_in_c,
    rounded=["eps"],
    grad={"self": _logit_gradient},
)
