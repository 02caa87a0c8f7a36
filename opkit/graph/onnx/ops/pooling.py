"""Pooling over any number of axes, and MaxUnpool."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from opkit.core.conditions import known, require
from opkit.core.devices import META
from opkit.core.dims import Dim, Shape, Truth, product
from opkit.core.dtypes import FLOATS, int64, widened
from opkit.core.errors import InvalidValueError, UnsupportedError
from opkit.core.tensor import Tensor
from opkit.graph.onnx.ops.common import (
    Ints,
    is_meta_or_empty,
    padded,
    per_axis,
    require_shape,
    shape_operand,
    zeros,
)
from opkit.graph.onnx.ops.reductions import norm
from opkit.graph.onnx.ops.sliding_window import WindowAxis, all_windows, unfolded, window_axes
from opkit.graph.onnx.table import operator
from opkit.kernels.aten.conv.windows import Slide, window_count
from opkit.kernels.typed import aten


def _check_images(x: Tensor) -> None:
    require(x.ndim > 2, f"'X' needs N, C and at least one more axis, found shape {x.shape}.")
    for length in x.shape[1:]:
        require(
            (x.shape[0] == 0) | (length > 0),
            f"only the batch of 'X' may be empty, found {x.shape}.",
        )


def _results_differ(what: str, remedy: str) -> UnsupportedError:
    return UnsupportedError(f"ONNX and ONNX Runtime give different results for {what}.\n{remedy}")


def _windows(
    x: Tensor, sizes: Sequence[int], auto_pad: str, ceil_mode: int, *options: Ints
) -> tuple[list[WindowAxis], Shape]:
    """The axes, and the result's shape."""
    _check_images(x)
    axes = window_axes(x.shape, per_axis(sizes, len(sizes), "kernel_shape", 1), auto_pad, *options)
    if not auto_pad.startswith("SAME"):
        return axes, (*x.shape[:2], *(axis.pooled(ceil_mode) for axis in axes))
    # ONNX Runtime pads as if there were no dilation. Every window then starts inside the input.
    axes = [axis.with_same_padding(auto_pad, axis.size) for axis in axes]
    if x.storage.device is not META and any(axis.span != axis.size for axis in axes):
        raise _results_differ(f"'dilations' with {auto_pad}", "Give 'pads' instead.")
    return axes, (*x.shape[:2], *(_same_count(axis, ceil_mode) for axis in axes))


def _same_count(axis: WindowAxis, ceil_mode: int) -> Dim:
    if axis.span == axis.size:
        return (axis.length + axis.stride - 1) // axis.stride
    if ceil_mode:
        axis.pooled(False)  # for its check
        return (axis.room + axis.stride - 1) // axis.stride + 1
    return axis.pooled(False)


def _reduced(
    x: Tensor, axes: list[WindowAxis], shape: Shape, reduce: Callable[..., Tensor], fill: float = 0
) -> Tensor:
    """Maxima, sums and norms can go axis by axis, which is less work than window by window."""
    x = padded(x, list(map(WindowAxis.padding_for, axes, shape[2:])), fill)
    for place, axis in enumerate(axes, 2):
        x = reduce(unfolded(x, axis, place), [-1])
    return x


