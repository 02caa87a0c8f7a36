"""Comparisons, truth values and bits."""

# mypy: warn-return-any=False

from typing import Any

from opkit.core.conditions import require, wrap_axis
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dtypes import bool_, int64, uint8
from opkit.core.errors import DTypeError, InvalidValueError
from opkit.core.tensor import Tensor
from opkit.graph.contents import tensor_of
from opkit.graph.onnx.ops.arithmetic import same_as
from opkit.graph.onnx.ops.measuring import dtype_of
from opkit.graph.onnx.ops.table import aten, operator
from opkit.graph.onnx.ops.windows import padded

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


def _radix(bits: int, radix: int, group_size: int) -> tuple[int, int]:
    """Pack's two spellings as one: the base of the codes, and how many make one number."""
    if 1 <= bits <= 8 and not radix and not group_size:
        return 2**bits, 1
    if not bits and 2 <= radix <= 256 and 1 <= group_size < 63 and radix**group_size < 2**63:
        return radix, group_size
    raise InvalidValueError(
        "give 'bits' from 1 to 8, or else 'radix' from 2 to 256 and a positive 'group_size', "
        "with radix ** group_size below 2 ** 63."
    )


def _as_numbers(digits: Tensor, base: int, count: int) -> Tensor:
    """Every `count` digits on the last axis make a number, the least significant first."""
    *rows, length = digits.shape
    numbers = (length + count - 1) // count
    whole = padded(digits, [(0, numbers * count - length)])
    powers = tensor_of([base**place for place in range(count)], (count,), int64, digits.device)
    return aten.sum(aten.reshape(whole, [*rows, numbers, count]) * powers, [-1])


@operator("Pack", since=29)
def pack(
    x: Tensor,
    *,
    axis: int = -1,
    bits: int = 0,
    group_size: int = 0,
    output_type: int = 2,
    radix: int = 0,
) -> Tensor:
    """ONNX's body computes in uint32 even for bytes, and opkit has no such dtype."""
    if dtype_of(output_type, "output_type") != uint8:
        raise DTypeError(f"'output_type' must be uint8, found {dtype_of(output_type)}.")
    require(x.ndim > 0, "'X' needs an axis, found a scalar.")
    axis, (base, count) = wrap_axis(axis, x.ndim, "axis"), _radix(bits, radix, group_size)
    numbers = _as_numbers(aten.transpose(x, axis, -1).to(int64), base, count)
    width = (base**count - 1).bit_length()
    stream = (aten.unsqueeze(numbers, -1) >> aten.arange(width, device=x.device)) & 1
    stream = aten.reshape(stream, [*numbers.shape[:-1], numbers.shape[-1] * width])
    return aten.transpose(_as_numbers(stream, 2, 8), axis, -1).to(uint8)
