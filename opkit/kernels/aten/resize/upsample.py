"""Resizing images, up or down: nearest, bilinear, and bilinear with antialiasing.

The three operators differ only in their interpolation, which says what input pixels each output
pixel reads. Coordinates are computed in the float type that PyTorch uses, since a different
rounding could move them to another pixel.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from opkit.core.conditions import fresh_dim, require
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape
from opkit.core.dtypes import FLOATS, Array, DType, float32, float64, uint8
from opkit.core.errors import InvalidValueError
from opkit.core.tensor import Tensor
from opkit.kernels import composite, general, same
from opkit.kernels.aten import aten, library
from opkit.kernels.aten.conv.windows import exactly, require_shape
from opkit.kernels.aten.resize.taps import (
    Taps,
    copying,
    covering,
    resampled,
    returned,
    weighted_sums,
)
from opkit.kernels.patterns.ordering import image_order


class Resize(NamedTuple):
    """One axis, on its way from `old` pixels to `new`."""

    old: int
    new: int
    scale: float | None  # the factor that was asked for, before `new` was rounded down
    align_corners: bool

    def step(self, real: Any) -> Any:
        """How far apart two output pixels lie, in input pixels."""
        if self.align_corners:
            return real(self.old - 1) / real(self.new - 1) if self.new > 1 else real(0)
        if self.scale is not None and self.scale > 0:
            return real(min(1 / self.scale, 2.0**62))  # far outside any image, but finite
        return real(self.old) / real(self.new)


def nearest(axis: Resize, real: Any) -> Taps:
    """Despite the name it rounds down. It does so in float32, whatever the image's dtype."""
    if axis.new in (axis.old, 2 * axis.old):  # PyTorch ignores the scale for these two
        return copying(np.arange(axis.new) * axis.old // axis.new)
    places = np.arange(axis.new, dtype=np.float32) * axis.step(np.float32)
    return copying(_pixel(places, axis.old - 1))


def linear(axis: Resize, real: Any) -> Taps:
    """The two pixels on either side, each weighted by how near it is."""
    places = np.arange(axis.new, dtype=real)
    last = axis.old - 1
    if axis.new == axis.old:  # nothing moves, whatever the scale
        left = right = np.arange(axis.new)
    else:
        if axis.align_corners:  # the centres of the outermost pixels coincide
            places = places * axis.step(real)
        else:  # their outer edges do; rounded once, as by PyTorch's fused multiply-add
            places = np.maximum((places + 0.5) * np.float64(axis.step(real)) - 0.5, 0).astype(real)
        left = _pixel(places, last)
        right = np.minimum(left + 1, last)
    share = np.clip(places - left, 0, 1)
    pairs = np.column_stack([left, right]), np.column_stack([1 - share, share])
    return Taps(np.arange(axis.new).repeat(2), *(pair.ravel() for pair in pairs))


def antialiased(axis: Resize, real: Any) -> Taps:
    """A triangle that widens as the image shrinks, so that no input pixel is skipped."""
    if axis.new == axis.old:
        return copying(np.arange(axis.new))
    reach = max(axis.step(real), real(1))
    centres = (np.arange(axis.new, dtype=real) + 0.5) * axis.step(real)
    starts, ends = (_pixel(centres + side + 0.5, axis.old) for side in (-reach, reach))
    taps = covering(starts, ends - starts)
    heights = np.maximum(1 - np.abs(taps.sources + 0.5 - centres[taps.targets]) / reach, 0)
    totals = np.bincount(taps.targets, heights)[taps.targets]
    return taps._replace(weights=heights / np.where(totals > 0, totals, 1))


def _pixel(places: Array, last: int) -> Any:
    # In float64, since float32 may round `last` up.
    return np.clip(places.astype(np.float64), 0, last).astype(np.int64)


def _in_fixed_point(image: Array, axis: int, taps: Taps, length: int) -> Any:
    """`weighted_sums` for uint8, as in Pillow: weights are int16, and each axis rounds anew."""
    reads_twice = (np.diff(taps.targets) == 0) & (np.diff(taps.sources) == 0)  # at the far edge
    largest = 1.0 if reads_twice.any() else float(taps.weights.max(initial=0))
    bits = next((n for n in range(22) if largest * 2 ** (n + 1) + 0.5 >= 2**15), 22)
    whole = taps._replace(weights=np.floor(taps.weights * 2.0**bits + 0.5))
    sums = weighted_sums(image.astype(np.int32), axis, whole, length)
    return np.minimum((sums + 2 ** (bits - 1)) >> bits, 255)


Interpolation = Callable[[Resize, Any], Taps]
Scale = float | None


def _resized(lens: Shape, output_size: list[Dim], name: str) -> Shape:
    require(len(lens) == 4, f"'{name}' must be N, C, H, W; found {lens}.")
    for length in lens[2:]:
        require(length > 0, f"'{name}' {lens} has an empty spatial axis.")
    for length in exactly(output_size, 2, "output_size"):
        require(length > 0, f"'output_size' must be positive, found {output_size}.")
    return (*lens[:2], *output_size)


def _shape(self: TensorDescriptor, output_size: list[Dim]) -> Shape:
    shape = _resized(self.lens, output_size, "self")
    require(shape[1] > 0, f"only the batch of 'self' may be empty, found {self.lens}.")
    return shape


def _backward_shape(
    grad_output: TensorDescriptor, output_size: list[Dim], input_size: list[Dim]
) -> Shape:
    shape = tuple(input_size)
    require_shape(grad_output, _resized(shape, output_size, "input_size"), "grad_output")
    return shape


def _forward(interpolation: Interpolation) -> Callable[..., Array]:
    def kernel(
        self: Array,
        output_size: list[int],
        scales_h: Scale,
        scales_w: Scale,
        align_corners: bool = False,
    ) -> Any:
        axes = map(Resize, self.shape[2:], output_size, (scales_h, scales_w), [align_corners] * 2)
        real = np.float64 if self.dtype == uint8 else self.dtype.type
        rows, columns = taps = [interpolation(axis, real) for axis in axes]
        if interpolation is nearest:
            return self.take(columns.sources, 3).take(rows.sources, 2)
        if self.dtype == uint8:
            wide = _in_fixed_point(self, 3, columns, output_size[1])
            return _in_fixed_point(wide, 2, rows, output_size[0])
        return resampled(self, taps, output_size)

    return kernel


def _backward(interpolation: Interpolation) -> Callable[..., Array]:
    def kernel(
        grad_output: Array,
        output_size: list[int],
        input_size: list[int],
        scales_h: Scale,
        scales_w: Scale,
        align_corners: bool = False,
    ) -> Array:
        axes = map(Resize, input_size[2:], output_size, (scales_h, scales_w), [align_corners] * 2)
        taps = [interpolation(axis, grad_output.dtype.type) for axis in axes]
        return returned(grad_output, taps, input_size)

    return kernel


def _scaled(length: Dim, factor: float) -> Dim:
    """`length * factor`, multiplied in float64 and rounded down."""
    if isinstance(length, int):
        return int(min(length * factor, 2.0**62))  # too long either way, but not infinite
    exact = Fraction(factor)
    if exact.numerator < 2**24:  # the product is not rounded
        return length * exact.numerator // exact.denominator
    meant = exact.limit_denominator(10_000)
    if -meant / 2**54 <= exact - meant <= meant / 2**52:  # rounding undoes the factor's error
        return length * meant.numerator // meant.denominator
    return fresh_dim()  # no integer formula says that 100 * 0.29 is 28, and 300 * 0.29 is 87


def _size_and_scales(
    input: Tensor, output_size: list[Dim] | None, scale_factors: list[float] | None
) -> tuple[list[Dim], Any]:
    require(input.ndim == 4, f"'input' must be N, C, H, W; found {input.shape}.")
    if output_size is not None and scale_factors is None:
        return output_size, (None, None)
    if output_size is not None or scale_factors is None:
        raise InvalidValueError(
            "give one of 'output_size' and 'scale_factors', and the other None."
        )
    if not all(0 < factor < math.inf for factor in exactly(scale_factors, 2, "scale_factors")):
        raise InvalidValueError(f"'scale_factors' must be finite and positive: {scale_factors}.")
    return list(map(_scaled, input.shape[2:], scale_factors)), scale_factors


def _define(
    name: str, interpolation: Interpolation, floats: tuple[DType, ...], vec_out: str | None
) -> None:
    """The operator, its backward operator, and the `vec` overload that takes sizes or factors."""
    corners = "" if interpolation is nearest else "bool align_corners, "
    options = f"{corners}float? scales_h=None, float? scales_w=None"
    backward = f"Tensor grad_output, SymInt[2] output_size, SymInt[4] input_size, {options}"

    def call(op: str, args: Any, align_corners: bool, *scales: Scale) -> Any:
        return getattr(aten, op).default(*args, *([align_corners] if corners else []), *scales)

    def gradient(
        grad: Tensor,
        self_shape: Shape,
        scales_h: Scale,
        scales_w: Scale,
        align_corners: bool = False,
    ) -> Any:
        args = grad, grad.shape[2:], self_shape
        return call(f"{name}_backward", args, align_corners, scales_h, scales_w)

    def gradient_of_backward(
        grad: Tensor,
        output_size: list[Dim],
        scales_h: Scale,
        scales_w: Scale,
        align_corners: bool = False,
    ) -> Any:
        return call(name, (grad, output_size), align_corners, scales_h, scales_w)

    def vec(
        input: Tensor, output_size: Any, scale_factors: Any, align_corners: bool = False
    ) -> Any:
        size, scales = _size_and_scales(input, output_size, scale_factors)
        return call(name, (input, size), align_corners, *scales)

    general(
        library,
        f"{name}(Tensor self, SymInt[2] output_size, {options}) -> Tensor",
        same((uint8, *floats)),
        _shape,
        order=lambda self: image_order(self),
        grad={"self": gradient},
    )(_forward(interpolation))
    general(
        library,
        f"{name}_backward({backward}) -> Tensor",
        same(floats),
        _backward_shape,
        order=lambda grad_output: image_order(grad_output),
        out=f"{name}_backward.grad_input({backward}, *, Tensor(a!) grad_input) -> Tensor(a!)",
        grad={"grad_output": gradient_of_backward},
    )(_backward(interpolation))
    composite(
        library,
        f"{name}.vec(Tensor input, SymInt[]? output_size, {corners}float[]? scale_factors)"
        " -> Tensor",
        out=vec_out,
    )(vec)


_define("upsample_nearest2d", nearest, FLOATS, "vec_out")
_define("upsample_bilinear2d", linear, FLOATS, "vec_out")
_define("_upsample_bilinear2d_aa", antialiased, (float32, float64), None)
