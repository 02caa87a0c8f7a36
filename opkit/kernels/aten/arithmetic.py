"""Pointwise arithmetic of two operands. Each has a Tensor overload and a Scalar one."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opkit.core.descriptor import TensorDescriptor
from opkit.core.dtypes import FLOATS, NUMBERS, Array, bool_
from opkit.core.errors import DTypeError, InvalidValueError, ZeroDivisorError
from opkit.core.tensor import Tensor
from opkit.kernels import INT_TO_FLOAT, PROMOTE, DtypeRule, pointwise
from opkit.kernels.aten import aten, library
from opkit.kernels.patterns.definition import Gradients

_PROMOTE_NUMBERS = DtypeRule(NUMBERS)


def binary(
    name: str,
    dtype: DtypeRule,
    numpy: Callable[..., Any],
    c: str | None = None,
    *,
    out: str = "Tensor_out",
    has_alpha: bool = False,
    **options: Any,
) -> None:
    """Define `name.Tensor` and `name.Scalar`, which differ only in their schemas."""
    keyword, plain = (", *, Scalar alpha=1", ", Scalar alpha=1") if has_alpha else ("", "")
    for schema, out_name in (
        (f"{name}.Tensor(Tensor self, Tensor other{keyword}) -> Tensor", out),
        (f"{name}.Scalar(Tensor self, Scalar other{plain}) -> Tensor", "Scalar_out"),
    ):
        pointwise(library, schema, dtype, numpy, c, out=out_name, **options)


def _check_alpha(alpha: Any, result: TensorDescriptor) -> None:
    if isinstance(alpha, float) and result.dtype not in FLOATS:
        raise DTypeError(
            f"'alpha' must be an int when the result is {result.dtype}, found a float."
        )
    if isinstance(alpha, bool) and result.dtype != bool_:
        raise DTypeError(
            f"'alpha' must be a number when the result is {result.dtype}, found a bool."
        )


def _check_subtraction(self: Any, other: Any, alpha: Any, result: TensorDescriptor) -> None:
    for name, operand in (("self", self), ("other", other)):
        if isinstance(operand, bool) or getattr(operand, "dtype", None) == bool_:
            raise DTypeError(f"'{name}' must be a number, found bool.\nFor masks, use ~ or ^.")
    _check_alpha(alpha, result)


binary(
    "add",
    PROMOTE,
    numpy=lambda a, b, alpha: a + b if alpha == 1 else a + alpha * b,
    c="self + alpha * other",
    out="out",
    has_alpha=True,
    check=_check_alpha,
    grad={
        "self": lambda grad: grad,
        "other": lambda grad, alpha: grad if alpha == 1 else grad * alpha,
    },
)
binary(
    "sub",
    PROMOTE,
    numpy=lambda a, b, alpha: a - b if alpha == 1 else a - alpha * b,
    c="self - alpha * other",
    out="out",
    has_alpha=True,
    check=_check_subtraction,
    grad={"self": lambda grad: grad, "other": lambda grad, alpha: grad * -alpha},
)
binary(
    "mul",
    PROMOTE,
    numpy=np.multiply,
    c="self * other",
    out="out",
    grad={"self": lambda grad, other: grad * other, "other": lambda grad, self: grad * self},
)

_QUOTIENT: Gradients = {
    "self": lambda grad, other: grad / other,
    "other": lambda grad, self, other: -grad * (self / other / other),
}
binary("div", INT_TO_FLOAT, numpy=np.divide, c="self / other", out="out", grad=_QUOTIENT)


def _checked_divisor(b: Array) -> Array:
    if b.dtype not in FLOATS and not b.all():
        raise ZeroDivisorError("'other' holds a 0, and integers cannot be divided by 0.")
    return b


def _divide(a: Array, b: Array, rounding_mode: str | None) -> Any:
    if rounding_mode is None:
        return a / b
    if rounding_mode == "floor":
        return a // _checked_divisor(b)
    if a.dtype in FLOATS:
        return np.trunc(a / b)
    return (a - np.fmod(a, _checked_divisor(b))) // b


def _rounding_rule(rounding_mode: str | None) -> DtypeRule:
    if rounding_mode not in (None, "trunc", "floor"):
        raise InvalidValueError(
            f"'rounding_mode' must be None, 'trunc' or 'floor', found {rounding_mode!r}."
        )
    return INT_TO_FLOAT if rounding_mode is None else _PROMOTE_NUMBERS


_ROUNDED_QUOTIENT: Gradients = {
    "self": lambda grad, other, rounding_mode: 0 * grad if rounding_mode else grad / other,
    "other": lambda grad, self, other, rounding_mode: (
        0 * grad if rounding_mode else _QUOTIENT["other"](grad, self, other)
    ),
}
for _kind, _out in (("Tensor", "out_mode"), ("Scalar", "Scalar_mode_out")):
    pointwise(
        library,
        f"div.{_kind}_mode(Tensor self, {_kind} other, *, str? rounding_mode) -> Tensor",
        _rounding_rule,
        numpy=_divide,
        out=_out,
        grad=_ROUNDED_QUOTIENT,
    )

binary(
    "remainder",
    _PROMOTE_NUMBERS,
    numpy=lambda a, b: a % _checked_divisor(b),
    grad={"self": lambda grad: grad, "other": lambda grad, self, other: -grad * (self // other)},
)


def _power(base: Array, exponent: Array) -> Any:
    if base.dtype in FLOATS:
        return base**exponent
    # NumPy refuses negative exponents. The true value truncates to 0 unless the base is 1 or -1.
    inverse = np.where(np.abs(base) == 1, base ** (exponent & 1), 0)
    return np.where(exponent < 0, inverse, base ** np.maximum(exponent, 0))


def _power_by_number(base: Array, exponent: Array) -> Any:
    if base.dtype not in FLOATS and exponent < 0:
        raise InvalidValueError("integers cannot be raised to a negative 'exponent'; use floats.")
    return base ** exponent[()]


def _base_gradient(grad: Tensor, self: Tensor, exponent: Any) -> Any:
    slope = grad * exponent * self ** (exponent - 1)
    if isinstance(exponent, Tensor):
        return aten.where.self(exponent == 0, 0, slope)
    return slope if exponent != 0 else 0 * grad


def _exponent_gradient(grad: Tensor, self: Any, exponent: Tensor, result: Tensor) -> Any:
    base = self if isinstance(self, Tensor) else aten.full([], self, dtype=result.dtype)
    return aten.where.self((exponent >= 0) & (base == 0), 0, grad * result * aten.log(base))


_POWER: Gradients = {"self": _base_gradient, "exponent": _exponent_gradient}
for _name, _arguments, _numpy, _in_place in (
    ("Tensor_Tensor", "Tensor self, Tensor exponent", _power, "Tensor"),
    ("Tensor_Scalar", "Tensor self, Scalar exponent", _power_by_number, "Scalar"),
    ("Scalar", "Scalar self, Tensor exponent", _power, ""),
):
    pointwise(
        library,
        f"pow.{_name}({_arguments}) -> Tensor",
        _PROMOTE_NUMBERS,
        numpy=_numpy,
        out=f"{_name}_out",
        in_place=_in_place,
        grad=_POWER,
    )
