"""Fitting the kernels of aten/pooling.cpp."""

import math
from collections.abc import Sequence
from typing import Any

from opkit.kernels.aten.windows import Slide
from opkit.kernels.cpu.programs import kernel
from opkit.kernels.cpu.regions import Launch

ADAPTIVE = Slide(0, 0, 0, 1)


def _whole(slide: Slide, length: int, count: int) -> tuple[int, int]:
    """The run of windows that touch no padding."""
    first = math.ceil(slide.padding / slide.stride) if slide.size else 0
    end = min((length + slide.padding - slide.span) // slide.stride + 1, count) if slide.size else 0
    return (first, end) if first < end else (-1, -1)


def _fit(
    name: Sequence[Any], x: Any, out: Any, along: Sequence[Slide], counts_padding: bool, last: Any
) -> Launch:
    batch, channels = (1, *x.lens)[-4:-2]
    geometry = [channels, *(0, *x.strides)[-4:-2]]
    for slide, axis in zip(along, (-2, -1), strict=True):
        margin = slide.padding if counts_padding else 0
        geometry += [x.lens[axis], out.lens[axis], *slide, margin, x.strides[axis]]
    # With one result for each channel, either reading of `out` is right, so the input decides.
    decides = out if out.lens[-2:] != (1, 1) else x
    channels_last = decides.strides[-3] == 1 and channels > 1
    return kernel("aten/pooling.cpp", *name).fit(
        batch * (1 if channels_last else channels) * out.lens[-2],
        x,
        tuple(geometry),
        _whole(along[1], x.lens[-1], out.lens[-1]),
        channels_last,
        out,
        last,
        cost=2 + out.numel * along[0].size * along[1].size / x.numel,
    )


def fit_max(x: Any, out: Any, indices: Any, along: Sequence[Slide]) -> Launch | None:
    """`indices` may be None."""
    if indices is not None and x.lens[-2] * x.lens[-1] >= 2**31:  # the lanes count in 32 bits
        return None
    return _fit(("max_pool", x.dtype, indices is not None), x, out, along, False, indices)


def fit_average(
    x: Any, out: Any, along: Sequence[Slide], counts_padding: bool = False, divisor: int = 0
) -> Launch:
    return _fit(("avg_pool", x.dtype), x, out, along, counts_padding, divisor)


def fit_adaptive(x: Any, out: Any) -> Launch:
    """Where the lengths divide, the windows are ordinary ones, and can go eight at a time."""
    pairs = zip(x.lens[-2:], out.lens[-2:], strict=True)
    along = [ADAPTIVE if n % count else Slide(n // count, n // count, 0, 1) for n, count in pairs]
    return fit_average(x, out, along)
