"""Planning a convolution: pad, view every window, reshape that view into a matrix, multiply.

The reshape is what is called im2col. For a window of one element it is a view, and copies nothing.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opkit.backends.cpu.loops import Axis
from opkit.core.descriptor import TensorDescriptor
from opkit.kernels.aten.windows import Slide
from opkit.kernels.cpu import moving, products
from opkit.kernels.cpu.programs import kernel
from opkit.kernels.cpu.regions import Launch, Region, Steps

_PIECE_BYTES = 1 << 23  # of scratch, so that it is still in the last cache when it is read
_LEAST_PIXELS = 1024  # in a piece: BLAS rearranges all the weights for each one


def _pieces(length: int, most: int) -> Iterator[tuple[int, int]]:
    """Starts and lengths that are nearly equal."""
    step = math.ceil(length / math.ceil(length / max(most, 1)))
    return ((start, min(step, length - start)) for start in range(0, length, step))


def _is_channels_last(out: Region) -> bool:
    return out.strides[1] == 1 and out.lens[1] > 1


def _windows(steps: Steps, images: Region, along: Sequence[Slide], out: Region) -> Region:
    """A view with the axes (N, C, *window, *pixels), of a padded copy if there is padding."""
    if any(slide.padding for slide in along):
        befores = (0, 0, *(slide.padding for slide in along))
        lens = tuple(n + 2 * before for n, before in zip(images.lens, befores, strict=True))
        rank = len(lens)
        order = (0, *range(2, rank), 1) if _is_channels_last(out) else None
        padded = steps.scratch("padded", images.dtype, lens, order)
        moving.pad(steps, images, padded, befores, steps.constant(np.zeros((), images.dtype)))
        images = padded
    pairs = list(zip(along, images.strides[2:], strict=True))
    return images.view(
        (*images.lens[:2], *(slide.size for slide in along), *out.lens[2:]),
        (
            *images.strides[:2],
            *(s.dilation * n for s, n in pairs),
            *(s.stride * n for s, n in pairs),
        ),
    )


def _filters(steps: Steps, weight: Region, groups: int, out: Region) -> Region:
    """As (groups, results, taps), with the taps in the order that the input has them in."""
    rank = len(weight.lens)
    if _is_channels_last(out):
        weight = weight.permute(0, *range(2, rank), 1)
    return moving.reshaped(steps, "filters", weight, 1, rank - 1).split(0, groups)


def _multiply(steps: Steps, windows: Region, filters: Region, out: Region) -> None:
    rank, groups = len(out.lens) - 2, filters.lens[0]
    windows, out, last = windows.split(1, groups), out.split(1, groups), _is_channels_last(out)
    if last:  # a row for each pixel of each image
        taps, pixels = range(3, 3 + rank), range(3 + rank, 3 + 2 * rank)
        windows = windows.permute(0, *pixels, 1, *taps, 2)
        rows = moving.reshaped(steps, "windows", windows, rank + 1, 1, rank + 1)
        sums: Any = out.permute(1, 0, *range(3, 3 + rank), 2).joined(1, rank + 1, 1)
        products.multiply(steps, rows.permute(1, 0, 2), filters.permute(0, 2, 1), sums)
    else:  # a column for each pixel, and a product for each image
        columns = moving.reshaped(steps, "windows", windows, 1, 1, rank + 1, rank)
        sums = out.joined(1, 1, 1, rank)
        products.multiply(steps, filters, columns, sums)


def _by_products(steps: Steps, windows: Region, filters: Region, out: Region) -> None:
    """The matrix repeats the input, so that of a large image is made a few rows at a time."""
    height, size = out.lens[2], out.dtype.itemsize
    pixels = out.size // out.lens[1]
    most = max(height * _PIECE_BYTES // (windows.size * size), height * _LEAST_PIXELS // pixels)
    for start, length in _pieces(height, most):
        part = windows.narrow(len(out.lens), start, length)
        _multiply(steps, part, filters, out.narrow(2, start, length))


def _depthwise(steps: Steps, windows: Region, taps: Region, bias: Any, out: Region) -> None:
    rank, last = len(out.lens) - 2, _is_channels_last(out)
    window, gaps = windows.lens[2 : 2 + rank], windows.strides[2 : 2 + rank]
    offsets = tuple(int(np.dot(tap, gaps)) for tap in np.ndindex(window))
    strides = (*windows.strides[:2], *windows.strides[2 + rank :])
    batch, channels, *pixels = map(Axis, out.lens, zip(strides, out.strides, strict=True))
    if last:
        *outer, lines, line = batch, *pixels, channels
    else:
        *outer, lines, line = batch, channels, *[Axis(1, (0, 0))] * (2 - rank), *pixels
    regions = [region for region in (windows, taps, bias, out) if region is not None]
    launch = kernel("aten/convolution.cpp", "depthwise", out.dtype, last).fit(
        math.prod(axis.length for axis in outer),
        *(windows.descriptor, taps.descriptor, bias and bias.descriptor, out.descriptor),
        *(moving.flat(outer[::-1]), len(outer)),
        (lines.length, lines.steps[0], line.length, line.steps[0]),
        *(offsets, len(offsets), channels.length),
        cost=1 + len(offsets) / 4,
    )
    steps.add_over(launch, *regions)


def _dense(steps: Steps, name: str, region: Region) -> Region:
    return region if region.descriptor.is_contiguous else moving.packed(steps, name, region)


def fit(descriptors: Sequence[TensorDescriptor], along: Sequence[Slide], groups: int) -> Launch:
    """For `(input, weight, [bias,] out)`, of floats."""
    steps = Steps(*descriptors)
    *operands, result = steps.arguments
    images, weight, *biases = (moving.widened(steps, f"{x.slot}", x) for x in operands)
    out, bias = products.wide_result(steps, result), biases[0] if biases else None
    is_depthwise = images.lens[1] == groups == out.lens[1] > 1
    if is_depthwise:
        weight = _dense(steps, "taps", weight.permute(*range(1, len(weight.lens)), 0))
        bias = bias and _dense(steps, "bias", bias)
        scratch = 4 * images.size  # one pass over it is so quick that only a near cache will do
    else:
        weight = _filters(steps, weight, groups, out)
        scratch = out.size // out.lens[1] * groups * weight.lens[2]
    batch = out.lens[0]
    for start, count in _pieces(batch, batch * _PIECE_BYTES // (scratch * out.dtype.itemsize)):
        part = out.narrow(0, start, count)
        windows = _windows(steps, images.narrow(0, start, count), along, part)
        if is_depthwise:
            _depthwise(steps, windows, weight, bias, part)
            continue
        _by_products(steps, windows, weight, part)
        if bias is not None:
            column = bias.view((*bias.lens, *[1] * len(along)), (*bias.strides, *[0] * len(along)))
            products.add_scaled(steps, part, column, part)
    if out is not result:
        moving.copy(steps, out, result)
    return steps.finished()
