"""What the files of operators share: checks of operands, small tensors, and precision."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec

import numpy as np

from opkit.core import dtypes
from opkit.core.conditions import (
    known,
    require,
    require_same_shape,
    wrap_axis,
)
from opkit.core.devices import META
from opkit.core.dims import (
    Dim,
    Shape,
)
from opkit.core.dtypes import int64, widened
from opkit.core.errors import InvalidValueError, UnsupportedError
from opkit.core.tensor import Tensor
from opkit.graph.ir.fake_tensor import FakeTensor, lengths, unknown_length
from opkit.kernels.typed import aten

Ints = Sequence[int] | None

Others = ParamSpec("Others")
Unary = Callable[Concatenate[Tensor, Others], Tensor]


def same_as(aten_name: str) -> Any:
    return lambda *inputs: getattr(aten, aten_name)(*inputs)


def one_of(value: Any, choices: Any, name: str) -> None:
    if value not in choices:
        raise InvalidValueError(f"{name!r} must be one of {list(choices)}, found {value!r}.")


def expect(tensor: Tensor | None, shape: Sequence[Dim], name: str) -> None:
    """Require a shape of an operand, unless it is left out."""
    if tensor is not None:
        problem = f"{name!r} must have shape {tuple(shape)}, found {tensor.shape}."
        require_same_shape(tensor.shape, shape, problem)


def option(values: Ints, count: int, name: str, least: int) -> Sequence[int]:
    """An attribute with a value for each axis, by default the least that is allowed."""
    if values and (len(values) != count or min(values) < least):
        raise InvalidValueError(f"{name!r} needs {count} values of {least} or more, not {values}.")
    return values or [least] * count


def scalar(tensor: Tensor, name: str) -> Any:
    """An operand of one element, without its axes, so that it cannot raise the result's rank."""
    require(tensor.descriptor.numel == 1, f"{name!r} must be one number, found {tensor.shape}.")
    return aten.reshape(tensor, [])


def require_list(tensor: Tensor, name: str) -> Tensor:
    require(tensor.ndim == 1, f"{name!r} must have one axis, found shape {tensor.shape}.")
    return tensor


def given_shape(tensor: Tensor, name: str) -> Shape:
    """A shape that comes as an operand."""
    lens = lengths(require_list(tensor, name), name)
    for length in lens:
        require(length >= 0, f"{name!r} must not be negative, found {list(lens)}.")
    return lens


def one_axis(tensor: Tensor, axis: int) -> int:
    require(tensor.ndim > 0, "its input needs an axis, found a 0-dim tensor.")
    return wrap_axis(axis, tensor.ndim, "axis")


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


def of_rank(rank: int, like: Tensor, name: str) -> Tensor:
    """A result whose every length the unknown operand `name` decides."""
    return FakeTensor(tuple(unknown_length(name) for _ in range(rank)), like.dtype)


def holds_nothing(shape: Sequence[Dim], like: Tensor) -> bool:
    """Whether a result has no elements to compute. aten refuses some sizes that ONNX takes."""
    return like.storage.device is META or 0 in shape


def zeros(shape: Sequence[Dim], like: Tensor, dtype: Any = None) -> Any:
    return aten.zeros(shape, dtype=like.dtype if dtype is None else dtype, device=like.device)


def padded(x: Tensor, widths: Sequence[tuple[Dim, Dim]], value: float = 0) -> Any:
    """`widths` is for the last axes, in their own order. A negative one cuts."""
    pad = [width for pair in reversed(widths) for width in pair]
    return x if all(known(width == 0) for width in pad) else aten.constant_pad_nd(x, pad, value)


def counting(length: Dim, axis: int, rank: int, device: str) -> Any:
    """0, 1, 2... along one axis, ready to broadcast along the others."""
    shape = [length if other == axis else 1 for other in range(rank)]
    return aten.reshape(aten.arange(length, dtype=int64, device=device), shape)


def wide(x: Tensor) -> Tensor:
    """In float32, if it has 16-bit floats."""
    return x.to(widened(x.dtype))


def rounded_once(function: Unary[Others]) -> Unary[Others]:
    """Decorate a function to get its first input `wide`. The result has that input's own dtype."""

    @functools.wraps(function)
    def call(x: Tensor, /, *others: Others.args, **attributes: Others.kwargs) -> Tensor:
        return function(wide(x), *others, **attributes).to(x.dtype)

    return call


def as_float32(default: float) -> float:
    """ONNX's float attributes have 32 bits, and so do their defaults. It shows in float64."""
    return float(np.float32(default))
