"""Comparisons, truth values and bits."""

from typing import Any

from opkit.core.conditions import require
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dtypes import bool_, uint8
from opkit.core.errors import DTypeError
from opkit.core.tensor import Tensor
from opkit.graph.onnx_dialect.arithmetic import same_as
from opkit.graph.onnx_dialect.measuring import dtype_of
from opkit.graph.onnx_dialect.table import aten, operator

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
    operator(_name, _since)(same_as(_aten_name))
for _name in ("And", "Or", "Xor"):
    operator(_name, since=7)(same_as(f"logical_{_name.lower()}"))
    operator(f"Bitwise{_name}", since=18)(same_as(f"bitwise_{_name.lower()}"))


@operator("IsInf", since=10)
def isinf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Any:
    if detect_negative and detect_positive:
        return aten.isinf(x)
    return aten.isinf(x) & (((x < 0) & bool(detect_negative)) | ((x > 0) & bool(detect_positive)))


@operator("BitShift", since=11)
def bit_shift(x: Tensor, y: Tensor, *, direction: str) -> Any:
    known = direction in ("LEFT", "RIGHT")
    require(known, f"'direction' must be 'LEFT' or 'RIGHT', found {direction!r}.")
    return getattr(aten, f"bitwise_{direction.lower()}_shift")(x, y)


@operator("BitCast", since=26)
def bit_cast(x: Tensor, *, to: int) -> Any:
    dtype = dtype_of(to)
    if dtype.itemsize != x.dtype.itemsize:
        raise DTypeError(f"{x.dtype} and {dtype} must have the same number of bits.")
    held = uint8 if dtype == bool_ else dtype  # a bool of any byte but 0 and 1 would be invalid
    descriptor = TensorDescriptor(held, x.shape, strides=x.descriptor.strides)
    return Tensor(descriptor, x.storage, x.offset, "static").to(dtype)
