"""Copies: to new memory, another dtype or another device, or into an existing tensor."""

from typing import Any

import numpy as np

from opkit.backends.launch import Buffer, Schedule
from opkit.core import dtypes
from opkit.core.conditions import require
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Shape
from opkit.core.dtypes import Array, DType
from opkit.dispatch.definition import Tag
from opkit.kernels import elementwise, general, same
from opkit.kernels.aten import library
from opkit.kernels.numbers import number_array, require_fits
from opkit.kernels.patterns.ordering import Order, requested_order

LIKE_SELF = same(operands=("self",))


def own_shape(self: TensorDescriptor) -> Shape:
    return self.lens


def _order(self: TensorDescriptor, memory_format: str | None = None) -> Order:
    return requested_order(self, memory_format)


def require_broadcasts_to(shape: Shape, target: Shape, name: str) -> None:
    """Only `shape` may stretch, as when it is written into a tensor of shape `target`."""
    problem = f"'{name}' of shape {shape} does not broadcast to {target}."
    require(len(shape) <= len(target), problem)
    for length, full in zip(reversed(shape), reversed(target), strict=False):
        require((length == full) | (length == 1), problem)


def filler(value: Any, dtype: DType, name: str) -> Array:
    """A number as a 0-dim array. One that the dtype cannot hold is refused, as in PyTorch."""
    require_fits(value, dtype, name)
    return dtypes.cast(number_array(value), dtype)


def _fill_number(value: Any, result: Any, name: str) -> Array:
    """As in PyTorch, a single 16-bit float may overflow."""
    is_lenient = result.numel == 1 and dtypes.widened(result.dtype) != result.dtype
    return filler(value, dtypes.float64 if is_lenient else result.dtype, name)


def filled(value: Any, result: Any, name: str) -> Array:
    """`filler` in every element."""
    return np.broadcast_to(_fill_number(value, result, name), result.lens)


def add_fill(schedule: Schedule, out: Buffer, value: Any, name: str) -> None:
    """`filled`, as launches."""
    elementwise.fill(schedule, _fill_number(value, out, name), out)


def _specialize_clone(schedule: Schedule, self: Buffer, strided_out: Buffer) -> None:
    elementwise.copy(schedule, self, strided_out)


def _specialize_copy(schedule: Schedule, src: Buffer, strided_out: Buffer) -> None:
    elementwise.copy(schedule, src, strided_out)


def _specialize_fill(schedule: Schedule, value: Any, strided_out: Buffer) -> None:
    add_fill(schedule, strided_out, value, "value")


@general(
    library,
    "_to_copy(Tensor self, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None,"
    " bool? pin_memory=None, bool non_blocking=False, MemoryFormat? memory_format=None) -> Tensor",
    LIKE_SELF,
    own_shape,
    order=_order,
    out="_to_copy.out(Tensor self, *, bool non_blocking=False, MemoryFormat? memory_format=None,"
    " Tensor(a!) out) -> Tensor(a!)",
    out_dtype="accumulator",
    widens=False,
    crosses_devices=True,
    grad={"self": lambda grad: grad},  # autograd restores the dtype and the device by itself
    cuda=_specialize_clone,
    optimized=_specialize_clone,
)
@general(
    library,
    "clone(Tensor self, *, MemoryFormat? memory_format=None) -> Tensor",
    LIKE_SELF,
    own_shape,
    order=_order,
    widens=False,
    grad={"self": lambda grad: grad},
    cuda=_specialize_clone,
    optimized=_specialize_clone,
    tags=[Tag.data_movement],
)
def clone(self: Array) -> Array:
    return self  # storing a kernel's result is the copy


def _copy_shape(self: TensorDescriptor, src: TensorDescriptor) -> Shape:
    require_broadcasts_to(src.lens, self.lens, "src")
    return self.lens


@general(
    library,
    "copy(Tensor self, Tensor src, bool non_blocking=False) -> Tensor",
    LIKE_SELF,
    _copy_shape,
    order=_order,
    in_place=True,
    widens=False,
    crosses_devices=True,
    grad={"self": lambda: None, "src": lambda grad: grad},
    cuda=_specialize_copy,
    optimized=_specialize_copy,
)
def copy(src: Array, result: Any) -> Array:
    return np.broadcast_to(src, result.lens)


@general(
    library,
    "fill.Scalar(Tensor self, Scalar value) -> Tensor",
    LIKE_SELF,
    own_shape,
    order=_order,
    out="Scalar_out",
    in_place=True,
    grad={"self": lambda: None},
    cuda=_specialize_fill,
    optimized=_specialize_fill,
)
def fill(value: Any, result: Any) -> Array:
    return filled(value, result, "value")


def _fill_shape(self: TensorDescriptor, value: TensorDescriptor) -> Shape:
    require(not value.lens, f"'value' must be 0-dim, found shape {value.lens}.")
    return self.lens


@general(
    library,
    "fill.Tensor(Tensor self, Tensor value) -> Tensor",
    LIKE_SELF,
    _fill_shape,
    order=lambda self: requested_order(self, "preserve"),
    out="Tensor_out",
    in_place=True,
    widens=False,
    crosses_devices=True,
    grad={"self": lambda: None, "value": lambda grad: grad.sum()},
    cuda=lambda schedule, value, strided_out: elementwise.copy(schedule, value, strided_out),
)
def fill_tensor(value: Array, result: Any) -> Array:
    return np.broadcast_to(value, result.lens)