def _aten_pool(
    pool: Callable[..., Tensor], x: Tensor, axes: list[WindowAxis], shape: Shape
) -> Tensor | None:
    """The result of one of aten's 2-D pools, or None if that cannot have the same windows.

    The call is `pool(images, size, stride, padding, dilation, ceil_mode)`. The far end needs no
    padding of its own, since a window that hangs over it is cut short.
    """
    if len(axes) > 2 or not all(0 <= axis.before <= axis.size // 2 for axis in axes):
        return None
    plane = [WindowAxis(1, 1, 1, 1, 0, 0), *axes][-2:]  # one axis is a plane with one row
    along = [Slide(axis.size, axis.stride, axis.before, axis.dilation) for axis in plane]
    if any(a.length + 2 * a.before < a.span for a in plane):
        return None

    def are_right(ceil_mode: bool) -> list[Truth]:
        counts = (window_count(s, a.length, ceil_mode) for s, a in zip(along, plane, strict=True))
        return [a == b for a, b in zip(counts, (1, *shape[2:])[-2:], strict=True)]

    # A mode that is right at every size goes first, so that a compiled program needs no guard.
    for ceil_mode in sorted((False, True), key=lambda mode: not all(map(known, are_right(mode)))):
        if all(are_right(ceil_mode)):
            options = *map(list, zip(*along, strict=True)), ceil_mode
            if len(axes) == 2:
                return pool(x, *options)
            return aten.squeeze(pool(aten.unsqueeze(x, 2), *options), 2)
    return None


@operator("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
    outputs: int,
) -> Tensor | tuple[Tensor, Tensor]:
    axes, shape = _windows(x, kernel_shape, auto_pad, ceil_mode, pads, strides, dilations)
    if is_meta_or_empty(shape, x):
        return zeros(shape, x), zeros(shape, x, int64)
    if outputs == 1 and (best := _aten_pool(aten.max_pool2d, x, axes, shape)) is not None:
        return best
    lowest = -np.inf if x.dtype in FLOATS else int(np.iinfo(x.dtype).min)
    best = _reduced(x, axes, shape, aten.amax, lowest)
    if outputs == 1:
        return best
    # An index counts through the whole input. Of equal values the first wins, and padding never.
    values, indices = all_windows(x, axes, shape[2:], lowest), _flat_indices(x, storage_order)
    indices = all_windows(indices, axes, shape[2:], -1)
    wins = ((values == best.unsqueeze(-1)) | (values != values)) & (indices >= 0)
    first = aten.argmax(wins.to(int64), -1, True)
    return best, aten.gather(indices, -1, first).squeeze(-1)


def _flat_indices(x: Tensor, column_major: int) -> Tensor:
    indices = aten.arange(x.descriptor.numel, device=x.device)
    order = [0, 1, *(range(x.ndim - 1, 1, -1) if column_major else range(2, x.ndim))]
    return indices.reshape([x.shape[axis] for axis in order]).permute(order)


@operator("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    axes, shape = _windows(x, kernel_shape, auto_pad, ceil_mode, pads, strides, dilations)
    if is_meta_or_empty(shape, x):
        return zeros(shape, x)

    def pool(
        images: Tensor, size: Ints, stride: Ints, padding: Ints, _: Ints, ceil: bool
    ) -> Tensor:
        return aten.avg_pool2d(images, size, stride, padding, ceil, bool(count_include_pad))

    counts_alike = not count_include_pad or all(a.before == a.after for a in axes)
    is_plain = counts_alike and all(axis.dilation == 1 for axis in axes)
    if is_plain and (means := _aten_pool(pool, x, axes, shape)) is not None:
        return means
    sums = _reduced(x.to(widened(x.dtype)), axes, shape, aten.sum)
    # The divisors are the same sums over ones. What hangs over the padding never counts.
    if count_include_pad:
        hangs_over = (a.padding_for(n)[1] > a.after for a, n in zip(axes, shape[2:], strict=True))
        if ceil_mode and any(hangs_over) and any(axis.span != axis.size for axis in axes):
            raise _results_differ("dilated windows that hang over the end", "Turn 'ceil_mode' off.")
        axes = [a._replace(length=a.length + a.before + a.after, before=0) for a in axes]
    ones = aten.ones([1, 1, *(axis.length for axis in axes)], dtype=sums.dtype, device=x.device)
    return (sums / aten.clamp(_reduced(ones, axes, shape, aten.sum), 1)).to(x.dtype)


def _check_order(p: int) -> None:
    if p < 1:
        raise InvalidValueError(f"'p' must be 1 or more, found {p}.")


@operator("LpPool", since=2)
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    p: int = 2,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    axes, shape = _windows(x, kernel_shape, auto_pad, ceil_mode, pads, strides, dilations)
    _check_order(p)
    if is_meta_or_empty(shape, x):
        return zeros(shape, x)
    # The norm of the rows' norms is that of the window.
    return _reduced(x, axes, shape, lambda rows, _: norm(rows, [x.ndim], False, p)).to(x.dtype)


def _global_pool(x: Tensor, reduce: Callable[..., Tensor]) -> Tensor:
    _check_images(x)
    shape = (*x.shape[:2], *[1] * (x.ndim - 2))
    return zeros(shape, x) if is_meta_or_empty(shape, x) else reduce(x, [*range(2, x.ndim)], True)


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return _global_pool(x, aten.mean)


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return _global_pool(x, aten.amax)


@operator("GlobalLpPool", since=2)
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    _check_order(p)
    return _global_pool(x, functools.partial(norm, p=p)).to(x.dtype)


@operator("MaxUnpool", since=9)
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    sizes = per_axis(kernel_shape, len(kernel_shape), "kernel_shape", 1)
    axes = window_axes(x.shape, sizes, "NOTSET", pads, strides, None)
    require_shape(indices, x.shape, "I")
    if output_shape is None:
        lens = [(a.length - 1) * a.stride + a.size - a.before - a.after for a in axes]
        shape = (*x.shape[:2], *lens)
        for length in lens:
            require(length >= 0, f"the padding leaves an output of length {length}.")
    else:
        shape = shape_operand(output_shape, "output_shape")
        require(len(shape) == x.ndim, f"'output_shape' {shape} needs the rank of 'X' {x.shape}.")
    if is_meta_or_empty(x.shape, x):
        return zeros(shape, x)
    flat = aten.scatter(zeros([product(shape)], x), 0, indices.reshape(-1), x.reshape(-1))
    return flat.reshape(shape)
