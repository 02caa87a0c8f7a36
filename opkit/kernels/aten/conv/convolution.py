"""Convolution in 1 to 3 dimensions.

The portable kernel turns every window into a column of a matrix (im2col), and multiplies that
matrix by the filters with BLAS.
"""

from functools import partial
from pathlib import Path

import numpy as np

from opkit.backends.iterator import Ints, coalesce, coordinate
from opkit.backends.launch import Buffer, Schedule
from opkit.core.conditions import known, require, require_equal
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape, select
from opkit.core.dtypes import FLOATS, NUMBERS, Array, int64
from opkit.core.errors import InvalidValueError
from opkit.core.tensor import Tensor
from opkit.kernels import DtypeRule, general, interruptible, same
from opkit.kernels.aten import ConcreteDescriptor, library
from opkit.kernels.aten.conv import cpu
from opkit.kernels.aten.conv.windows import Slide, col2im, im2col, per_axis, slides, window_count
from opkit.kernels.cuda.launch import launch_tiles
from opkit.kernels.patterns.gradients import as_stored
from opkit.kernels.patterns.ordering import image_order
from opkit.kernels.typed import aten

OPTIONS = (
    "SymInt[] stride, SymInt[] padding, SymInt[] dilation, bool transposed,"
    " SymInt[] output_padding, SymInt groups"
)
_MOST_COLUMN_ELEMENTS = 1 << 22


def _dtype(dilation: list[Dim], transposed: bool) -> DtypeRule:
    """PyTorch has other kernels for dilated and transposed calls, and those take other dtypes."""
    is_plain = not transposed and not any(known(gap > 1) for gap in dilation)
    return same(NUMBERS if is_plain else (int64, *FLOATS))


def output_shape(
    input: TensorDescriptor,
    weight: TensorDescriptor,
    bias: TensorDescriptor | None,
    stride: list[Dim],
    padding: list[Dim],
    dilation: list[Dim],
    transposed: bool,
    output_padding: list[Dim],
    groups: Dim,
) -> Shape:
    both = f"'input' {input.lens} and 'weight' {weight.lens}"
    require(len(input.lens) == len(weight.lens), f"{both} must have the same rank.")
    require(3 <= len(input.lens) <= 5, f"{both} need N, C and 1 to 3 more axes.")
    channels = _channels(input.lens, weight.lens, transposed, groups)
    if bias is not None:
        require(len(bias.lens) == 1, f"'bias' must have one axis, found shape {bias.lens}.")
        require_equal(bias.lens[0], channels, "the length of 'bias' and the output channels")
    along = slides(weight.lens[2:], stride, padding, dilation)
    for slide, length in zip(along, input.lens[2:], strict=True):
        require(slide.size > 0, f"'weight' {weight.lens} has an empty window.")
        is_empty_anyway = (input.lens[0] == 0) | (input.lens[1] == 0)
        require((length > 0) | is_empty_anyway, f"'input' {input.lens} has an empty spatial axis.")
    extras = per_axis(output_padding, len(along), "output_padding", 0)
    # As in PyTorch, an input with no channels gives an output with none.
    channels = select(weight.lens[1] == 0, 0, channels)
    if transposed:
        return (input.lens[0], channels, *map(_transposed_length, along, input.lens[2:], extras))
    return (input.lens[0], channels, *map(window_count, along, input.lens[2:]))


def _channels(input: Shape, weight: Shape, transposed: bool, groups: Dim) -> Dim:
    if known(groups < 1):
        raise InvalidValueError(f"'groups' must be 1 or more, found {groups}.")
    require(
        (weight[0] >= groups) & (weight[0] % groups == 0),
        f"axis 0 of 'weight' {weight} must split into {groups} equal groups.",
    )
    in_channels, out_channels = weight[1] * groups, weight[0]
    if transposed:
        in_channels, out_channels = out_channels, in_channels
    require(
        input[1] == in_channels,
        f"'input' {input} has {input[1]} channels, but 'weight' {weight} with groups={groups} "
        f"takes {in_channels}.",
    )
    return out_channels


def _transposed_length(slide: Slide[Dim], length: Dim, extra: Dim) -> Dim:
    """The output length of a transposed convolution along one axis.

    With a stride, several lengths convolve to `length`. The output padding `extra` chooses one.
    """
    require(
        (extra < slide.stride) | (extra < slide.dilation),
        f"'output_padding' must be less than the stride or the dilation, found {extra}.",
    )
    out_length: Dim = (length - 1) * slide.stride - 2 * slide.padding + slide.span + extra
    require(out_length > 0, f"padding {slide.padding} leaves an output of length {out_length}.")
    return out_length


