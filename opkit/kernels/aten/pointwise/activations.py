"""Activation functions, and `logit`. relu, sigmoid and tanh are in unary.py."""

import math

import numpy as np

from opkit.core import dtypes
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dtypes import FLOATS, NUMBERS, Array, float64
from opkit.core.errors import InvalidValueError
from opkit.core.tensor import Tensor
from opkit.kernels import INT_TO_FLOAT, composite, known, pointwise, require, same, wrap_axis
from opkit.kernels.aten import Scalar, function_only, library
from opkit.kernels.aten.pointwise.transcendental import erf
from opkit.kernels.aten.pointwise.unary import sigmoid
from opkit.kernels.numbers import require_fits, round_step, round_step_in_c
from opkit.kernels.patterns.dtype_rules import require_dtype
from opkit.kernels.patterns.gradients import as_stored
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

# The constants at which a standard normal input gives a mean of 0 and a variance of 1.
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805

pointwise(
    library,
    "selu(Tensor self) -> Tensor",
    same(FLOATS),
    numpy=lambda x: np.where(x < 0, np.expm1(x) * (_SELU_ALPHA * _SELU_SCALE), x * _SELU_SCALE),
    c=f"self < 0 ? ok::expm1(self) * T({_SELU_ALPHA * _SELU_SCALE}) : self * T({_SELU_SCALE})",
    out=None,
    grad={"self": lambda grad, self: _elu_gradient(grad, self, _SELU_ALPHA, _SELU_SCALE, 1)},
)


def _check_celu(alpha: Scalar, result: TensorDescriptor) -> None:
    if known(alpha == 0):
        raise InvalidValueError("'alpha' must not be 0, since the input is divided by it.")
    _check_factors(result, alpha=alpha)


pointwise(
    library,
    "celu(Tensor self, Scalar alpha=1.) -> Tensor",
    same(FLOATS),
    numpy=lambda x, alpha: np.where(x < 0, np.expm1(x / alpha) * alpha, x),
    c="self < 0 ? ok::expm1(self / alpha) * alpha : self",
    check=_check_celu,
    out_dtype="exact",
    grad={"self": lambda grad, self, alpha: _elu_gradient(grad, self, alpha, 1, 1 / alpha)},
)
pointwise(
    library,
    "_prelu_kernel(Tensor self, Tensor weight) -> Tensor",
    same(FLOATS),
    numpy=lambda x, weight: np.where(x > 0, x, x * weight),
    c="self > 0 ? self : self * weight",
    out=None,
    in_place=False,
    grad={
        "self": lambda grad, self, weight: aten.where.self(self > 0, grad, grad * weight),
        "weight": lambda grad, self: aten.where.self(self > 0, 0, grad * self),
    },
)


@composite(library, "prelu(Tensor self, Tensor weight) -> Tensor", out=None)
def prelu(self: Tensor, weight: Tensor) -> Tensor:
    """`leaky_relu` with a learned slope: one for all elements, or one for each channel."""
    require_dtype(FLOATS, self=self, weight=weight)
    require(weight.ndim <= 1, f"'weight' may have one axis at most, found shape {weight.shape}.")
    count, channels = weight.descriptor.numel, self.shape[1] if self.ndim > 1 else 1
    require(
        (count == 1) | (count == channels),
        f"'weight' must hold 1 slope, or one for each of the {channels} channels of 'self' "
        f"{self.shape}; found {count}.",
    )
    shape = [count if axis == 1 else 1 for axis in range(self.ndim)]
    return aten._prelu_kernel(self, aten.reshape(weight, shape))


def _silu_gradient(grad: Tensor, self: Tensor) -> Tensor:
    return grad * aten.sigmoid(self) * (1 + self * aten.sigmoid(-self))


pointwise(
    library,
    "silu(Tensor self) -> Tensor",
    same(FLOATS),
    numpy=lambda x: x * sigmoid(x),
    c="self * ok::sigmoid(self)",
    out_dtype="exact",
    grad={"self": _silu_gradient},
)


def _softplus(x: Array, beta: Array, threshold: Array) -> Array:
    return np.where(x * beta > threshold, x, np.logaddexp(x * beta, 0, dtype=float64) / beta)


pointwise(
    library,
    "softplus(Tensor self, Scalar beta=1, Scalar threshold=20) -> Tensor",
    same(FLOATS),
    numpy=_softplus,
    # log(1 + exp(y)) is max(y, 0) + log(1 + exp(-|y|)), in which exp cannot overflow.
    c="self * beta > threshold ? self"
    " : (ok::maximum(self * beta, T(0)) + ok::log1p(ok::exp(-ok::abs(self * beta)))) / beta",
    check=lambda beta, threshold, result: _check_factors(result, beta=beta, threshold=threshold),
    out_dtype="exact",
    in_place=False,
    grad={
        "self": lambda grad, self, beta, threshold: aten.where.self(
            self * beta > threshold, grad, grad * aten.sigmoid(self * beta)
        )
    },
)
pointwise(
    library,
    "log_sigmoid(Tensor self) -> Tensor",
    same(FLOATS),
    numpy=lambda x: np.minimum(x, 0) - np.log1p(np.exp(-np.abs(x), dtype=float64)),
    c="ok::minimum(self, T(0)) - ok::log1p(ok::exp(-ok::abs(self)))",
    out_dtype="exact",
    in_place=False,
    grad={"self": lambda grad, self: grad * aten.sigmoid(-self)},
)


