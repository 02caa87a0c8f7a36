"""Operators that move an image's elements to other places: into windows, blocks and channels."""

import math
from collections.abc import Sequence
from typing import Any

from opkit.core.conditions import require, require_equal
from opkit.core.dims import product
from opkit.core.errors import InvalidValueError
from opkit.core.tensor import Tensor
from opkit.graph.onnx.ops.precision import rounded_once
from opkit.graph.onnx.ops.shaping import given_shape
from opkit.graph.onnx.ops.table import aten, operator
from opkit.graph.onnx.ops.windows import (
    Ints,
    axes_of,
    expect,
    holds_nothing,
    one_of,
    option,
    taps,
    zeros,
)


@operator("MaxUnpool", since=9)
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Ints = None,
    strides: Ints = None,
) -> Any:
    sizes = option(kernel_shape, len(kernel_shape), "kernel_shape", 1)
    axes = axes_of(x.shape, sizes, "NOTSET", pads, strides, None)
    expect(indices, x.shape, "I")
    if output_shape is None:
        lens = [(a.length - 1) * a.stride + a.size - a.before - a.after for a in axes]
        shape = (*x.shape[:2], *lens)
        for length in lens:
            require(length >= 0, f"the padding leaves an output of length {length}.")
    else:
        shape = given_shape(output_shape, "output_shape")
        require(len(shape) == x.ndim, f"'output_shape' {shape} needs the rank of 'X' {x.shape}.")
    if holds_nothing(x.shape, x):
        return zeros(shape, x)
    flat = aten.scatter(zeros([product(shape)], x), 0, indices.reshape(-1), x.reshape(-1))
    return flat.reshape(shape)


@operator("Col2Im", since=18)
@rounded_once
def col2im(
    columns: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Any:
    require(columns.ndim == 3, f"'input' must have three axes, found shape {columns.shape}.")
    image: Any = given_shape(image_shape, "image_shape")
    block = given_shape(block_shape, "block_shape")
    batch, rows, count = columns.shape
    axes, size = axes_of((1, 1, *image), block, "NOTSET", pads, strides, dilations), product(block)
    require(size > 0, f"'block_shape' {block} is empty.")
    require(rows % size == 0, f"axis 1 of 'input' {columns.shape} must hold blocks of {block}.")
    counts = [axis.room // axis.stride + 1 for axis in axes]
    require_equal(count, product(counts), f"the columns of 'input' and the blocks in {image}")
    shape = (batch, rows // size, *image)
    if holds_nothing((*shape, count), columns):
        return zeros(shape, columns)
    # Each element goes where the same place of a window over the pixels' numbers points.
    pixels = math.prod(image)
    numbers = aten.arange(pixels, device=columns.device).reshape(1, 1, *image)
    places = taps(numbers, axes, counts, pixels).reshape(count, size).t()
    parts = columns.reshape(batch, rows // size, size * count)
    spare = zeros((*shape[:2], pixels + 1), columns)  # the last takes what lands in the padding
    sums = aten.scatter_add(spare, 2, places.reshape(1, 1, -1).expand(parts.shape), parts)
    return aten.narrow(sums, 2, 0, pixels).reshape(shape)


def _check_blocks(x: Tensor, blocksize: int, mode: str) -> None:
    require(x.ndim == 4, f"'input' must be N, C, H, W; found {x.shape}.")
    one_of(mode, ("DCR", "CRD"), "mode")
    if blocksize < 1:
        raise InvalidValueError(f"'blocksize' must be 1 or more, found {blocksize}.")


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Any:
    _check_blocks(x, blocksize, mode)
    (n, depth, h, w), b = x.shape, blocksize
    require(depth % (b * b) == 0, f"the channels of {x.shape} must be a multiple of {b * b}.")
    shape = (n, depth // (b * b), h * b, w * b)
    if holds_nothing(shape, x):
        return zeros(shape, x)
    if mode == "CRD":
        return aten.pixel_shuffle(x, b)
    return x.reshape(n, b, b, shape[1], h, w).permute(0, 3, 4, 1, 5, 2).reshape(shape)


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Any:
    _check_blocks(x, blocksize, mode)
    (n, c, h, w), b = x.shape, blocksize
    for length in (h, w):
        require(length % b == 0, f"the height and width of {x.shape} must be multiples of {b}.")
    shape = (n, c * b * b, h // b, w // b)
    if holds_nothing(shape, x):
        return zeros(shape, x)
    if mode == "CRD":
        return aten.pixel_unshuffle(x, b)
    return x.reshape(n, c, h // b, b, w // b, b).permute(0, 3, 5, 1, 2, 4).reshape(shape)
