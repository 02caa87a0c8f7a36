"""Convolution on packed filters, with its bias, a residual and an activation.

The result is always channels-last. aten's `convolution` runs the same kernel, but must pack its
weight in every call, and give the layout of its input.
"""

import numpy as np

from opkit.backends.launch import Buffer, Schedule
from opkit.core.conditions import require, require_same_shape
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape
from opkit.core.dtypes import Array, float32, float64
from opkit.kernels import general, same
from opkit.kernels.aten import ConcreteDescriptor
from opkit.kernels.aten.conv import cpu
from opkit.kernels.aten.conv.convolution import OPTIONS, convolve, output_shape
from opkit.kernels.aten.conv.windows import slides
from opkit.kernels.fused import library
from opkit.kernels.fused.epilogue import activate, activation_code

DTYPES = (float32, float64)


def _packed_shape(weight: ConcreteDescriptor, transposed: bool, groups: int) -> Shape:
    require(3 <= len(weight.lens) <= 5, f"'weight' needs 3 to 5 axes, found shape {weight.lens}.")
    require(
        groups > 0 and weight.lens[0] % groups == 0 and min(weight.lens) > 0,
        f"'weight' {weight.lens} must split into {groups} equal groups, none of them empty.",
    )
    return cpu.packed_shape(weight.lens, weight.dtype, transposed, groups)


@general(
    library,
    "pack_filters(Tensor weight, bool transposed, int groups) -> Tensor",
    same(DTYPES),
    _packed_shape,
    optimized=cpu.pack,
)
def pack_filters(weight: Array, transposed: bool, groups: int, result: ConcreteDescriptor) -> Array:
    """The axes become (group, panel, *window, channel, filter in the panel)."""
    groups_left, panels, *window, depth, width = result.lens
    filters = weight.reshape(groups, -1, *weight.shape[1:])
    filters = np.moveaxis(filters, 1 if transposed else 2, -1)
    filters = filters.reshape(groups_left, -1, *window, depth)
    missing = -filters.shape[1] % width
    filters = np.pad(filters, [(0, 0), (0, missing), *[(0, 0)] * (weight.ndim - 1)])
    return np.moveaxis(filters.reshape(groups_left, panels, width, *window, depth), 2, -1)


def _transformed_shape(filters: ConcreteDescriptor) -> Shape:
    lens = filters.lens
    require(
        len(lens) == 6 and lens[2:4] == (3, 3) and lens[4] % 16 == 0 and lens[5] == 16,
        f"'filters' must be packed 3 x 3 filters over a multiple of 16 channels, found {lens}.",
    )
    return (*lens[:2], 4, 4, *lens[4:])


@general(
    library,
    "winograd_filters(Tensor filters) -> Tensor",
    same((float32,)),
    _transformed_shape,
    optimized=cpu.transform,
)
def winograd_filters(filters: Array) -> Array:
    """The factors that aten/conv/winograd.cpp multiplies by: each three weights become four."""
    for axis in (2, 3):
        a, b, c = np.moveaxis(filters, axis, 0)
        filters = np.stack([a, (a + c + b) / 2, (a + c - b) / 2, c], axis)
    return filters


def unpack_filters(filters: Array, channels: int, transposed: bool, groups: int) -> Array:
    groups_left, _, *window, depth, _ = filters.shape
    weight = np.moveaxis(filters, -1, 2).reshape(groups_left, -1, *window, depth)
    weight = weight[:, : channels // groups_left].reshape(groups, -1, *window, depth)
    weight = np.moveaxis(weight, -1, 1 if transposed else 2)
    return weight.reshape(-1, *weight.shape[2:])


def _shape(
    input: TensorDescriptor,
    filters: ConcreteDescriptor,
    bias: TensorDescriptor | None,
    residual: TensorDescriptor | None,
    channels: int,
    stride: list[Dim],
    padding: list[Dim],
    dilation: list[Dim],
    transposed: bool,
    output_padding: list[Dim],
    groups: int,
    activation: str,
    winograd: TensorDescriptor | None,
) -> Shape:
    activation_code(activation)
    problem = f"'filters' {filters.lens} must be pack_filters of {channels} in {groups} groups."
    require(len(filters.lens) > 4 and groups > 0 and channels % groups == 0, problem)
    *window, depth, _ = filters.lens[2:]
    lens = (*((depth * groups, channels // groups) if transposed else (channels, depth)), *window)
    require(filters.lens == cpu.packed_shape(lens, filters.dtype, transposed, groups), problem)
    options = stride, padding, dilation, transposed, output_padding, groups
    shape = output_shape(input, TensorDescriptor(filters.dtype, lens), bias, *options)
    if residual is not None:
        problem = f"'residual' must have the result's shape {shape}, found {residual.lens}."
        require_same_shape(residual.lens, shape, problem)
    if winograd is not None:
        problem = f"'winograd' must be winograd_filters of 'filters', found shape {winograd.lens}."
        require_same_shape(winograd.lens, _transformed_shape(filters), problem)
        is_plain = not transposed and {*stride, *dilation} == {1}
        require(is_plain, "'winograd' needs a stride and a dilation of 1, and no transposition.")
    return shape


def _specialize(
    schedule: Schedule,
    input: Buffer,
    filters: Buffer,
    bias: Buffer | None,
    residual: Buffer | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    groups: int,
    activation: str,
    alpha: float,
    beta: float,
    winograd: Buffer | None,
    out: Buffer,
) -> None:
    along = slides(filters.lens[2:-2], stride, padding, dilation)
    epilogue = cpu.Epilogue(bias, residual, activation_code(activation), alpha, beta)
    cpu.convolve(schedule, input, filters, out, along, transposed, groups, epilogue, winograd)


@general(
    library,
    "convolution(Tensor input, Tensor filters, Tensor? bias, Tensor? residual, int channels,"
    f' {OPTIONS}, str activation="none", float alpha=0, float beta=0,'
    " Tensor? winograd=None) -> Tensor",
    same(DTYPES),
    _shape,
    order=lambda input: cpu.channels_last(len(input.lens)),
    optimized=_specialize,
)
def convolution(
    input: Array,
    filters: Array,
    bias: Array | None,
    residual: Array | None,
    channels: int,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    groups: int,
    activation: str,
    alpha: float,
    beta: float,
    result: ConcreteDescriptor,
) -> Array:
    """`activation(convolution + bias + residual)`. `channels` is the number of filters.

    `winograd` changes only how the optimized kernel gets there, and so the last bits.
    """
    weight = unpack_filters(filters, channels, transposed, groups)
    along = slides(weight.shape[2:], stride, padding, dilation)
    out = convolve(input, weight, along, transposed, groups, result.lens)
    if bias is not None:
        out += bias.reshape(len(bias), *[1] * len(along))
    return activate(out if residual is None else out + residual, activation, alpha, beta)
