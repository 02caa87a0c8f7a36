"""Max and average pooling over the last two axes, and their backward operators.

A backward operator reads only the shape and the layout of `self`.
"""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from opkit.backends.iterator import Ints, coalesce, coordinate
from opkit.backends.launch import Buffer, Schedule
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import CPU
from opkit.core.dims import Shape, product
from opkit.core.dtypes import FLOATS, NUMBERS, Array, DType, int64
from opkit.core.errors import IndexingError, InvalidValueError
from opkit.core.tensor import Tensor
from opkit.kernels import general, same
from opkit.kernels.aten import ConcreteDescriptor, function_only, library
from opkit.kernels.aten.conv.windows import (
    Slide,
    col2im,
    im2col,
    per_axis,
    require_images,
    require_shape,
    slides,
    window_count,
)
from opkit.kernels.aten.pooling import cpu
from opkit.kernels.aten.reduce.reductions import accumulator, without_overflow
from opkit.kernels.cuda import launch as cuda
from opkit.kernels.patterns.gradients import as_stored
from opkit.kernels.patterns.ordering import image_order
from opkit.kernels.typed import aten

_WINDOW = "Tensor self, int[2] kernel_size, int[2] stride=[], int[2] padding=0"
_TAPS = (-4, -3)  # the window's own axes, in what `im2col` returns


