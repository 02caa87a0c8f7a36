"""Comparisons, logical and bitwise operators, and choosing elements by a mask."""

import numpy as np

from opkit.core.conditions import require
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dtypes import FLOATS, INTEGERS, REAL, bool_, float32, uint8
from opkit.core.errors import InvalidValueError
from opkit.core.tensor import Tensor
from opkit.dispatch.definition import Tag
from opkit.kernels import TO_BOOL, DtypeRule, composite, pointwise
from opkit.kernels.aten import Scalar, library
from opkit.kernels.aten.pointwise.arithmetic import binary
from opkit.kernels.numbers import require_fits
from opkit.kernels.patterns.dtype_rules import require_dtype
from opkit.kernels.typed import aten

binary("eq", TO_BOOL, np.equal, "self == other", grad={})
binary("ne", TO_BOOL, np.not_equal, "self != other", grad={})
binary("lt", TO_BOOL, np.less, "self < other", grad={})
binary("le", TO_BOOL, np.less_equal, "self <= other", grad={})
binary("gt", TO_BOOL, np.greater, "self > other", grad={})
binary("ge", TO_BOOL, np.greater_equal, "self >= other", grad={})

for _name, _numpy, _c in (
    ("logical_and", np.logical_and, "(self != 0) & (other != 0)"),
    ("logical_or", np.logical_or, "(self != 0) | (other != 0)"),
    ("logical_xor", np.logical_xor, "(self != 0) ^ (other != 0)"),
):
    pointwise(
        library, f"{_name}(Tensor self, Tensor other) -> Tensor", TO_BOOL, _numpy, _c, grad={}
    )
pointwise(
    library, "logical_not(Tensor self) -> Tensor", TO_BOOL, np.logical_not, "self == 0", grad={}
)

_BITS = DtypeRule((bool_, *INTEGERS))
binary("bitwise_and", _BITS, np.bitwise_and, "self & other")
binary("bitwise_or", _BITS, np.bitwise_or, "self | other")
binary("bitwise_xor", _BITS, np.bitwise_xor, "self ^ other")

# A count that is negative, or as large as the dtype is wide, shifts every bit out.
for _name, _shift in (("left_shift", np.left_shift), ("right_shift", np.right_shift)):
    for _overload, _kind in (("Tensor", "Tensor"), ("Tensor_Scalar", "Scalar")):
        pointwise(
            library,
            f"bitwise_{_name}.{_overload}(Tensor self, {_kind} other) -> Tensor",
            DtypeRule(INTEGERS),
            numpy=_shift,
            c=f"ok::{_name}(self, other)",
            out=f"{_overload}_out",
        )


def _check_choices(
    self: TensorDescriptor | Scalar, other: TensorDescriptor | Scalar, result: TensorDescriptor
) -> None:
    for name, choice in (("self", self), ("other", other)):
        if result.dtype in INTEGERS and not isinstance(choice, TensorDescriptor):
            require_fits(choice, result.dtype, name)


pointwise(
    library,
    "where.self(Tensor condition, Tensor self, Tensor other) -> Tensor",
    DtypeRule(fixed={"condition": (bool_, uint8)}),
    numpy=np.where,
    c="condition ? self : other",
    check=_check_choices,
    checks_numbers=True,
    out="self_out",
    out_dtype="exact",
    in_place=False,
    grad={
        "self": lambda grad, condition: aten.where.self(condition, grad, 0),
        "other": lambda grad, condition: aten.where.self(condition, 0, grad),
    },
)


def _check_value(value: TensorDescriptor | Scalar, result: TensorDescriptor) -> None:
    if isinstance(value, TensorDescriptor):
        require(not value.lens, f"'value' must be 0-dim, found shape {value.lens}.")
    else:
        require_fits(value, result.dtype, "value")


for _kind in ("Scalar", "Tensor"):
    pointwise(
        library,
        f"masked_fill.{_kind}(Tensor self, Tensor mask, {_kind} value) -> Tensor",
        DtypeRule(operands=("self",), fixed={"mask": (bool_,)}),
        numpy=lambda x, mask, value: np.where(mask, value, x),
        c="mask ? value : self",
        check=_check_value,
        out=f"{_kind}_out",
        out_dtype="exact",
        keeps_order=False,
        grad={
            "self": lambda grad, mask: aten.where.self(mask, 0, grad),
            "value": lambda grad, mask: aten.where.self(mask, grad, 0),
        },
    )


def _where(condition: Tensor, self: Tensor | Scalar, other: Tensor | Scalar) -> Tensor:
    return aten.where.self(condition, self, other)


for _overload, _arguments in (
    ("ScalarSelf", "Scalar self, Tensor other"),
    ("ScalarOther", "Tensor self, Scalar other"),
    ("Scalar", "Scalar self, Scalar other"),
):
    composite(library, f"where.{_overload}(Tensor condition, {_arguments}) -> Tensor", out=None)(
        _where
    )


@composite(
    library, "where(Tensor condition) -> Tensor[]", out=None, tags=[Tag.dynamic_output_shape]
)
def where_true(condition: Tensor) -> list[Tensor]:
    return aten.nonzero_numpy(condition)


_TOLERANCES = "float rtol=1.0000000000000001e-05, float atol=1e-08, bool equal_nan=False"


@composite(library, f"isclose(Tensor self, Tensor other, {_TOLERANCES}) -> Tensor", out=None)
def isclose(self: Tensor, other: Tensor, rtol: float, atol: float, equal_nan: bool) -> Tensor:
    """Whether |self - other| <= atol + rtol * |other|. An infinity is close only to itself."""
    require_dtype(REAL, self=self, other=other)
    if not (rtol >= 0 and atol >= 0):
        raise InvalidValueError(f"'rtol' and 'atol' must be 0 or more, found {rtol} and {atol}.")
    close = self == other
    if equal_nan:
        close = close | ((self != self) & (other != other))
    if rtol == atol == 0:
        return close
    if self.dtype not in FLOATS:
        self, other = self.to(float32), other.to(float32)
    error = abs(self - other)
    return close | (aten.isfinite(error) & (error <= abs(other * rtol) + atol))


def allclose(self: Tensor, other: Tensor, rtol: float, atol: float, equal_nan: bool) -> bool:
    return bool(aten.all(aten.isclose(self, other, rtol, atol, equal_nan)))


def equal(self: Tensor, other: Tensor) -> bool:
    return self.shape == other.shape and not aten.any(self != other)


library.op(f"allclose(Tensor self, Tensor other, {_TOLERANCES}) -> bool", allclose)
library.op("equal(Tensor self, Tensor other) -> bool", equal)
