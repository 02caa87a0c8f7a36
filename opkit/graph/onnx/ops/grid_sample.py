"""GridSample and DeformConv, which read an image between its pixels, and AffineGrid."""

import functools
import itertools
from collections.abc import Iterator, Sequence

from opkit.core.conditions import require, require_equal
from opkit.core.dims import Dim, maximum, product
from opkit.core.dtypes import FLOATS, float64, int64, widened
from opkit.core.errors import InvalidValueError
from opkit.core.tensor import Tensor
from opkit.graph.onnx.ops.common import (
    Ints,
    arange_along,
    is_meta_or_empty,
    require_one_of,
    require_shape,
    rounded_once,
    shape_operand,
    upcast,
    zeros,
)
from opkit.graph.onnx.ops.conv import check_window, with_bias
from opkit.graph.onnx.ops.sliding_window import WindowAxis, window_axes
from opkit.graph.onnx.table import operator
from opkit.kernels.aten.resize.grid_sampler import along_axis
from opkit.kernels.typed import aten

Neighbour = tuple[Tensor, Tensor, Tensor]  # a safe index, whether it lies outside, and its weight

_MODES = {"linear": "bilinear", "cubic": "bicubic"}  # their names before opset 20


def _centres(steps: Tensor, length: Dim, align_corners: int) -> Tensor:
    """Pixel centres from -1 to 1. With `align_corners` a lone pixel is at 1, as in ONNX Runtime."""
    span = maximum(length - 1, 1) if align_corners else length
    offset = span - 2 * (length - 1) if align_corners else 1 - length
    return (2 * steps + offset).to(float64) / span


@operator("AffineGrid", since=20)
@rounded_once
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    shape = shape_operand(size, "size")
    require(len(shape) in (4, 5), f"'size' must be N, C, H, W or N, C, D, H, W; found {shape}.")
    image, rank = shape[2:], len(shape) - 2
    require_shape(theta, (shape[0], rank, rank + 1), "theta")
    batch = theta.shape[0]
    columns = aten.unbind(aten.reshape(theta, [batch, *[1] * rank, rank, rank + 1]), -1)
    grid = columns[-1]
    for axis, length in enumerate(image):  # a point is (x, y, z), so the last axis is the first
        steps = arange_along(length, axis + 1, rank + 2, theta.device)
        centres = _centres(steps, length, align_corners).to(theta.dtype)
        grid = grid + centres * columns[rank - 1 - axis]
    return grid


def weighted_corners(images: Tensor, neighbours: Sequence[list[Neighbour]]) -> Iterator[Tensor]:
    """The pixels around some points, one corner at a time, each multiplied by its weight.

    Each has the shape (N, C, points), for neighbours of shape (N, 1, points).
    """
    planes = images.reshape(*images.shape[:2], -1)
    for corner in itertools.product(*neighbours):
        index, outside, weight = corner[0]
        for length, (step, beyond, share) in zip(images.shape[3:], corner[1:], strict=True):
            index, outside, weight = index * length + step, outside | beyond, weight * share
        pixels = aten.gather(planes, 2, index.expand(*planes.shape[:2], index.shape[2]))
        yield aten.masked_fill(pixels, outside, 0) * weight


def linear_neighbours(coordinate: Tensor, length: Dim) -> list[Neighbour]:
    left, found = aten.floor(coordinate), []
    for pixel, weight in ((left, 1 - (coordinate - left)), (left + 1, coordinate - left)):
        outside = ~((pixel >= 0) & (pixel < length))
        found.append((aten.masked_fill(pixel, outside, 0).to(int64), outside, weight))
    return found


@operator("GridSample", since=16)
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    require_one_of(mode, ("nearest", *_MODES, *_MODES.values()), "mode")
    require_one_of(padding_mode, ("zeros", "border", "reflection"), "padding_mode")
    require(x.ndim == grid.ndim > 2, f"'X' {x.shape} and 'grid' {grid.shape} need one rank over 2.")
    require_shape(grid, (x.shape[0], *grid.shape[1:-1], x.ndim - 2), "grid")
    shape = (*x.shape[:2], *grid.shape[1:-1])
    if is_meta_or_empty(shape, x):
        return zeros(shape, x)
    require(x.descriptor.numel > 0, f"'X' {x.shape} has an empty spatial axis.")
    points = grid.to(widened(grid.dtype)).reshape(x.shape[0], 1, -1, x.ndim - 2)
    options = _MODES.get(mode, mode), padding_mode, bool(align_corners)
    # A point names the last axis first.
    neighbours = [along_axis(points[..., -1 - a], n, *options) for a, n in enumerate(x.shape[2:])]
    images = upcast(x) if x.dtype in FLOATS else x.to(float64)
    total = functools.reduce(aten.add, weighted_corners(images, neighbours))
    return total.reshape(shape).to(x.dtype)


@operator("DeformConv", since=19)
def deform_conv(
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    offset_group: int = 1,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    if min(group, offset_group) < 1:
        raise InvalidValueError(f"groups must be 1 or more, found {group} and {offset_group}.")
    axes = window_axes(x.shape, weight.shape[2:], "NOTSET", pads, strides, dilations)
    check_window(axes, kernel_shape, weight)
    (batch, channels), filters, size = x.shape[:2], weight.shape[0], product(weight.shape[2:])
    require_equal(channels, weight.shape[1] * group, "the channels of 'X' and those that 'W' takes")
    require(filters % group == 0, f"axis 0 of 'W' {weight.shape} must split into {group} groups.")
    require(channels % offset_group == 0, f"'X' {x.shape} must split into {offset_group} groups.")
    counts = [axis.pooled(False) for axis in axes]
    require_shape(offset, (batch, offset_group * size * len(axes), *counts), "offset")
    require_shape(mask, (batch, offset_group * size, *counts), "mask")
    shape = (batch, filters, *counts)
    if is_meta_or_empty((*shape, *x.shape), x):
        return with_bias(zeros(shape, x), bias)
    opmath, parts = widened(x.dtype), batch * offset_group
    shifts = offset.to(opmath).reshape(parts, size, len(axes), -1)
    neighbours = [
        linear_neighbours(
            (shifts[:, :, a] + _tap_coordinates(axes, counts, a, x)).reshape(parts, 1, -1), n
        )
        for a, n in enumerate(x.shape[2:])
    ]
    images = x.to(opmath).reshape(parts, -1, *x.shape[2:])
    columns = functools.reduce(aten.add, weighted_corners(images, neighbours))
    columns = columns if mask is None else columns * mask.reshape(parts, 1, -1)
    columns = columns.reshape(batch, group, -1, product(counts))
    y = weight.to(opmath).reshape(group, filters // group, -1) @ columns
    return with_bias(y.reshape(shape).to(x.dtype), bias)


def _tap_coordinates(axes: list[WindowAxis], counts: list[Dim], which: int, x: Tensor) -> Tensor:
    """Where each tap of each window lies along one axis, before its offset: (taps, windows)."""

    def positions(lens: list[Dim]) -> Tensor:
        line = aten.arange(lens[which], device=x.device)
        return line.reshape(-1, *[1] * (len(lens) - which - 1)).expand(lens).reshape(-1)

    axis, in_window = axes[which], positions([axis.size for axis in axes]).unsqueeze(1)
    return in_window * axis.dilation + positions(counts) * axis.stride - axis.before
