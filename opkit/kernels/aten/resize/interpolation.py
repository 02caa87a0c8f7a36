"""Where each pixel of a resized axis reads: the nearest pixel, two neighbours, or a whole window.

Places are worked out in the float type that PyTorch uses, since a rounding can move them a pixel.
"""

from typing import Any, NamedTuple

import numpy as np

from opkit.core.dtypes import Array
from opkit.kernels.aten.resize.resampling import Taps, copying, covering, weighted_sums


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


def in_fixed_point(image: Array, axis: int, taps: Taps, length: int) -> Any:
    """`weighted_sums` for uint8, as in Pillow: weights are int16, and each axis rounds anew."""
    reads_twice = (np.diff(taps.targets) == 0) & (np.diff(taps.sources) == 0)  # at the far edge
    largest = 1.0 if reads_twice.any() else float(taps.weights.max(initial=0))
    bits = next((n for n in range(22) if largest * 2 ** (n + 1) + 0.5 >= 2**15), 22)
    whole = taps._replace(weights=np.floor(taps.weights * 2.0**bits + 0.5))
    sums = weighted_sums(image.astype(np.int32), axis, whole, length)
    return np.minimum((sums + 2 ** (bits - 1)) >> bits, 255)
