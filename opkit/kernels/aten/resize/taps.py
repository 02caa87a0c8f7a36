"""Weighted sums along one axis, which upsampling, adaptive pooling and edge padding all are.

Each of them says where every output element reads and with what weight. Reading the same table the
other way round gives its backward operator.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opkit.core.dtypes import Array
from opkit.kernels.aten.reduce.reductions import accumulator

_MOST_ROUNDS = 64


class Taps(NamedTuple):
    """A sparse matrix: `out[targets[i]] += weights[i] * x[sources[i]]`. Targets are in order."""

    targets: Array
    sources: Array
    weights: Array

    def transposed(self) -> "Taps":
        order = np.argsort(self.sources, kind="stable")
        return Taps(self.sources[order], self.targets[order], self.weights[order])


def copying(sources: Array) -> Taps:
    """Output element `i` is input element `sources[i]`."""
    return Taps(np.arange(len(sources)), sources, np.ones(len(sources), np.int8))


def covering(starts: Array, counts: Array) -> Taps:
    """Output element `i` is the sum of `counts[i]` neighbours, from `starts[i]` on."""
    targets = np.repeat(np.arange(len(starts)), counts)
    steps = np.arange(len(targets)) - (np.cumsum(counts) - counts)[targets]
    return Taps(targets, starts[targets] + steps, np.ones(len(targets), np.int8))


def weighted_sums(array: Array, axis: int, taps: Taps, length: int) -> Array:
    """Apply `taps` along one axis, which comes out with `length` elements."""
    # Not a dense matrix product: its zeros would spread one NaN or infinity over the whole axis.
    rows = np.ascontiguousarray(np.moveaxis(array, axis, 0))
    weights = taps.weights.astype(array.dtype).reshape(-1, *[1] * (array.ndim - 1))
    counts = np.bincount(taps.targets, minlength=length)
    firsts = np.cumsum(counts) - counts
    sums = np.zeros((length, *rows.shape[1:]), array.dtype)
    if counts.max(initial=0) > _MOST_ROUNDS:
        terms = rows[taps.sources] * weights  # so many would drift in float32
        sums[counts > 0] = np.add.reduceat(terms, firsts[counts > 0], dtype=accumulator(array))
    else:  # several times faster: every target's first tap, then every second one, and so on
        for step in range(counts.max(initial=0)):
            active = slice(None) if step < counts.min() else counts > step
            chosen = firsts[active] + step
            terms = rows[taps.sources[chosen]]
            terms *= weights[chosen]
            sums[active] += terms
    return np.moveaxis(sums, 0, axis)


def resampled(array: Array, taps: Sequence[Taps], lens: Sequence[int]) -> Array:
    """Apply one table to each of the last axes, innermost first. `lens` is the result's shape."""
    for axis in range(-1, -len(taps) - 1, -1):
        array = weighted_sums(array, axis, taps[axis], lens[axis])
    return array


def returned(grad: Array, taps: Sequence[Taps], lens: Sequence[int]) -> Array:
    """The transpose of `resampled`: each element of `grad` goes back to where it was read."""
    return resampled(grad, [each.transposed() for each in taps], lens)
