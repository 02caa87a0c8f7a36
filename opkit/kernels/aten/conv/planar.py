"""The launches of planar.cpp, which takes convolutions whose filters would not fill a vector."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import numpy as np

from opkit.backends import sources
from opkit.backends.iterator import Ints
from opkit.backends.launch import Buffer, Schedule
from opkit.core.dims import Shape, typical
from opkit.core.layouts import dense_strides
from opkit.kernels import elementwise
from opkit.kernels.aten.conv.windows import Slide
from opkit.kernels.cpu.launch import kernel, launch

_CPP = Path(__file__).with_name("planar.cpp")
_SPAN = sources.constant(_CPP, "span")
_MOST_WASTE = 5  # pixels that are read or computed, for each one that is kept
FEW_FILTERS = 8


def suits(images: Shape, out: Shape, along: Sequence[Slide[int]]) -> bool:
    """The kernel computes a window at every pixel, so large strides or margins would waste it."""
    padded = (typical(n) + 2 * slide.padding for n, slide in zip(images[2:], along, strict=True))
    return max(math.prod(padded), _SPAN) <= _MOST_WASTE * math.prod(map(typical, out[2:]))


def convolve(
    schedule: Schedule,
    images: Buffer,
    weight: Buffer,
    bias: Buffer | None,
    out: Buffer,
    along: Sequence[Slide[int]],
    groups: int,
) -> None:
    """Pad the planes, convolve them, and copy out the pixels that are wanted.

    The weight and the bias are dense, and have the dtype of the sums.
    """
    befores = (0, 0, *(slide.padding for slide in along))
    lens = tuple(n + 2 * before for n, before in zip(images.lens, befores, strict=True))
    strides = cast(Ints, dense_strides(lens))
    pairs = list(zip(along, strides[2:], strict=True))
    steps, offsets = [slide.stride * step for slide, step in pairs], _offsets(pairs)
    spans = sum((n - 1) * step for n, step in zip(out.lens[2:], steps, strict=True)) // _SPAN + 1
    # One block holds both, since glibc would give two back to the system after each call.
    sums_lens = (*out.lens[:2], spans * _SPAN)
    memory = schedule.scratch(weight.dtype, (math.prod(sums_lens) + math.prod(lens) + _SPAN,))
    sums = memory.view(sums_lens, cast(Ints, dense_strides(sums_lens)))
    padded = memory.view(lens, strides, sums.numel)
    elementwise.pad(schedule, images, padded, befores, np.zeros(()))
    filters, depth = weight.lens[0] // groups, weight.lens[1]
    launch(
        schedule,
        kernel(_CPP, "convolve_planes", weight.dtype),
        out.lens[0] * groups * spans,
        *(padded, weight, bias, sums),
        *((groups, filters, depth, len(offsets), padded.strides[1], spans), offsets),
        cost=1 + len(offsets) * filters / 16,
    )
    kept = sums.view(out.lens, (*sums.strides[:2], *steps)).expand(out.lens)
    elementwise.copy(schedule, kept, out)


def _offsets(pairs: Sequence[tuple[Slide[int], int]]) -> Ints:
    """Of each tap from its window's first, given a slide and a stride for each axis."""
    axes = ([tap * slide.dilation * step for tap in range(slide.size)] for slide, step in pairs)
    return tuple(map(sum, itertools.product(*axes)))
