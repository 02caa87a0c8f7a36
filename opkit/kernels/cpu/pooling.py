"""Fitting the kernels of aten/pooling.cpp."""

import math
from collections.abc import Sequence
from typing import Any

from opkit.kernels.aten.conv.windows import Slide
from opkit.kernels.cpu.programs import kernel
from opkit.kernels.cpu.reducing import fit_total
from opkit.kernels.cpu.regions import Launch

_ADAPTIVE = Slide(0, 0, 0, 1)
_LANES = 8
_MOST_PADDING = 1 << 16  # the kernel steps over it one tap at a time


def _whole(slide: Slide, length: int, count: int, least: int) -> tuple[int, int]:
    """The run of windows that touch no padding, if there are at least so many."""
    if not slide.size:
        return -1, -1
    first = math.ceil(slide.padding / slide.stride)
    end = min((length + slide.padding - slide.span) // slide.stride + 1, count)
    return (first, end) if end - first >= least else (-1, -1)


def _fit(
    name: Sequence[Any], x: Any, out: Any, along: Sequence[Slide], counts_padding: bool, last: Any
) -> Launch | None:
    if any(slide.padding > _MOST_PADDING or slide.span >= 2**40 for slide in along):
        return None
    batch, channels = (1, *x.lens)[-4:-2]
    image = [channels, *(0, *x.strides)[-4:-2]]
    for slide, axis in zip(along, (-2, -1), strict=True):
        margin = slide.padding if counts_padding else 0
        image += [x.lens[axis], out.lens[axis], *slide, margin, x.strides[axis]]
    if x.strides[-3] == 1 and channels >= _LANES:
        blocks, block, whole = 1, channels, (-1, -1)
    else:
        blocks, block = max(channels // _LANES, 1), _LANES
        whole = _whole(along[1], x.lens[-1], out.lens[-1], _LANES if channels >= _LANES else 1)
    return kernel("aten/pooling.cpp", *name).fit(
        batch * blocks * out.lens[-2],
        *(x, tuple(image), (*(0, *out.strides)[-4:], blocks, block, *whole), out, last),
        cost=2 + min(out.numel * along[0].size * along[1].size / x.numel, 1000),
    )


def fit_max(x: Any, out: Any, indices: Any, along: Sequence[Slide]) -> Launch | None:
    """`indices` may be None."""
    if indices is not None and x.lens[-2] * x.lens[-1] >= 2**31:  # the lanes count in 32 bits
        return None
    return _fit(("max_pool", x.dtype, indices is not None), x, out, along, False, indices)


def fit_average(
    x: Any, out: Any, along: Sequence[Slide], counts_padding: bool = False, divisor: int = 0
) -> Launch | None:
    return _fit(("avg_pool", x.dtype), x, out, along, counts_padding, divisor)


def fit_adaptive(x: Any, out: Any) -> Launch | None:
    """Where the lengths divide, the windows are ordinary ones, and can go along a row."""
    if out.lens[-2:] == (1, 1):  # as in PyTorch, this is a mean, whose sums are the more accurate
        return fit_total("Mean", x, (len(x.lens) - 2, len(x.lens) - 1), out)
    pairs = zip(x.lens[-2:], out.lens[-2:], strict=True)
    along = [_ADAPTIVE if n % count else Slide(n // count, n // count, 0, 1) for n, count in pairs]
    return fit_average(x, out, along)
