"""Resize and Upsample.

The first half of this file interpolates, one axis at a time. The second half finds the lengths of
the result, which is all that inference needs.
"""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from opkit.core.conditions import fresh_dim, known, require, wrap_axes
from opkit.core.dims import Dim, maximum
from opkit.core.dtypes import FLOATS, float32, float64, int64, widened
from opkit.core.errors import InvalidValueError
from opkit.core.tensor import Tensor
from opkit.graph.ir.fake_tensor import numbers, unknown_length
from opkit.graph.ir.shapes import assume
from opkit.graph.onnx.ops.common import Ints, is_meta_or_empty, require_one_of, shape_operand, zeros
from opkit.graph.onnx.table import operator
from opkit.kernels.typed import aten

_TIE = 1e-6  # a coordinate this near the middle of two pixels counts as a tie


class ResizeAxis(NamedTuple):
    """One axis, resized from `length` to `size`. A crop keeps the part from `start` to `end`.

    The lengths may be symbolic. A mode that needs one as a number makes its node a fallback node.
    """

    axis: int
    length: Dim
    size: Dim
    given_scale: float | None
    start: float
    end: float

    @property
    def scale(self) -> float:
        return self.given_scale or float(np.float32(int(self.size) / int(self.length)))

    def unscaled(self, coordinate: Tensor) -> Tensor:
        """`coordinate / scale`, for symbolic lengths too."""
        if self.given_scale:
            return coordinate / self.given_scale
        size = aten.full([], self.size, dtype=float32, device=coordinate.device)
        return coordinate / (size / self.length)


def _half_pixel(coordinate: Tensor, s: ResizeAxis) -> Tensor:
    return s.unscaled(coordinate + 0.5) - 0.5


def _symmetric(coordinate: Tensor, s: ResizeAxis) -> Tensor:
    length = int(s.length)
    kept = np.float32(int(s.size)) / (np.float32(s.scale) * np.float32(length))
    return (_half_pixel(coordinate.to(float64), s) + float(length / 2 * (1 - kept))).to(float32)


def _cropped(coordinate: Tensor, s: ResizeAxis) -> Tensor:
    last = int(s.length) - 1
    if s.size == 1:
        return coordinate + (s.start + s.end) * last / 2
    return coordinate * (s.end - s.start) * last / (s.size - 1) + s.start * last


# For each coordinate_transformation_mode, the input's coordinate for one of the output's.
_COORDINATES: dict[str, Callable[[Tensor, ResizeAxis], Tensor]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": _symmetric,
    "pytorch_half_pixel": lambda coordinate, s: (
        _half_pixel(coordinate, s) if s.size > 1 else coordinate
    ),
    "align_corners": lambda coordinate, s: coordinate * (s.length - 1) / maximum(s.size - 1, 1),
    "asymmetric": lambda coordinate, s: s.unscaled(coordinate),
    "tf_half_pixel_for_nn": lambda coordinate, s: s.unscaled(coordinate + 0.5),
    "tf_crop_and_resize": _cropped,
}
_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda coordinate: aten.ceil(coordinate.to(float64) - 0.5 - _TIE),
    "round_prefer_ceil": lambda coordinate: aten.floor(coordinate.to(float64) + 0.5 + _TIE),
    "floor": lambda coordinate: aten.floor(coordinate),
    "ceil": lambda coordinate: aten.ceil(coordinate),
}


class Interpolation(NamedTuple):
    """The attributes that say how to interpolate. Before opset 11, the scale chose the rounding."""

    mode: str
    coordinates: str
    rounding: str | None
    cubic_coeff_a: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False
    extrapolation: float = 0.0

    def check(self) -> None:
        require_one_of(self.mode, ("nearest", "linear", "cubic"), "mode")
        require_one_of(self.coordinates, _COORDINATES, "coordinate_transformation_mode")
        require_one_of(self.rounding or "floor", _ROUNDINGS, "nearest_mode")

    def weight(self, distance: Tensor) -> Tensor:
        if self.mode == "linear":
            return aten.relu(1 - distance)
        a, d = self.cubic_coeff_a, aten.clamp(distance, None, 2)
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) * (d - 2)
        return aten.where(d <= 1, near, far)


