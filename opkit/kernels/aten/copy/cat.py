"""`cat` joins tensors along an axis that they have, and `stack` along a new one.

`hstack` and its kin first give their inputs enough axes.
"""

from functools import partial

import numpy as np

from opkit.backends.launch import Buffer, Declined, Schedule
from opkit.core import dtypes
from opkit.core.conditions import known, require, require_equal, wrap_axis
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import CPU
from opkit.core.dims import Dim, Shape, total, typical
from opkit.core.dtypes import Array
from opkit.core.errors import InvalidValueError
from opkit.core.shape_env import has_hints
from opkit.core.tensor import Tensor
from opkit.dispatch.definition import Tag
from opkit.kernels import PROMOTE, composite, elementwise, general
from opkit.kernels.aten import library
from opkit.kernels.aten.views.axes import at_least
from opkit.kernels.aten.views.views import unsqueeze
from opkit.kernels.patterns.ordering import Order, image_order, looks_channels_last
from opkit.kernels.typed import aten

# On the CPU, more parts than the first number must average the second number of elements.
_FEW_PARTS, _LEAST_PART = 16, 1024
_FEW_COMPILED = 256  # in a compiled graph, where a launch costs less than a part does in Python


def _takes_part(shape: Shape) -> bool:
    """Whether `cat` uses an input. As in PyTorch, one of shape (0,) is skipped at any rank."""
    return not (len(shape) == 1 and known(shape[0] == 0))


def _cat_shape(tensors: list[TensorDescriptor], dim: int) -> Shape:
    if not tensors:
        raise InvalidValueError("'tensors' must hold at least one tensor.")
    require(all(t.lens for t in tensors), "a 0-dim tensor has no axis to join; unsqueeze it first.")
    first, *rest = [t.lens for t in tensors if _takes_part(t.lens)] or [()]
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


def _cat_gradient(grad: Tensor, tensors_shape: list[Shape], dim: int) -> list[Tensor]:
    parts = []
    start: Dim = 0
    for shape in tensors_shape:
        if _takes_part(shape):
            parts.append(aten.slice(grad, dim, start, start + shape[dim]))
            start = start + shape[dim]
        else:
            parts.append(aten.zeros([0], dtype=grad.dtype, device=grad.device))
    return parts


def _specialize(schedule: Schedule, tensors: list[Buffer], dim: int, strided_out: Buffer) -> None:
    """Add a copy for each input. For `stack`, an input first gets an axis of length 1."""
    most = max(
        _FEW_COMPILED if has_hints() else _FEW_PARTS, typical(strided_out.numel) // _LEAST_PART
    )
    if schedule.device is CPU and len(tensors) > most:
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
    parts = [dtypes.cast(array, result.dtype) for array in tensors if _takes_part(array.shape)]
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
    """The memory order of PyTorch's result.

    PyTorch calls `cat` along `dim` and splits that axis in two. If the new axis is the last, it
    unsqueezes the inputs first.
    """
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


_joining = partial(composite, library, out_dtype="castable", tags=[Tag.data_movement])


@_joining("hstack(Tensor[] tensors) -> Tensor")
def hstack(tensors: list[Tensor]) -> Tensor:
    parts = [at_least(1, each) for each in tensors]
    return aten.cat(parts, 1 if parts and parts[0].ndim > 1 else 0)


@_joining("vstack(Tensor[] tensors) -> Tensor")
def vstack(tensors: list[Tensor]) -> Tensor:
    return aten.cat([at_least(2, each) for each in tensors], 0)


@_joining("dstack(Tensor[] tensors) -> Tensor")
def dstack(tensors: list[Tensor]) -> Tensor:
    return aten.cat([at_least(3, each) for each in tensors], 2)


@_joining("column_stack(Tensor[] tensors) -> Tensor")
def column_stack(tensors: list[Tensor]) -> Tensor:
    return aten.cat([x if x.ndim > 1 else aten.unsqueeze(at_least(1, x), 1) for x in tensors], 1)
