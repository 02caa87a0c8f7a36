"""Pointwise operators: arithmetic, comparisons, logic and casts.

Those with two inputs start at opset 7, since ONNX did not broadcast as NumPy does before it.
"""

import functools

import ml_dtypes

from opkit.core.conditions import require
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dtypes import FLOATS, bool_, float64, int64, uint8
from opkit.core.errors import DTypeError
from opkit.core.tensor import Tensor
from opkit.graph.onnx.ops.common import aten_op, scalar, upcast
from opkit.graph.onnx.schemas import dtype_of
from opkit.graph.onnx.table import operator
from opkit.kernels.typed import aten

for _name in (
    *("Abs", "Ceil", "Exp", "Expm1", "Floor", "Log", "Log1p", "Neg", "Reciprocal", "Round", "Sqrt"),
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cos", "Cosh", "Sin", "Sinh", "Tan"),
):
    operator(_name)(aten_op(_name.lower()))
for _name in ("Add", "Sub", "Mul"):
    operator(_name, since=7)(aten_op(_name.lower()))


@operator("Erf", since=9)
def erf(x: Tensor) -> Tensor:
    return aten.erf(x).to(x.dtype)  # opset 9 takes integers too


@operator("Sign", since=9)
def sign(x: Tensor) -> Tensor:
    return aten.where(aten.isnan(x), x, aten.sign(x)) if x.dtype in FLOATS else aten.sign(x)


@operator("Div", since=7)
def div(a: Tensor, b: Tensor) -> Tensor:
    return aten.div(a, b) if a.dtype in FLOATS else aten.div(a, b, rounding_mode="trunc")


@operator("Mod", since=10)
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    require(fmod in (0, 1), f"'fmod' must be 0 or 1, found {fmod}.")
    if fmod:
        return aten.fmod(a, b)
    rest = aten.remainder(a, b)
    if a.dtype not in FLOATS:
        return rest
    zero = aten.full([], 0, dtype=a.dtype, device=a.device)  # a zero takes the divisor's sign too
    return aten.where(rest == 0, aten.where(b < 0, -zero, zero), rest)


@operator("Pow", since=7)
def pow_(x: Tensor, y: Tensor) -> Tensor:
    """The result has the base's dtype, whatever the exponent's."""
    if x.dtype == y.dtype:
        return aten.pow(x, y)
    common = float64 if x.dtype in FLOATS or y.dtype in FLOATS else int64
    return aten.pow(x.to(common), y.to(common)).to(x.dtype)


@operator("Sum", since=6)
def sum_(*terms: Tensor) -> Tensor:
    return functools.reduce(aten.add, map(upcast, terms)).to(terms[0].dtype)


@operator("Mean", since=6)
def mean(*terms: Tensor) -> Tensor:
    total = sum_(*(term.to(float64) for term in terms))  # the sum alone could overflow
    return (total / len(terms)).to(terms[0].dtype)


@operator("Max", since=6)
def max_(*terms: Tensor) -> Tensor:
    return functools.reduce(aten.maximum, terms)


@operator("Min", since=6)
def min_(*terms: Tensor) -> Tensor:
    return functools.reduce(aten.minimum, terms)


@operator("Clip", since=6)
def clip(x: Tensor, *, min: float | None = None, max: float | None = None) -> Tensor:
    """A limit that is left out is the largest finite number, so infinities are clipped too."""
    most = float(ml_dtypes.finfo(x.dtype).max)
    low, high = -most if min is None else min, most if max is None else max
    return aten.clamp(upcast(x), low, high).to(x.dtype)  # a limit may not fit float16


@operator("Clip", since=11)
def clip_by_inputs(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    if x.dtype in FLOATS and (low is None or high is None):
        most = float(ml_dtypes.finfo(x.dtype).max)
        x = aten.clamp(x, -most if low is None else None, most if high is None else None)
    x = x if low is None else aten.maximum(x, scalar(low, "min"))
    return x if high is None else aten.minimum(x, scalar(high, "max"))


for _name, _since, _aten_name in (
    ("Equal", 7, "eq"),
    ("Greater", 7, "gt"),
    ("Less", 7, "lt"),
    ("GreaterOrEqual", 12, "ge"),
    ("LessOrEqual", 12, "le"),
    ("IsNaN", 9, "isnan"),
    ("Not", 1, "logical_not"),
    ("BitwiseNot", 18, "bitwise_not"),
):
    operator(_name, _since)(aten_op(_aten_name))
for _name in ("And", "Or", "Xor"):
    operator(_name, since=7)(aten_op(f"logical_{_name.lower()}"))
    operator(f"Bitwise{_name}", since=18)(aten_op(f"bitwise_{_name.lower()}"))


@operator("IsInf", since=10)
def isinf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    if detect_negative and detect_positive:
        return aten.isinf(x)
    return aten.isinf(x) & (((x < 0) & bool(detect_negative)) | ((x > 0) & bool(detect_positive)))


@operator("BitShift", since=11)
def bit_shift(x: Tensor, y: Tensor, *, direction: str) -> Tensor:
    is_valid = direction in ("LEFT", "RIGHT")
    require(is_valid, f"'direction' must be 'LEFT' or 'RIGHT', found {direction!r}.")
    return (aten.bitwise_left_shift if direction == "LEFT" else aten.bitwise_right_shift)(x, y)


@operator("Where", since=9)
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return aten.where(condition, x, y)


# `saturate` and `round_mode` concern only the 8-bit floats.
@operator("Cast", since=6)
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.to(dtype_of(to))


@operator("CastLike", since=15)
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.to(like.dtype)


@operator("BitCast", since=26)
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = dtype_of(to)
    if dtype.itemsize != x.dtype.itemsize:
        raise DTypeError(f"{x.dtype} and {dtype} must have the same number of bits.")
    held = uint8 if dtype == bool_ else dtype  # a bool of any byte but 0 and 1 would be invalid
    descriptor = TensorDescriptor(held, x.shape, strides=x.descriptor.strides)
    return Tensor(descriptor, x.storage, x.offset, "static").to(dtype)
