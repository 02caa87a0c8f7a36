"""The geometry of sliding windows, which convolution and pooling share."""

from collections.abc import Sequence
from types import EllipsisType
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from opkit.core.conditions import known, require, require_same_shape
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape, select
from opkit.core.dtypes import Array
from opkit.core.errors import InvalidValueError

Length = TypeVar("Length", int, Dim)  # shape rules allow symbols, and kernels have only ints
Item = TypeVar("Item")


class Slide(NamedTuple, Generic[Length]):
    """How a window moves along one axis."""

    size: Length
    stride: Length
    padding: Length
    dilation: Length

    @property
    def span(self) -> Length:
        """The distance that one window covers, gaps included."""
        return self.dilation * (self.size - 1) + 1


def window_count(slide: Slide[Dim] | Slide[int], length: Dim, ceil_mode: bool = False) -> Dim:
    """The length of the output along one axis. With `ceil_mode` the last window may overhang."""
    room = length + 2 * slide.padding - slide.span + (slide.stride - 1 if ceil_mode else 0)
    require(
        room >= 0,
        f"a window of {slide.span} does not fit an axis of {length} with padding "
        f"{slide.padding}.\nUse a larger input or more padding.",
    )
    count: Dim = room // slide.stride + 1
    if not ceil_mode:
        return count
    starts_in_padding = (count - 1) * slide.stride >= length + slide.padding
    return select(starts_in_padding, count - 1, count)


def require_images(self: TensorDescriptor, rank: int) -> None:
    """Require a channel axis and `rank` spatial axes, none of them empty. A batch is optional."""
    axes = ", ".join("C" + "DHW"[-rank:])
    require(
        len(self.lens) - rank in (1, 2), f"'self' must be {axes} or N, {axes}; found {self.lens}."
    )
    for length in self.lens[-rank - 1 :]:
        require(length > 0, f"only the batch of 'self' may be empty, found {self.lens}.")


def require_shape(found: TensorDescriptor, shape: Shape, name: str) -> None:
    """Require that an argument of a backward operator has the shape of the forward result."""
    problem = f"'{name}' must have the forward result's shape {shape}, found {found.lens}."
    require_same_shape(found.lens, shape, problem)


def require_count(values: list[Item], count: int, name: str) -> list[Item]:
    """Return `values` if there are `count` of them. A schema's `int[2]` does not check that."""
    if len(values) != count:
        raise InvalidValueError(f"'{name}' must hold {count} values, found {values}.")
    return values


def per_axis(values: Sequence[Length], rank: int, name: str, least: int) -> list[Length]:
    """An option's value for each spatial axis. A single value applies to all of them."""
    if len(values) not in (1, rank):
        raise InvalidValueError(
            f"'{name}' needs one value, or one for each of {rank} axes; found {list(values)}."
        )
    if any(known(value < least) for value in values):
        raise InvalidValueError(f"'{name}' must be {least} or more, found {list(values)}.")
    return list(values) * (rank // len(values))


def slides(
    size: Sequence[Length],
    stride: Sequence[Length],
    padding: Sequence[Length],
    dilation: Sequence[Length],
) -> list[Slide[Length]]:
    """A `Slide` for each axis of the window `size`."""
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


def _on_last_axes(*slices: slice) -> tuple[EllipsisType | slice, ...]:
    return (..., *slices)


def im2col(array: Array, along: list[Slide[int]], counts: Sequence[int], fill: float = 0) -> Array:
    """A view of every window over the last axes, with shape (..., *window, *counts).

    The array is copied only if it needs padding.
    """
    rank = len(along)
    lead = array.ndim - rank
    widths = [
        (s.padding, max((count - 1) * s.stride + s.span - s.padding - length, 0))
        for s, count, length in zip(along, counts, array.shape[lead:], strict=True)
    ]
    if any(map(any, widths)):
        array = np.pad(array, [(0, 0)] * lead + widths, constant_values=fill)
    spatial = tuple(range(lead, array.ndim))
    windows = sliding_window_view(array, [s.span for s in along], spatial)
    starts = [slice(0, n * s.stride, s.stride) for s, n in zip(along, counts, strict=True)]
    taps = [slice(None, None, s.dilation) for s in along]
    return np.moveaxis(windows[_on_last_axes(*starts, *taps)], spatial, range(-rank, 0))


def col2im(parts: Array, along: list[Slide[int]], lens: Sequence[int]) -> Array:
    """The transpose of `im2col`: add the windows up into an image of spatial shape `lens`."""
    rank = len(along)
    counts = parts.shape[-rank:]
    reach = [(n - 1) * s.stride + 1 for s, n in zip(along, counts, strict=True)]
    padded = [
        max(r + s.span - 1, s.padding + n) for r, s, n in zip(reach, along, lens, strict=True)
    ]
    total = np.zeros((*parts.shape[: -2 * rank], *padded), parts.dtype)
    # Windows overlap, so one `+=` over all of them would lose terms. The elements at one position
    # of the window never coincide, so the loop goes over those positions.
    for tap in np.ndindex(*(s.size for s in along)):
        targets = [
            slice(t * s.dilation, t * s.dilation + r, s.stride)
            for t, s, r in zip(tap, along, reach, strict=True)
        ]
        total[_on_last_axes(*targets)] += parts[(..., *tap, *[slice(None)] * rank)]
    inside = [slice(s.padding, s.padding + n) for s, n in zip(along, lens, strict=True)]
    return total[_on_last_axes(*inside)]
