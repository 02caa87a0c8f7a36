"""The optimized CPU convolution: pad, view every window, reshape to a matrix, and multiply.

The reshape is known as im2col. For a window of one element it is a view, and copies nothing. A
depthwise convolution, or one with few filters, skips the matrix: a C++ kernel reads the windows.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from opkit.backends import sources
from opkit.backends.iterator import Axis, flat
from opkit.backends.launch import Buffer, Declined, Schedule
from opkit.kernels import elementwise
from opkit.kernels.aten.conv.windows import Slide
from opkit.kernels.aten.matmul import cpu as matmul
from opkit.kernels.cpu.launch import kernel, launch

_CPP, _DEPTHWISE = (
    Path(__file__).with_name(f"{name}.cpp") for name in ("convolution", "depthwise")
)
_MOST_TAPS, _MOST_FILTERS = (sources.constant(_CPP, name) for name in ("most_taps", "most_filters"))
_PIECE_BYTES = 1 << 23  # of scratch memory, so that it stays in the last-level cache
_LEAST_PIXELS = 1024  # in a piece, since BLAS packs all the weights again for each piece
_MOST_ELEMENTS = 1 << 33  # of the padded images; the pieces of more would take long to plan


def _pieces(length: int, most: int) -> Iterator[tuple[int, int]]:
    """The start and length of each piece, when `length` is cut into nearly equal pieces."""
    step = math.ceil(length / math.ceil(length / max(most, 1)))
    return ((start, min(step, length - start)) for start in range(0, length, step))


def _is_channels_last(out: Buffer) -> bool:
    return out.strides[1] == 1 and out.lens[1] > 1


def _windows(
    schedule: Schedule, images: Buffer, along: Sequence[Slide[int]], out: Buffer
) -> Buffer:
    """A view with the axes (N, C, *window, *pixels), of a padded copy if there is padding."""
    if any(slide.padding for slide in along):
        befores = (0, 0, *(slide.padding for slide in along))
        lens = tuple(n + 2 * before for n, before in zip(images.lens, befores, strict=True))
        rank = len(lens)
        order = (0, *range(2, rank), 1) if _is_channels_last(out) else None
        padded = schedule.scratch(images.dtype, lens, order, name="padded")
        elementwise.pad(schedule, images, padded, befores, np.zeros((), images.dtype))
        images = padded
    pairs = list(zip(along, images.strides[2:], strict=True))
    within_window = [slide.dilation * stride for slide, stride in pairs]
    between_windows = [slide.stride * stride for slide, stride in pairs]
    lens = (*images.lens[:2], *(slide.size for slide in along), *out.lens[2:])
    # `expand` clears the strides that are never taken, which can be too large for 64 bits.
    return images.view(lens, (*images.strides[:2], *within_window, *between_windows)).expand(lens)


def _filters(schedule: Schedule, weight: Buffer, groups: int, out: Buffer) -> Buffer:
    """The weight as (groups, filters, taps). A tap is one weight of one filter.

    The taps are in the order in which the input has them in memory.
    """
    rank = len(weight.lens)
    if _is_channels_last(out):
        weight = weight.permute(0, *range(2, rank), 1)
    return elementwise.flattened(schedule, weight, 1, rank - 1).unflatten(0, groups)


def _multiply(schedule: Schedule, windows: Buffer, filters: Buffer, out: Buffer) -> None:
    """Here is im2col: windows overlap, so `flattened` has to copy them to make them a matrix."""
    rank, groups = len(out.lens) - 2, filters.lens[0]
    last = _is_channels_last(out)
    windows, out = windows.unflatten(1, groups), out.unflatten(1, groups)
    if last:  # a row for each pixel of each image
        taps, pixels = range(3, 3 + rank), range(3 + rank, 3 + 2 * rank)
        windows = windows.permute(0, *pixels, 1, *taps, 2)
        rows = elementwise.flattened(schedule, windows, rank + 1, 1, rank + 1, name="windows")
        left, right = rows.permute(1, 0, 2), filters.permute(0, 2, 1)
        sums = out.permute(1, 0, *range(3, 3 + rank), 2).flatten(1, rank + 1, 1)
    else:  # the axes become (image, group, channels and window, pixels): a product for each image
        columns = elementwise.flattened(schedule, windows, 1, 1, rank + 1, rank, name="windows")
        left, right, sums = filters, columns, out.flatten(1, 1, 1, rank)
    assert sums is not None  # the result is dense
    matmul.multiply(schedule, left, right, sums)


def _by_blas(
    schedule: Schedule, windows: Buffer, filters: Buffer, bias: Buffer | None, out: Buffer
) -> None:
    """Multiply by BLAS. The matrix repeats the input, so it is built a few image rows at a time."""
    height, size = out.lens[2], out.dtype.itemsize
    pixels = out.numel // out.lens[1]
    most = max(height * _PIECE_BYTES // (windows.numel * size), height * _LEAST_PIXELS // pixels)
    for start, length in _pieces(height, most):
        part = windows.narrow(len(out.lens), start, length)
        _multiply(schedule, part, filters, out.narrow(2, start, length))
    if bias is not None:
        expanded = bias.view(out.lens, (0, *bias.strides, *[0] * (len(out.lens) - 2)))
        matmul.add_scaled(schedule, out, expanded, out)


def _offsets(buffer: Buffer, axes: Sequence[int]) -> tuple[int, ...]:
    """The offset of every element along those axes, in order."""
    offsets = [0]
    for axis in axes:
        steps = [i * buffer.strides[axis] for i in range(buffer.lens[axis])]
        offsets = [offset + step for offset in offsets for step in steps]
    return tuple(offsets)


def _few_filters(
    schedule: Schedule, windows: Buffer, filters: Buffer, bias: Buffer | None, out: Buffer
) -> None:
    rank, last, (groups, per_group, _) = len(out.lens) - 2, _is_channels_last(out), filters.lens
    windows, out = windows.unflatten(1, groups), out.unflatten(1, groups)
    window = range(3, 3 + rank)
    taps = _offsets(windows, (*window, 2) if last else (2, *window))
    pixels = [Axis(windows.lens[a], (windows.strides[a], 0)) for a in range(-1, -rank - 1, -1)]
    count, width = math.prod(out.lens[3:]), matmul.PANEL_BYTES // out.dtype.itemsize
    pixel_step = groups * per_group if last else 1
    panels = Axis(math.ceil(count / width), (0, width * pixel_step))
    batch, group = (Axis(out.lens[a], (windows.strides[a], out.strides[a])) for a in (0, 1))
    items = (group, panels, batch) if last else (panels, group, batch)
    launch(
        schedule,
        kernel(_CPP, "few_filters", out.dtype),
        math.prod(axis.length for axis in items),
        *(windows, filters, bias, out),
        (per_group, len(taps), count, out.strides[2], pixel_step),
        *(taps, flat(items), flat(pixels), rank, int(not last)),
        cost=1 + per_group / 16,
    )


def _depthwise(
    schedule: Schedule, windows: Buffer, taps: Buffer, bias: Buffer | None, out: Buffer
) -> None:
    rank, last = len(out.lens) - 2, _is_channels_last(out)
    offsets = _offsets(windows, range(2, 2 + rank))
    strides = (*windows.strides[:2], *windows.strides[2 + rank :])
    batch, channels, *pixels = map(Axis, out.lens, zip(strides, out.strides, strict=True))
    if last:
        *outer, lines, line = batch, *pixels, channels
    else:
        *outer, lines, line = batch, channels, *[Axis(1, (0, 0))] * (2 - rank), *pixels
    launch(
        schedule,
        kernel(_DEPTHWISE, "depthwise", out.dtype, last),
        math.prod(axis.length for axis in outer),
        *(windows, taps, bias, out),
        *(flat(outer[::-1]), len(outer)),
        (lines.length, lines.strides[0], line.length, line.strides[0]),
        *(offsets, len(offsets), channels.length),
        cost=1 + len(offsets) / 4,
    )


def _dense(schedule: Schedule, buffer: Buffer) -> Buffer:
    return buffer if buffer.descriptor.is_contiguous else elementwise.contiguous(schedule, buffer)


def _has_few_filters(weight: Buffer, groups: int, out: Buffer) -> bool:
    taps, per_group = weight.numel // weight.lens[0], weight.lens[0] // groups
    return taps <= _MOST_TAPS and per_group <= _MOST_FILTERS and math.prod(out.lens[2:]) >= 16


def specialize(
    schedule: Schedule,
    images: Buffer,
    weight: Buffer,
    bias: Buffer | None,
    result: Buffer,
    along: Sequence[Slide[int]],
    groups: int,
) -> None:
    """Choose the depthwise kernel, the few-filters kernel or BLAS, and split a large batch."""
    matmul.require_floats(result)
    spatial = (n + 2 * slide.padding for n, slide in zip(images.lens[2:], along, strict=True))
    if math.prod((images.lens[0], *spatial)) * max(images.lens[1], result.lens[1]) > _MOST_ELEMENTS:
        raise Declined("the padded images are too large for the optimized kernel")
    images, weight = elementwise.widened(schedule, images), elementwise.widened(schedule, weight)
    bias = bias and _dense(schedule, elementwise.widened(schedule, bias))
    out = matmul.wide_result(schedule, result)
    # The padded copy is read right after it is written, so it should stay in the cache.
    scratch = 4 * images.numel
    method: Callable[[Schedule, Buffer, Buffer, Buffer | None, Buffer], None]
    if images.lens[1] == groups == out.lens[1] > 1:
        method, weight = _depthwise, weight.permute(*range(1, len(weight.lens)), 0)
        weight = _dense(schedule, weight)
    elif _has_few_filters(weight, groups, out):
        method, weight = _few_filters, _dense(schedule, _filters(schedule, weight, groups, out))
    else:
        method, weight = _by_blas, _filters(schedule, weight, groups, out)
        scratch = out.numel // out.lens[1] * groups * weight.lens[2]
    batch = out.lens[0]
    for start, count in _pieces(batch, batch * _PIECE_BYTES // (scratch * out.dtype.itemsize)):
        part = out.narrow(0, start, count)
        windows = _windows(schedule, images.narrow(0, start, count), along, part)
        method(schedule, windows, weight, bias, part)
    if out is not result:
        elementwise.copy(schedule, out, result)
