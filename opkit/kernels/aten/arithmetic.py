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
from opkit.kernels.patterns.numbers import require_fits
from opkit.kernels.patterns.outputs import OutDtype

_PROMOTE_NUMBERS = DtypeRule(NUMBERS)
# PyTorch generates Scalar_out for the four basic operations, and what it generates never casts.
_BASIC: dict[str, Any] = {"out": "out", "scalar_out": "exact"}


def binary(
    name: str,
    dtype: DtypeRule,
    numpy: Callable[..., Any],
    c: str | None = None,
    *,
    out: str = "Tensor_out",
    scalar_out: OutDtype = "castable",
    has_alpha: bool = False,
    **options: Any,
) -> None:
    """Define `name.Tensor` and `name.Scalar`, which differ only in their schemas."""
    keyword, plain = (", *, Scalar alpha=1", ", Scalar alpha=1") if has_alpha else ("", "")
    schema = f"{name}.Tensor(Tensor self, Tensor other{keyword}) -> Tensor"
    pointwise(library, schema, dtype, numpy, c, out=out, **options)
    schema = f"{name}.Scalar(Tensor self, Scalar other{plain}) -> Tensor"
    pointwise(library, schema, dtype, numpy, c, out="Scalar_out", out_dtype=scalar_out, **options)


def _check_alpha(alpha: Any, result: TensorDescriptor) -> None:
    if isinstance(alpha, float) and result.dtype not in FLOATS:
        raise DTypeError(
            f"'alpha' must be an int when the result is {result.dtype}, found a float."
        )
    if isinstance(alpha, bool) and result.dtype != bool_:
        raise DTypeError(
            f"'alpha' must be a number when the result is {result.dtype}, found a bool."
        )
    require_fits(alpha, result.dtype, "alpha")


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
    **_BASIC,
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
    **_BASIC,
    has_alpha=True,
    check=_check_subtraction,
    grad={"self": lambda grad: grad, "other": lambda grad, alpha: grad * -alpha},
)
binary(
    "mul",
    PROMOTE,
    numpy=np.multiply,
    c="self * other",
    **_BASIC,
    wide_numbers=True,
    grad={"self": lambda grad, other: grad * other, "other": lambda grad, self: grad * self},
)

_QUOTIENT: Gradients = {
    "self": lambda grad, other: grad / other,
    "other": lambda grad, self, other: -grad * (self / other / other),
}
binary("div", INT_TO_FLOAT, np.divide, "self / other", **_BASIC, wide_numbers=True, grad=_QUOTIENT)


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


def flat_gradient(grad: Tensor) -> Any:
    """Zeros. `0 * grad` would be NaN where `grad` is infinite."""
    return aten.zeros(grad.shape, dtype=grad.dtype, device=grad.device)


_ROUNDED_QUOTIENT: Gradients = {
    "self": lambda grad, other, rounding_mode: (
        flat_gradient(grad) if rounding_mode else grad / other
    ),
    "other": lambda grad, self, other, rounding_mode: (
        flat_gradient(grad) if rounding_mode else _QUOTIENT["other"](grad, self, other)
    ),
}
for _kind, _out in (("Tensor", "out_mode"), ("Scalar", "Scalar_mode_out")):
    pointwise(
        library,
        f"div.{_kind}_mode(Tensor self, {_kind} other, *, str? rounding_mode) -> Tensor",
        _rounding_rule,
        numpy=_divide,
        out=_out,
        out_dtype="castable" if _kind == "Tensor" else "exact",
        wide_numbers=True,
        grad=_ROUNDED_QUOTIENT,
    )


def _remainder(a: Array, b: Array) -> Any:
    rest = np.fmod(a, _checked_divisor(b))  # NumPy's % would give a zero the sign of b
    return np.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


binary(
    "remainder",
    _PROMOTE_NUMBERS,
    numpy=_remainder,
    grad={"self": lambda grad: grad, "other": lambda grad, self, other: -grad * (self // other)},
)