def _mish_gradient(grad: Tensor, self: Tensor) -> Tensor:
    gate = aten.tanh(aten.softplus(self))
    return grad * (gate + self * aten.sigmoid(self) * (1 - gate * gate))


pointwise(
    library,
    "mish(Tensor self) -> Tensor",
    same(FLOATS),
    numpy=lambda x: x * np.tanh(np.log1p(np.exp(x, dtype=float64))),
    c="self * ok::tanh(ok::log1p(ok::exp(self)))",
    out_dtype="exact",
    grad={"self": _mish_gradient},
)

# The "hard" activations are made of straight pieces, which are cheap on a processor with no exp.
pointwise(
    library,
    "relu6(Tensor self) -> Tensor",
    same(NUMBERS),
    numpy=lambda x: np.where(x < 0, 0, np.where(x > 6, 6, x)),
    c="ok::minimum(ok::maximum(self, T(0)), T(6))",
    out=None,
    grad=as_stored(self=lambda grad, self: aten.where.self((self <= 0) | (self >= 6), 0, grad)),
)
pointwise(
    library,
    "hardsigmoid(Tensor self) -> Tensor",
    same(FLOATS),
    numpy=lambda x: np.clip(x + 3, 0, 6) / 6,
    c="ok::minimum(ok::maximum(self + 3, T(0)), T(6)) / 6",
    out_dtype="exact",
    # PyTorch's slope is the float32 nearest to 1/6, in float64 too.
    grad={"self": lambda grad, self: aten.where.self(abs(self) < 3, grad * np.float32(1 / 6), 0)},
)


def _hardswish_gradient(grad: Tensor, self: Tensor) -> Tensor:
    return aten.where.self(self <= -3, 0, aten.where.self(self < 3, grad * (self / 3 + 0.5), grad))


pointwise(
    library,
    "hardswish(Tensor self) -> Tensor",
    same(FLOATS),
    numpy=lambda x: x * (np.clip(x + 3, 0, 6) / 6),
    c="self * (ok::minimum(ok::maximum(self + 3, T(0)), T(6)) / 6)",
    out_dtype="exact",
    grad={"self": _hardswish_gradient},
)


def _check_threshold(threshold: Scalar, value: Scalar, result: TensorDescriptor) -> None:
    require_fits(threshold, dtypes.widened(result.dtype), "threshold")
    require_fits(value, result.dtype, "value")


pointwise(
    library,
    "threshold(Tensor self, Scalar threshold, Scalar value) -> Tensor",
    same(NUMBERS, operands=("self",)),
    numpy=lambda x, threshold, value: np.where(x <= threshold, value, x),
    c="self <= threshold ? value : self",
    check=_check_threshold,
    grad={"self": lambda grad, self, threshold: aten.where.self(self <= threshold, 0, grad)},
)


def _shrink_gradient(grad: Tensor, self: Tensor, lambd: Scalar) -> Tensor:
    return aten.where.self(abs(self) <= lambd, 0, grad)


def _check_softshrink(lambd: Scalar, result: TensorDescriptor) -> None:
    if known(lambd < 0) or known(lambd != lambd) or lambd == math.inf:
        raise InvalidValueError(f"'lambd' must be finite, and 0 or more; found {lambd}.")
    require_fits(lambd, result.dtype, "lambd")


pointwise(
    library,
    "hardshrink(Tensor self, Scalar lambd=0.5) -> Tensor",
    same(FLOATS),
    numpy=lambda x, lambd: np.where(np.abs(x) <= lambd, 0, x),
    c="ok::abs(self) <= lambd ? T(0) : self",
    check=lambda lambd, result: require_fits(lambd, result.dtype, "lambd"),
    rounded=["lambd"],
    out_dtype="exact",
    in_place=False,
    grad=as_stored(self=_shrink_gradient),
)
pointwise(
    library,
    "softshrink(Tensor self, Scalar lambd=0.5) -> Tensor",
    same(FLOATS),
    numpy=lambda x, lambd: np.where(np.abs(x) <= lambd, x * 0, x - np.copysign(lambd, x)),
    c="ok::abs(self) <= lambd ? self * 0 : self - ok::copysign(lambd, self)",
    check=_check_softshrink,
    out_dtype="exact",
    in_place=False,
    grad={"self": _shrink_gradient},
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
    require_dtype(FLOATS, self=self)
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


function_only(
    "celu celu_ elu elu_ gelu gelu_ glu hardsigmoid hardsigmoid_ hardswish hardswish_"
    " leaky_relu leaky_relu_ log_sigmoid mish mish_ relu6 relu6_ selu selu_ silu silu_ softplus"
    " softshrink threshold threshold_"
)
