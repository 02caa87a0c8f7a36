"""Convolution and pooling. ONNX pads each end of an axis on its own, where aten pads both alike."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opkit.core.conditions import known, require, require_equal
from opkit.core.dims import Dim, Shape, maximum, product, select
from opkit.core.dtypes import FLOATS, widened
from opkit.core.errors import InvalidValueError, UnsupportedError
from opkit.core.tensor import Tensor
from opkit.graph.onnx_dialect.table import aten, operator

Ints = Sequence[int] | None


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

    def needed_after(self, ceil_mode: int) -> Dim:
        """The padding at the far end with which the last window just fits. It may be negative."""
        room = self.length + self.before + self.after - self.span
        if not ceil_mode:
            return self.after  # type: ignore[no-any-return]
        last_start = (room + self.stride - 1) // self.stride * self.stride
        in_padding = last_start >= self.length + self.before
        last_start = select(in_padding, last_start - self.stride, last_start)
        require(last_start >= 0, f"a window of {self.span} does not fit an axis of {self.length}.")
        return last_start + self.span - self.before - self.length  # type: ignore[no-any-return]


def _axes(
    x: Tensor, sizes: Sequence[Dim], auto_pad: str, pads: Ints, strides: Ints, dilations: Ints
) -> list[Axis]:
    rank = len(sizes)
    require(x.ndim == rank + 2 > 2, f"'X' {x.shape} needs N, C and the axes of window {sizes}.")
    steps, gaps = _option(strides, rank, "strides", 1), _option(dilations, rank, "dilations", 1)
    ends = _option(pads if auto_pad == "NOTSET" else None, 2 * rank, "pads", 0)
    axes = list(map(Axis, x.shape[2:], sizes, steps, gaps, ends[:rank], ends[rank:]))
    if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        return [_keeping_length(axis, auto_pad == "SAME_LOWER") for axis in axes]
    if auto_pad not in ("NOTSET", "VALID"):
        raise InvalidValueError(f"'auto_pad' cannot be {auto_pad!r}.")
    return axes


def _option(values: Ints, count: int, name: str, least: int) -> Sequence[int]:
    if values and (len(values) != count or min(values) < least):
        raise InvalidValueError(f"{name!r} needs {count} values of {least} or more, not {values}.")
    return values or [least] * count


def _keeping_length(axis: Axis, more_before: bool) -> Axis:
    last_start = (axis.length - 1) // axis.stride * axis.stride
    total = maximum(last_start + axis.span - axis.length, 0)
    before = (total + more_before) // 2
    return axis._replace(before=before, after=total - before)


def _padded(x: Tensor, widths: Sequence[tuple[Dim, Dim]], value: float = 0) -> Any:
    pad = [width for pair in reversed(widths) for width in pair]
    return x if all(known(width == 0) for width in pad) else aten.constant_pad_nd(x, pad, value)


def _column(axes: list[Axis], field: str) -> list[Any]:
    return [getattr(axis, field) for axis in axes]


@operator("Conv")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Any:
    axes = _axes(x, weight.shape[2:], auto_pad, pads, strides, dilations)
    for size, axis in zip(_option(kernel_shape, len(axes), "kernel_shape", 1), axes, strict=True):
        if kernel_shape:
            require_equal(size, axis.size, f"'kernel_shape' and the window of 'W' {weight.shape}")
    padding = _column(axes, "before")
    if not all(known(axis.before == axis.after) for axis in axes):
        x, padding = _padded(x, [(axis.before, axis.after) for axis in axes]), [0]
    steps, gaps = _column(axes, "stride"), _column(axes, "dilation")
    return aten.convolution(x, weight, bias, steps, padding, gaps, False, [0], group)


def _fits_aten(axes: list[Axis]) -> bool:
    """Whether aten's own padding can express the call."""
    return len(axes) == 2 and all(
        isinstance(a.before, int) and known(a.before == a.after) and a.before <= a.size // 2
        for a in axes
    )


def _pooled(x: Tensor, axes: list[Axis], pool: Callable[..., Any]) -> Any:
    """Pool what is padded already. aten pools two axes, but maxima and sums can go axis by axis."""
    if len(axes) == 2:
        return pool(x, *(_column(axes, field) for field in ("size", "stride", "dilation")))
    for place, axis in enumerate(axes, 2):
        outer, inner = x.shape[:place], x.shape[place + 1 :]
        image = aten.reshape(x, [outer[0], product(outer[1:]), x.shape[place], product(inner)])
        image = pool(image, [axis.size, 1], [axis.stride, 1], [axis.dilation, 1])
        x = aten.reshape(image, [*outer, image.shape[2], *inner])
    return x


def _maxima(x: Tensor, size: Shape, stride: Shape, dilation: Shape) -> Any:
    return aten.max_pool2d_with_indices(x, size, stride, 0, dilation)[0]


def _sums(x: Tensor, size: Shape, stride: Shape, dilation: Shape) -> Any:
    if any(gap != 1 for gap in dilation):
        raise UnsupportedError("opkit's AveragePool needs 'dilations' of 1.")
    return aten.avg_pool2d(x, size, stride, divisor_override=1)


@operator("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
) -> Any:
    axes = _axes(x, kernel_shape, auto_pad, pads, strides, dilations)
    if _fits_aten(axes):
        window = (_column(axes, field) for field in ("size", "stride", "before", "dilation"))
        return aten.max_pool2d_with_indices(x, *window, bool(ceil_mode))[0]
    lowest = -np.inf if x.dtype in FLOATS else int(np.iinfo(x.dtype).min)
    widths = [(axis.before, axis.needed_after(ceil_mode)) for axis in axes]
    return _pooled(_padded(x, widths, lowest), axes, _maxima)


@operator("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Any:
    axes = _axes(x, kernel_shape, auto_pad, pads, strides, dilations)
    if _fits_aten(axes) and all(axis.dilation == 1 for axis in axes):
        window = (_column(axes, field) for field in ("size", "stride", "before"))
        return aten.avg_pool2d(x, *window, bool(ceil_mode), bool(count_include_pad))
    wide = x.to(widened(x.dtype))
    widths = [(axis.before, axis.needed_after(ceil_mode)) for axis in axes]
    # The divisors are the same sums, over ones wherever a place counts.
    counted = aten.ones([1, 1, *x.shape[2:]], dtype=wide.dtype, device=x.device)
    counted = _padded(counted, [(axis.before, axis.after) for axis in axes], count_include_pad != 0)
    counted = _padded(counted, [(0, axis.needed_after(ceil_mode) - axis.after) for axis in axes])
    return (_pooled(_padded(wide, widths), axes, _sums) / _pooled(counted, axes, _sums)).to(x.dtype)


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Any:
    require(x.ndim > 2, f"'X' needs N, C and at least one more axis, found shape {x.shape}.")
    return aten.mean(x, list(range(2, x.ndim)), True)
