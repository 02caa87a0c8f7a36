"""Copies to new memory, another dtype, another device or an existing tensor, and `fill`."""

import numpy as np

from opkit.backends.launch import Buffer, Schedule
from opkit.core import dtypes
from opkit.core.conditions import require
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Shape
from opkit.core.dtypes import Array, DType
from opkit.core.layouts import format_order
from opkit.core.tensor import Tensor
from opkit.dispatch.definition import Tag
from opkit.kernels import composite, elementwise, general, same
from opkit.kernels.aten import ConcreteDescriptor, Scalar, function_only, library
from opkit.kernels.numbers import number_array, require_fits
from opkit.kernels.patterns.ordering import Order, image_order, requested_order
from opkit.kernels.typed import aten

OPTIONS = "ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None"
FORMAT = "MemoryFormat? memory_format=None"
LIKE_SELF = same(operands=("self",))


def same_shape(self: TensorDescriptor) -> Shape:
    return self.lens


def _order(self: TensorDescriptor, memory_format: str | None = None) -> Order:
    return requested_order(self, memory_format)


def require_broadcasts_to(shape: Shape, target: Shape, name: str) -> None:
    """Require that `shape` broadcasts to `target`, which must not itself have to grow."""
    problem = f"'{name}' of shape {shape} does not broadcast to {target}."
    require(len(shape) <= len(target), problem)
    for length, full in zip(reversed(shape), reversed(target), strict=False):
        require((length == full) | (length == 1), problem)


def scalar_array(value: Scalar, dtype: DType, name: str) -> Array:
    """A number as a 0-dim array. One that the dtype cannot hold is refused, as in PyTorch."""
    require_fits(value, dtype, name)
    return dtypes.cast(number_array(value), dtype)


def _fill_number(value: Scalar, result: ConcreteDescriptor, name: str) -> Array:
    """The number to fill with. As in PyTorch, it may overflow if it fills one 16-bit float."""
    is_lenient = result.numel == 1 and dtypes.widened(result.dtype) != result.dtype
    return scalar_array(value, dtypes.float64 if is_lenient else result.dtype, name)


def filled(value: Scalar, result: ConcreteDescriptor, name: str) -> Array:
    """An array of the result's shape, with `value` in every element."""
    return np.broadcast_to(_fill_number(value, result, name), result.lens)


def add_fill(schedule: Schedule, out: Buffer, value: Scalar, name: str) -> None:
    """Add the launches that write `value` into every element of `out`."""
    elementwise.fill(schedule, _fill_number(value, out, name), out)


def _specialize_clone(schedule: Schedule, self: Buffer, strided_out: Buffer) -> None:
    elementwise.copy(schedule, self, strided_out)


def _specialize_copy(schedule: Schedule, src: Buffer, strided_out: Buffer) -> None:
    elementwise.copy(schedule, src, strided_out)


def _specialize_fill(schedule: Schedule, value: Scalar, strided_out: Buffer) -> None:
    add_fill(schedule, strided_out, value, "value")


@general(
    library,
    "_to_copy(Tensor self, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None,"
    " bool? pin_memory=None, bool non_blocking=False, MemoryFormat? memory_format=None) -> Tensor",
    LIKE_SELF,
    same_shape,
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
    same_shape,
    order=_order,
    widens=False,
    grad={"self": lambda grad: grad},
    cuda=_specialize_clone,
    optimized=_specialize_clone,
    tags=[Tag.data_movement],
)
def clone(self: Array) -> Array:
    return self  # The pattern stores a kernel's result in new memory, which makes the copy.


_HOW = f"bool non_blocking=False, bool copy=False, {FORMAT}) -> Tensor(a)"


@composite(library, f"to.dtype_layout(Tensor(a) self, *, {OPTIONS}, {_HOW}", out=None)
@composite(library, f"to.device(Tensor(a) self, Device device, ScalarType dtype, {_HOW}", out=None)
@composite(library, f"to.dtype(Tensor(a) self, ScalarType dtype, {_HOW}", out=None)
def to(
    self: Tensor,
    dtype: DType | None,
    copy: bool,
    memory_format: str | None,
    device: str | None = None,
    pin_memory: bool | None = None,
) -> Tensor:
    """`self` if it is as asked already, and otherwise a copy."""
    changes = (dtype is not None and dtype != self.dtype) or device not in (None, self.device)
    if memory_format is not None and memory_format != "preserve":
        changes |= format_order(memory_format, self.ndim) != image_order(self.descriptor)
    if not (copy or changes or pin_memory):
        return self
    return aten._to_copy(
        self, dtype=dtype, device=device, pin_memory=pin_memory, memory_format=memory_format
    )


@composite(library, f"to.other(Tensor(a) self, Tensor other, {_HOW}", out=None)
@composite(library, "type_as(Tensor self, Tensor other) -> Tensor", out=None)
def to_other(
    self: Tensor, other: Tensor, copy: bool = False, memory_format: str | None = None
) -> Tensor:
    return to(self, other.dtype, copy, memory_format, other.device)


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
def copy(src: Array, result: ConcreteDescriptor) -> Array:
    return np.broadcast_to(src, result.lens)


@general(
    library,
    "fill.Scalar(Tensor self, Scalar value) -> Tensor",
    LIKE_SELF,
    same_shape,
    order=_order,
    out="Scalar_out",
    in_place=True,
    grad={"self": lambda: None},
    cuda=_specialize_fill,
    optimized=_specialize_fill,
)
def fill(value: Scalar, result: ConcreteDescriptor) -> Array:
    return filled(value, result, "value")


composite(library, "zero(Tensor self) -> Tensor")(lambda self: aten.fill(self, 0))
library.op("zero_(Tensor(a!) self) -> Tensor(a!)", lambda self: aten.fill_(self, 0))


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
def fill_tensor(value: Array, result: ConcreteDescriptor) -> Array:
    return np.broadcast_to(value, result.lens)


function_only("copy fill zero")
