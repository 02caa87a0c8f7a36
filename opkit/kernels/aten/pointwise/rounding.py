"""Rounding to whole numbers, division that rounds, and what such division leaves over."""

from typing import Any

import numpy as np

from opkit.core.descriptor import TensorDescriptor
from opkit.core.dtypes import FLOATS, NUMBERS, Array
from opkit.core.errors import InvalidValueError
from opkit.kernels import INT_TO_FLOAT, DtypeRule, known, pointwise, same
from opkit.kernels.aten import aten, library
from opkit.kernels.aten.pointwise.arithmetic import QUOTIENT, binary, flat_gradient
from opkit.kernels.numbers import round_step, round_step_in_c
from opkit.kernels.patterns.definition import Gradients

_PROMOTE_NUMBERS = DtypeRule(NUMBERS)

# `round` takes halves to the even neighbour. Integers are whole already.
_TO_WHOLE = {"ceil": np.ceil, "floor": np.floor, "round": np.rint, "trunc": np.trunc}
for _name, _numpy in _TO_WHOLE.items():
    pointwise(
        library,
        f"{_name}(Tensor self) -> Tensor",
        same(NUMBERS),
        numpy=lambda x, to_whole=_numpy: to_whole(x) if x.dtype in FLOATS else x,
        c=f"ok::{_name}(self)",
        out_dtype="exact",
        grad={"self": flat_gradient},
    )


def _rounding_rule(rounding_mode: str | None) -> DtypeRule:
    if rounding_mode not in (None, "trunc", "floor"):
        raise InvalidValueError(
            f"'rounding_mode' must be None, 'trunc' or 'floor', found {rounding_mode!r}."
        )
    return INT_TO_FLOAT if rounding_mode is None else _PROMOTE_NUMBERS


def _divide(a: Array, b: Array, rounding_mode: str | None, *, result: TensorDescriptor) -> Any:
    if rounding_mode is None:
        return a / b
    if rounding_mode == "floor":
        return a // b
    if a.dtype not in FLOATS:
        return (a - np.fmod(a, b)) // b
    # PyTorch rounds a 16-bit quotient first, so 253 / 1.5 gives 169, unless `b` is one value.
    return np.trunc(a / b if b.size == 1 else round_step(a / b, result.dtype))


def _divide_in_c(other: Any, rounding_mode: str | None, result: TensorDescriptor) -> str:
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
        flat_gradient(grad) if rounding_mode else QUOTIENT["other"](grad, self, other)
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


def _remainder(a: Array, b: Array) -> Any:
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
