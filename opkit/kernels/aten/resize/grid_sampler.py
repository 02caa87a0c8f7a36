"""Sampling an image at the (x, y) or (x, y, z) points in `grid`, where -1 and 1 are its edges.

It is a weighted sum of gathered pixels. Written over operators, it needs no gradient formula for
either argument. As on PyTorch's CPU, positions and cubic weights are rounded to the grid's dtype,
which is coarse in 16 bits. The sum is taken in float32 at least.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from opkit.core.conditions import require, require_equal
from opkit.core.dims import Dim, maximum, product
from opkit.core.dtypes import FLOATS, DType, int64
from opkit.core.errors import DTypeError, InvalidValueError
from opkit.core.tensor import Tensor
from opkit.kernels import composite
from opkit.kernels.aten import library
from opkit.kernels.patterns.gradients import wide
from opkit.kernels.patterns.outputs import common_device
from opkit.kernels.typed import aten

Neighbours: TypeAlias = list[tuple[Tensor, Tensor]]  # pixels along one axis, and their weights

_INTERPOLATIONS = ("bilinear", "nearest", "bicubic")
_PADDINGS = ("zeros", "border", "reflection")
_SHARPNESS = -0.75  # of the cubic; Keys' paper has -0.5, PyTorch and OpenCV have this


def _linear(position: Tensor) -> Neighbours:
    left = aten.floor(position)
    return [(left, 1 - (position - left)), (left + 1, position - left)]


def _nearest(position: Tensor) -> Neighbours:
    return [(aten.round(position), aten.fill(position, 1))]  # a tie goes to the even pixel


def _rounded_in(dtype: DType, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`function(x)`, with every step in `dtype`. Only the value is rounded, not the gradient."""
    if dtype == x.dtype:
        return function(x)
    value = function(x.detach().to(dtype)).to(x.dtype)
    if not x.requires_grad:
        return value
    exact = function(x)
    return aten.where(aten.isinf(exact), value, value + (exact - exact.detach()))


def _near(d: Tensor) -> Tensor:
    return ((_SHARPNESS + 2) * d - (_SHARPNESS + 3)) * d * d + 1


def _far(d: Tensor) -> Tensor:
    return ((_SHARPNESS * d - 5 * _SHARPNESS) * d + 8 * _SHARPNESS) * d - 4 * _SHARPNESS


def _cubic(position: Tensor, dtype: DType) -> Neighbours:
    left = aten.floor(position)
    weights = lambda t: _far(1 + t), _near, lambda t: _near(1 - t), lambda t: _far(2 - t)
    pixels, t = (left - 1, left, left + 1, left + 2), position - left
    return [(p, _rounded_in(dtype, w, t)) for p, w in zip(pixels, weights, strict=True)]


def _clipped(position: Tensor, length: Dim) -> Tensor:
    # Not `clamp`: here NaN must become 0, and the border itself must pass no gradient.
    position = aten.masked_fill(position, ~(position > 0), 0)
    return aten.masked_fill(position, position >= length - 1, length - 1)


def _padded(position: Tensor, length: Dim, padding: str, align_corners: bool) -> Tensor:
    """Map a position outside the image to the one inside it that the padding mode reads."""
    if padding == "reflection":
        # The mirrors stand at -1 and 1: in the outermost pixels' centres, or at their outer edges.
        low, period = (0.0, maximum(2 * length - 2, 1)) if align_corners else (-0.5, 2 * length)
        phase = aten.fmod(abs(position - low), period)
        position = aten.where(2 * phase <= period, phase, period - phase) + low
    return position if padding == "zeros" else _clipped(position, length)


