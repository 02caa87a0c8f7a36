"""Convolution, pooling and resizing.

Where ONNX's operator means something else, or ONNX Runtime lacks the dtype, the windows are
gathered and then reduced.
"""

import functools
import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from opkit.core.conditions import known
from opkit.core.dims import Dim, ceil_div, maximum, product
from opkit.core.dtypes import FLOATS, DType, float32, float64, int64
from opkit.core.errors import UnsupportedError
from opkit.core.tensor import Tensor
from opkit.graph.export.aten.shapes import along, arange
from opkit.graph.export.table import translates
from opkit.graph.export.terms import Term, node, term, traced, where
from opkit.kernels.aten.conv.windows import Slide, per_axis, slides
from opkit.kernels.typed import aten

Slides: TypeAlias = Sequence[Slide[Dim]]
Lens: TypeAlias = Sequence[Dim]

# Resize's mode and coordinates, for the kinds of interpolation that it has.
_RESIZES = dict.fromkeys(("plain", "image"), ("nearest", "asymmetric"))
_RESIZES["linear"] = "linear", "half_pixel"


def _attributes(axes: Slides) -> dict[str, list[Dim]]:
    size, stride, padding, dilation = map(list, zip(*axes, strict=True))
    return {"kernel_shape": size, "strides": stride, "pads": padding * 2, "dilations": dilation}


def _are_fixed(axes: Slides) -> bool:
    return all(isinstance(number, int) for axis in axes for number in axis)


def _windows(x: Tensor, axes: Slides, counts: Lens, fill: Dim | float = 0) -> Tensor:
    """The last axes become those of the windows, and then those within a window."""
    pairs = zip(axes, counts, strict=True)
    for axis, ((size, stride, padding, dilation), count) in enumerate(pairs, x.ndim - len(axes)):
        reach = (count - 1) * stride + (size - 1) * dilation + 1
        pad = [*[0, 0] * (x.ndim - axis - 1), padding, maximum(reach - padding - x.shape[axis], 0)]
        places = aten.unsqueeze(arange(count) * stride, 1) + arange(size) * dilation
        x = aten.movedim(along(aten.constant_pad_nd(x, pad, fill), axis, places), axis + 1, -1)
    return x


