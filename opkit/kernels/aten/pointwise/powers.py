"""`pow`, where the base, the exponent or both are tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opkit.core.descriptor import TensorDescriptor
from opkit.core.dtypes import FLOATS, NUMBERS, Array, float32, float64
from opkit.core.errors import InvalidValueError
from opkit.core.tensor import Tensor
from opkit.kernels import PROMOTE, DtypeRule, known, pointwise
from opkit.kernels.aten import aten, library
from opkit.kernels.aten.pointwise.arithmetic import flat_gradient
from opkit.kernels.numbers import require_fits
from opkit.kernels.patterns.definition import Gradients


def _power(base: Array, exponent: Array) -> Any:
    if base.dtype in FLOATS:
        return base**exponent
    # NumPy refuses negative exponents. The true value truncates to 0 unless the base is 1 or -1.
    inverse = np.where(np.abs(base) == 1, base ** (exponent & 1), 0)
    return np.where(exponent < 0, inverse, base ** np.maximum(exponent, 0))


# PyTorch's shortcuts, in NumPy and in C. A root, unlike a power, is NaN at -inf.
_SHORTCUTS: dict[float, tuple[Callable[[Array], Any], str]] = {
    2: (lambda x: x * x, "self * self"),
    3: (lambda x: x * x * x, "self * self * self"),
    -1: (lambda x: 1 / x, "1 / self"),
    -2: (lambda x: 1 / (x * x), "1 / (self * self)"),
    0.5: (np.sqrt, "ok::sqrt(self)"),
    -0.5: (lambda x: 1 / np.sqrt(x), "1 / ok::sqrt(self)"),
}
_IN_C = "ok::pow(self, exponent)"


def _power_by_number(base: Array, exponent: Array) -> Any:
    shortcut = _SHORTCUTS.get(exponent.item())
    return shortcut[0](base) if shortcut else base ** exponent[()]


def _power_by_number_in_c(exponent: Any) -> str:
    is_short = isinstance(exponent, int | float) and exponent in _SHORTCUTS
    return _SHORTCUTS[exponent][1] if is_short else _IN_C


def _check_exponent(exponent: Any, result: TensorDescriptor) -> None:
    if result.dtype not in FLOATS and known(exponent < 0):
        raise InvalidValueError("integers cannot be raised to a negative 'exponent'; use floats.")
    # PyTorch alone keeps the exponent of a float32 in 64 bits.
    require_fits(exponent, float64 if result.dtype == float32 else result.dtype, "exponent")


def _base_gradient(grad: Tensor, self: Tensor, exponent: Any) -> Any:
    if not isinstance(exponent, Tensor) and exponent == 0:
        return flat_gradient(grad)
    slope = grad * (exponent * self ** (exponent - 1))
    return aten.where.self(exponent == 0, 0, slope) if isinstance(exponent, Tensor) else slope


def _exponent_gradient(grad: Tensor, self: Any, exponent: Tensor, result: Tensor) -> Any:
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