def _interpolated(x: Tensor, resized_axes: list[ResizeAxis], method: Interpolation) -> Tensor:
    dtype, outside = x.dtype, []
    if method.mode != "nearest":
        x = x.to(widened(dtype) if dtype in FLOATS else float64)
    for s in resized_axes:
        if (s.given_scale or 1, s.start, s.end) == (1, 0, 1) and _is_same(s.size, s.length, x):
            continue
        # Coordinates are float32, as in ONNX Runtime: their rounding decides the nearest pixel.
        coordinate = _COORDINATES[method.coordinates](
            aten.arange(s.size, device=x.device).to(float32), s
        )
        x = (_nearest if method.mode == "nearest" else _filtered)(x, coordinate, s, method)
        if method.coordinates == "tf_crop_and_resize":
            outside.append(_along((coordinate < 0) | (coordinate > s.length - 1), s.axis, x))
    for mask in outside:
        x = aten.masked_fill(x, mask, method.extrapolation)
    if x.dtype != dtype and np.issubdtype(dtype, np.integer):
        x = aten.round(x) if method.antialias or method.mode == "cubic" else x
        x = aten.clamp(x, float(np.iinfo(dtype).min), float(np.iinfo(dtype).max))
    return x.to(dtype)


def _is_same(a: Dim, b: Dim, like: Tensor) -> bool:
    """Counting work cannot branch on lengths, so it takes those that may differ as different."""
    return known(a == b) if like.is_meta else bool(a == b)


def _along(vector: Tensor, axis: int, x: Tensor) -> Tensor:
    return vector.reshape(-1, *[1] * (x.ndim - axis - 1))


def _pixels(x: Tensor, coordinate: Tensor, s: ResizeAxis) -> Tensor:
    return aten.index_select(x, s.axis, aten.clamp(coordinate, 0, s.length - 1).to(int64))


def _nearest(x: Tensor, coordinate: Tensor, s: ResizeAxis, method: Interpolation) -> Tensor:
    rounding = method.rounding or ("ceil" if s.scale < 1 else "floor")
    return _pixels(x, _ROUNDINGS[rounding](coordinate), s)


def _filtered(x: Tensor, coordinate: Tensor, s: ResizeAxis, method: Interpolation) -> Tensor:
    """A weighted sum of neighbours. With `antialias`, the filter widens as the axis shrinks."""
    shrink = min(s.scale, 1) if method.antialias else 1
    reach = math.ceil((1 if method.mode == "linear" else 2) / shrink)
    coordinate = coordinate.to(x.dtype)
    pixels = [aten.floor(coordinate) + offset for offset in range(1 - reach, reach + 1)]
    weights = [method.weight(abs(pixel - coordinate) * shrink) for pixel in pixels]
    if method.exclude_outside:
        masks = [(pixel < 0) | (pixel >= s.length) for pixel in pixels]
        weights = [aten.masked_fill(w, mask, 0) for w, mask in zip(weights, masks, strict=True)]
    total = functools.reduce(aten.add, weights)
    pairs = zip(pixels, weights, strict=True)
    terms = (_pixels(x, pixel, s) * _along(w / total, s.axis, x) for pixel, w in pairs)
    return functools.reduce(aten.add, terms)


_MAX_CHECKED_LENGTH = 1 << 20  # a scale's fraction is checked for every length up to this


def _scaled(length: Dim, scale: float | None) -> Dim:
    """`floor(length * scale)`, in float32 as ONNX Runtime has it: 10 * 0.7 is 7, not 6."""
    if scale is None:
        return unknown_length("scales")
    if not 0 < scale < math.inf:
        raise InvalidValueError(f"'scales' must be positive and finite, found {scale}.")
    if isinstance(length, int):
        return int(float(np.float32(np.float32(length).item() * scale))) if scale < 2**64 else 2**63
    fraction = _as_fraction(scale)
    if fraction is None:
        return fresh_dim(f"the length {length} times {scale:.8g} is rounded in float32.")
    assume(
        length <= _longest(fraction, scale), f"as float32 rounds a longer length times {scale:.8g}."
    )
    return length * fraction.numerator // fraction.denominator


def _longest(fraction: Fraction, scale: float) -> int:
    """The length up to which the fraction is sure to give what float32 does."""
    if fraction == scale and fraction.numerator <= 16:
        lowest_bit = fraction.numerator & -fraction.numerator  # a factor of 2 takes no digit
        return 2**24 // (fraction.numerator // lowest_bit)
    return int(_MAX_CHECKED_LENGTH / max(scale, 1))