def _pool_slides(
    size: list[int], stride: list[int], padding: list[int], dilation: Sequence[int]
) -> list[Slide[int]]:
    along = slides(per_axis(size, 2, "kernel_size", 1), stride or size, padding, dilation)
    if any(slide.padding > slide.size // 2 for slide in along):
        raise InvalidValueError(
            f"'padding' may be half of 'kernel_size' {size} at most, found {padding}."
        )
    return along


def _pooled_shape(
    self: TensorDescriptor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    dilation: Sequence[int] = (1,),
) -> Shape:
    along = _pool_slides(kernel_size, stride, padding, dilation)
    require_images(self, 2)
    counts = (
        window_count(slide, n, ceil_mode) for slide, n in zip(along, self.lens[-2:], strict=True)
    )
    return (*self.lens[:-2], *counts)


def launch_pooling(
    schedule: Schedule, name: str, self: Buffer, outs: tuple[Buffer, ...], *options: object
) -> None:
    """Add a launch of a kernel of pooling.cu. They all start with the same parameters."""
    strides, rank = self.broadcast_strides(), self.ndim
    places = (*strides[:-2], 0, 0), coordinate(-2, rank), coordinate(-1, rank)
    over = coalesce(outs[0].lens, outs[0].strides, *places)
    cuda.launch(
        *(schedule, Path(__file__).with_suffix(".cu"), name, *cuda.blocks_for(over.size)),
        *(self, *outs, over, self.lens[-2:], strides[-2:], *options),
        T=self.dtype,
        Wide=cuda.accumulator(self.dtype),
    )


def _lowest(dtype: DType) -> float:
    return -np.inf if dtype in FLOATS else np.iinfo(dtype).min


def _specialize_max(
    schedule: Schedule,
    self: Buffer,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    out: Buffer | tuple[Buffer, Buffer],
) -> None:
    values, indices = (out, None) if isinstance(out, Buffer) else out
    along = _pool_slides(kernel_size, stride, padding, dilation)
    if schedule.device is CPU:
        return cpu.max_pool(schedule, self, values, indices, along)
    outs = values, indices or schedule.scratch(int64, values.lens, values.order)
    pairs = zip(*along, strict=True)
    return launch_pooling(schedule, "max_pool", self, outs, *pairs, _lowest(self.dtype))


def _max_gradient(
    grad: tuple[Tensor, None],
    result: tuple[Tensor, Tensor],
    self: Tensor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
) -> Tensor:
    options = kernel_size, stride, padding, dilation, ceil_mode
    return aten.max_pool2d_with_indices_backward(grad[0], self, *options, result[1])


@general(
    library,
    f"max_pool2d_with_indices({_WINDOW}, int[2] dilation=1, bool ceil_mode=False)"
    " -> (Tensor, Tensor)",
    same(NUMBERS, results=(None, int64)),
    lambda self, kernel_size, stride, padding, ceil_mode, dilation: (
        [_pooled_shape(self, kernel_size, stride, padding, ceil_mode, dilation)] * 2
    ),
    order=lambda self: image_order(self),
    out=f"max_pool2d_with_indices.out({_WINDOW}, int[2] dilation=1, bool ceil_mode=False, *,"
    " Tensor(a!) out, Tensor(b!) indices) -> (Tensor(a!), Tensor(b!))",
    grad=as_stored(self=_max_gradient),
    cuda=_specialize_max,
    optimized=_specialize_max,
)
def max_pool2d_with_indices(
    self: Array,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    result: ConcreteDescriptor,
) -> tuple[Array, Array]:
    along, counts = _pool_slides(kernel_size, stride, padding, dilation), result.lens[-2:]
    values = np.ascontiguousarray(im2col(self, along, counts, _lowest(self.dtype)))
    best = values.max(_TAPS)
    # An index counts within one image plane. Padding gets one past the end, so that it never wins.
    end = self.shape[-2] * self.shape[-1]
    plane = np.arange(end, dtype=np.min_scalar_type(end)).reshape(self.shape[-2:])
    places = im2col(plane, along, counts, end)
    first = np.where(values == np.expand_dims(best, _TAPS), places, end).min(_TAPS)
    if np.isnan(best).any():  # of equal values PyTorch keeps the first, but of NaNs the last
        first = np.where(np.isnan(best), np.where(np.isnan(values), places, 0).max(_TAPS), first)
    return best, np.minimum(first, end - 1)


def _values_gradient(
    grad: Tensor,
    self: Tensor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: Sequence[int],
    ceil_mode: bool,
) -> Tensor:
    """It computes the indices again, so that the forward call need not store them."""
    options = kernel_size, stride, padding, dilation, ceil_mode
    indices = aten.max_pool2d_with_indices(self, *options)[1]
    return aten.max_pool2d_with_indices_backward(grad, self, *options, indices)


@general(
    library,
    f"max_pool2d({_WINDOW}, int[2] dilation=1, bool ceil_mode=False) -> Tensor",
    same(NUMBERS),
    _pooled_shape,
    order=lambda self: image_order(self),
    out=None,
    grad=as_stored(self=_values_gradient),
    cuda=_specialize_max,
    optimized=_specialize_max,
)
def max_pool2d(
    self: Array,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: Sequence[int],
    result: ConcreteDescriptor,
) -> Array:
    along = _pool_slides(kernel_size, stride, padding, dilation)
    largest: Array = im2col(self, along, result.lens[-2:], _lowest(self.dtype)).max(_TAPS)
    return largest


def _divisors(slide: Slide[int], length: int, count: int, count_include_pad: bool) -> Array:
    """How many elements each window averages. Any overhang beyond the padding never counts."""
    margin = slide.padding if count_include_pad else 0
    starts = np.arange(count) * slide.stride - slide.padding
    return np.minimum(starts + slide.size, length + margin) - np.maximum(starts, -margin)


def _divided(
    sums: Array, along: list[Slide[int]], lens: Ints, count_include_pad: bool, override: int | None
) -> Array:
    """Divide each window's sum by its divisor, for an image of `lens`. Integers round towards 0."""
    sides = map(_divisors, along, lens[-2:], sums.shape[-2:], [count_include_pad] * 2)
    divisor = np.asarray(override or np.outer(*sides), sums.dtype)
    means: Array = (
        sums / divisor if sums.dtype in FLOATS else (sums - np.fmod(sums, divisor)) // divisor
    )
    return means


def _average_shape(
    self: TensorDescriptor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    divisor_override: int | None,
) -> Shape:
    if divisor_override == 0:
        raise InvalidValueError("'divisor_override' must not be 0.")
    return _pooled_shape(self, kernel_size, stride, padding, ceil_mode)


def _average_gradient(
    grad: Tensor,
    self: Tensor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Tensor:
    options = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    return aten.avg_pool2d_backward(grad, self, *options)


def _specialize_average(
    schedule: Schedule,
    self: Buffer,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    count_include_pad: bool,
    divisor_override: int | None,
    out: Buffer,
) -> None:
    along, divisor = _pool_slides(kernel_size, stride, padding, [1]), divisor_override or 0
    if schedule.device is CPU:
        return cpu.avg_pool(schedule, self, out, along, count_include_pad, divisor)
    size, step, pads, _ = zip(*along, strict=True)
    margin = pads if count_include_pad else (0, 0)
    return launch_pooling(schedule, "avg_pool", self, (out,), size, step, pads, margin, divisor)


@general(
    library,
    f"avg_pool2d({_WINDOW}, bool ceil_mode=False, bool count_include_pad=True,"
    " int? divisor_override=None) -> Tensor",
    same((int64, *FLOATS)),
    _average_shape,
    order=lambda self: image_order(self),
    grad=as_stored(self=_average_gradient),
    cuda=_specialize_average,
    optimized=_specialize_average,
)
def avg_pool2d(
    self: Array,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    count_include_pad: bool,
    divisor_override: int | None,
    result: ConcreteDescriptor,
) -> Array:
    along, counts = _pool_slides(kernel_size, stride, padding, [1]), result.lens[-2:]

    def averages(array: Array) -> Array:
        sums = im2col(array, along, counts).sum(_TAPS, accumulator(array))
        return _divided(sums, along, self.shape, count_include_pad, divisor_override)

    return without_overflow(averages, self)


_BACKWARD = "Tensor grad_output, Tensor self, int[2] kernel_size, int[2] stride, int[2] padding"
_MAX_BACKWARD = f"{_BACKWARD}, int[2] dilation, bool ceil_mode, Tensor indices"
_AVG_BACKWARD = f"{_BACKWARD}, bool ceil_mode, bool count_include_pad, int? divisor_override"
_INTO = "*, Tensor(a!) grad_input) -> Tensor(a!)"


def _max_backward_shape(
    grad_output: TensorDescriptor,
    self: TensorDescriptor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
    indices: TensorDescriptor,
) -> Shape:
    shape = _pooled_shape(self, kernel_size, stride, padding, ceil_mode, dilation)
    require_shape(grad_output, shape, "grad_output")
    require_shape(indices, shape, "indices")
    return self.lens


def _max_backward_gradient(grad: Tensor, indices: Tensor) -> Tensor:
    planes, places = (
        aten.reshape(x, [*x.shape[:-2], product(x.shape[-2:])]) for x in (grad, indices)
    )
    return aten.reshape(aten.gather(planes, -1, places), indices.shape)


@general(
    library,
    f"max_pool2d_with_indices_backward({_MAX_BACKWARD}) -> Tensor",
    same(FLOATS, fixed={"indices": (int64,)}),
    _max_backward_shape,
    order=lambda self: image_order(self),
    out=f"max_pool2d_with_indices_backward.grad_input({_MAX_BACKWARD}, {_INTO}",
    grad={"grad_output": _max_backward_gradient, "self": lambda: None},
)
def max_pool2d_with_indices_backward(
    grad_output: Array, indices: Array, result: ConcreteDescriptor
) -> Array:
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


def _average_backward_shape(
    grad_output: TensorDescriptor,
    self: TensorDescriptor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    divisor_override: int | None,
) -> Shape:
    shape = _average_shape(self, kernel_size, stride, padding, ceil_mode, divisor_override)
    require_shape(grad_output, shape, "grad_output")
    return self.lens


def _average_backward_gradient(
    grad: Tensor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Tensor:
    options = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    return aten.avg_pool2d(grad, *options)


@general(
    library,
    f"avg_pool2d_backward({_AVG_BACKWARD}) -> Tensor",
    same((int64, *FLOATS)),
    _average_backward_shape,
    order=lambda self: image_order(self),
    out=f"avg_pool2d_backward.grad_input({_AVG_BACKWARD}, {_INTO}",
    grad={"grad_output": _average_backward_gradient, "self": lambda: None},
)
def avg_pool2d_backward(
    grad_output: Array,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    count_include_pad: bool,
    divisor_override: int | None,
    result: ConcreteDescriptor,
) -> Array:
    along = _pool_slides(kernel_size, stride, padding, [1])
    shares = _divided(grad_output, along, result.lens, count_include_pad, divisor_override)
    shape = (*shares.shape[:-2], *(slide.size for slide in along), *shares.shape[-2:])
    return col2im(np.broadcast_to(shares[..., None, None, :, :], shape), along, result.lens[-2:])


function_only("avg_pool2d max_pool2d max_pool2d_with_indices")
