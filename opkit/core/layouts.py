"""Named orders of axes in memory: MIOpen's nine layouts and PyTorch's memory formats."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from opkit.core.conditions import known, require
from opkit.core.dims import Dim, Shape, typical
from opkit.core.errors import InvalidValueError, ShapeError, did_you_mean

_INT64_MAX = 2**63 - 1


class Layout(NamedTuple):
    """A layout, read from the outermost axis in memory to the innermost."""

    letters: str
    vector_length: int = 1  # how many channels lie together, inside every other axis

    @property
    def name(self) -> str:
        return self.letters + (f"c{self.vector_length}" if self.vector_length > 1 else "")

    @property
    def logical(self) -> str:
        """The order in which users give lengths and indices, whatever the layout."""
        return "NCHW" if len(self.letters) == 4 else "NCDHW"

    @property
    def stored(self) -> str:
        """The order of a descriptor's `lens`. MIOpen reorders them for vectorised layouts."""
        return self.letters if self.vector_length > 1 else self.logical

    @property
    @functools.cache  # noqa: B019  (every descriptor of rank 4 asks, and there are nine layouts)
    def order(self) -> tuple[int, ...]:
        """The stored axes, from outermost to innermost."""
        return tuple(self.stored.index(letter) for letter in self.letters)


# In the order in which MIOpen tries them when it must name the layout of bare strides.
LAYOUTS = {
    layout.name: layout
    for layout in (
        *map(Layout, ("NCHW", "NHWC", "NCDHW", "NDHWC", "CHWN")),
        *(Layout(letters, length) for letters in ("NCHW", "CHWN") for length in (4, 8)),
    )
}

# In the order of PyTorch's enum, since schemas write a default as its number.
MEMORY_FORMATS = ("contiguous", "preserve", "channels_last", "channels_last_3d")


def as_layout(name: object) -> Layout:
    """The layout called `name`."""
    if not isinstance(name, str) or name not in LAYOUTS:
        raise InvalidValueError(
            f"unknown layout {name!r}; there are {', '.join(LAYOUTS)}.{did_you_mean(name, LAYOUTS)}"
        )
    return LAYOUTS[name]


def format_order(memory_format: str, rank: int) -> tuple[int, ...]:
    """The axes of a memory format, from outermost to innermost."""
    if memory_format == "contiguous":
        return tuple(range(rank))
    if memory_format == "preserve":
        raise InvalidValueError("memory format 'preserve' names no order; choose another here.")
    order = LAYOUTS["NHWC" if memory_format == "channels_last" else "NDHWC"].order
    if rank != len(order):
        raise ShapeError(f"memory format {memory_format!r} needs rank {len(order)}, found {rank}.")
    return order


def dense_strides(lens: Shape, order: Sequence[int] | None = None, innermost: int = 1) -> Shape:
    """Strides without gaps: each is the product of the lengths of the axes inside it."""
    strides: list[Dim] = [0] * len(lens)
    step: Dim = innermost
    for axis in reversed(range(len(lens)) if order is None else order):
        strides[axis] = step
        length = lens[axis]
        step = step * (max(length, 1) if isinstance(length, int) else length)
    return tuple(strides)


def follows_order(lens: Shape, strides: Shape, order: Sequence[int]) -> bool:
    """Whether strides never grow along `order`. A length-1 axis is never stepped, so is ignored."""
    steps = [abs(typical(strides[axis])) for axis in order if typical(lens[axis]) != 1]
    return steps == sorted(steps, reverse=True)


def is_dense(lens: Shape, strides: Shape, order: Sequence[int] | None = None) -> bool:
    """Whether the strides are the dense ones for `order`, wherever that makes a difference."""
    wanted = dense_strides(lens, order)
    return any(known(length == 0) for length in lens) or all(
        known(length == 1) or known(stride == dense)
        for length, stride, dense in zip(lens, strides, wanted, strict=True)
    )


def fits_format(lens: Shape, strides: Shape, memory_format: str) -> bool:
    """Whether the strides are dense in that memory format. At the wrong rank they are not."""
    if memory_format not in MEMORY_FORMATS:
        formats = ", ".join(map(repr, MEMORY_FORMATS))
        raise InvalidValueError(f"a memory format is one of {formats}, found {memory_format!r}.")
    try:
        order = format_order(memory_format.replace("preserve", "contiguous"), len(lens))
    except ShapeError:
        return False
    return is_dense(lens, strides, order)


def check_lens(lens: Shape, layout: Layout | None) -> None:
    """Refuse lengths that are negative, too large, or too few or many for the layout."""
    if layout is not None and len(layout.letters) != len(lens):
        raise ShapeError(
            f"layout {layout.name} needs {len(layout.letters)} lengths "
            f"({', '.join(layout.logical)}), found {lens}."
        )
    for axis, length in enumerate(lens):
        if known(length < 0) or known(length > _INT64_MAX):
            raise ShapeError(f"lengths must be from 0 to 2**63 - 1; axis {axis} has {length}.")


def check_strides(lens: Shape, strides: Shape, layout: Layout | None) -> None:
    """Refuse strides that do not fit the lengths, or contradict the layout."""
    if len(strides) != len(lens):
        raise ShapeError(f"lens {lens} needs {len(lens)} strides, found {strides}.")
    if any(isinstance(stride, int) and abs(stride) > _INT64_MAX for stride in strides):
        raise ShapeError(f"strides must fit in 64 bits, found {strides}.")
    if layout is not None and not follows_order(lens, strides, layout.order):
        raise ShapeError(
            f"strides {strides} are impossible for layout {layout.name}: read in the order "
            f"{', '.join(layout.letters)}, they must never grow.\n"
            "Leave out the layout to take the strides as they are."
        )


def stored_lens(lens: Shape, layout: Layout) -> Shape:
    """Logical lengths as MIOpen stores them: in a vectorised layout, C counts vectors."""
    if layout.vector_length == 1:
        return lens
    n, c, h, w = lens
    require(
        c % layout.vector_length == 0,
        f"layout {layout.name} needs C to be a multiple of {layout.vector_length}, found {c}.\n"
        "Pad the channels first.",
    )
    by_letter = {"N": n, "C": c // layout.vector_length, "H": h, "W": w}
    return tuple(by_letter[letter] for letter in layout.stored)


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
    if math.prod(lens) > reach // (math.gcd(*(stride for stride, _ in axes)) or 1) + 1:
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
