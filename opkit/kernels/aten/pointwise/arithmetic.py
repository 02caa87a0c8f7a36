"""Arithmetic on two operands: add, sub, mul, div and its rounding modes, remainders, and pow.

Most operators here have one overload for a tensor as the second operand, and one for a number.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from opkit.core.descriptor import TensorDescriptor
from opkit.core.dtypes import FLOATS, NUMBERS, Array, bool_, float32, float64
from opkit.core.errors import DTypeError, InvalidValueError
from opkit.core.tensor import Tensor
from opkit.kernels import INT_TO_FLOAT, PROMOTE, DtypeRule, composite, known, pointwise
from opkit.kernels.aten import Scalar, function_only, library
from opkit.kernels.numbers import require_fits, round_step, round_step_in_c
from opkit.kernels.patterns.definition import Gradients
from opkit.kernels.patterns.gradients import wide
from opkit.kernels.patterns.outputs import OutDtype
from opkit.kernels.typed import aten

# PyTorch generates the Scalar_out overloads of add, sub, mul and div, and a generated overload
# never casts its result.
_BASIC: dict[str, Any] = {"out": "out", "scalar_out": "exact"}


def binary(
    name: str,
    dtype: DtypeRule,
    numpy: Callable[..., Array],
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


def _check_alpha(alpha: Scalar, result: TensorDescriptor) -> None:
    if isinstance(alpha, float) and result.dtype not in FLOATS:
        raise DTypeError(
            f"'alpha' must be an int when the result is {result.dtype}, found a float."
        )
    if isinstance(alpha, bool) and result.dtype != bool_:
        raise DTypeError(
            f"'alpha' must be a number when the result is {result.dtype}, found a bool."
        )
    require_fits(alpha, result.dtype, "alpha")


def _check_subtraction(
    self: TensorDescriptor | Scalar,
    other: TensorDescriptor | Scalar,
    alpha: Scalar,
    result: TensorDescriptor,
) -> None:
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
    rounded=["alpha"],
    check=_check_alpha,
    grad={
        "self": lambda grad: grad,
        "other": lambda grad, alpha: grad if alpha == 1 else wide(grad) * alpha,
    },
)
binary(
    "sub",
    PROMOTE,
    numpy=lambda a, b, alpha: a - b if alpha == 1 else a - alpha * b,
    c="self - alpha * other",
    **_BASIC,
    has_alpha=True,
    rounded=["alpha"],
    check=_check_subtraction,
    grad={
        "self": lambda grad: grad,
        "other": lambda grad, alpha: (grad if alpha == 1 else wide(grad)) * -alpha,
    },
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

pointwise(
    library,
    "rsub.Scalar(Tensor self, Scalar other, Scalar alpha=1) -> Tensor",
    PROMOTE,
    numpy=lambda a, b, alpha: b - alpha * a,
    c="other - alpha * self",
    rounded=["alpha"],
    check=_check_subtraction,
    out="Scalar_out",
    out_dtype="exact",
    in_place=False,
    grad={"self": lambda grad, alpha: grad * -alpha},
)


@composite(
    library, "rsub.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor", out="Tensor_out"
)
def rsub(self: Tensor, other: Tensor, alpha: Scalar) -> Tensor:
    return aten.sub(other, self, alpha=alpha)


_QUOTIENT: Gradients = {
    "self": lambda grad, other: grad / other,
    "other": lambda grad, self, other: -grad * (self / other / other),
}
binary("div", INT_TO_FLOAT, np.divide, "self / other", **_BASIC, wide_numbers=True, grad=_QUOTIENT)


def flat_gradient(grad: Tensor) -> Tensor:
    """The zero gradient of a step function. `0 * grad` would be NaN where `grad` is infinite."""
    return aten.zeros(grad.shape, dtype=grad.dtype, device=grad.device)


_PROMOTE_NUMBERS = DtypeRule(NUMBERS)


def _rounding_rule(rounding_mode: str | None) -> DtypeRule:
    if rounding_mode not in (None, "trunc", "floor"):
        raise InvalidValueError(
            f"'rounding_mode' must be None, 'trunc' or 'floor', found {rounding_mode!r}."
        )
    return INT_TO_FLOAT if rounding_mode is None else _PROMOTE_NUMBERS


def _divide(a: Array, b: Array, rounding_mode: str | None, *, result: TensorDescriptor) -> Array:
    if rounding_mode is None:
        return a / b
    if rounding_mode == "floor":
        return a // b
    if a.dtype not in FLOATS:
        truncated: Array = (a - np.fmod(a, b)) // b
        return truncated
    # PyTorch rounds a 16-bit quotient first, so 253 / 1.5 gives 169, unless `b` is one value.
    return np.trunc(a / b if b.size == 1 else round_step(a / b, result.dtype))


def _divide_in_c(
    other: TensorDescriptor | Scalar, rounding_mode: str | None, result: TensorDescriptor
) -> str:
    if rounding_mode is None:
        return "self / other"
    if rounding_mode == "floor":
        return "ok::floor_divide(self, other)"
    is_single = not isinstance(other, TensorDescriptor) or known(other.numel == 1)
    if result.dtype not in FLOATS or is_single:
        return "ok::trunc_divide(self, other)"
    return f"ok::trunc({round_step_in_c('self / other', result.dtype)})"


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
        c=_divide_in_c,
        divisor="other",
        out=_out,
        out_dtype="castable" if _kind == "Tensor" else "exact",
        wide_numbers=True,
        grad=_ROUNDED_QUOTIENT,
    )
pointwise(
    library,
    "floor_divide(Tensor self, Tensor other) -> Tensor",
    _PROMOTE_NUMBERS,
    numpy=np.floor_divide,
    c="ok::floor_divide(self, other)",
    divisor="other",
    in_place="Tensor",
    wide_numbers=True,
)


def _remainder(a: Array, b: Array) -> Array:
    rest = np.fmod(a, b)  # NumPy's % would give a zero the sign of b
    return np.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


# `remainder` has the sign of the divisor, as in Python. `fmod` has the dividend's, as in C.
binary(
    "remainder",
    _PROMOTE_NUMBERS,
    numpy=_remainder,
    c="ok::remainder(self, other)",
    divisor="other",
    grad={"self": lambda grad: grad, "other": lambda grad, self, other: -grad * (self // other)},
)
binary(
    "fmod",
    _PROMOTE_NUMBERS,
    numpy=np.fmod,
    c="ok::fmod(self, other)",
    divisor="other",
    grad={
        "self": lambda grad: grad,
        "other": lambda grad, self, other: -grad * aten.div(self, other, rounding_mode="trunc"),
    },
)


def _power(base: Array, exponent: Array) -> Array:
    if base.dtype in FLOATS:
        return base**exponent
    # NumPy refuses negative exponents. The true value truncates to 0 unless the base is 1 or -1.
    inverse = np.where(np.abs(base) == 1, base ** (exponent & 1), 0)
    return np.where(exponent < 0, inverse, base ** np.maximum(exponent, 0))


# PyTorch's shortcuts, in NumPy and in C. A root, unlike a power, is NaN at -inf.
_SHORTCUTS: dict[float, tuple[Callable[[Array], Array], str]] = {
    2: (lambda x: x * x, "self * self"),
    3: (lambda x: x * x * x, "self * self * self"),
    -1: (lambda x: 1 / x, "1 / self"),
    -2: (lambda x: 1 / (x * x), "1 / (self * self)"),
    0.5: (np.sqrt, "ok::sqrt(self)"),
    -0.5: (lambda x: 1 / np.sqrt(x), "1 / ok::sqrt(self)"),
}
_IN_C = "ok::pow(self, exponent)"


def _power_by_number(base: Array, exponent: Array) -> Array:
    shortcut = _SHORTCUTS.get(exponent.item())
    return shortcut[0](base) if shortcut else base ** exponent[()]


def _power_by_number_in_c(exponent: Scalar) -> str:
    if isinstance(exponent, int | float) and exponent in _SHORTCUTS:
        return _SHORTCUTS[exponent][1]
    return _IN_C


def _check_exponent(exponent: Scalar, result: TensorDescriptor) -> None:
    if result.dtype not in FLOATS and known(exponent < 0):
        raise InvalidValueError("integers cannot be raised to a negative 'exponent'; use floats.")
    # PyTorch keeps the exponent of a float32 tensor in 64 bits.
    require_fits(exponent, float64 if result.dtype == float32 else result.dtype, "exponent")


def _base_gradient(grad: Tensor, self: Tensor, exponent: Tensor | float) -> Tensor:
    if not isinstance(exponent, Tensor) and exponent == 0:
        return flat_gradient(grad)
    slope = grad * (exponent * self ** (exponent - 1))
    return aten.where.self(exponent == 0, 0, slope) if isinstance(exponent, Tensor) else slope


def _exponent_gradient(
    grad: Tensor, self: Tensor | Scalar, exponent: Tensor, result: Tensor
) -> Tensor:
    base = self if isinstance(self, Tensor) else aten.full([], self, dtype=result.dtype)
    return grad * aten.where.self((exponent >= 0) & (base == 0), 0, result * aten.log(base))


_POWER: Gradients = {"self": _base_gradient, "exponent": _exponent_gradient}
# The overloads for numbers come first, so that `x ** 2` and `2 ** x` resolve to them.
pointwise(
    library,
    "pow.Tensor_Scalar(Tensor self, Scalar exponent) -> Tensor",
    PROMOTE,
    numpy=_power_by_number,
    c=_power_by_number_in_c,
    check=_check_exponent,
    out="Tensor_Scalar_out",
    in_place="Scalar",
    grad=_POWER,
)
pointwise(
    library,
    "pow.Scalar(Scalar self, Tensor exponent) -> Tensor",
    DtypeRule(NUMBERS),
    numpy=_power,
    c=_IN_C,
    out="Scalar_out",
    keeps_order=False,
    grad=_POWER,
)
pointwise(
    library,
    "pow.Tensor_Tensor(Tensor self, Tensor exponent) -> Tensor",
    DtypeRule(NUMBERS),
    numpy=_power,
    c=_IN_C,
    out="Tensor_Tensor_out",
    in_place="Tensor",
    grad=_POWER,
)


@composite(library, "square(Tensor self) -> Tensor", out_dtype="castable", in_place=True)
def square(self: Tensor) -> Tensor:
    return self**2


function_only("rsub")
