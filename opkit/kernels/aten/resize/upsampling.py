"""Resizing images, up or down. The three operators differ only in their `interpolation`."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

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
from opkit.kernels.aten.resize.interpolation import (
    Resize,
    antialiased,
    in_fixed_point,
    linear,
    nearest,
)
from opkit.kernels.aten.resize.resampling import Taps, resampled, returned
from opkit.kernels.patterns.ordering import image_order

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
            wide = in_fixed_point(self, 3, columns, output_size[1])
            return in_fixed_point(wide, 2, rows, output_size[0])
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