@functools.lru_cache(maxsize=256)
def _as_fraction(scale: float) -> Fraction | None:
    """A fraction with which integers give the same lengths, if there is one."""
    fraction = Fraction(scale).limit_denominator(1024)
    if scale > _MAX_CHECKED_LENGTH:
        return None
    if fraction == scale and fraction.numerator <= 16:  # no product is rounded up to `_longest`
        return fraction
    lens = np.arange(_longest(fraction, scale) + 1)
    rounded = (lens.astype(np.float32) * np.float32(scale)).astype(np.int64)
    is_same = np.array_equal(rounded, lens * fraction.numerator // fraction.denominator)
    return fraction if is_same else None


def _by_scales(lens: Sequence[Dim], scales: Tensor) -> list[tuple[Dim, float | None]]:
    found = numbers(scales, "scales")
    require(len(found) == len(lens), f"'scales' needs {len(lens)} values, found {len(found)}.")
    return [(_scaled(length, scale), scale) for length, scale in zip(lens, found, strict=True)]


def _by_sizes(lens: Sequence[Dim], sizes: Tensor, policy: str) -> list[tuple[Dim, float | None]]:
    wanted = shape_operand(sizes, "sizes")
    require(len(wanted) == len(lens), f"'sizes' needs {len(lens)} values, found {len(wanted)}.")
    pairs = list(zip(lens, wanted, strict=True))
    if policy == "stretch" or len(pairs) == 1:
        for length, size in pairs:
            problem = f"an axis of {length} cannot be resized to {size}."
            require((length != 0) | (size == 0), problem)
            require((length == 0) | (size != 0), problem)
    if policy == "stretch":
        return [(size, None) for size in wanted]
    if not all(isinstance(n, int) for n in (*lens, *wanted)):
        why = "keeping the aspect ratio rounds lengths in float32."
        return [(fresh_dim(why), None) for _ in lens]
    ratios = [np.float32(size) / np.float32(length) if length else 1 for length, size in pairs]
    scale = np.float32(min(ratios) if policy == "not_larger" else max(ratios))
    return [(int(float(scale * np.float32(length)) + 0.5), float(scale)) for length in lens]


def _resized(
    x: Tensor,
    axes: Sequence[int],
    targets: list[tuple[Dim, float | None]],
    method: Interpolation,
    roi: Tensor | None = None,
) -> Tensor:
    method.check()
    shape = list(x.shape)
    for axis, (length, _) in zip(axes, targets, strict=True):
        shape[axis] = length
    if is_meta_or_empty(shape, x):
        return zeros(shape, x)
    require(x.descriptor.numel > 0, f"shape {x.shape} has no elements to resize to {shape}.")
    ends = (0.0,) * len(axes) + (1.0,) * len(axes)
    if method.coordinates == "tf_crop_and_resize":
        ends = () if roi is None else tuple(roi.numpy().astype(float).ravel().tolist())
        require(len(ends) == 2 * len(axes), f"'roi' needs {2 * len(axes)} values, found {ends}.")
    elif all(_is_same(a, b, x) for a, b in zip(shape, x.shape, strict=True)):
        return x  # ONNX Runtime then ignores the scales
    resized_axes = [
        ResizeAxis(axis, x.shape[axis], shape[axis], scale, *ends[i :: len(axes)])
        for i, (axis, (_, scale)) in enumerate(zip(axes, targets, strict=True))
    ]
    return _interpolated(x, resized_axes, method)


@operator("Upsample", since=9)
def upsample(x: Tensor, scales: Tensor, *, mode: str = "nearest") -> Tensor:
    if any(scale is not None and scale < 1 for scale in numbers(scales, "scales")):
        raise InvalidValueError(f"'scales' must be 1 or more, found {numbers(scales, 'scales')}.")
    return resize_by_scales(x, scales, mode=mode)


@operator("Resize", since=10)
def resize_by_scales(x: Tensor, scales: Tensor, *, mode: str = "nearest") -> Tensor:
    method = Interpolation(mode, "asymmetric", rounding=None)
    return _resized(x, range(x.ndim), _by_scales(x.shape, scales), method)


@operator("Resize", since=11)
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Ints = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    policy = keep_aspect_ratio_policy
    require_one_of(policy, ("stretch", "not_larger", "not_smaller"), "keep_aspect_ratio_policy")
    require(x.ndim > 0, "'X' needs an axis, found a 0-dim tensor.")
    chosen = wrap_axes(axes or range(x.ndim), x.ndim, "axes")
    lens = [x.shape[axis] for axis in chosen]
    scales, sizes = (None if _is_absent(each) else each for each in (scales, sizes))
    if sizes is not None and scales is None:
        targets = _by_sizes(lens, sizes, policy)
    elif scales is not None and sizes is None:
        targets = _by_scales(lens, scales)
    else:
        raise InvalidValueError("it needs either 'scales' or 'sizes', and not both.")
    details = cubic_coeff_a, bool(antialias), bool(exclude_outside), extrapolation_value
    method = Interpolation(mode, coordinate_transformation_mode, nearest_mode, *details)
    return _resized(x, chosen, targets, method, roi)


def _is_absent(operand: Tensor | None) -> bool:
    """Before opset 13, an empty tensor was the way to leave one out."""
    return operand is None or bool(operand.descriptor.numel == 0)
