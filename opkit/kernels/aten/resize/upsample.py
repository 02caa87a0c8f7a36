"""Resizing images, up or down: nearest, linear or cubic, the last two also with antialiasing.

The operators differ only in their rank and their interpolation, which says what input pixels each
output pixel reads. Coordinates are computed in the float type that PyTorch uses, since a different
rounding could move them to another pixel.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from opkit.core.conditions import fresh_dim, require
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape
from opkit.core.dtypes import FLOATS, Array, DType, float32, float64, uint8
from opkit.core.errors import InvalidValueError
from opkit.core.tensor import Tensor
from opkit.kernels import composite, general, same
from opkit.kernels.aten import function_only, library
from opkit.kernels.aten.conv.windows import require_count, require_shape
from opkit.kernels.aten.resize.taps import (
    Taps,
    copy_taps,
    resample,
    resample_backward,
    weighted_sums,
    window_taps,
)
from opkit.kernels.patterns.ordering import image_order
from opkit.kernels.typed import Returns, aten

Real: TypeAlias = type[np.floating]  # np.float32 or np.float64


class Resize(NamedTuple):
    """One axis that is resized from `old` pixels to `new`."""

    old: int
    new: int
    scale: float | None  # the factor that was asked for, before `new` was rounded down
    align_corners: bool

    def step(self, real: Real) -> np.floating:
        """How far apart two output pixels lie, in input pixels."""
        if self.align_corners:
            return real(self.old - 1) / real(self.new - 1) if self.new > 1 else real(0)
        if self.scale is not None and self.scale > 0:
            return real(min(1 / self.scale, 2.0**62))  # far outside any image, but finite
        return real(self.old) / real(self.new)


def nearest(axis: Resize, real: Real) -> Taps:
    """Nearest-neighbour taps. As in PyTorch, coordinates are rounded down, always in float32."""
    places = np.arange(axis.new, dtype=np.float32) * axis.step(np.float32)
    return copy_taps(_pixel(places, axis.old - 1))


def nearest_in_2d(axis: Resize, real: Real) -> Taps:
    """For images, PyTorch ignores the scale if a length stays or doubles."""
    if axis.new in (axis.old, 2 * axis.old):
        return copy_taps(np.arange(axis.new) * axis.old // axis.new)
    return nearest(axis, real)


def nearest_exact(axis: Resize, real: Real) -> Taps:
    """The pixel under each output pixel's centre, where `nearest` goes by its corner."""
    places = (np.arange(axis.new) + 0.5) * np.float64(axis.step(np.float32))
    return copy_taps(_pixel(places.astype(np.float32), axis.old - 1))


def _places(axis: Resize, real: Real) -> Array:
    """Where the centre of each output pixel lies, counted from that of the first input pixel."""
    places = np.arange(axis.new, dtype=real)
    if axis.align_corners:  # the centres of the outermost pixels coincide
        return places * axis.step(real)
    # Their outer edges coincide. It rounds once, like PyTorch's fused multiply-add.
    return ((places + 0.5) * np.float64(axis.step(real)) - 0.5).astype(real)


def linear(axis: Resize, real: Real) -> Taps:
    """The two pixels on either side, each weighted by how near it is."""
    last = axis.old - 1
    if axis.new == axis.old:  # nothing moves, whatever the scale
        places = np.arange(axis.new, dtype=real)
        left = right = np.arange(axis.new)
    else:
        places = np.maximum(_places(axis, real), 0)
        left = _pixel(places, last)
        right = np.minimum(left + 1, last)
    share = np.clip(places - left, 0, 1)
    pairs = np.column_stack([left, right]), np.column_stack([1 - share, share])
    return Taps(np.arange(axis.new).repeat(2), *(pair.ravel() for pair in pairs))


def _triangle(distance: Array) -> Array:
    heights: Array = np.maximum(1 - distance, 0)
    return heights


