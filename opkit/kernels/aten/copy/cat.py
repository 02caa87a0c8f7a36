"""Joining tensors along an axis that they have, or along a new one."""

from typing import Any

import numpy as np

from opkit.backends.launch import Buffer, Declined, Schedule
from opkit.core import dtypes
from opkit.core.conditions import known, require, require_equal, wrap_axis
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import CPU
from opkit.core.dims import Dim, Shape, total
from opkit.core.dtypes import Array
from opkit.core.errors import InvalidValueError
from opkit.core.tensor import Tensor
from opkit.dispatch.definition import Tag
from opkit.kernels import PROMOTE, elementwise, general
from opkit.kernels.aten import aten, library
from opkit.kernels.aten.views.views import unsqueeze
from opkit.kernels.patterns.ordering import Order, image_order, looks_channels_last

_FEW_PARTS, _LEAST_PART = 16, 1024  # the second counts elements


def _counts(shape: Shape) -> bool:
    """PyTorch once had no empty tensor but shape (0,), and still lets that join anything."""
    return not (len(shape) == 1 and known(shape[0] == 0))


def _cat_shape(tensors: list[TensorDescriptor], dim: int) -> Shape:
    if not tensors:
        raise InvalidValueError("'tensors' must hold at least one tensor.")
    require(all(t.lens for t in tensors), "a 0-dim tensor has no axis to join; unsqueeze it first.")
    first, *rest = [t.lens for t in tensors if _counts(t.lens)] or [()]
    if not first:
        return (0,)
    axis, joined = wrap_axis(dim, len(first)), list(first)
    for shape in rest:
        require(len(shape) == len(first), f"shapes {first} and {shape} must have the same rank.")
        for other, length in enumerate(shape):
            if other != axis:
                what = f"to join {first} and {shape} on axis {axis}, their lengths on axis {other}"
                joined[other] = require_equal(joined[other], length, what)
    joined[axis] = total([shape[axis] for shape in (first, *rest)])
    return tuple(joined)


def cat_order(tensors: list[TensorDescriptor]) -> Order:
    return image_order(tensors[0]) if all(map(looks_channels_last, tensors)) else ()


def _cat_gradient(grad: Tensor, tensors_shape: list[Shape], dim: int) -> list[Any]:
    parts = []
    start: Dim = 0
    for shape in tensors_shape:
        if _counts(shape):
            parts.append(aten.slice(grad, dim, start, start + shape[dim]))
            start = start + shape[dim]
        else:
            parts.append(aten.zeros([0], dtype=grad.dtype, device=grad.device))
    return parts


def _specialize(schedule: Schedule, tensors: list[Buffer], dim: int, strided_out: Buffer) -> None:
    """A copy for each part. It is `stack` if the result has one more axis than they have."""
    if schedule.device is CPU and len(tensors) > max(_FEW_PARTS, strided_out.numel // _LEAST_PART):
        raise Declined("each part would be a launch, and there are many tiny ones")
    axis, start = dim % strided_out.ndim, 0
    for part in (each for each in tensors if each.numel):
        if part.ndim < strided_out.ndim:
            lens, strides = part.lens, part.strides
            part = part.view((*lens[:axis], 1, *lens[axis:]), (*strides[:axis], 0, *strides[axis:]))
        elementwise.copy(schedule, part, strided_out.narrow(axis, start, part.lens[axis]))
        start += part.lens[axis]


@general(
    library,
    "cat(Tensor[] tensors, int dim=0) -> Tensor",
    PROMOTE,
    _cat_shape,
    order=cat_order,
    out_dtype="castable",
    widens=False,
    grad={"tensors": _cat_gradient},
    cuda=_specialize,
    optimized=_specialize,
    tags=[Tag.data_movement],
)
def cat(tensors: list[Array], dim: int, result: TensorDescriptor) -> Array:
    parts = [dtypes.cast(array, result.dtype) for array in tensors if _counts(array.shape)]
    return np.concatenate(parts, dim) if parts else np.empty(0)


def _stack_shape(tensors: list[TensorDescriptor], dim: int) -> Shape:
    if not tensors:
        raise InvalidValueError("'tensors' must hold at least one tensor.")
    shape = first = tensors[0].lens
    axis = wrap_axis(dim, len(shape) + 1)
    for place, other in enumerate(tensors[1:], 1):
        both = f"'tensors[0]' has shape {first} and 'tensors[{place}]' {other.lens}, but their"
        require(len(other.lens) == len(shape), f"{both} ranks must be equal.")
        pairs = zip(shape, other.lens, strict=True)
        shape = tuple(require_equal(a, b, f"{both} lengths") for a, b in pairs)
    return (*shape[:axis], len(tensors), *shape[axis:])


def _stack_order(tensors: list[TensorDescriptor], dim: int) -> Order:
    """PyTorch joins with `cat` along `dim` and splits that axis in two. A last one it adds."""
    rank = len(tensors[0].lens)
    axis = wrap_axis(dim, rank + 1)
    if axis == rank:
        windows = [unsqueeze(each, axis) for each in tensors]
        dtype = tensors[0].dtype
        return cat_order([TensorDescriptor(dtype, w.lens, strides=w.strides) for w in windows])
    order = [old + (old >= axis) for old in cat_order(tensors) or range(rank)]
    order.insert(order.index(axis + 1), axis)
    return tuple(order)


@general(
    library,
    "stack(Tensor[] tensors, int dim=0) -> Tensor",
    PROMOTE,
    _stack_shape,
    order=_stack_order,
    out_dtype="castable",
    widens=False,
    grad={"tensors": lambda grad, dim: aten.unbind(grad, dim)},
    cuda=_specialize,
    optimized=_specialize,
    tags=[Tag.data_movement],
)
def stack(tensors: list[Array], dim: int, result: TensorDescriptor) -> Array:
    return np.stack([dtypes.cast(array, result.dtype) for array in tensors], dim)