def along_axis(
    coordinate: Tensor, length: Dim, interpolation: str, padding: str, align_corners: bool
) -> list[tuple[Tensor, Tensor, Tensor]]:
    """For each neighbour along one axis: a safe index, whether it lies outside, and its weight."""

    def in_pixels(coordinate: Tensor) -> Tensor:
        half = (coordinate + 1) / 2
        return half * (length - 1) if align_corners else half * length - 0.5

    position = _rounded_in(coordinate.dtype, in_pixels, wide(coordinate))
    # Bicubic interpolation pads each neighbour. The other modes pad the position itself.
    if interpolation == "bicubic":
        four = _cubic(position, coordinate.dtype)
        neighbours = [(_padded(p, length, padding, align_corners), w) for p, w in four]
    else:
        around: Callable[[Tensor], Neighbours] = _nearest if interpolation == "nearest" else _linear
        neighbours = around(_padded(position, length, padding, align_corners))
    found = []
    for pixel, weight in neighbours:
        outside = ~((pixel >= 0) & (pixel < length))  # NaN too
        found.append((aten.masked_fill(pixel.detach(), outside, 0).to(int64), outside, weight))
    return found


def _mode(number: int, modes: tuple[str, ...], name: str) -> str:
    if not 0 <= number < len(modes):
        choices = ", ".join(f"{code} ({mode})" for code, mode in enumerate(modes))
        raise InvalidValueError(f"'{name}' must be one of {choices}; found {number}.")
    return modes[number]


def _check(rank: int, input: Tensor, grid: Tensor) -> None:
    common_device([("input", input), ("grid", grid)], ())
    if input.dtype not in FLOATS or grid.dtype != input.dtype:
        raise DTypeError(
            f"'input' and 'grid' must have one floating dtype, found {input.dtype} and "
            f"{grid.dtype}.\nConvert with .to(dtype)."
        )
    axes = ", ".join("DHW"[-rank:])
    require(input.ndim == rank + 2, f"'input' must be N, C, {axes}; found {input.shape}.")
    require(
        grid.ndim == rank + 2 and grid.shape[-1] == rank,
        f"'grid' must be N, {axes}, {rank}; found {grid.shape}.",
    )
    require_equal(input.shape[0], grid.shape[0], "the batch lengths of 'input' and 'grid'")
    for length in input.shape[2:]:
        require(length > 0, f"'input' {input.shape} has an empty spatial axis.")


def _sample(
    rank: int | None,
    input: Tensor,
    grid: Tensor,
    interpolation_mode: int,
    padding_mode: int,
    align_corners: bool,
) -> Tensor:
    rank = rank or (3 if input.ndim == 5 else 2)
    _check(rank, input, grid)
    interpolations = _INTERPOLATIONS if rank == 2 else _INTERPOLATIONS[:2]
    interpolation = _mode(interpolation_mode, interpolations, "interpolation_mode")
    options = interpolation, _mode(padding_mode, _PADDINGS, "padding_mode"), align_corners
    (batch, channels, *lens), count = input.shape, product(grid.shape[1:-1])
    planes = wide(input).reshape(batch, channels, product(lens))
    points = grid.reshape(batch, 1, count, rank)
    # A point's first coordinate is x, which runs along the last axis.
    axes = [along_axis(aten.select(points, 3, -1 - a), n, *options) for a, n in enumerate(lens)]
    terms = []
    for (place, outside, weight), *others in itertools.product(*axes):
        for length, (index, is_outside, factor) in zip(lens[1:], others, strict=True):
            place, outside, weight = place * length + index, outside | is_outside, weight * factor
        pixels = aten.gather(planes, 2, place.expand(batch, channels, count))
        terms.append(aten.masked_fill(pixels, outside, 0) * weight)
    total = sum(terms[1:], terms[0]).to(input.dtype)
    return aten.clone(total.reshape(batch, channels, *grid.shape[1:-1]), memory_format="contiguous")


for _name, _rank in (("grid_sampler_2d", 2), ("grid_sampler_3d", 3), ("grid_sampler", None)):
    composite(
        library,
        f"{_name}(Tensor input, Tensor grid, int interpolation_mode, int padding_mode,"
        " bool align_corners) -> Tensor",
        out="out" if _rank else None,
    )(partial(_sample, _rank))
