"""The geometry that convolution and pooling share. This file defines no operator.

ONNX pads each end of an axis by its own amount, whereas aten pads both ends alike.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

from opkit.core.conditions import known, require
from opkit.core.dims import Dim, Shape, maximum, minimum, select
from opkit.core.shape_env import has_hints
from opkit.core.tensor import Tensor
from opkit.graph.onnx.ops.common import Ints, padded, per_axis, require_one_of
from opkit.kernels.typed import aten

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


class WindowAxis(NamedTuple):
    """One spatial axis of a convolution or a pooling."""

    length: Dim  # of the input
    size: Dim  # of the kernel
    stride: int
    dilation: int
    before: Dim  # the padding at each end
    after: Dim

    @property
    def span(self) -> Dim:
        """How many input elements a window covers, with its dilation."""
        return self.dilation * (self.size - 1) + 1

    @property
    def room(self) -> Dim:
        """How far a window can move. It is negative if none fits."""
        return self.length + self.before + self.after - self.span

    def pooled(self, ceil_mode: int) -> Dim:
        """The output's length in ONNX Runtime's pooling. A window may hang over the input's end."""
        stride, room = self.stride, self.room
        require(
            room > -2 * stride,
            f"a window of {self.span} does not fit an axis of {self.length}.\n"
            "Use a larger input or more padding.",
        )
        if ceil_mode:  # no window starts in the padding at the far end
            reach = self.length + self.before + minimum(self.after - self.span + stride, 0)
            return (reach + stride - 1) // stride
        if stride == 1 or known(room >= 0):
            return room // stride + 1
        # C++ divides towards 0, so a window that is short of less than a stride still counts.
        return select(room > -stride, maximum(room // stride + 1, 1), 0)

    def with_same_padding(self, auto_pad: str, extent: Dim) -> Self:
        """This axis with SAME padding, which gives `ceil(length / stride)` windows of `extent`."""
        total = (self.length - 1) // self.stride * self.stride + extent - self.length
        before: Dim = 0  # shapes depend on the total alone
        if isinstance(total, int) or has_hints():  # ONNX Runtime cuts the input if it is negative
            both = total + (auto_pad == "SAME_LOWER")
            before = both // 2 if both >= 0 else -(-both // 2)
        return self._replace(before=before, after=total - before)

    def padding_for(self, count: Dim) -> tuple[Dim, Dim]:
        """The padding with which `count` windows just fit."""
        return self.before, (count - 1) * self.stride + self.span - self.before - self.length


def window_axes(
    shape: Shape, sizes: Sequence[Dim], auto_pad: str, pads: Ints, strides: Ints, dilations: Ints
) -> list[WindowAxis]:
    """The spatial axes, with the padding from `pads`.

    SAME is left to the caller, since its meaning differs between operators.
    """
    rank = len(sizes)
    require(len(shape) == rank + 2 > 2, f"'X' {shape} needs N, C and the axes of window {sizes}.")
    require_one_of(auto_pad, AUTO_PADS, "auto_pad")
    steps, gaps = per_axis(strides, rank, "strides", 1), per_axis(dilations, rank, "dilations", 1)
    ends = per_axis(pads if auto_pad == "NOTSET" else None, 2 * rank, "pads", 0)
    return list(map(WindowAxis, shape[2:], sizes, steps, gaps, ends[:rank], ends[rank:]))


def unfolded(x: Tensor, axis: WindowAxis, place: int) -> Tensor:
    """A view with a window at each position of axis `place`, along a new last axis."""
    windows = aten.unfold(x, place, axis.span, axis.stride)
    return aten.slice(windows, -1, None, None, axis.dilation)


def all_windows(
    x: Tensor, axes: Sequence[WindowAxis], counts: Sequence[Dim], fill: float
) -> Tensor:
    """Every window of the images `x`, in the shape (N, C, *counts, elements of a window)."""
    found = padded(x, list(map(WindowAxis.padding_for, axes, counts)), fill)
    for place, axis in enumerate(axes, 2):
        found = unfolded(found, axis, place)
    return aten.reshape(found, [*x.shape[:2], *counts, -1])
