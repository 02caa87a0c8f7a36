"""Elementary functions. ONNX lacks some, and ONNX Runtime has others for float32 alone."""

import functools
import math
from collections.abc import Callable

import numpy as np

from opkit.core.dtypes import float32, float64
from opkit.core.tensor import Tensor
from opkit.graph.export.builder import builder
from opkit.graph.export.table import formula, translates
from opkit.graph.export.terms import Term, node, term, where

exp, log, sqrt, sin, cos, tanh, sigmoid, is_nan, is_inf = (
    functools.partial(node, op_type)
    for op_type in ("Exp", "Log", "Sqrt", "Sin", "Cos", "Tanh", "Sigmoid", "IsNaN", "IsInf")
)
for _name in ("Exp", "Log", "Sqrt", "Sin", "Cos", "Tanh", "Sigmoid", "Reciprocal"):
    formula(_name.lower())(functools.partial(node, _name))
formula("rsqrt")(lambda x: node("Reciprocal", sqrt(x)))
formula("log2")(lambda x: log(x) / math.log(2))
formula("log10")(lambda x: log(x) / math.log(10))


def has_sign_bit(x: Term) -> Term:
    return (x < 0) | (1 / x < 0)


@formula("copysign")
def copysign(x: Term, other: Term) -> Term:
    return abs(x) * (1 - 2 * has_sign_bit(other).to(x.dtype))


@formula("log1p")
def log1p(x: Term) -> Term:
    """The factor undoes the rounding of 1 + x."""
    u = 1 + x
    return where(u.equals(1) | u.equals(math.inf), x, log(u) * (x / (u - 1)))


@formula("expm1")
def expm1(x: Term) -> Term:
    """The factor undoes the rounding of exp(x)."""
    u = exp(x)
    return where(u.equals(1), x, where(abs(x) < 1, (u - 1) * (x / log(u)), u - 1))


def _in_float64(op_type: str, exact: Callable[[Term], Term]) -> Callable[..., Term]:
    """ONNX's operator for float32, and `exact` for float64."""
    return formula(op_type.lower())(lambda x: exact(x) if x.dtype == float64 else node(op_type, x))


def _atan(x: Term) -> Term:
    """One step of Newton's method on the float32 result triples its digits."""
    y = node("Atan", x.to(float32)).to(float64)
    x = node("Clip", x, -1e300, 1e300)
    return y + (x * cos(y) - sin(y)) / (cos(y) + x * sin(y))


def _series(x: Term, coefficients: list[float]) -> Term:
    """The sum of `coefficients[n] * x**n`, whose terms lie along one more axis."""
    orders = Term(builder().literal(np.arange(len(coefficients), dtype=float64)), float64)
    factors = Term(builder().literal(np.array(coefficients)), float64)
    return node("MatMul", node("Pow", node("Unsqueeze", x, [-1]), orders), factors)


def _erf(x: Term) -> Term:
    """A series of positive terms, so nothing cancels. From 6 on, erf rounds to 1."""
    x = node("Clip", x, -6, 6)
    coefficients = [1 / math.prod(range(1, 2 * n + 2, 2)) for n in range(120)]
    found = 2 / math.sqrt(math.pi) * x * exp(-x * x) * _series(2 * x * x, coefficients)
    return where(abs(x).equals(6), x / 6, node("Clip", found, -1, 1))


def _log_of_sum(x: Term, near: Term) -> Term:
    """For asinh and acosh. Where x*x would overflow, both are log(2x)."""
    return where(x > 1e150, log(x) + math.log(2), log1p(near))


def _half_exp(x: Term) -> Term:
    root = exp(abs(x) / 2)
    return root / 2 * root


atan = _in_float64("Atan", _atan)
erf = _in_float64("Erf", _erf)
_in_float64("Tan", lambda x: sin(x) / cos(x))
_in_float64("Asin", lambda x: _atan(x / sqrt((1 - x) * (1 + x))))
_in_float64("Acos", lambda x: 2 * _atan(sqrt((1 - x) / (1 + x))))
_in_float64("Cosh", lambda x: _half_exp(x) + exp(-abs(x)) / 2)
_in_float64("Sinh", lambda x: tanh(x) * (_half_exp(x) + exp(-abs(x)) / 2))
_in_float64("Atanh", lambda x: (log1p(x) - log1p(-x)) / 2)
_in_float64("Acosh", lambda x: _log_of_sum(x, x - 1 + sqrt(x - 1) * sqrt(x + 1)))
_in_float64(
    "Asinh", lambda x: copysign(_log_of_sum(abs(x), abs(x) + x * x / (1 + sqrt(1 + x * x))), x)
)


@formula("atan2")
def atan2(y: Term, x: Term) -> Term:
    ratio = where(y.equals(0) & ~is_nan(x), 0, where(is_inf(x) & is_inf(y), 1, abs(y / x)))
    return copysign(where(has_sign_bit(x), math.pi - atan(ratio), atan(ratio)), y)


def _erfc(x: Term) -> Term:
    """In float64. From 2 on, 1 - erf loses its digits, and a continued fraction takes over."""
    fraction = x
    for n in range(40, 0, -1):
        fraction = x + n / 2 / fraction
    return where(x < 2, 1 - erf(x), exp(-x * x) / fraction / math.sqrt(math.pi))


translates("erfc")(lambda x: _erfc(term(x, float64)))


@translates("erfinv")
def erfinv(x: Tensor) -> Term:
    """The steps of the kernel: Winitzki's estimate, and then Halley's method."""
    size = abs(term(x, float64))
    logarithm = log1p(-size) + log1p(size)
    middle = 2 / (math.pi * 0.147) + logarithm / 2
    y = sqrt(node("Max", sqrt(middle * middle - logarithm / 0.147) - middle, 0))
    for _ in range(3):
        miss = where(size < 0.5, erf(y) - size, 1 - size - _erfc(y))
        step = miss * (math.sqrt(math.pi) / 2) * exp(y * y)
        y = y - step / (1 + y * step)
    return copysign(where(size.equals(1), math.inf, y), term(x, float64))


@formula("hypot")
def hypot(a: Term, b: Term) -> Term:
    long, short = node("Max", abs(a), abs(b)), node("Min", abs(a), abs(b))
    ratio = where(long.equals(0), 0, short / long)
    return where(is_inf(a) | is_inf(b), math.inf, long * sqrt(1 + ratio * ratio))


@formula("logaddexp")
def logaddexp(a: Term, b: Term) -> Term:
    return node("Max", a, b) + log1p(exp(where(a.equals(b), 0, -abs(a - b))))


formula("xlogy")(lambda x, y: where(x.equals(0) & ~is_nan(y), 0, x * log(y)))


@formula("logit")
def logit(x: Term, eps: Term | None) -> Term:
    if eps is not None and not (eps.number or 0) < 0:
        x = where(x < eps, eps, where(x > 1 - eps, 1 - eps, x))
    return log(x / (1 - x))
