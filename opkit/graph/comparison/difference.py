"""How an array differs from its reference, and whether rounding explains that."""

from collections.abc import Iterable
from typing import NamedTuple

import ml_dtypes
import numpy as np

from opkit.core.dtypes import FLOATS, Array, DType, float32, float64

# A mask adds a number so low that softmax gives 0, and each dtype and exporter has its own.
_LOW, _LOWER, _LOWEST = -9e3, -1e8, -1e30
_ENOUGH = 8  # samples, to be sure of an error in most elements
_SAMPLES_SEEN = 4096  # of the elements, to find their typical size


class Tolerance(NamedTuple):
    """An element may be off by `absolute`, plus `relative` times its size and the typical size."""

    relative: float
    absolute: float = 0.0


class Sample(NamedTuple):
    """How far each element moved when every rounded number was moved a whole step."""

    moves: Array
    is_rough: bool = False  # a number may have been cut off, so any element may move the furthest


def widened(array: Array) -> Array:
    return array.astype(float32 if array.dtype.itemsize < 4 or array.dtype == float32 else float64)


def spacing(array: Array, dtype: DType) -> Array:
    """The gap between neighbouring numbers of `dtype`, at each element."""
    info = ml_dtypes.finfo(dtype)
    exponents = np.frexp(np.maximum(np.abs(array), float(info.smallest_normal)))[1]
    return np.asarray(np.ldexp(array.dtype.type(float(info.eps)), exponents - 1))


def both_masked(a: Array, b: Array, has_halves: bool) -> Array:
    lower = _LOWER if has_halves else _LOWEST
    return np.asarray((np.maximum(a, b) < _LOW) & (np.minimum(a, b) < lower))


class Difference:
    """Of two arrays of one shape. A NaN equals a NaN, and an infinity or a mask its like."""

    def __init__(self, found: Array, expected: Array, has_halves: bool = True) -> None:
        self.dtypes, self.is_float = (found.dtype, expected.dtype), found.dtype in FLOATS
        self.found, self.expected = found, expected
        a, b = widened(np.atleast_1d(found)), widened(np.atleast_1d(expected))
        if self.is_float or expected.dtype in FLOATS:
            is_same = (a == b) | (np.isnan(a) & np.isnan(b)) | both_masked(a, b, has_halves)
            gaps = np.abs(a - b)
        else:  # float64 rounds large integers
            is_same, gaps = np.atleast_1d(found == expected), np.maximum(np.abs(a - b), 1)
        self.special = ~is_same & ~(np.isfinite(a) & np.isfinite(b))
        self.gaps = np.where(is_same | self.special, 0, gaps)
        is_ordinary = np.isfinite(b) & ~(is_same & (b < _LOW))
        self.sizes = np.where(is_ordinary, np.abs(b), 0)

    @property
    def relative(self) -> float:
        """The norm of the difference over that of the reference. inf for a stray NaN or inf."""
        if self.special.any():
            return np.inf
        if not self.gaps.any():
            return 0.0
        scale = max(self.gaps.max(), self.sizes.max())  # so that no square overflows
        gap, size = (np.linalg.norm(x.astype(float64) / scale) for x in (self.gaps, self.sizes))
        return float(gap / (size or gap)) if np.isfinite(scale) else 2.0

    def allowed(self, tolerance: Tolerance) -> Array:
        some = self.sizes.ravel()[:: max(1, self.sizes.size // _SAMPLES_SEEN) | 1]
        some = some[some > 0]
        usual = some[some < -_LOW]  # not a mask, if anything else is there
        typical = np.median(usual if usual.size else some) if some.size else 0.0
        return np.asarray(tolerance.absolute + tolerance.relative * (self.sizes + typical))

    def why_beyond(self, allowed: Array) -> str | None:
        """What is wrong if an element is off by more than `allowed`."""
        if self.special.any():
            return self._described(self.special, np.argmax(self.special), "")
        is_wrong = self.gaps > allowed
        if not is_wrong.any():
            return None
        worst = np.argmax(np.where(is_wrong, self.gaps, 0))
        limit = np.broadcast_to(allowed, self.gaps.shape).flat[worst]
        return self._described(is_wrong, worst, f", and may be off by {limit:.1g}" if limit else "")

    def why_unexplained(self, floor: Tolerance, samples: Iterable[Sample]) -> str | None:
        """What is wrong if rounding does not explain the difference.

        Rounding moves a number half a step at most, and less than a third on average. Samples are
        drawn only until the difference is explained.
        """
        if self.special.any() or not self.gaps.any():
            return self.why_beyond(np.zeros(()))
        least = self.allowed(floor if self.is_float else Tolerance(0))
        for dtype in (dtype for dtype in self.dtypes if dtype in FLOATS):
            least = np.maximum(least, spacing(self.sizes, dtype))
        if not (self.gaps > least).any():
            return None
        largest, squares, count = np.zeros_like(least), np.zeros(least.shape), 0
        allowed = least
        for count, (moves, is_rough) in enumerate(samples, 1):
            largest, squares = np.maximum(largest, moves), squares + np.square(moves, dtype=float64)
            allowed = least + 2 * (largest.max() if is_rough else largest)
            if self.found.dtype.itemsize > 1 and not self.is_float:  # a tie may give any index
                allowed = np.where(largest > 0, np.inf, 0)
            if count >= _ENOUGH and self._is_mostly_beyond(allowed):
                break
            if count > 1 and not (self.gaps > allowed).any():
                allowed = np.maximum(least, 0.75 * np.sqrt(squares / count))
                if not self._is_mostly_beyond(allowed):
                    return None
        return self.why_beyond(allowed)

    def _is_mostly_beyond(self, allowed: Array) -> bool:
        """A small error in most elements is a fault too, though rounding may cause it in a few."""
        beyond = np.count_nonzero(self.gaps > allowed)
        differing = np.count_nonzero((self.gaps > 0) | (self.sizes > 0))
        return self.is_float and bool(beyond > differing / 3 + 16)

    def _described(self, is_wrong: Array, place: np.intp, remark: str) -> str:
        index = tuple(map(int, np.unravel_index(place, self.found.shape or 1)))[: self.found.ndim]
        found, expected = self.found[index].item(), self.expected[index].item()
        if np.isinf(found) and np.isfinite(expected) and self.is_float:
            is_overflow = abs(expected) > float(ml_dtypes.finfo(self.found.dtype).max)
            remark = f", which overflows {self.found.dtype}" if is_overflow else ""
        a, b = (f"{x:.7g}" if isinstance(x, float) else str(x) for x in (found, expected))
        count = f"{np.count_nonzero(is_wrong):,} of {is_wrong.size:,} elements differ"
        return f"{count}. At {list(index)} it has {a} in place of {b}{remark}."
