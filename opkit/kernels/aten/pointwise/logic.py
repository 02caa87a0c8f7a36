"""Comparisons, logical and bitwise operators, and choosing elements by a mask."""

import numpy as np

from opkit.core.dtypes import INTEGERS, bool_, uint8
from opkit.kernels import TO_BOOL, DtypeRule, pointwise
from opkit.kernels.aten import aten, library
from opkit.kernels.aten.pointwise.arithmetic import binary
from opkit.kernels.numbers import require_fits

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

pointwise(
    library,
    "where.self(Tensor condition, Tensor self, Tensor other) -> Tensor",
    DtypeRule(fixed={"condition": (bool_, uint8)}),
    numpy=np.where,
    c="condition ? self : other",
    out="self_out",
    out_dtype="exact",
    in_place=False,
    grad={
        "self": lambda grad, condition: aten.where.self(condition, grad, 0),
        "other": lambda grad, condition: aten.where.self(condition, 0, grad),
    },
)
pointwise(
    library,
    "masked_fill.Scalar(Tensor self, Tensor mask, Scalar value) -> Tensor",
    DtypeRule(operands=("self",), fixed={"mask": (bool_,)}),
    numpy=lambda x, mask, value: np.where(mask, value, x),
    c="mask ? value : self",
    check=lambda value, result: require_fits(value, result.dtype, "value"),
    out="Scalar_out",
    out_dtype="exact",
    keeps_order=False,
    grad={"self": lambda grad, mask: aten.where.self(mask, 0, grad)},
)