@translates("convolution", widens=True)
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Lens,
    padding: Lens,
    dilation: Lens,
    transposed: bool,
    output_padding: Lens,
    groups: int,
    result: Tensor,
) -> Tensor | Term:
    axes = slides(weight.shape[2:], stride, padding, dilation)
    extra = per_axis(output_padding, len(axes), "output_padding", 0) if transposed else None
    is_plain = x.dtype == float32 and _are_fixed(axes) and not known(weight.descriptor.numel == 0)
    if is_plain and all(known(n < axis.stride) for n, axis in zip(extra or (), axes, strict=False)):
        inputs = [weight] if bias is None else [weight, bias]
        options = {"group": groups, "output_padding": extra, **_attributes(axes)}
        return node("ConvTranspose" if transposed else "Conv", x, *inputs, **options)
    (batch, channels), area = result.shape[:2], product(weight.shape[2:])
    if transposed:
        rows = aten.reshape(x, [batch, groups, x.shape[1] // groups, product(x.shape[2:])])
        filters = aten.reshape(weight, [groups, x.shape[1] // groups, channels // groups * area])
        columns = aten.reshape(aten.mT(filters) @ rows, [batch, channels, area * rows.shape[-1]])
        found = _folded(columns, axes, x.shape[2:], result.shape[2:])
    else:
        depth, columns = weight.shape[1] * area, _columns(x, axes, result.shape[2:])
        rows = aten.reshape(columns, [batch, groups, depth, columns.shape[-1]])
        found = aten.reshape(weight, [groups, channels // groups, depth]) @ rows
    found = aten.reshape(found, result.shape)
    return found if bias is None else found + aten.reshape(bias, [channels, *[1] * len(axes)])


def _columns(x: Tensor, axes: Slides, counts: Lens, fill: Dim | float = 0) -> Tensor:
    """The last axes become two: the place within a window, and the window."""
    lens = [*x.shape[: -len(axes)], product(list(counts)), product([axis.size for axis in axes])]
    return aten.mT(aten.reshape(_windows(x, axes, counts, fill), lens))


def _numbered(lens: Lens) -> Tensor:
    return aten.view(arange(product(list(lens))), lens)


def _folded(columns: Tensor, axes: Slides, counts: Lens, lens: Lens) -> Tensor:
    """Add up flattened columns into a flattened image. The padding goes into one spare element."""
    area = product(list(lens))
    places = aten.flatten(_columns(_numbered(lens) + 1, axes, counts))
    none = aten.zeros([*columns.shape[:-1], area + 1], dtype=columns.dtype, device="meta")
    return aten.slice(aten.index_add(none, -1, places, columns), -1, 1)


def _counts(lens: Lens, axes: Slides) -> list[Dim]:
    return [
        (length + 2 * padding - (size - 1) * dilation - 1) // stride + 1
        for length, (size, stride, padding, dilation) in zip(lens, axes, strict=True)
    ]


def _pair(values: Lens) -> Lens:
    return per_axis(values, 2, "kernel_size", 1)


@translates("im2col")
def im2col(
    x: Tensor, kernel_size: Lens, dilation: Lens, padding: Lens, stride: Lens, result: Tensor
) -> Tensor:
    axes = slides(_pair(kernel_size), stride, padding, dilation)
    return aten.reshape(_columns(x, axes, _counts(x.shape[-2:], axes)), result.shape)


@translates("col2im", widens=True)
def col2im(
    x: Tensor, kernel_size: Lens, dilation: Lens, padding: Lens, stride: Lens, result: Tensor
) -> Tensor:
    axes, lens = slides(_pair(kernel_size), stride, padding, dilation), result.shape[-2:]
    columns = aten.reshape(x, [*result.shape[:-2], axes[0].size * axes[1].size * x.shape[-1]])
    return aten.reshape(_folded(columns, axes, _counts(lens, axes), lens), result.shape)


def _pooled(op_type: str, x: Tensor, axes: Slides, **options: int) -> Term:
    found = node(
        op_type, x if x.ndim == 4 else aten.unsqueeze(x, 0), **_attributes(axes), **options
    )
    return found if x.ndim == 4 else node("Squeeze", found, [0])


@translates("max_pool2d max_pool2d_with_indices", widens=True)
def max_pool(
    x: Tensor,
    kernel_size: Lens,
    stride: Lens,
    padding: Lens,
    dilation: Lens,
    result: Tensor | tuple[Tensor, Tensor],
) -> tuple[Tensor | Term, Tensor]:
    axes = slides(_pair(kernel_size), stride or kernel_size, padding, dilation)
    shape = result.shape if isinstance(result, Tensor) else result[0].shape
    lowest = -math.inf if x.dtype in FLOATS else int(np.iinfo(x.dtype).min)
    columns = _columns(x, axes, shape[-2:], lowest)
    most = aten.amax(columns, [-2], True)
    # Of equal elements the first one wins, and of NaNs the last.
    area = product(x.shape[-2:])
    places = _columns(_numbered(x.shape[-2:]), axes, shape[-2:], area)
    first = aten.amin(aten.where(columns == most, places, area), [-2])
    last = aten.amax(aten.where(aten.isnan(columns), places, -1), [-2])
    indices = aten.reshape(aten.where(last < 0, first, last), shape)
    is_floor = all(
        known(a == b) for a, b in zip(shape[-2:], _counts(x.shape[-2:], axes), strict=True)
    )
    if x.dtype not in FLOATS or not is_floor or any(axis.padding >= axis.size for axis in axes):
        return aten.reshape(most, shape), indices
    # ONNX Runtime passes over NaN, and gives the lowest float for -inf.
    kinds = (x > -math.inf).to(float32) + 2 * aten.isnan(x).to(float32)
    kind = _pooled("MaxPool", kinds, axes)
    found = where(kind > 0, _pooled("MaxPool", x, axes), -math.inf)
    return where(kind > 1, math.nan, found), indices


@translates("avg_pool2d", widens=True)
def avg_pool(
    x: Tensor,
    kernel_size: Lens,
    stride: Lens,
    padding: Lens,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
    result: Tensor,
) -> Tensor | Term:
    axes, counts = (
        slides(_pair(kernel_size), stride or kernel_size, padding, [1]),
        result.shape[-2:],
    )
    if x.dtype == float32 and not ceil_mode and divisor_override is None:
        return _pooled("AveragePool", x, axes, count_include_pad=int(count_include_pad))
    margins = [axis.padding for axis in axes[::-1] for _ in range(2)]
    ones = aten.ones(x.shape[-2:], dtype=x.dtype, device="meta")
    counted = aten.constant_pad_nd(ones, margins, int(count_include_pad))
    unpadded = [axis._replace(padding=0) for axis in axes]
    divisor = divisor_override or aten.sum(_windows(counted, unpadded, counts), [-2, -1])
    sums = aten.sum(_windows(x, axes, counts), [-2, -1])
    return aten.div(sums, divisor, rounding_mode=None if x.dtype in FLOATS else "trunc")


def _weighted(
    x: Tensor, axis: int, places: Tensor, weights: Tensor, inside: Tensor | None
) -> Tensor:
    """Along a negative axis, each new pixel is a weighted sum. `places` has a row for each."""
    x = aten.movedim(x, axis, -1)
    terms = along(x, -1, aten.clamp(places, 0, x.shape[-1] - 1)) * weights.to(x.dtype)
    return aten.movedim(
        aten.sum(terms if inside is None else aten.where(inside, terms, 0), [-1]), -1, axis
    )


@translates("_adaptive_avg_pool2d", widens=True)
def adaptive_avg_pool(x: Tensor, result: Tensor) -> Tensor:
    if all(known(length == 1) for length in result.shape[-2:]):
        return aten.mean(x, [-2, -1], True)
    for axis in (-1, -2):
        old, new = x.shape[axis], maximum(result.shape[axis], 1)
        steps = aten.unsqueeze(arange(result.shape[axis]), 1) * old
        starts, ends = steps // new, (steps + (old + new - 1)) // new
        places = starts + arange(ceil_div(old, new) + 1)
        x = _weighted(x, axis, places, 1 / (ends - starts).to(x.dtype), places < ends)
    return x


def _number(value: Dim | float, dtype: DType) -> Tensor:
    return traced(term(value, dtype), ())


def _step(old: Dim, new: Dim, scale: float | None, align_corners: bool, dtype: DType) -> Tensor:
    """How far apart two new pixels lie, in old pixels, as `upsample.Resize.step` has it."""
    if align_corners:
        return _number(old - 1, dtype) / _number(maximum(new - 1, 1), dtype)
    return (
        _number(1 / scale, dtype)
        if scale and scale > 0
        else _number(old, dtype) / _number(new, dtype)
    )


def _cubic(distance: Tensor, a: float = -0.5) -> Tensor:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return aten.where(distance < 1, near, aten.where(distance < 2, far, 0))


def _nearest(kind: str, x: Tensor, axis: int, new: Dim, scale: float | None, _: bool) -> Tensor:
    old, pixels = x.shape[axis], arange(new)
    step = _step(old, new, scale, False, float32)
    if kind == "exact":
        places = ((pixels.to(float64) + 0.5) * step.to(float64)).to(float32).to(int64)
    else:
        places = (pixels.to(float32) * step).to(int64)
    if kind == "image":  # whose scale is ignored if a length stays or doubles
        is_simple = (_number(new, int64) == old) | (_number(new, int64) == 2 * old)
        places = aten.where(is_simple, pixels * old // new, places)
    return along(x, axis, aten.clamp(places, 0, old - 1))


def _smooth(
    kind: str, x: Tensor, axis: int, new: Dim, scale: float | None, corners: bool
) -> Tensor:
    if x.dtype not in FLOATS:
        raise UnsupportedError(f"opkit cannot write the interpolation of {x.dtype} in ONNX.")
    old, pixels = x.shape[axis], aten.unsqueeze(arange(new), 1).to(x.dtype)
    step, stays = _step(old, new, scale, corners, x.dtype), _number(new, int64) == old
    if kind.endswith("_aa"):
        step, radius = aten.where(stays, 1, step), 2 if kind == "cubic_aa" else 1
        centres, stretch = (pixels + 0.5) * step, aten.clamp(step, 1)
        starts = aten.clamp(centres - radius * stretch + 0.5, 0).to(int64)
        ends = aten.clamp((centres + radius * stretch + 0.5).to(int64), None, old)
        places = starts + arange(2 * radius * (ceil_div(old, maximum(new - 1, 1)) + 1) + 1)
        distance = abs(places.to(x.dtype) + 0.5 - centres) / stretch
        heights = (_cubic(distance) if radius == 2 else aten.relu(1 - distance)) * (places < ends)
        totals = aten.sum(heights, [1], True)
        return _weighted(
            x, axis, places, heights / aten.where(totals == 0, 1, totals), places < ends
        )
    at = pixels * step if corners else ((pixels.to(float64) + 0.5) * step - 0.5).to(x.dtype)
    at = aten.where(stays, pixels, aten.relu(at)) if kind == "linear" else at
    left = aten.clamp(aten.floor(at), None, old - 1)
    share, steps = aten.clamp(at - left, 0, 1), arange(2) if kind == "linear" else arange(4) - 1
    distance = abs(share - steps)
    weights = 1 - distance if kind == "linear" else _cubic(distance, -0.75)
    return _weighted(x, axis, left.to(int64) + steps, weights, None)


def _grows_evenly(old: Dim, new: Dim, scale: float | None) -> bool:
    """By a power of 2, at which ONNX's coordinates and aten's are both exact."""
    return any(scale in (None, factor) and known(new == old * factor) for factor in (1, 2, 4, 8))


def _upsample(
    kind: str,
    x: Tensor,
    result: Tensor,
    align_corners: bool = False,
    scales: float | None = None,
    scales_d: float | None = None,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> Tensor | Term:
    factors = [scales_d, scales_h, scales if x.ndim == 3 else scales_w][2 - x.ndim :]
    lens = zip(x.shape[2:], result.shape[2:], factors, strict=True)
    if x.dtype == float32 and kind in _RESIZES and all(_grows_evenly(*each) for each in lens):
        mode, coordinates = _RESIZES[kind]
        coordinates = "align_corners" if align_corners else coordinates
        options = {"coordinate_transformation_mode": coordinates, "nearest_mode": "floor"}
        sizes, axes = result.shape[2:], [*range(2, x.ndim)]
        return node("Resize", x, None, None, sizes, mode=mode, axes=axes, **options)
    one_axis = _nearest if kind in ("plain", "image", "exact") else _smooth
    for axis in range(-1, 1 - x.ndim, -1):
        x = one_axis(kind, x, axis, result.shape[axis], factors[axis], align_corners)
    return x


for _names, _kind in (
    ("upsample_nearest1d upsample_nearest3d", "plain"),
    ("upsample_nearest2d", "image"),
    (" ".join(f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)), "exact"),
    ("upsample_linear1d upsample_bilinear2d upsample_trilinear3d", "linear"),
    ("upsample_bicubic2d", "cubic"),
    ("_upsample_bilinear2d_aa", "linear_aa"),
    ("_upsample_bicubic2d_aa", "cubic_aa"),
):
    translates(_names, widens=True)(functools.partial(_upsample, _kind))
