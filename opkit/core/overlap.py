"""Whether two indices of one strided tensor reach the same element."""

from collections.abc import Sequence
from math import gcd, prod


def overlaps_itself(lens: Sequence[int], strides: Sequence[int]) -> bool:
    """Exactly. Comparing counts is not enough: lens (3, 3) with strides (2, 2) span 9 elements.

    Two indices collide when their difference, weighted by the strides, sums to 0. The search
    takes the largest stride first, and keeps only the sums that the other axes can still undo.
    """
    if 0 in lens:
        return False
    axes = sorted((abs(s), n - 1) for n, s in zip(lens, strides, strict=True) if n > 1)
    if axes and axes[0][0] == 0:
        return True
    reach = sum(stride * most for stride, most in axes)
    if prod(lens) > reach // (gcd(*(stride for stride, _ in axes)) or 1) + 1:
        return True  # more indices than places, which spares a long search
    sums: set[int] = set()
    for stride, most in reversed(axes):
        reach -= stride * most
        further = {steps * stride for steps in range(1, min(most, reach // stride) + 1)}
        for total in sums:
            if total % stride == 0 and total <= most * stride:
                return True
            low = max(-most, -((reach + total) // stride))
            high = min(most, (reach - total) // stride)
            further.update(abs(total + steps * stride) for steps in range(low, high + 1))
        sums = further
    return False
