"""Pointwise arithmetic of two operands. Each has a Tensor overload and a Scalar one."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opkit.core.descriptor import TensorDescriptor
from opkit.core.dtypes import FLOATS, bool_
from opkit.core.errors import DTypeError
from opkit.core.tensor import Tensor
from opkit.kernels import INT_TO_FLOAT, PROMOTE, DtypeRule, pointwise
from opkit.kernels.aten import aten, library
from opkit.kernels.numbers import require_fits
from opkit.kernels.patterns.definition import Gradients
from opkit.kernels.patterns.gradients import wide
from opkit.kernels.patterns.outputs import OutDtype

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
QUOTIENT: Gradients = {
    "self": lambda grad, other: grad / other,
    "other": lambda grad, self, other: -grad * (self / other / other),
}
binary("div", INT_TO_FLOAT, np.divide, "self / other", **_BASIC, wide_numbers=True, grad=QUOTIENT)


def flat_gradient(grad: Tensor) -> Any:
    """Zeros. `0 * grad` would be NaN where `grad` is infinite."""
    return aten.zeros(grad.shape, dtype=grad.dtype, device=grad.device)