def _keys_cubic(distance: Array, a: float = -0.5) -> Array:
    """Keys' cubic, which is 1 at 0, and 0 at 1 and from 2 on. `a` is its slope at 1."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return np.where(distance < 1, near, np.where(distance < 2, far, 0))


def cubic(axis: Resize, real: Real) -> Taps:
    """Two pixels on either side. Beyond an edge, its pixel repeats."""
    places = _places(axis, real).astype(np.float64)[:, None]
    left, steps = np.minimum(np.floor(places), axis.old - 1), np.arange(-1, 3)
    weights = _keys_cubic(np.abs(np.minimum(places - left, 1) - steps), -0.75)
    sources = _pixel(left + steps, axis.old - 1)
    return Taps(np.arange(axis.new).repeat(4), sources.ravel(), weights.ravel())


def antialiased(curve: Callable[[Array], Array], radius: int, axis: Resize, real: Real) -> Taps:
    """A curve that widens as the image shrinks, so that no input pixel is skipped."""
    if axis.new == axis.old:
        return copy_taps(np.arange(axis.new))
    stretch = max(axis.step(real), real(1))
    centres, reach = (np.arange(axis.new, dtype=real) + 0.5) * axis.step(real), radius * stretch
    starts, ends = (_pixel(centres + side + 0.5, axis.old) for side in (-reach, reach))
    taps = window_taps(starts, ends - starts)
    heights = curve(np.abs(taps.sources + 0.5 - centres[taps.targets]) / stretch)
    totals = np.bincount(taps.targets, heights)[taps.targets]
    return taps._replace(weights=heights / np.where(totals != 0, totals, 1))


def _pixel(places: Array, last: int) -> Array:
    # In float64, since float32 may round `last` up.
    return np.clip(places.astype(np.float64), 0, last).astype(np.int64)


def _in_fixed_point(image: Array, axis: int, taps: Taps, length: int) -> Array:
    """`weighted_sums` for uint8, as in Pillow: weights are int16, and each axis rounds anew."""
    # At an edge, several taps read one pixel. They are joined before they are rounded.
    is_first = (np.diff(taps.targets, prepend=-1) != 0) | (np.diff(taps.sources, prepend=-1) != 0)
    joined = np.bincount(np.cumsum(is_first) - 1, taps.weights)
    taps = Taps(taps.targets[is_first], taps.sources[is_first], joined)
    largest = float(taps.weights.max(initial=0))
    bits = next((n for n in range(22) if largest * 2 ** (n + 1) + 0.5 >= 2**15), 22)
    whole = taps._replace(weights=np.trunc(joined * 2.0**bits + np.copysign(0.5, joined)))
    sums = weighted_sums(image.astype(np.int32), axis, whole, length)
    rounded: Array = np.clip((sums + 2 ** (bits - 1)) >> bits, 0, 255)
    return rounded


Interpolation = Callable[[Resize, Real], Taps]
Scale = float | None
_COPYING = (nearest, nearest_in_2d, nearest_exact)
_SCALE_NAMES = {1: ["scales"], 2: ["scales_h", "scales_w"], 3: ["scales_d", "scales_h", "scales_w"]}


def _require_rank(lens: Shape, rank: int, name: str) -> None:
    axes = ", ".join("NC" + "DHW"[-rank:])
    require(len(lens) == rank + 2, f"'{name}' must be {axes}; found {lens}.")


def _resized(rank: int, lens: Shape, output_size: list[Dim], name: str) -> Shape:
    _require_rank(lens, rank, name)
    for length in lens[2:]:
        require(length > 0, f"'{name}' {lens} has an empty spatial axis.")
    for length in require_count(output_size, rank, "output_size"):
        require(length > 0, f"'output_size' must be positive, found {output_size}.")
    return (*lens[:2], *output_size)


def _shape(rank: int, self: TensorDescriptor, output_size: list[Dim]) -> Shape:
    shape = _resized(rank, self.lens, output_size, "self")
    require(shape[1] > 0, f"only the batch of 'self' may be empty, found {self.lens}.")
    return shape


def _backward_shape(
    rank: int, grad_output: TensorDescriptor, output_size: list[Dim], input_size: list[Dim]
) -> Shape:
    shape = tuple(input_size)
    require_shape(grad_output, _resized(rank, shape, output_size, "input_size"), "grad_output")
    return shape


def _by_axis(
    rank: int, scales: Scale, scales_d: Scale, scales_h: Scale, scales_w: Scale
) -> Sequence[Scale]:
    """The schemas name their scales by rank, so the functions below ask for all four names."""
    return [scales] if rank == 1 else [scales_d, scales_h, scales_w][-rank:]


def _forward(
    interpolation: Interpolation,
    self: Array,
    output_size: list[int],
    align_corners: bool = False,
    scales: Scale = None,
    scales_d: Scale = None,
    scales_h: Scale = None,
    scales_w: Scale = None,
) -> Array:
    rank = len(output_size)
    factors = _by_axis(rank, scales, scales_d, scales_h, scales_w)
    axes = map(Resize, self.shape[2:], output_size, factors, [align_corners] * rank)
    real = np.float64 if self.dtype == uint8 else self.dtype.type
    taps = [interpolation(axis, real) for axis in axes]
    if interpolation not in _COPYING and self.dtype != uint8:
        return resample(self, taps, output_size)
    for axis in range(-1, -rank - 1, -1):
        if interpolation in _COPYING:
            self = self.take(taps[axis].sources, axis)
        elif self.shape[axis] != output_size[axis]:
            self = _in_fixed_point(self, axis, taps[axis], output_size[axis])
    return self


def _backward(
    interpolation: Interpolation,
    grad_output: Array,
    output_size: list[int],
    input_size: list[int],
    align_corners: bool = False,
    scales: Scale = None,
    scales_d: Scale = None,
    scales_h: Scale = None,
    scales_w: Scale = None,
) -> Array:
    rank = len(output_size)
    factors = _by_axis(rank, scales, scales_d, scales_h, scales_w)
    axes = map(Resize, input_size[2:], output_size, factors, [align_corners] * rank)
    taps = [interpolation(axis, grad_output.dtype.type) for axis in axes]
    return resample_backward(grad_output, taps, input_size)


def _scaled(length: Dim, factor: float) -> Dim:
    """`length * factor`, multiplied in float64 and rounded down."""
    if isinstance(length, int):
        # The limit keeps infinity from reaching `int`. Such a length is refused later.
        return int(min(length * factor, 2.0**62))
    exact = Fraction(factor)
    if exact.numerator < 2**24:  # the product is not rounded
        return length * exact.numerator // exact.denominator
    meant = exact.limit_denominator(10_000)
    if -meant / 2**54 <= exact - meant <= meant / 2**52:  # rounding undoes the factor's error
        return length * meant.numerator // meant.denominator
    return fresh_dim()  # no integer formula says that 100 * 0.29 is 28, and 300 * 0.29 is 87


def _size_and_scales(
    rank: int, input: Tensor, output_size: list[Dim] | None, scale_factors: list[float] | None
) -> tuple[list[Dim], Sequence[Scale]]:
    _require_rank(input.shape, rank, "input")
    if output_size is not None and scale_factors is None:
        return output_size, [None] * rank
    if output_size is not None or scale_factors is None:
        raise InvalidValueError(
            "give one of 'output_size' and 'scale_factors', and the other None."
        )
    if not all(
        0 < factor < math.inf for factor in require_count(scale_factors, rank, "scale_factors")
    ):
        raise InvalidValueError(f"'scale_factors' must be finite and positive: {scale_factors}.")
    return list(map(_scaled, input.shape[2:], scale_factors)), scale_factors


def _define(
    name: str,
    rank: int,
    interpolation: Interpolation,
    accepts: tuple[DType, ...] = (uint8, *FLOATS),
    vec_out: str | None = None,
) -> None:
    """The operator, its backward operator, and the `vec` overload that takes sizes or factors."""
    corners = "" if interpolation in _COPYING else "bool align_corners, "
    options = corners + ", ".join(f"float? {scale}=None" for scale in _SCALE_NAMES[rank])
    size = f"SymInt[{rank}] output_size"
    backward = f"Tensor grad_output, {size}, SymInt[{rank + 2}] input_size, {options}"

    def call(
        op: str, args: Sequence[object], align_corners: bool, scales: Sequence[Scale]
    ) -> Tensor:
        overloads: Returns[Tensor] = getattr(aten, op)
        return overloads.default(*args, *([align_corners] if corners else []), *scales)

    def gradient(
        grad: Tensor,
        output_size: list[Dim],
        self_shape: Shape | None = None,
        align_corners: bool = False,
        scales: Scale = None,
        scales_d: Scale = None,
        scales_h: Scale = None,
        scales_w: Scale = None,
    ) -> Tensor:
        """Each operator is the other's gradient. Only the forward one has a `self`."""
        factors = _by_axis(rank, scales, scales_d, scales_h, scales_w)
        if self_shape is None:
            return call(name, (grad, output_size), align_corners, factors)
        return call(f"{name}_backward", (grad, output_size, self_shape), align_corners, factors)

    def vec(
        input: Tensor,
        output_size: list[Dim] | None,
        scale_factors: list[float] | None,
        align_corners: bool = False,
    ) -> Tensor:
        lens, scales = _size_and_scales(rank, input, output_size, scale_factors)
        return call(name, (input, lens), align_corners, scales)

    general(
        library,
        f"{name}(Tensor self, {size}, {options}) -> Tensor",
        same(accepts),
        partial(_shape, rank),
        order=lambda self: image_order(self),
        grad={"self": gradient},
    )(partial(_forward, interpolation))
    general(
        library,
        f"{name}_backward({backward}) -> Tensor",
        same(tuple(dtype for dtype in accepts if dtype in FLOATS)),
        partial(_backward_shape, rank),
        order=lambda grad_output: image_order(grad_output),
        out=f"{name}_backward.grad_input({backward}, *, Tensor(a!) grad_input) -> Tensor(a!)",
        grad={"grad_output": gradient},
    )(partial(_backward, interpolation))
    composite(
        library,
        f"{name}.vec(Tensor input, SymInt[]? output_size, {corners}float[]? scale_factors)"
        " -> Tensor",
        out=vec_out,
    )(vec)


_define("upsample_nearest1d", 1, nearest)
_define("upsample_nearest2d", 2, nearest_in_2d, vec_out="vec_out")
_define("upsample_nearest3d", 3, nearest)
for _rank in (1, 2, 3):
    _define(f"_upsample_nearest_exact{_rank}d", _rank, nearest_exact)
_define("upsample_linear1d", 1, linear, FLOATS)
_define("upsample_bilinear2d", 2, linear, vec_out="vec_out")
_define("upsample_trilinear3d", 3, linear, FLOATS)
_define("upsample_bicubic2d", 2, cubic)
_define("_upsample_bilinear2d_aa", 2, partial(antialiased, _triangle, 1), (uint8, float32, float64))
_define(
    "_upsample_bicubic2d_aa", 2, partial(antialiased, _keys_cubic, 2), (uint8, float32, float64)
)


function_only(
    "upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d"
    " upsample_nearest2d upsample_nearest3d upsample_trilinear3d"
)