def _direct(
    images: Array, weight: Array, along: list[Slide[int]], groups: int, lens: Ints
) -> Array:
    filters = weight.reshape(groups, len(weight) // groups, -1)
    columns = im2col(images, along, lens).reshape(len(images), groups, filters.shape[2], -1)
    return interruptible.matmul(filters, columns).reshape(len(images), -1, *lens)


def _transposed(
    images: Array, weight: Array, along: list[Slide[int]], groups: int, lens: Ints
) -> Array:
    filters = weight.reshape(groups, len(weight) // groups, -1)
    columns = interruptible.matmul(
        filters.mT, images.reshape(len(images), groups, filters.shape[1], -1)
    )
    parts = columns.reshape(len(images), -1, *weight.shape[2:], *images.shape[2:])
    return col2im(parts, along, lens)


def batches(images: Array, others: Array, weight: Array, groups: int) -> list[slice]:
    """Slices of the batch that keep the im2col matrix small, since it repeats the input."""
    columns = weight[0].size * groups * max(images[0, 0].size, others[0, 0].size)
    step = max(_MOST_COLUMN_ELEMENTS // max(columns, weight.size), 1)
    return [slice(first, first + step) for first in range(0, len(images), step)]


def convolve(
    images: Array, weight: Array, along: list[Slide[int]], transposed: bool, groups: int, lens: Ints
) -> Array:
    """The convolution without its bias. `lens` is the result's shape."""
    out = np.zeros(lens, images.dtype)
    if images.size and out.size:
        method = _transposed if transposed else _direct
        for part in batches(images, out, weight, groups):
            out[part] = method(images[part], weight, along, groups, lens[2:])
    return out


def _gradient(
    place: int,
    grad: Tensor,
    input: Tensor,
    weight: Tensor,
    stride: list[Dim],
    padding: list[Dim],
    dilation: list[Dim],
    transposed: bool,
    output_padding: list[Dim],
    groups: Dim,
) -> Tensor:
    options = stride, padding, dilation, transposed, output_padding, groups
    mask = [each == place for each in range(3)]
    return aten.convolution_backward(grad, input, weight, None, *options, mask)[place]


def _on_cuda(
    schedule: Schedule,
    input: Buffer,
    weight: Buffer,
    bias: Buffer | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    groups: int,
    out: Buffer,
) -> None:
    """Launch convolution.cu. A transposed convolution's weight has its two channel axes swapped."""
    along, rank = slides(weight.lens[2:], stride, padding, dilation), input.ndim - 1
    x, w, o = input.broadcast_strides(), weight.broadcast_strides(), out.broadcast_strides()
    b = 0 if bias is None else bias.broadcast_strides()[0]
    in_channels, out_channels = input.lens[1] // groups, out.lens[1] // groups  # in one group
    sign = -1 if transposed else 1
    w_out, w_in = (w[1], w[0]) if transposed else w[:2]
    in_window = [coordinate(a, rank, sign * s.dilation) for a, s in enumerate(along, 1)]
    in_image = [coordinate(a, rank, 1 if transposed else s.stride) for a, s in enumerate(along, 1)]
    taps = coalesce(
        (in_channels, *weight.lens[2:]), (w_in, *w[2:]), coordinate(0, rank, x[1]), *in_window
    )
    images = coordinate(0, rank, x[0])
    pixels = coalesce((out.lens[0], *out.lens[2:]), (o[0], *o[2:]), images, *in_image)
    per_group = (
        out_channels * o[1],
        weight.lens[0] // groups * w[0],
        out_channels * b,
        in_channels * x[1],
    )
    shift, step = tuple(-sign * s.padding for s in along), tuple(s.stride for s in along)
    values = out, input, weight, bias, taps, pixels, out_channels, per_group, (o[1], w_out, b, 0)
    geometry = input.lens[2:], x[2:], shift, step
    settings = {"spatial": len(along), "transposed": transposed}
    size = groups, out_channels, pixels.size
    launch_tiles(
        schedule, Path(__file__).with_suffix(".cu"), size, out.dtype, *values, *geometry, **settings
    )


def _on_cpu(
    schedule: Schedule,
    input: Buffer,
    weight: Buffer,
    bias: Buffer | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    groups: int,
    out: Buffer,
) -> None:
    along = slides(weight.lens[2:], stride, padding, dilation)
    cpu.specialize(schedule, input, weight, bias, out, along, transposed, groups)


@general(
    library,
    f"convolution(Tensor input, Tensor weight, Tensor? bias, {OPTIONS}) -> Tensor",
    _dtype,
    output_shape,
    order=lambda input, weight: image_order(input, weight),
    grad=as_stored(
        input=partial(_gradient, 0), weight=partial(_gradient, 1), bias=partial(_gradient, 2)
    ),
    cuda=_on_cuda,
    optimized=_on_cpu,
)
def convolution(
    input: Array,
    weight: Array,
    bias: Array | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    groups: int,
    result: ConcreteDescriptor,
) -> Array:
    along = slides(weight.shape[2:], stride, padding, dilation)
    out = convolve(input, weight, along, transposed, groups, result.lens)
    if bias is not None and out.size:
        out += bias.reshape(len(bias), *[1] * len(along))
    return out
