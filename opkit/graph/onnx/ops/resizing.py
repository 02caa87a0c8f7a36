"""Resize and Upsample: the lengths of the result. `interpolating` gives its elements."""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from opkit.core.conditions import fresh_dim, require, wrap_axes
from opkit.core.dims import Dim
from opkit.core.errors import InvalidValueError
from opkit.core.tensor import Tensor
from opkit.graph.assumptions import assume
from opkit.graph.contents import numbers, unknown_length
from opkit.graph.onnx.ops.interpolating import Method, Stretch, interpolated
from opkit.graph.onnx.ops.shaping import given_shape
from opkit.graph.onnx.ops.table import operator
from opkit.graph.onnx.ops.windows import Ints, holds_nothing, one_of, zeros

_LONGEST = 1 << 20  # a scale's fraction is checked for every length up to this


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
    return int(_LONGEST / max(scale, 1))


@functools.lru_cache(maxsize=256)
def _as_fraction(scale: float) -> Fraction | None:
    """A fraction with which integers give the same lengths, if there is one."""
    fraction = Fraction(scale).limit_denominator(1024)
    if scale > _LONGEST:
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


def _by_sizes(lens: Sequence[Any], sizes: Tensor, policy: str) -> list[tuple[Dim, float | None]]:
    wanted: Any = given_shape(sizes, "sizes")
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
    method: Method,
    roi: Tensor | None = None,
) -> Any:
    method.check()
    shape: list[Any] = list(x.shape)
    for axis, (length, _) in zip(axes, targets, strict=True):
        shape[axis] = length
    if holds_nothing(shape, x):
        return zeros(shape, x)
    require(x.descriptor.numel > 0, f"shape {x.shape} has no elements to resize to {shape}.")
    ends: Any = [0.0] * len(axes) + [1.0] * len(axes)
    if method.coordinates == "tf_crop_and_resize":
        ends = () if roi is None else numbers(roi, "roi")
        require(len(ends) == 2 * len(axes), f"'roi' needs {2 * len(axes)} values, found {ends}.")
    elif tuple(shape) == x.shape:  # ONNX Runtime then ignores the scales
        return x
    stretches = [
        Stretch(axis, int(x.shape[axis]), shape[axis], scale, *ends[place :: len(axes)])
        for place, (axis, (_, scale)) in enumerate(zip(axes, targets, strict=True))
    ]
    return interpolated(x, stretches, method)


@operator("Upsample", since=9)
def upsample(x: Tensor, scales: Tensor, *, mode: str = "nearest") -> Any:
    if any(scale is not None and scale < 1 for scale in numbers(scales, "scales")):
        raise InvalidValueError(f"'scales' must be 1 or more, found {numbers(scales, 'scales')}.")
    return resize_by_scales(x, scales, mode=mode)


@operator("Resize", since=10)
def resize_by_scales(x: Tensor, scales: Tensor, *, mode: str = "nearest") -> Any:
    method = Method(mode, "asymmetric", rounding=None)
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
) -> Any:
    policy = keep_aspect_ratio_policy
    one_of(policy, ("stretch", "not_larger", "not_smaller"), "keep_aspect_ratio_policy")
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
    method = Method(mode, coordinate_transformation_mode, nearest_mode, *details)
    return _resized(x, chosen, targets, method, roi)


def _is_absent(operand: Tensor | None) -> bool:
    """Before opset 13, an empty tensor was the way to leave one out."""
    return operand is None or bool(operand.descriptor.numel == 0)
