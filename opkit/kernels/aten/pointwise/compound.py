"""Short formulas over two or three operands, such as `lerp` and `hypot`.

Each is one kernel. Step by step, they would overflow, cancel, or round at every step.
"""

import numpy as np

from opkit.core.descriptor import TensorDescriptor
from opkit.core.dtypes import FLOATS, NUMBERS, Array, float64, widened
from opkit.core.errors import DTypeError
from opkit.core.tensor import Tensor
from opkit.kernels import INT_TO_FLOAT, DtypeRule, composite, pointwise, same
from opkit.kernels.aten import Scalar, library
from opkit.kernels.numbers import require_fits
from opkit.kernels.patterns.definition import Gradients
from opkit.kernels.typed import aten


def _check_value(value: Scalar, result: TensorDescriptor) -> None:
    require_fits(value, widened(result.dtype), "value")


def _quotient_rule(
    tensor1: TensorDescriptor | Scalar, tensor2: TensorDescriptor | Scalar
) -> DtypeRule:
    if not any(
        isinstance(x, float) or getattr(x, "dtype", None) in FLOATS for x in (tensor1, tensor2)
    ):
        raise DTypeError("'tensor1' or 'tensor2' must be floating.\nConvert one with .to(dtype).")
    return DtypeRule(FLOATS)


_THREE = "Tensor self, Tensor tensor1, Tensor tensor2, *, Scalar value=1"
pointwise(
    library,
    f"addcmul({_THREE}) -> Tensor",
    DtypeRule(NUMBERS),
    numpy=lambda x, a, b, value: x + value * a * b,
    c="self + value * tensor1 * tensor2",
    check=_check_value,
    grad={
        "self": lambda grad: grad,
        "tensor1": lambda grad, tensor2, value: grad * tensor2 * value,
        "tensor2": lambda grad, tensor1, value: grad * tensor1 * value,
    },
)
pointwise(
    library,
    f"addcdiv({_THREE}) -> Tensor",
    _quotient_rule,
    numpy=lambda x, a, b, value: x + value * a / b,
    c="self + value * tensor1 / tensor2",
    check=_check_value,
    grad={
        "self": lambda grad: grad,
        "tensor1": lambda grad, tensor2, value: grad * value / tensor2,
        "tensor2": lambda grad, tensor1, tensor2, value: (
            -grad * value * (tensor1 / tensor2 / tensor2)
        ),
    },
)


def _lerp(start: Array, end: Array, weight: Array) -> Array:
    """It starts from the nearer end, so that weights of 0 and 1 are both exact."""
    gap = end - start
    found: Array = np.where(np.abs(weight) < 0.5, start + weight * gap, end + (weight - 1) * gap)
    return found


def _lerp_rule(weight: TensorDescriptor | Scalar) -> DtypeRule:
    has_axes = isinstance(weight, TensorDescriptor) and weight.lens
    return same(FLOATS, operands=None if has_axes else ("self", "end"))


_LERP: Gradients = {
    "self": lambda grad, weight: grad * (1 - weight),
    "end": lambda grad, weight: grad * weight,
    "weight": lambda grad, self, end: grad * (end - self),
}
for _kind in ("Scalar", "Tensor"):
    pointwise(
        library,
        f"lerp.{_kind}(Tensor self, Tensor end, {_kind} weight) -> Tensor",
        _lerp_rule,
        numpy=_lerp,
        c="ok::abs(weight) < T(0.5) ? self + weight * (end - self)"
        " : end + (weight - 1) * (end - self)",
        out=f"{_kind}_out",
        grad=_LERP,
    )

pointwise(
    library,
    "copysign.Tensor(Tensor self, Tensor other) -> Tensor",
    INT_TO_FLOAT,
    numpy=np.copysign,
    c="ok::copysign(self, other)",
    grad={
        "self": lambda grad, self, result: grad * aten.sign(self) * aten.sign(result),
        "other": lambda: None,
    },
)
composite(
    library,
    "copysign.Scalar(Tensor self, Scalar other) -> Tensor",
    out="Scalar_out",
    out_dtype="castable",
    in_place=True,
)(lambda self, other: aten.copysign.Tensor(self, other))

# The larger side is factored out, since its square could overflow or underflow.
_LONG, _SHORT = (f"ok::{name}(ok::abs(self), ok::abs(other))" for name in ("maximum", "minimum"))
pointwise(
    library,
    "hypot(Tensor self, Tensor other) -> Tensor",
    DtypeRule(FLOATS),
    numpy=lambda a, b: np.hypot(a, b, dtype=float64),
    c="ok::isinf(self) ? ok::abs(self) : ok::isinf(other) || self == 0 ? ok::abs(other)"
    f" : {_LONG} * ok::sqrt(1 + ({_SHORT} / {_LONG}) * ({_SHORT} / {_LONG}))",
    grad={
        "self": lambda grad, self, result: grad * (self / result),
        "other": lambda grad, other, result: grad * (other / result),
    },
)
pointwise(
    library,
    "logaddexp(Tensor self, Tensor other) -> Tensor",
    DtypeRule(FLOATS),
    numpy=lambda a, b: np.logaddexp(a, b, dtype=float64),
    # Equal infinities have no difference.
    c="ok::maximum(self, other)"
    " + ok::log1p(ok::exp(self == other ? T(0) : -ok::abs(self - other)))",
    in_place=False,
    grad={
        "self": lambda grad, self, other: grad * aten.sigmoid(self - other),
        "other": lambda grad, self, other: grad * aten.sigmoid(other - self),
    },
)


def _xlogy_gradient(grad: Tensor, self: Tensor, other: Tensor | Scalar) -> Tensor:
    return aten.where.self((self == 0) & (other <= 0), 0, aten.xlogy.Tensor(grad, other))


pointwise(
    library,
    "xlogy.Tensor(Tensor self, Tensor other) -> Tensor",
    INT_TO_FLOAT,
    numpy=lambda x, y: np.where((x == 0) & (y == y), 0, x * np.log(y, dtype=float64)),
    c="self == 0 && other == other ? T(0) : self * ok::log(other)",
    out="OutTensor",
    grad={"self": _xlogy_gradient, "other": lambda grad, self, other: grad * self / other},
)
for _overload, _arguments in (
    ("Scalar_Self", "Scalar self, Tensor other"),
    ("Scalar_Other", "Tensor self, Scalar other"),
):
    composite(
        library,
        f"xlogy.{_overload}({_arguments}) -> Tensor",
        out=f"Out{_overload}",
        out_dtype="castable",
        in_place=_overload == "Scalar_Other",
    )(lambda self, other: aten.xlogy.Tensor(self, other))
