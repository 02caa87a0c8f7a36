"""Planning a convolution: pad, view every window, reshape that view into a matrix, multiply.

The reshape is what is called im2col. For a window of one element it is a view, and copies nothing.
Where the matrix would be multiplied by only a few filters, or by one, a kernel reads the view.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from opkit.backends.cpu.loops import Axis
from opkit.core.descriptor import TensorDescriptor
from opkit.kernels.aten.conv.windows import Slide
from opkit.kernels.cpu import moving, products
from opkit.kernels.cpu.programs import kernel
from opkit.kernels.cpu.regions import Launch, Region, Steps

_PIECE_BYTES = 1 << 23  # of scratch, so that it is still in the last cache when it is read
_LEAST_PIXELS = 1024  # in a piece: BLAS rearranges all the weights for each one
_MOST_ELEMENTS = 1 << 33  # of the padded images; the pieces of more would take long to plan
_MOST_TAPS, _MOST_FILTERS = 1152, 128  # as in convolution.cpp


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
    gaps, hops = [s.dilation * n for s, n in pairs], [s.stride * n for s, n in pairs]
    lens = (*images.lens[:2], *(slide.size for slide in along), *out.lens[2:])
    # `expand` clears the strides that are never taken, which can be too large for 64 bits.
    return images.view(lens, (*images.strides[:2], *gaps, *hops)).expand(lens)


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


def _by_blas(steps: Steps, windows: Region, filters: Region, bias: Any, out: Region) -> None:
    """The matrix repeats the input, so that of a large image is made a few rows at a time."""
    height, size = out.lens[2], out.dtype.itemsize
    pixels = out.size // out.lens[1]
    most = max(height * _PIECE_BYTES // (windows.size * size), height * _LEAST_PIXELS // pixels)
    for start, length in _pieces(height, most):
        part = windows.narrow(len(out.lens), start, length)
        _multiply(steps, part, filters, out.narrow(2, start, length))
    if bias is not None:
        spread = bias.view(out.lens, (0, *bias.strides, *[0] * (len(out.lens) - 2)))
        products.add_scaled(steps, out, spread, out)


def _offsets(region: Region, axes: Sequence[int]) -> tuple[int, ...]:
    """Of every element along those axes, in order."""
    offsets = [0]
    for axis in axes:
        steps = [i * region.strides[axis] for i in range(region.lens[axis])]
        offsets = [offset + step for offset in offsets for step in steps]
    return tuple(offsets)


def _few_filters(steps: Steps, windows: Region, filters: Region, bias: Any, out: Region) -> None:
    rank, last, (groups, gives, _) = len(out.lens) - 2, _is_channels_last(out), filters.lens
    windows, out = windows.split(1, groups), out.split(1, groups)
    window = range(3, 3 + rank)
    taps = _offsets(windows, (*window, 2) if last else (2, *window))
    pixels = [Axis(windows.lens[a], (windows.strides[a], 0)) for a in range(-1, -rank - 1, -1)]
    count, width = math.prod(out.lens[3:]), products.PANEL_BYTES // out.dtype.itemsize
    pixel_step = groups * gives if last else 1
    panels = Axis(math.ceil(count / width), (0, width * pixel_step))
    batch, group = (Axis(out.lens[a], (windows.strides[a], out.strides[a])) for a in (0, 1))
    items = (group, panels, batch) if last else (panels, group, batch)
    launch = kernel("aten/convolution.cpp", "few_filters", out.dtype).fit(
        math.prod(axis.length for axis in items),
        *(windows.descriptor, filters.descriptor, bias and bias.descriptor, out.descriptor),
        (gives, len(taps), count, out.strides[2], pixel_step),
        *(taps, moving.flat(items), moving.flat(pixels), rank, int(not last)),
        cost=1 + gives / 16,
    )
    steps.add_over(launch, *filter(None, (windows, filters, bias, out)))


def _depthwise(steps: Steps, windows: Region, taps: Region, bias: Any, out: Region) -> None:
    rank, last = len(out.lens) - 2, _is_channels_last(out)
    offsets = _offsets(windows, range(2, 2 + rank))
    strides = (*windows.strides[:2], *windows.strides[2 + rank :])
    batch, channels, *pixels = map(Axis, out.lens, zip(strides, out.strides, strict=True))
    if last:
        *outer, lines, line = batch, *pixels, channels
    else:
        *outer, lines, line = batch, channels, *[Axis(1, (0, 0))] * (2 - rank), *pixels
    launch = kernel("aten/depthwise.cpp", "depthwise", out.dtype, last).fit(
        math.prod(axis.length for axis in outer),
        *(windows.descriptor, taps.descriptor, bias and bias.descriptor, out.descriptor),
        *(moving.flat(outer[::-1]), len(outer)),
        (lines.length, lines.steps[0], line.length, line.steps[0]),
        *(offsets, len(offsets), channels.length),
        cost=1 + len(offsets) / 4,
    )
    steps.add_over(launch, *filter(None, (windows, taps, bias, out)))


def _dense(steps: Steps, name: str, region: Region) -> Region:
    return region if region.descriptor.is_contiguous else moving.packed(steps, name, region)


def _has_few_filters(weight: Region, groups: int, out: Region) -> bool:
    taps, gives = weight.size // weight.lens[0], weight.lens[0] // groups
    return taps <= _MOST_TAPS and gives <= _MOST_FILTERS and math.prod(out.lens[2:]) >= 16


def fit(
    descriptors: Sequence[TensorDescriptor], along: Sequence[Slide], groups: int
) -> Launch | None:
    """For `(input, weight, [bias,] out)`, of floats."""
    lens = descriptors[0].lens
    spatial = (n + 2 * slide.padding for n, slide in zip(lens[2:], along, strict=True))
    pixels: Any = math.prod((lens[0], *spatial))
    if pixels * max(lens[1], descriptors[-1].lens[1]) > _MOST_ELEMENTS:
        return None
    steps = Steps(*descriptors)
    *operands, result = steps.arguments
    images, weight, *biases = (moving.widened(steps, f"{x.slot}", x) for x in operands)
    out = products.wide_result(steps, result)
    bias = _dense(steps, "bias", biases[0]) if biases else None
    scratch = 4 * images.size  # the padded copy is read at once, so it should stay in a near cache
    convolve: Callable[[Steps, Region, Region, Any, Region], None]
    if images.lens[1] == groups == out.lens[1] > 1:
        convolve, weight = _depthwise, weight.permute(*range(1, len(weight.lens)), 0)
        weight = _dense(steps, "taps", weight)
    elif _has_few_filters(weight, groups, out):
        convolve, weight = (
            _few_filters,
            _dense(steps, "dense", _filters(steps, weight, groups, out)),
        )
    else:
        convolve, weight = _by_blas, _filters(steps, weight, groups, out)
        scratch = out.size // out.lens[1] * groups * weight.lens[2]
    batch = out.lens[0]
    for start, count in _pieces(batch, batch * _PIECE_BYTES // (scratch * out.dtype.itemsize)):
        part = out.narrow(0, start, count)
        windows = _windows(steps, images.narrow(0, start, count), along, part)
        convolve(steps, windows, weight, bias, part)
    if out is not result:
        moving.copy(steps, out, result)
    return steps.finished()
