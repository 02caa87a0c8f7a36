"""Convolution in 1 to 3 dimensions: every window becomes a column, and BLAS does the rest."""

import math
from typing import Any

import numpy as np

from opkit.core.conditions import known, require, require_equal
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape
from opkit.core.dtypes import NUMBERS, Array
from opkit.core.errors import InvalidValueError
from opkit.kernels import general, same
from opkit.kernels.aten import library
from opkit.kernels.aten.windows import Slide, add_patches, patches, per_axis, slides
from opkit.kernels.patterns.ordering import image_order

_MOST_COLUMN_ELEMENTS = 1 << 24  # columns repeat the input, so a large batch goes in parts


def _shape(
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
    if transposed:
        return (input.lens[0], channels, *map(_spread_length, along, input.lens[2:], extras))
    return (input.lens[0], channels, *map(Slide.fitting, along, input.lens[2:]))


def _channels(input: Shape, weight: Shape, transposed: bool, groups: Dim) -> Dim:
    if known(groups < 1):
        raise InvalidValueError(f"'groups' must be 1 or more, found {groups}.")
    require(
        (weight[0] >= groups) & (weight[0] % groups == 0),
        f"axis 0 of 'weight' {weight} must split into {groups} equal groups.",
    )
    takes, gives = weight[1] * groups, weight[0]
    if transposed:
        takes, gives = gives, takes
    require(
        input[1] == takes,
        f"'input' {input} has {input[1]} channels, but 'weight' {weight} with groups={groups} "
        f"takes {takes}.",
    )
    return gives


def _spread_length(slide: Slide, length: Dim, extra: Dim) -> Dim:
    """Several lengths convolve to `length`; `extra` says which of them to go back to."""
    require(
        (extra < slide.stride) | (extra < slide.dilation),
        f"'output_padding' must be less than the stride or the dilation, found {extra}.",
    )
    spread: Dim = (length - 1) * slide.stride - 2 * slide.padding + slide.span + extra
    require(spread > 0, f"padding {slide.padding} leaves an output of length {spread}.")
    return spread


def _gathered(images: Array, weight: Array, along: list[Slide], groups: int, lens: Any) -> Array:
    filters = weight.reshape(groups, len(weight) // groups, -1)
    columns = patches(images, along, lens).reshape(len(images), groups, filters.shape[2], -1)
    return (filters @ columns).reshape(len(images), -1, *lens)


def _spread(images: Array, weight: Array, along: list[Slide], groups: int, lens: Any) -> Array:
    filters = weight.reshape(groups, len(weight) // groups, -1)
    columns = filters.mT @ images.reshape(len(images), groups, filters.shape[1], -1)
    parts = columns.reshape(len(images), -1, *weight.shape[2:], *images.shape[2:])
    return add_patches(parts, along, lens)


@general(
    library,
    "convolution(Tensor input, Tensor weight, Tensor? bias, SymInt[] stride, SymInt[] padding,"
    " SymInt[] dilation, bool transposed, SymInt[] output_padding, SymInt groups) -> Tensor",
    same(NUMBERS),
    _shape,
    order=lambda input, weight: image_order(input, weight),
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
    result: Any,
) -> Array:
    along = slides(weight.shape[2:], stride, padding, dilation)
    out = np.zeros(result.lens, input.dtype)
    if input.size and out.size:
        columns = math.prod(weight.shape[1:]) * groups * max(input[0, 0].size, out[0, 0].size)
        step = max(_MOST_COLUMN_ELEMENTS // columns, 1)
        convolve = _spread if transposed else _gathered
        for first in range(0, len(input), step):
            part = slice(first, first + step)
            out[part] = convolve(input[part], weight, along, groups, out.shape[2:])
    if bias is not None:
        out += bias.reshape(len(bias), *[1] * len(along))
    return out
