"""Sliding windows. ONNX pads each end of an axis on its own, where aten pads both alike."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from opkit.core.conditions import known, require, require_same_shape
from opkit.core.devices import META
from opkit.core.dims import Dim, Shape, maximum, minimum, select
from opkit.core.errors import InvalidValueError
from opkit.core.tensor import Tensor
from opkit.graph.onnx.ops.table import aten

Ints = Sequence[int] | None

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


def option(values: Ints, count: int, name: str, least: int) -> Sequence[int]:
    """An attribute with a value for each axis, by default the least that is allowed."""
    if values and (len(values) != count or min(values) < least):
        raise InvalidValueError(f"{name!r} needs {count} values of {least} or more, not {values}.")
    return values or [least] * count


def one_of(value: Any, choices: Any, name: str) -> None:
    if value not in choices:
        raise InvalidValueError(f"{name!r} must be one of {list(choices)}, found {value!r}.")


def expect(tensor: Tensor | None, shape: Sequence[Dim], name: str) -> None:
    """Require a shape of an operand, unless it is left out."""
    if tensor is not None:
        problem = f"{name!r} must have shape {tuple(shape)}, found {tensor.shape}."
        require_same_shape(tensor.shape, shape, problem)


def column(axes: Sequence[Axis], field: str) -> list[Any]:
    return [getattr(axis, field) for axis in axes]


def padded(x: Tensor, widths: Sequence[tuple[Dim, Dim]], value: float = 0) -> Any:
    """`widths` is for the last axes, in their own order. A negative one cuts."""
    pad = [width for pair in reversed(widths) for width in pair]
    return x if all(known(width == 0) for width in pad) else aten.constant_pad_nd(x, pad, value)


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


def holds_nothing(shape: Sequence[Dim], like: Tensor) -> bool:
    """Whether a result has no elements to compute. aten refuses some sizes that ONNX takes."""
    return like.storage.device is META or 0 in shape


def zeros(shape: Sequence[Dim], like: Tensor, dtype: Any = None) -> Any:
    return aten.zeros(shape, dtype=like.dtype if dtype is None else dtype, device=like.device)
