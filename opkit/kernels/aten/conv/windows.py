"""Sliding windows, which convolution and pooling share: how many fit, and what each one covers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from opkit.core.conditions import known, require, require_same_shape
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape, select
from opkit.core.dtypes import Array
from opkit.core.errors import InvalidValueError


class Slide(NamedTuple):
    """How a window moves along one axis."""

    size: Any
    stride: Any
    padding: Any
    dilation: Any

    @property
    def span(self) -> Any:
        """The distance that one window covers, gaps included."""
        return self.dilation * (self.size - 1) + 1

    def fitting(self, length: Dim, ceil_mode: bool = False) -> Dim:
        """How many windows fit. With `ceil_mode` the last may hang over the far end."""
        room = length + 2 * self.padding - self.span + (self.stride - 1 if ceil_mode else 0)
        require(
            room >= 0,
            f"a window of {self.span} does not fit an axis of {length} with padding "
            f"{self.padding}.\nUse a larger input or more padding.",
        )
        count: Dim = room // self.stride + 1
        if not ceil_mode:
            return count
        starts_in_padding = (count - 1) * self.stride >= length + self.padding
        return select(starts_in_padding, count - 1, count)


def require_images(self: TensorDescriptor, rank: int) -> None:
    """Channels and `rank` spatial axes, none of them empty, with or without a batch in front."""
    axes = ", ".join("C" + "DHW"[-rank:])
    require(
        len(self.lens) - rank in (1, 2), f"'self' must be {axes} or N, {axes}; found {self.lens}."
    )
    for length in self.lens[-rank - 1 :]:
        require(length > 0, f"only the batch of 'self' may be empty, found {self.lens}.")


def require_shape(found: TensorDescriptor, shape: Shape, name: str) -> None:
    """For a backward operator's arguments that stand for a result of the forward one."""
    problem = f"'{name}' must have the forward result's shape {shape}, found {found.lens}."
    require_same_shape(found.lens, shape, problem)


def exactly(values: list[Any], count: int, name: str) -> list[Any]:
    """A schema's `int[2]` takes a list of any length, so the operator has to check."""
    if len(values) != count:
        raise InvalidValueError(f"'{name}' must hold {count} values, found {values}.")
    return values


def per_axis(values: Sequence[Dim], rank: int, name: str, least: int) -> list[Dim]:
    """An option for each spatial axis. A single value serves them all."""
    if len(values) not in (1, rank):
        raise InvalidValueError(
            f"'{name}' needs one value, or one for each of {rank} axes; found {list(values)}."
        )
    if any(known(value < least) for value in values):
        raise InvalidValueError(f"'{name}' must be {least} or more, found {list(values)}.")
    return list(values) * (rank // len(values))


def slides(
    size: Sequence[Dim], stride: Sequence[Dim], padding: Sequence[Dim], dilation: Sequence[Dim]
) -> list[Slide]:
    """One for each axis of `size`."""
    rank = len(size)
    return list(
        map(
            Slide,
            size,
            per_axis(stride, rank, "stride", 1),
            per_axis(padding, rank, "padding", 0),
            per_axis(dilation, rank, "dilation", 1),
        )
    )


def patches(array: Array, along: list[Slide], counts: Sequence[Any], fill: Any = 0) -> Array:
    """Every window of the last axes, with shape (..., *window, *counts). Only padding copies."""
    rank = len(along)
    lead = array.ndim - rank
    widths = [
        (s.padding, max((count - 1) * s.stride + s.span - s.padding - length, 0))
        for s, count, length in zip(along, counts, array.shape[lead:], strict=True)
    ]
    if any(map(any, widths)):
        array = np.pad(array, [(0, 0)] * lead + widths, constant_values=fill)
    spatial: Any = tuple(range(lead, array.ndim))
    windows = sliding_window_view(array, [s.span for s in along], spatial)
    starts: Any = [slice(0, n * s.stride, s.stride) for s, n in zip(along, counts, strict=True)]
    taps: Any = [slice(None, None, s.dilation) for s in along]
    return np.moveaxis(windows[(..., *starts, *taps)], spatial, range(-rank, 0))


def add_patches(parts: Array, along: list[Slide], lens: Sequence[Any]) -> Array:
    """The transpose of `patches`: add each window back where it came from, in axes of `lens`."""
    rank = len(along)
    counts = parts.shape[-rank:]
    reach = [(n - 1) * s.stride + 1 for s, n in zip(along, counts, strict=True)]
    padded = [
        max(r + s.span - 1, s.padding + n) for r, s, n in zip(reach, along, lens, strict=True)
    ]
    total = np.zeros((*parts.shape[: -2 * rank], *padded), parts.dtype)
    # Windows overlap, so `+=` on all at once would lose sums. One place in the window never does.
    for tap in np.ndindex(*(s.size for s in along)):
        targets: Any = [
            slice(t * s.dilation, t * s.dilation + r, s.stride)
            for t, s, r in zip(tap, along, reach, strict=True)
        ]
        total[(..., *targets)] += parts[(..., *tap, *[slice(None)] * rank)]
    inside: Any = [slice(s.padding, s.padding + n) for s, n in zip(along, lens, strict=True)]
    return total[(..., *inside)]
