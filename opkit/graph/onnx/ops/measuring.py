"""Operators that turn lengths into elements and elements into lengths, and conversions."""

import math
from typing import Any

from opkit.core import dtypes
from opkit.core.conditions import fresh_dim, known, require
from opkit.core.dims import Dim, maximum
from opkit.core.errors import InvalidValueError, UnsupportedError
from opkit.core.tensor import Tensor
from opkit.graph.constants import Constant
from opkit.graph.contents import contents_of, tensor_of, unknown_length
from opkit.graph.element_rules import as_ratio
from opkit.graph.onnx.ops.shaping import given_shape
from opkit.graph.onnx.ops.table import aten, operator


@operator("Shape")
def shape(data: Tensor, *, device: str, start: int = 0, end: int | None = None) -> Tensor:
    lens = data.shape[start:end]
    return tensor_of(lens, (len(lens),), dtypes.int64, device)


@operator("Size")
def size(data: Tensor, *, device: str) -> Tensor:
    return tensor_of([data.descriptor.numel], (), dtypes.int64, device)


@operator("ConstantOfShape", since=9)
def constant_of_shape(shape: Tensor, *, value: Constant | None = None) -> Any:
    number, dtype = (0, "float32") if value is None else (value.tensor.item(), value.tensor.dtype)
    return aten.full(given_shape(shape, "input"), number, dtype=dtype, device=shape.device)


@operator("Range", since=11)
def range_(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Any:
    operands = {"start": start, "limit": limit, "delta": delta}
    for name, tensor in operands.items():
        require(tensor.descriptor.numel == 1, f"{name!r} is one number, not shape {tensor.shape}.")
        operands[name] = aten.reshape(tensor, [])
    count = _steps({name: contents_of(tensor)[0] for name, tensor in operands.items()})
    wide = dtypes.widened(start.dtype)
    steps = aten.arange(count, dtype=wide, device=start.device)
    return (steps * operands["delta"].to(wide) + operands["start"].to(wide)).to(start.dtype)


def _steps(given: dict[str, Any]) -> Dim:
    if missing := [name for name, element in given.items() if element is None]:
        return unknown_length(missing[0])
    start, limit, delta = given.values()
    if all(isinstance(element, float) for element in given.values()):
        if delta == 0 or not abs((limit - start) / delta) < 2**63:
            raise InvalidValueError(f"a range from {start} to {limit} by {delta} has no end.")
        return max(math.ceil((limit - start) / delta), 0)
    ratios: list[Any] = [as_ratio(element) for element in given.values()]
    start, limit, delta = ratios
    if not all(ratio and ratio.is_exact for ratio in ratios):
        return fresh_dim("its length depends on how floats are rounded.")
    span = (limit.top * start.bottom - start.top * limit.bottom) * delta.bottom
    step = delta.top * start.bottom * limit.bottom
    require(step != 0, "'delta' cannot be 0.")
    if known(step < 0):
        span, step = -span, -step
    return maximum((span + step - 1) // step if known(step > 0) else -(-span // step), 0)


@operator("NonZero", since=9)
def non_zero(x: Tensor) -> Any:
    return aten.t(aten.nonzero(x if x.ndim else aten.unsqueeze(x, 0)))  # as in ONNX Runtime


@operator("Where", since=9)
def where(condition: Tensor, x: Tensor, y: Tensor) -> Any:
    return aten.where(condition, x, y)


def dtype_of(code: int, attribute: str = "") -> dtypes.DType:
    """The dtype for one of ONNX's numbers for element types."""
    from onnx import TensorProto, helper

    for dtype in dtypes.REAL:
        if helper.np_dtype_to_tensor_dtype(dtype) == code:
            return dtype
    if code not in TensorProto.DataType.values():
        raise InvalidValueError(f"ONNX has no element type {code}.")
    asked = f", which {attribute!r} asks for" if attribute else ""
    raise UnsupportedError(f"opkit has no dtype {TensorProto.DataType.Name(code).lower()}{asked}.")


# `saturate` and `round_mode` concern only the 8-bit floats.
@operator("Cast", since=6)
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Any:
    return x.to(dtype_of(to))


@operator("CastLike", since=15)
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Any:
    return x.to(like.dtype)
