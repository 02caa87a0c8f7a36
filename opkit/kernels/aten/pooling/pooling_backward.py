"""The backward operators of pooling. Of `self` they read only the shape and the layout."""

import math
from typing import Any

import numpy as np

from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Shape, product
from opkit.core.dtypes import FLOATS, Array, int64
from opkit.core.errors import IndexingError
from opkit.core.tensor import Tensor
from opkit.kernels import general, same
from opkit.kernels.aten import aten, library
from opkit.kernels.aten.conv.windows import add_patches, require_shape
from opkit.kernels.aten.pooling.pooling import averaged, divided, pool_slides, pooled
from opkit.kernels.patterns.ordering import image_order

_WINDOW = "Tensor grad_output, Tensor self, int[2] kernel_size, int[2] stride, int[2] padding"
_MAX = f"{_WINDOW}, int[2] dilation, bool ceil_mode, Tensor indices"
_AVERAGE = f"{_WINDOW}, bool ceil_mode, bool count_include_pad, int? divisor_override"
_INTO = "*, Tensor(a!) grad_input) -> Tensor(a!)"


def _max_shape(
    grad_output: TensorDescriptor,
    self: TensorDescriptor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
    indices: TensorDescriptor,
) -> Shape:
    shape = pooled(self, kernel_size, stride, padding, ceil_mode, dilation)
    require_shape(grad_output, shape, "grad_output")
    require_shape(indices, shape, "indices")
    return self.lens


def _winners(grad: Tensor, indices: Tensor) -> Any:
    planes, places = (
        aten.reshape(x, [*x.shape[:-2], product(x.shape[-2:])]) for x in (grad, indices)
    )
    return aten.reshape(aten.gather(planes, -1, places), indices.shape)


@general(
    library,
    f"max_pool2d_with_indices_backward({_MAX}) -> Tensor",
    same(FLOATS, fixed={"indices": (int64,)}),
    _max_shape,
    order=lambda self: image_order(self),
    out=f"max_pool2d_with_indices_backward.grad_input({_MAX}, {_INTO}",
    grad={"grad_output": _winners, "self": lambda: None},
)
def max_pool2d_with_indices_backward(grad_output: Array, indices: Array, result: Any) -> Array:
    *planes, height, width = result.lens
    outside = indices[(indices < 0) | (indices >= height * width)]
    if outside.size:
        raise IndexingError(
            f"'indices' count within one {height} by {width} plane of 'self', so from 0 to "
            f"{height * width - 1}; found {outside[0]}."
        )
    starts = np.arange(math.prod(planes)).reshape(*planes, 1, 1) * (height * width)
    # Windows overlap, so one element can win several times. `bincount` adds up all its shares.
    sums = np.bincount((starts + indices).ravel(), grad_output.ravel(), result.numel)
    return sums.reshape(result.lens)


def _average_shape(
    grad_output: TensorDescriptor,
    self: TensorDescriptor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    divisor_override: int | None,
) -> Shape:
    shape = averaged(self, kernel_size, stride, padding, ceil_mode, divisor_override)
    require_shape(grad_output, shape, "grad_output")
    return self.lens


def _averages(
    grad: Tensor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Any:
    options = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    return aten.avg_pool2d(grad, *options)


@general(
    library,
    f"avg_pool2d_backward({_AVERAGE}) -> Tensor",
    same((int64, *FLOATS)),
    _average_shape,
    order=lambda self: image_order(self),
    out=f"avg_pool2d_backward.grad_input({_AVERAGE}, {_INTO}",
    grad={"grad_output": _averages, "self": lambda: None},
)
def avg_pool2d_backward(
    grad_output: Array,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    count_include_pad: bool,
    divisor_override: int | None,
    result: Any,
) -> Array:
    along = pool_slides(kernel_size, stride, padding, [1])
    shares = divided(grad_output, along, result.lens, count_include_pad, divisor_override)
    shape = (*shares.shape[:-2], *(slide.size for slide in along), *shares.shape[-2:])
    return add_patches(
        np.broadcast_to(shares[..., None, None, :, :], shape), along, result.lens[-2:]
    )
