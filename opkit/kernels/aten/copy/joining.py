"""Joining tensors along an axis that they have, or along a new one."""

from typing import Any

import numpy as np

from opkit.core import dtypes
from opkit.core.conditions import known, require, require_equal, wrap_axis
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape, total
from opkit.core.dtypes import Array
from opkit.core.errors import InvalidValueError
from opkit.core.tensor import Tensor
from opkit.kernels import PROMOTE, general
from opkit.kernels.aten import aten, library
from opkit.kernels.aten.copy.copies import fit_with
from opkit.kernels.aten.views.views import unsqueeze
from opkit.kernels.cuda import elementwise
from opkit.kernels.patterns.ordering import Order, image_order, looks_channels_last
from opkit.kernels.walks import window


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


def _cat_on_cuda(tensors: list[Tensor], dim: int, strided_out: Tensor) -> None:
    out, start = strided_out, 0
    for part in (each for each in tensors if _counts(each.shape)):
        elementwise.copy(window(out, part.shape, out.strides, start * out.strides[dim]), part)
        start += int(part.shape[dim])


def _fit(tensors: list[Any], dim: int, strided_out: Any) -> Any:
    return fit_with("copying.join", tensors, dim, strided_out)


@general(
    library,
    "cat(Tensor[] tensors, int dim=0) -> Tensor",
    PROMOTE,
    _cat_shape,
    order=cat_order,
    out_dtype="castable",
    widens=False,
    grad={"tensors": _cat_gradient},
    cuda=_cat_on_cuda,
    optimized=_fit,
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


def _stack_on_cuda(tensors: list[Tensor], dim: int, strided_out: Tensor) -> None:
    strides = list(strided_out.strides)
    step = strides.pop(dim)
    for place, part in enumerate(tensors):
        elementwise.copy(window(strided_out, part.shape, strides, place * step), part)


@general(
    library,
    "stack(Tensor[] tensors, int dim=0) -> Tensor",
    PROMOTE,
    _stack_shape,
    order=_stack_order,
    out_dtype="castable",
    widens=False,
    grad={"tensors": lambda grad, dim: aten.unbind(grad, dim)},
    cuda=_stack_on_cuda,
    optimized=_fit,
)
def stack(tensors: list[Array], dim: int, result: TensorDescriptor) -> Array:
    return np.stack([dtypes.cast(array, result.dtype) for array in tensors], dim)
