"""Trigonometric and hyperbolic functions, their inverses, exponentials, logarithms and erf."""

import functools
import math
from collections.abc import Callable

import numpy as np

from opkit.core.dtypes import Array, float64
from opkit.core.tensor import Tensor
from opkit.kernels import INT_TO_FLOAT, composite, general, pointwise
from opkit.kernels.aten import library
from opkit.kernels.aten.copy.copy import same_shape
from opkit.kernels.patterns.ordering import requested_order
from opkit.kernels.typed import aten


def _function(name: str, numpy: Callable[[Array], Array], gradient: Callable[..., Tensor]) -> None:
    """Define `name` as unary.py defines exp: in float64 with NumPy, and as `ok::name` in C."""
    pointwise(
        library,
        f"{name}(Tensor self) -> Tensor",
        INT_TO_FLOAT,
        numpy=lambda x: numpy(x.astype(float64, copy=False)),
        c=f"ok::{name}(self)",
        grad={"self": gradient},
    )


_function("sin", np.sin, lambda grad, self: grad * aten.cos(self))
_function("cos", np.cos, lambda grad, self: grad * -aten.sin(self))
_function("tan", np.tan, lambda grad, result: grad * (1 + result * result))
_function("asin", np.arcsin, lambda grad, self: grad * aten.rsqrt(1 - self * self))
_function("acos", np.arccos, lambda grad, self: grad * -aten.rsqrt(1 - self * self))
_function("atan", np.arctan, lambda grad, self: grad / (self * self + 1))
_function("sinh", np.sinh, lambda grad, self: grad * aten.cosh(self))
_function("cosh", np.cosh, lambda grad, self: grad * aten.sinh(self))
_function("asinh", np.arcsinh, lambda grad, self: grad * aten.rsqrt(self * self + 1))
_function("acosh", np.arccosh, lambda grad, self: grad * aten.rsqrt(self * self - 1))
_function("atanh", np.arctanh, lambda grad, self: grad / (1 - self * self))
_function("expm1", np.expm1, lambda grad, result: grad * (result + 1))
_function("log1p", np.log1p, lambda grad, self: grad / (self + 1))
_function("log2", np.log2, lambda grad, self: grad / (self * math.log(2)))
_function("log10", np.log10, lambda grad, self: grad / (self * math.log(10)))

_of_floats = functools.partial(composite, library, out_dtype="castable", in_place=True)
_of_floats("exp2(Tensor self) -> Tensor")(lambda self: aten.pow.Tensor_Tensor(2.0, self))
_of_floats("deg2rad(Tensor self) -> Tensor")(lambda self: self * (math.pi / 180))
_of_floats("rad2deg(Tensor self) -> Tensor")(lambda self: self * (180 / math.pi))


def _over_squared_radius(y: Tensor, x: Tensor) -> Tensor:
    """1 / (x^2 + y^2), but 0 at the origin, where the angle has no slope."""
    square = y * y + x * x
    return aten.where.self(square == 0, 0, aten.reciprocal(square))


pointwise(
    library,
    "atan2(Tensor self, Tensor other) -> Tensor",
    INT_TO_FLOAT,
    numpy=lambda y, x: np.arctan2(y, x, dtype=float64),
    c="ok::atan2(self, other)",
    grad={
        "self": lambda grad, self, other: grad * other * _over_squared_radius(self, other),
        "other": lambda grad, self, other: grad * -self * _over_squared_radius(self, other),
    },
)

_ERF_END = 6  # from here on, erf rounds to 1
_ERF_SPACING = 2**-10  # This close to a centre, six terms of its series are accurate to float64.


@functools.cache
def _erf_series() -> list[Array]:
    """The Taylor coefficients of erf about each centre, lowest first."""
    centres = np.arange(0, _ERF_END + _ERF_SPACING, _ERF_SPACING)
    slope = 2 / math.sqrt(math.pi) * np.exp(-centres * centres)
    terms = [np.array([math.erf(centre) for centre in centres]), slope]
    for n in range(4):  # from the differential equation y'' = -2 x y'
        terms.append(-2 * (centres * terms[n + 1] + n / (n + 1) * terms[n]) / (n + 2))
    return terms


def erf(x: Array) -> Array:
    """In float64. NumPy has none, so this sums the series about the nearest centre."""
    size = np.minimum(np.abs(x), _ERF_END, dtype=float64)
    nearest = np.rint(np.fmin(size, _ERF_END) / _ERF_SPACING).astype(np.intp)  # fmin drops NaN
    offset = size - nearest * _ERF_SPACING
    total = np.zeros_like(size)
    for term in reversed(_erf_series()):
        total = total * offset + term.take(nearest)
    return np.copysign(total, x)


_function("erf", erf, lambda grad, self: 2 / math.sqrt(math.pi) * aten.exp(-self * self) * grad)


def erfc(self: Array) -> Array:
    """Not 1 - erf, which has no digits left where the result is tiny."""
    return np.fromiter(map(math.erfc, self.ravel().tolist()), float64, self.size).reshape(
        self.shape
    )


def erfinv(self: Array) -> Array:
    """Winitzki's estimate, which has two digits, and then steps of Halley's method."""
    size = np.abs(self, dtype=float64)
    log = np.log1p(-size) + np.log1p(size)
    middle = 2 / (math.pi * 0.147) + log / 2
    x = np.sqrt(np.maximum(np.sqrt(middle * middle - log / 0.147) - middle, 0))
    for _ in range(3):
        miss = np.where(size < 0.5, erf(x) - size, 1 - size - erfc(np.asarray(x)))
        step = miss * math.sqrt(math.pi) / 2 * np.exp(x * x)
        x = x - step / (1 + x * step)
    found: Array = np.copysign(np.where(size == 1, np.inf, x), self.astype(float64))
    return found


# The prelude has neither, so they have only NumPy kernels.
for _kernel, _gradient in (
    (erfc, lambda grad, self: -2 / math.sqrt(math.pi) * aten.exp(-self * self) * grad),
    (erfinv, lambda grad, self: math.sqrt(math.pi) / 2 * aten.exp(aten.erfinv(self) ** 2) * grad),
):
    general(
        library,
        f"{_kernel.__name__}(Tensor self) -> Tensor",
        INT_TO_FLOAT,
        same_shape,
        order=lambda self: requested_order(self, "preserve"),
        out_dtype="castable",
        in_place=True,
        grad={"self": _gradient},
    )(_kernel)
