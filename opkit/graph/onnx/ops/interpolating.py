"""The elements of Resize, one axis at a time: each is a weighted sum of its nearest inputs."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opkit.core.dtypes import FLOATS, float32, float64, int64, widened
from opkit.graph.onnx.ops.table import aten
from opkit.graph.onnx.ops.windows import one_of

_TIE = 1e-6  # a place this near the middle of two pixels has missed it by rounding alone


class Stretch(NamedTuple):
    """One axis of a call. `start` and `end` are the share of it that a crop keeps."""

    axis: int
    length: int
    size: int
    given_scale: float | None
    start: float
    end: float

    @property
    def scale(self) -> float:
        return self.given_scale or float(np.float32(self.size / self.length))


def _half_pixel(place: Any, s: Stretch) -> Any:
    return (place + 0.5) / s.scale - 0.5


def _symmetric(place: Any, s: Stretch) -> Any:
    kept = np.float32(s.size) / (np.float32(s.scale) * np.float32(s.length))
    return (_half_pixel(place.to(float64), s) + float(s.length / 2 * (1 - kept))).to(float32)


def _cropped(place: Any, s: Stretch) -> Any:
    last = s.length - 1
    if s.size == 1:
        return place + (s.start + s.end) * last / 2
    return place * (s.end - s.start) * last / (s.size - 1) + s.start * last


# From a place in the result to the place in the input that it shows.
_COORDINATES: dict[str, Callable[[Any, Stretch], Any]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": _symmetric,
    "pytorch_half_pixel": lambda place, s: _half_pixel(place, s) if s.size > 1 else place,
    "align_corners": lambda place, s: place * (s.length - 1) / max(s.size - 1, 1),
    "asymmetric": lambda place, s: place / s.scale,
    "tf_half_pixel_for_nn": lambda place, s: (place + 0.5) / s.scale,
    "tf_crop_and_resize": _cropped,
}
_ROUNDINGS: dict[str, Callable[[Any], Any]] = {
    "round_prefer_floor": lambda place: aten.ceil(place.to(float64) - 0.5 - _TIE),
    "round_prefer_ceil": lambda place: aten.floor(place.to(float64) + 0.5 + _TIE),
    "floor": lambda place: aten.floor(place),
    "ceil": lambda place: aten.ceil(place),
}


class Method(NamedTuple):
    """The attributes that say how to interpolate. Before opset 11, the scale chose the rounding."""

    mode: str
    coordinates: str
    rounding: str | None
    sharpness: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False
    extrapolation: float = 0.0

    def check(self) -> None:
        one_of(self.mode, ("nearest", "linear", "cubic"), "mode")
        one_of(self.coordinates, _COORDINATES, "coordinate_transformation_mode")
        one_of(self.rounding or "floor", _ROUNDINGS, "nearest_mode")

    def weight(self, distance: Any) -> Any:
        if self.mode == "linear":
            return aten.relu(1 - distance)
        a, d = self.sharpness, aten.clamp(distance, None, 2)
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) * (d - 2)
        return aten.where(d <= 1, near, far)


def interpolated(x: Any, stretches: list[Stretch], method: Method) -> Any:
    dtype, outside = x.dtype, []
    if method.mode != "nearest":
        x = x.to(widened(dtype) if dtype in FLOATS else float64)
    for s in stretches:
        if (s.size, s.scale, s.start, s.end) == (s.length, 1, 0, 1):
            continue
        # Places are float32, as in ONNX Runtime: their rounding decides which pixel is nearest.
        place = _COORDINATES[method.coordinates](
            aten.arange(s.size, device=x.device).to(float32), s
        )
        x = (_nearest if method.mode == "nearest" else _blended)(x, place, s, method)
        if method.coordinates == "tf_crop_and_resize":
            outside.append(_along((place < 0) | (place > s.length - 1), s.axis, x))
    for mask in outside:
        x = aten.masked_fill(x, mask, method.extrapolation)
    if x.dtype != dtype and np.issubdtype(dtype, np.integer):
        x = aten.round(x) if method.antialias or method.mode == "cubic" else x
        x = aten.clamp(x, float(np.iinfo(dtype).min), float(np.iinfo(dtype).max))
    return x.to(dtype)


def _along(vector: Any, axis: int, x: Any) -> Any:
    return vector.reshape(-1, *[1] * (x.ndim - axis - 1))


def _pixels(x: Any, place: Any, s: Stretch) -> Any:
    return aten.index_select(x, s.axis, aten.clamp(place, 0, s.length - 1).to(int64))


def _nearest(x: Any, place: Any, s: Stretch, method: Method) -> Any:
    rounding = method.rounding or ("ceil" if s.scale < 1 else "floor")
    return _pixels(x, _ROUNDINGS[rounding](place), s)


def _blended(x: Any, place: Any, s: Stretch, method: Method) -> Any:
    """Against aliasing, the filter widens as much as the axis shrinks."""
    shrink = min(s.scale, 1) if method.antialias else 1
    reach = math.ceil((1 if method.mode == "linear" else 2) / shrink)
    place = place.to(x.dtype)
    pixels = [aten.floor(place) + offset for offset in range(1 - reach, reach + 1)]
    weights = [method.weight(abs(pixel - place) * shrink) for pixel in pixels]
    if method.exclude_outside:
        masks = [(pixel < 0) | (pixel >= s.length) for pixel in pixels]
        weights = [aten.masked_fill(w, mask, 0) for w, mask in zip(weights, masks, strict=True)]
    total = sum(weights)
    pairs = zip(pixels, weights, strict=True)
    return sum(_pixels(x, pixel, s) * _along(w / total, s.axis, x) for pixel, w in pairs)
