"""The geometry that convolution and pooling share. This file defines no operator.

ONNX pads each end of an axis by its own amount, whereas aten pads both ends alike.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from opkit.core.conditions import known, require
from opkit.core.dims import Dim, Shape, maximum, minimum, select
from opkit.core.tensor import Tensor
from opkit.graph.onnx.ops.common import Ints, one_of, option, padded
from opkit.graph.onnx.ops.table import aten

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


class Axis(NamedTuple):
    """One spatial axis of a call."""

    length: Any
    size: Any
    stride: int
    dilation: int
    before: Any
    after: Any

    @property
    def span(self) -> Any:
        return self.dilation * (self.size - 1) + 1

    @property
    def room(self) -> Any:
        """How far a window can move. It is negative if none fits."""
        return self.length + self.before + self.after - self.span

    def pooled(self, ceil_mode: int) -> Dim:
        """How many windows ONNX Runtime pools. It may be none, and they may hang over the end."""
        stride, room = self.stride, self.room
        require(
            room > -2 * stride,
            f"a window of {self.span} does not fit an axis of {self.length}.\n"
            "Use a larger input or more padding.",
        )
        if ceil_mode:  # no window starts in the padding at the far end
            reach = self.length + self.before + minimum(self.after - self.span + stride, 0)
            return (reach + stride - 1) // stride  # type: ignore[no-any-return]
        if stride == 1 or known(room >= 0):
            return room // stride + 1  # type: ignore[no-any-return]
        # C++ divides towards 0, so a window that is short of less than a stride still counts.
        return select(room > -stride, maximum(room // stride + 1, 1), 0)

    def keeping_length(self, auto_pad: str, extent: Dim) -> "Axis":
        """With the padding that gives `length / stride` windows of `extent`, rounded up."""
        total = (self.length - 1) // self.stride * self.stride + extent - self.length
        before = 0  # shapes depend on the total alone
        if isinstance(total, int):  # ONNX Runtime cuts the input where that is negative
            before = int((total + (auto_pad == "SAME_LOWER")) / 2)
        return self._replace(before=before, after=total - before)

    def reaching(self, count: Dim) -> tuple[Dim, Dim]:
        """The padding with which `count` windows just fit."""
        return self.before, (count - 1) * self.stride + self.span - self.before - self.length


def axes_of(
    shape: Shape, sizes: Sequence[Dim], auto_pad: str, pads: Ints, strides: Ints, dilations: Ints
) -> list[Axis]:
    """With the padding that `pads` gives. What SAME means differs between operators."""
    rank = len(sizes)
    require(len(shape) == rank + 2 > 2, f"'X' {shape} needs N, C and the axes of window {sizes}.")
    one_of(auto_pad, AUTO_PADS, "auto_pad")
    steps, gaps = option(strides, rank, "strides", 1), option(dilations, rank, "dilations", 1)
    ends = option(pads if auto_pad == "NOTSET" else None, 2 * rank, "pads", 0)
    return list(map(Axis, shape[2:], sizes, steps, gaps, ends[:rank], ends[rank:]))


def column(axes: Sequence[Axis], field: str) -> list[Any]:
    return [getattr(axis, field) for axis in axes]


def unfolded(x: Tensor, axis: Axis, place: int) -> Any:
    """A view with a window at each position of axis `place`, along a new last axis."""
    windows = aten.unfold(x, place, axis.span, axis.stride)
    return aten.slice(windows, -1, None, None, axis.dilation)


def taps(x: Tensor, axes: Sequence[Axis], counts: Sequence[Dim], fill: float) -> Any:
    """Every window of N, C images, with shape (N, C, *counts, elements of a window)."""
    found = padded(x, list(map(Axis.reaching, axes, counts)), fill)
    for place, axis in enumerate(axes, 2):
        found = unfolded(found, axis, place)
    return aten.reshape(found, [*x.shape[:2], *counts, -1])
