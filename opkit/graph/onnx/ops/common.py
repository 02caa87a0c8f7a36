"""Helpers for the operators: checks of operands, small tensors, and precision."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Concatenate, ParamSpec

import numpy as np

from opkit.core.conditions import known, require, require_same_shape, wrap_axis
from opkit.core.dims import Dim, Shape
from opkit.core.dtypes import DType, int64, widened
from opkit.core.errors import InvalidValueError
from opkit.core.tensor import Tensor
from opkit.graph.ir.fake_tensor import (
    FakeTensor,
    lengths,
    numbers,
    unknown_length,
    wants_only_shapes,
)
from opkit.kernels.typed import aten

Ints = Sequence[int] | None

Others = ParamSpec("Others")
Unary = Callable[Concatenate[Tensor, Others], Tensor]


def aten_op(aten_name: str) -> Callable[..., Tensor]:
    """The function for an ONNX operator that is one call of an aten operator."""
    return lambda *inputs: getattr(aten, aten_name)(*inputs)


def require_one_of(value: object, choices: Collection[object], name: str) -> None:
    if value not in choices:
        raise InvalidValueError(f"{name!r} must be one of {list(choices)}, found {value!r}.")


def require_shape(tensor: Tensor | None, shape: Sequence[Dim], name: str) -> None:
    """Require that an operand has this shape. An optional operand may be None."""
    if tensor is not None:
        problem = f"{name!r} must have shape {tuple(shape)}, found {tensor.shape}."
        require_same_shape(tensor.shape, shape, problem)


def per_axis(values: Ints, count: int, name: str, least: int) -> Sequence[int]:
    """The values of an attribute that has one for each axis. Each defaults to `least`."""
    if values and (len(values) != count or min(values) < least):
        raise InvalidValueError(f"{name!r} needs {count} values of {least} or more, not {values}.")
    return values or [least] * count


def scalar(tensor: Tensor, name: str) -> Tensor:
    """An operand of one element as a 0-dim tensor, so that it cannot raise the result's rank."""
    require(tensor.descriptor.numel == 1, f"{name!r} must be one number, found {tensor.shape}.")
    return aten.reshape(tensor, [])


def require_list(tensor: Tensor, name: str) -> Tensor:
    require(tensor.ndim == 1, f"{name!r} must have one axis, found shape {tensor.shape}.")
    return tensor


def shape_operand(tensor: Tensor, name: str) -> Shape:
    """The lengths that a tensor holds, such as the second input of Expand."""
    lens = lengths(require_list(tensor, name), name)
    for length in lens:
        require(length >= 0, f"{name!r} must not be negative, found {list(lens)}.")
    return lens


def known_ints(tensor: Tensor, name: str) -> list[int] | None:
    """The elements of an integer operand, or None if any is unknown or symbolic."""
    found = numbers(tensor, name)
    ints = [int(number) for number in found if number is not None]
    return ints if len(ints) == len(found) else None


def axis_of(tensor: Tensor, axis: int) -> int:
    require(tensor.ndim > 0, "its input needs an axis, found a 0-dim tensor.")
    return wrap_axis(axis, tensor.ndim, "axis")


def unknown_shape(rank: int, like: Tensor, name: str) -> Tensor:
    """A result of known rank whose lengths all depend on the unknown operand `name`."""
    return FakeTensor(tuple(unknown_length(name) for _ in range(rank)), like.dtype)


def is_meta_or_empty(shape: Sequence[Dim], like: Tensor) -> bool:
    """Whether there are no elements to compute.

    Operators return early in that case, since aten refuses some empty inputs that ONNX accepts.
    """
    return wants_only_shapes(like.device) or any(
        known(n == 0) if like.is_meta else n == 0 for n in shape
    )


def zeros(shape: Sequence[Dim], like: Tensor, dtype: DType | None = None) -> Tensor:
    return aten.zeros(shape, dtype=like.dtype if dtype is None else dtype, device=like.device)


def padded(x: Tensor, widths: Sequence[tuple[Dim, Dim]], value: float = 0) -> Tensor:
    """Pad the last axes, with a (before, after) pair for each. A negative width crops."""
    pad = [width for pair in reversed(widths) for width in pair]
    return x if all(known(width == 0) for width in pad) else aten.constant_pad_nd(x, pad, value)


def arange_along(length: Dim, axis: int, rank: int, device: str) -> Tensor:
    """0, 1, 2... along one axis of a tensor whose other axes have length 1."""
    shape = [length if other == axis else 1 for other in range(rank)]
    return aten.reshape(aten.arange(length, dtype=int64, device=device), shape)


def upcast(x: Tensor) -> Tensor:
    """`x` in float32 if it holds 16-bit floats. PyTorch calls that dtype "opmath"."""
    return x.to(widened(x.dtype))


def rounded_once(function: Unary[Others]) -> Unary[Others]:
    """Decorate an operator of several steps, so that it does not round to 16 bits after each.

    The function gets its first input upcast, and its result is cast back to that input's dtype.
    """

    @functools.wraps(function)
    def call(x: Tensor, /, *others: Others.args, **attributes: Others.kwargs) -> Tensor:
        return function(upcast(x), *others, **attributes).to(x.dtype)

    return call


def as_float32(default: float) -> float:
    """Round an attribute's default to 32 bits, as ONNX stores it. That shows in float64."""
    return float(np.float32(default))
